"""The sandbox policy of an agent's commands, for programs whose shell runs in Watchbill's own sandbox."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from watchbill.backends.executables import find_program
from watchbill.backends.paths import create_temporary_directory, create_write_root
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.sandbox_policy import SandboxPolicy, build_turn_policy


def build_shell_policy(
    request: TurnRequest,
    *,
    has_network: bool,
    writable: Sequence[Path] = (),
    allowed_names: Collection[str] = (),
) -> SandboxPolicy:
    """Return the policy for the commands of `request`, which can write to its TMPDIR and its write root.

    `has_network`, `writable` and `allowed_names` extend what the role config and the settings allow.
    """
    temporary_directory = create_temporary_directory(request)
    writable = [*writable, temporary_directory, *filter(None, [create_write_root(request)])]
    policy = build_turn_policy(request, writable=writable, allowed_names=allowed_names)
    return replace(
        policy,
        has_network=policy.has_network or has_network,
        variables={**policy.variables, "TMPDIR": str(temporary_directory)},
    )


def find_bash(request: TurnRequest) -> str:
    return find_program("bash", request.env) or "/bin/bash"
