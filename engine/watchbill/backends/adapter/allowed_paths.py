"""Sandboxing of the commands that an adapter's agent runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from watchbill.backends.executables import resolve_command
from watchbill.backends.paths import create_write_root
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.sandbox import build_sandboxed_command
from watchbill.backends.sandbox_policy import build_turn_policy


def build_agent_command(
    argv: Sequence[str], env: Mapping[str, str], request: TurnRequest, *, has_network: bool
) -> ProcessCommand:
    """Return a command that runs `argv` with `env` in the sandbox of `request`, if it has one.

    `has_network` enables the network even if the role config and the settings do not.
    """
    argv = resolve_command(argv, env)
    if not request.sandbox:
        return ProcessCommand(argv, {**env, **request.shell_env})
    write_root = create_write_root(request)
    policy = build_turn_policy(request, writable=[write_root] if write_root else [])
    return build_sandboxed_command(argv, env, replace(policy, has_network=has_network or policy.has_network))
