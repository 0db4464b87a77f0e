"""Probes that check whether an agent program's own sandbox can start on this machine."""

import subprocess
import sys
from collections.abc import Mapping, Sequence

from watchbill.backends.executables import find_program
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

DISABLE_SANDBOX_REMEDIATION = (
    "or choose `sandbox: off` in watchbill.yaml, which leaves agents and checks unconfined"
)
SANDBOX_REMEDIATION = (
    f"run `sudo apt install bubblewrap socat` (or the same with dnf), {DISABLE_SANDBOX_REMEDIATION}"
)

_BUBBLEWRAP_ARGV = ("bwrap", "--unshare-user", "--unshare-net", "--ro-bind", "/", "/")


def require_sandbox(
    backend: str,
    env: Mapping[str, str],
    *,
    required_programs: Sequence[str],
    runner: Sequence[str] = _BUBBLEWRAP_ARGV,
) -> None:
    """Raise `RequestError`, naming `backend`, if any of `required_programs` is missing from the PATH of
    `env`, or `runner` cannot run a command.

    An agent program starts even if its sandbox is broken, and then every command fails.
    """
    if sys.platform != "linux":  # On macOS no sandbox has a dependency to install.
        return
    if missing_programs := [program for program in required_programs if not find_program(program, env)]:
        raise RequestError(
            FailureCode.SANDBOX_MISSING,
            f"backend {backend} needs {' and '.join(missing_programs)} for its sandbox; "
            f"{SANDBOX_REMEDIATION}",
        )
    # A relative path, which resolves only in a turn's directory.
    if not find_program(runner[0], env):
        return
    probe_result = subprocess.run(
        [*runner, "/bin/sh", "-c", ":"], env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    require_probe_success(f"the sandbox of backend {backend}", probe_result)


def require_probe_success(description: str, probe_result: subprocess.CompletedProcess[bytes]) -> None:
    if probe_result.returncode != 0:
        raise RequestError(
            FailureCode.SANDBOX_MISSING,
            f"{description} cannot start ({probe_result.stderr.decode(errors='replace').strip()}); "
            f"let bwrap create user namespaces on this machine, {DISABLE_SANDBOX_REMEDIATION}",
        )
