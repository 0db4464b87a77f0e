"""The sandbox of dsh's shell.

dsh's own profiles hide no path, share the network and preserve root's capabilities. On any platform, dsh can
instead pass its bubblewrap arguments and the command to a custom runner. Watchbill's runner uses only the
command.
"""

import shlex
import sys
from pathlib import Path

from watchbill.backends.protocol import TurnRequest
from watchbill.backends.sandbox import build_sandbox_prefix
from watchbill.backends.shell_sandbox import build_shell_policy

RUNNER_FAILURE_SIGNATURES = ("bwrap: ", "sandbox-exec: ")
"""Output prefixes by which dsh distinguishes a sandbox startup failure from a command failure."""


def write_runner(request: TurnRequest) -> Path:
    policy = build_shell_policy(request, has_network="web" in request.role_config.tools)
    program, *options = build_sandbox_prefix(policy)
    if sys.platform == "linux":
        options = ["--new-session", "--die-with-parent", *options]
    unset_arguments = [argument for name in policy.withheld_variables for argument in ("-u", name)]
    command = shlex.join(["/usr/bin/env", *unset_arguments, program, *options])
    path = request.turn_directory / "dsh-sandbox.sh"
    script = f'until [ "$1" = -- ]; do shift; done; shift\nexec {command} "$@"\n'
    path.write_text(script, errors="surrogateescape")
    return path
