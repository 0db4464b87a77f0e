"""Resolution of a backend's executable, using the same lookup as the turn's shell."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from watchbill.catalog.settings import DEFAULT_EXECUTABLES
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec

_EXEC_FAILURE_STATUSES = frozenset({126, 127})
"""The exit statuses of `sh` for a program that is not executable or not found."""


def get_backend_command(spec: BackendSpec) -> tuple[str, ...]:
    return spec.command or (DEFAULT_EXECUTABLES[spec.type],)


def find_program(program: str, env: Mapping[str, str]) -> str | None:
    return shutil.which(program, path=env.get("PATH", os.defpath))


def resolve_command(argv: Sequence[str], env: Mapping[str, str]) -> tuple[str, ...]:
    """Return `argv` with its program resolved on the PATH of `env`, so that a worktree's PATH cannot shadow
    it.
    """
    program = None if os.sep in argv[0] else find_program(argv[0], env)
    return (program or argv[0], *argv[1:])


def build_env_prefix(variables: Mapping[str, str]) -> tuple[str, ...]:
    """Return the arguments that set `variables` for the command that follows them."""
    return ("/usr/bin/env", *(f"{name}={value}" for name, value in variables.items())) if variables else ()


def require_program(backend: str, program: str, env: Mapping[str, str], install_hint: str) -> None:
    """Raise `RequestError`, with `install_hint` in its message, if `program`, the executable of `backend`, is
    not found with `env`.

    A relative path is accepted: it is resolved from the turn's working directory, which may not exist yet.
    """
    if not is_relative_path(program) and not find_program(program, env):
        raise RequestError(
            FailureCode.PROGRAM_MISSING,
            f"backend {backend} needs {program}, which is missing or not executable; "
            f"{install_hint}, or set backends.{backend}.command in watchbill.yaml",
        )


def detect_missing_program(
    status: int | None, program: str, workspace: Path, env: Mapping[str, str]
) -> TurnResult | None:
    """Return a `PROGRAM_MISSING` result if `status` is 126 or 127 and `program` is not found with `env`,
    otherwise None.

    A relative `program` is resolved from `workspace`. `status` alone is insufficient: a script exits with the
    same status when a command inside it is not found.
    """
    program_path = str(workspace / program) if is_relative_path(program) else program
    if status not in _EXEC_FAILURE_STATUSES or find_program(program_path, env):
        return None
    detail = f"{program_path} is missing or not executable; install it, or correct the backend's command"
    return TurnResult(Outcome.FAILED, "exit status", FailureCode.PROGRAM_MISSING, detail)


def is_relative_path(program: str) -> bool:
    return os.sep in program and not os.path.isabs(program)
