"""Paths that backends derive from a turn's request and environment."""

from collections.abc import Mapping
from pathlib import Path

from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.home import Home


def resolve_paths(env: Mapping[str, str], *templates: str) -> list[Path]:
    """Return the paths for `templates` such as `HOME/.cache`, omitting those whose variable is unset in
    `env`.
    """
    variables = {**env, "HOME": env.get("HOME") or str(Path.home())}
    parts = (template.partition("/") for template in templates)
    return [Path(variables[variable], suffix) for variable, _, suffix in parts if variables.get(variable)]


def get_session_directory(request: TurnRequest) -> Path:
    """Return the directory for data that persists between turns of the session of `request`, without creating
    it.
    """
    return request.turn_directory.parent / "sessions" / request.handle


def create_temporary_directory(request: TurnRequest) -> Path:
    """Create and return the temporary directory of a sandboxed shell in the session of `request`.

    The system temporary directory is not used, since it may contain the home, the repository or other
    workspaces.
    """
    directory = Home(request.secrets.parent).get_build_path(get_session_directory(request)).resolve() / "tmp"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def create_write_root(request: TurnRequest) -> Path | None:
    """Create the directory that the agent of `request` may modify, and return its real path.

    Return None for a read-only agent. A sandbox can mount only a directory that exists.
    """
    if not request.role_config.can_write:
        return None
    workspace = request.workspace.resolve()
    root = (workspace / (request.role_config.write_scope or "")).resolve()
    if not root.is_relative_to(workspace):
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"the writeScope {request.role_config.write_scope} resolves outside the workspace, to {root}; "
            "replace the symlink with a directory",
        )
    root.mkdir(parents=True, exist_ok=True)
    return root
