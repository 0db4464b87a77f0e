"""The command line and environment of an ACP agent's own process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from watchbill.backends.acp import gemini
from watchbill.backends.acp.shell_server import INTERPRETER, serve_shell
from watchbill.backends.credentials import invokes_program, list_login_variables, list_program_paths
from watchbill.backends.executables import resolve_command
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.sandbox import build_sandboxed_command
from watchbill.backends.sandbox_policy import Access
from watchbill.backends.shell_sandbox import build_shell_policy

_PROGRAMS_USING_SHIM = ("gemini", "dsh")
"""The agent programs that run every command through the shell shim.

Other programs may start a shell by absolute path, so they need the worktree's search paths.
"""


@contextmanager
def prepare_command(request: TurnRequest) -> Iterator[ProcessCommand]:
    """Yield the command that starts the agent of `request`. The command is valid until the context exits."""
    argv = resolve_command(request.spec.command, request.env)
    variables = gemini.build_variables(request)
    if not request.sandbox:
        yield ProcessCommand(argv, {**request.env, **variables, **request.shell_env})
        return
    with serve_shell(request) as shim:
        yield _build_sandboxed_agent_command(argv, request, variables, shim)


def _build_sandboxed_agent_command(
    argv: tuple[str, ...], request: TurnRequest, variables: dict[str, str], shim: Path
) -> ProcessCommand:
    """Return a command that runs `argv` with `variables` in the sandbox of `request`, with `shim` as its
    shell.

    The whole process is sandboxed, since ACP cannot disable an agent's own tools.
    """
    command, env = request.spec.command, request.env
    program_paths = list_program_paths(command, env)
    for path in program_paths:
        # The agent cannot create its directory from inside the sandbox.
        if path.suffix != ".json":
            path.mkdir(parents=True, exist_ok=True)
    # The servers' secrets reach it through the protocol, not the environment.
    login_variables = list_login_variables(command, env, request.model.model or request.spec.model)
    policy = build_shell_policy(
        request,
        has_network=True,
        writable=program_paths,
        allowed_names=[*login_variables, *request.spec.env_names],
    )
    # An agent could write a `node` to the worktree's search paths, which would run with the credentials.
    omitted_variables = (
        request.shell_env if any(invokes_program(command, name) for name in _PROGRAMS_USING_SHIM) else ()
    )
    variables = {
        name: value for name, value in policy.variables.items() if name not in omitted_variables
    } | variables
    search_path = variables.get("PATH") or env.get("PATH", os.defpath)
    variables |= {"PATH": f"{shim.parent}{os.pathsep}{search_path}", "SHELL": str(shim)}
    hidden_rules = dict.fromkeys(gemini.list_hidden_paths(request), Access.NONE)
    rules = {INTERPRETER: Access.READ, **policy.rules, **hidden_rules}
    return build_sandboxed_command(argv, env, replace(policy, rules=rules, variables=variables))
