"""The arguments of the operations that amend and discard a run."""

from watchbill.core.model.commit_state import RepositoryHooks
from watchbill.graphs.plan import Plan
from watchbill.graphs.pydantic_adapter import MsgspecField
from watchbill.runtime.requests import Env, OnId, Publish


class Amend(OnId):
    """Replaces the plan and the generation that the run pins. A repeated request changes nothing."""

    plan: MsgspecField[Plan]
    catalog: Publish
    env: Env
    """The run's environment from now on, if it has none or `refresh_env` is set."""
    refresh_env: bool = False
    repeat: tuple[str, ...] = ()
    """The ids of the commands and functions that may run a second time."""
    keep_work: bool = False
    """Whether work is kept although its agent or model changed."""
    hooks: MsgspecField[RepositoryHooks] | None = None
    """The snapshot of the repository's hooks, if `plan` enables them."""
    digest: str | None = None
    """The digest of the preview. The request is rejected if it would now have a different effect."""
    base_revision: int | None = None
    """The run's revision when `plan` was compiled. A change is rejected if the run has been revised since."""


class Discard(OnId):
    """Stops the run and deletes its branches and worktrees without a confirmation."""
