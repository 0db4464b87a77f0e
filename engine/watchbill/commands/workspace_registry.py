"""The workspaces that are registered for lead mode, and worktrees for the sessions that it creates."""

from dataclasses import dataclass, replace
from pathlib import Path

from watchbill.commands.setup_planning import apply_workspace_settings, resolve_provisioning
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.ticket import SessionWorktree, WorkLocation
from watchbill.errors import RequestError
from watchbill.execution import worktree_paths
from watchbill.execution.environment_store import EnvironmentStore
from watchbill.execution.tool_results import Reply
from watchbill.git import repository, worktree_operations
from watchbill.graphs.plan import Plan
from watchbill.home import Home
from watchbill.ledger.database import Ledger
from watchbill.ledger.reader import LedgerReader
from watchbill.provisioning import preparation
from watchbill.runtime.registry import LocalContext, Query, register_handler


@dataclass(frozen=True, slots=True)
class Workspace:
    path: str
    title: str | None = None


class ListWorkspaces(Query[list[Workspace]], frozen=True):
    """A query for the registered workspaces."""


@register_handler(ListWorkspaces)
def list_workspaces(context: LocalContext, request: ListWorkspaces) -> list[Workspace]:
    return context.records.list_readable_records(Workspace)


def validate_workspace(home: Home, path: Path, title: str | None, *, create: bool) -> Workspace:
    path = path.resolve()
    if any(
        reserved_path.is_relative_to(path) or path.is_relative_to(reserved_path)
        for reserved_path in (home.path, home.build_root)
    ):
        raise RequestError(
            "HOME_IN_WORKSPACE",
            f"agents in {path} could rewrite the ledger in {home.path}; choose another directory",
        )
    try:
        if create:
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError("NO_WORKSPACE", f"{error}; choose another directory") from None
    if not path.is_dir():
        raise RequestError(
            "NO_WORKSPACE", f"there is no directory {path}; correct the path, or set the `create` option"
        )
    return Workspace(str(path), title)


def register_workspace(engine_state: EngineState, ledger: Ledger, workspace: Workspace) -> Workspace:
    with ledger.open_snapshot() as records:
        existing_workspace = records.get_shared_records(Workspace, workspace.path).get(workspace.path)
    title = workspace.title or (existing_workspace and existing_workspace.title) or Path(workspace.path).name
    engine_state.changes.shared[Workspace, workspace.path] = workspace = replace(workspace, title=title)
    return workspace


def find_workspace(records: LedgerReader, name: str) -> Workspace:
    """Return the workspace registered in `records` whose path or title is `name`.

    Raise NO_WORKSPACE unless exactly one workspace matches.
    """
    workspaces = records.list_readable_records(Workspace)
    matches = [
        workspace
        for workspace in workspaces
        if name == workspace.title or Path(name).resolve() == Path(workspace.path)
    ]
    if len(matches) != 1:
        path_list = ", ".join(workspace.path for workspace in matches or workspaces) or "none"
        raise RequestError(
            "NO_WORKSPACE",
            f"{name!r} does not match exactly one registered workspace ({path_list}); "
            f"pass the workspace's path, or register the directory",
        )
    return matches[0]


def create_session_worktree(
    home: Home, run_id: str, plan: Plan, name: str, directory: str
) -> tuple[WorkLocation, Reply]:
    """Return the work location of a new session of `run_id` in `directory`, and a description of its
    isolation.

    Outside a git repository the session shares `directory`. Inside one, the worktree `name` is created in
    `home` and provisioned according to `plan`, or NO_WORKTREE is raised.
    """
    repository_or_error = repository.find_repository(Path(directory))
    if isinstance(repository_or_error, str):
        if repository.is_in_repository(Path(directory)):
            raise RequestError(
                "NO_WORKTREE",
                f"no worktree can be created: {repository_or_error}; "
                f"fix the error, or pass `isolation: none` to work in place",
            )
        return WorkLocation(directory), {"mode": "unavailable", "reason": repository_or_error}
    checkout = repository.prepare_checkout(repository_or_error, None, allow_dirty=True)
    plan, _ = resolve_provisioning(apply_workspace_settings(plan, Path(directory)), checkout)
    worktree = SessionWorktree(name, checkout, plan.setup, plan.infers_setup, plan.copy or ())
    spec = worktree_paths.get_session_worktree(home, run_id, worktree)
    worktree_operations.create_worktree(spec.worktree, checkout.base)
    preparation.provision_worktree(spec, EnvironmentStore(home).load_shell(run_id))
    isolation = {
        "mode": "worktree",
        "path": str(spec.worktree.path),
        "branch": spec.worktree.branch,
        "base": checkout.base,
    }
    return WorkLocation(str(spec.workspace), session_worktree=worktree), isolation
