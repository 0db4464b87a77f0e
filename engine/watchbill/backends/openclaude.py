"""The OpenClaude backend, which has Claude Code's command line and output but supports any provider.

OpenClaude's sandbox cannot remove environment variables, so the shell runs in Watchbill's sandbox.
"""

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from watchbill.backends.claude.backend import ClaudeBackend
from watchbill.backends.claude.variant import ClaudeVariant
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.sandbox import build_sandbox_prefix, require_builtin_sandbox
from watchbill.backends.shell_sandbox import build_shell_policy, find_bash
from watchbill.core.model.outcome import FailureCode
from watchbill.graphs.plan import BackendSpec

OPENCLAUDE = ClaudeVariant(
    program="openclaude",
    package="@gitlawb/openclaude",
    banner=r"(\S+) \(Open ?Claude\)",
    minimum_version=(0, 21, 0),  # The first version with --heartbeat.
    config_directory_variable="OPENCLAUDE_CONFIG_DIR",
    retries_variable="OPENCLAUDE_MAX_RETRIES",
    login_remediation="choose a provider with /provider in `openclaude`, or start the run with that "
    "provider's key",
    has_own_sandbox=False,
    # The heartbeat shows activity in an idle turn's stdout, but does not count as progress.
    options=("--heartbeat=30s",),
    env={
        # OpenClaude has no alwaysLoad for a server, and the agent does not get the tool search tool.
        "ENABLE_TOOL_SEARCH": "false",
        "CLAUDE_CODE_ENABLE_TASKS": "1",
        # This also removes Anthropic and cloud provider keys from its other subprocesses.
        "CLAUDE_CODE_SUBPROCESS_ENV_SCRUB": "1",
    },
    error_phrases={
        "quota or usage allotment has run out": FailureCode.USAGE_LIMIT,
        "Could not connect to the": FailureCode.TRANSPORT,
        "request timed out": FailureCode.TIMEOUT,
        "temporarily unavailable": FailureCode.SERVER_ERROR,
        "Provider endpoint was not found": FailureCode.BAD_MODEL,
    },
)

# OpenClaude runs `SHELL -c [-l] COMMAND`. The script drops -l, since a profile would reset PATH. COMMAND ends
# by writing its directory to a file in OpenClaude's TMPDIR, which the script opens outside the sandbox.
_SHELL_SCRIPT = """#!/bin/sh
for command; do :; done
case ${{command%\\'}} in *" && pwd -P >| "*/claude-[0-9a-f][0-9a-f][0-9a-f][0-9a-f]-cwd)
    name=${{command##*/}}
    exec 9>"${{TMPDIR:-${{TMP:-${{TEMP:-/tmp}}}}}}/${{name%\\'}}"
    command="${{command% >| *}} >&9"
esac
exec /usr/bin/env -i {variables} {shell} -c "$command"
"""


class OpenClaudeBackend(ClaudeBackend):
    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        super().check_prerequisites(name, spec, env, sandbox=False)
        if sandbox:
            require_builtin_sandbox(env)

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        command = super().build_command(request)
        if not request.sandbox:
            return command
        shell = str(_write_shell_wrapper(replace(request, env=command.env)))
        return ProcessCommand(command.argv, {**command.env, "CLAUDE_CODE_SHELL": shell, "SHELL": shell})


def _write_shell_wrapper(request: TurnRequest) -> Path:
    """Write the script that runs a shell in the sandbox of `request`, and return its path.

    Variables are passed by allow-list, since OpenClaude adds a saved profile's keys to its environment.
    """
    policy = build_shell_policy(request, has_network=False)
    names = [name for name in (*request.env, "GIT_EDITOR") if name.isascii() and name.isidentifier()]
    allowed_names = [name for name in names if name not in (*policy.withheld_variables, "SHELL")]
    bash = find_bash(request)
    script = _SHELL_SCRIPT.format(
        variables=" ".join(f'${{{name}+"{name}=${name}"}}' for name in allowed_names),
        shell=shlex.join([f"SHELL={bash}", *build_sandbox_prefix(policy), bash]),
    )
    # OpenClaude requires "bash" or "zsh" in the path.
    path = request.turn_directory / "sandboxed-bash"
    path.write_bytes(os.fsencode(script))
    path.chmod(0o755)
    return path
