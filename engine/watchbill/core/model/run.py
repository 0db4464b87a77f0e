"""The run record and its state machine.

A run is one execution of a plan, and is the scope of the budget, the concurrency limit and `stop`.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from watchbill.branch_names import BRANCH_NAMESPACES, format_run_branch
from watchbill.core.model.commit_state import RepositoryHooks
from watchbill.core.model.delivery import Delivery
from watchbill.core.model.mission import Mission
from watchbill.core.model.rework import HistoryUpdate
from watchbill.core.model.state_machine import Cause, Reason, StateMachine
from watchbill.errors import RequestError


class RunState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    BLOCKED = "blocked"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"


RUNNING, PAUSED, BLOCKED, DONE, FAILED, STOPPED = RunState

RUN = StateMachine(
    "run",
    RunState,
    {
        "pause": ((RUNNING, BLOCKED), PAUSED),
        "stop": ((RUNNING, PAUSED, BLOCKED), STOPPED),
        "resume": ((PAUSED, STOPPED), RUNNING),
        "block": ((RUNNING,), BLOCKED),
        "reopen": ((BLOCKED, FAILED), RUNNING),
        "converse": ((DONE,), RUNNING),
        "revise": ((BLOCKED, DONE, FAILED), RUNNING),
        "finish": ((RUNNING, PAUSED, BLOCKED), DONE),
        "fail": ((RUNNING, BLOCKED), FAILED),
        "discard": (tuple(RunState), STOPPED),
    },
)

ENDED = frozenset({DONE, FAILED, STOPPED})


@dataclass(frozen=True, slots=True)
class RunRepository:
    """The repository that contains a run's branch."""

    git_dir: str
    root: str
    prefix: str
    """The workspace's path relative to `root`."""
    base: str
    remote: str | None = None
    """The URL of the git remote through which commits are transferred to and from workers."""
    branch_namespace: str = BRANCH_NAMESPACES[0]
    drivers: tuple[tuple[str, str], ...] = ()
    """The config keys and commands of the repository's own filters and merge drivers at submission."""
    base_ref: str | None = None
    """The ref from which `base` was resolved, which is the default base of a pull request."""
    signing: tuple[tuple[str, str], ...] = ()
    """The config keys and values for signing commits at submission, or nothing if commits are not signed."""
    hooks: RepositoryHooks | None = None
    recent_messages: tuple[str, ...] = ()
    """The beginnings of the latest commit messages at `base`, as examples for agents."""


@dataclass(frozen=True, slots=True)
class PendingStash:
    """The uncommitted changes that an unsuccessful command left in the run's worktree."""

    name: str
    base_commit: str
    failure_count: int = 0
    """The number of consecutive failures to stash the changes.

    The stash is retried while the run is loaded.
    """
    last_error: str = ""

    @property
    def has_failed_repeatedly(self) -> bool:
        return self.failure_count >= 3


@dataclass(frozen=True, slots=True)
class AuthFailure:
    """A backend's rejection of the run's API key or login."""

    backend: str
    cause: str


@dataclass(slots=True, eq=False)
class Run:
    id: str
    key: str | None
    name: str
    generation: str
    created: float
    max_cost: float | None = None
    max_tokens: int | None = None
    kind: Literal["graph", "mission", "chat"] = "graph"
    """The run's kind. A chat is `done` whenever it has no open ticket, and only a chat accepts the `converse`
    event.
    """
    repository: RunRepository | None = None
    mission: Mission | None = None
    delivery: Delivery | None = None
    lead: str | None = None
    """The id of the root session."""
    ticket_count: int = 0
    """The number of tickets ever created in the run."""
    session_count: int = 0
    timer_deadline: float | None = None
    """The time of a mission's next progress check, reminder or question timeout."""
    is_set_up: bool = False
    """Whether `setup` has run in the run's worktree."""
    stale_worktrees: list[str] = field(default_factory=list)
    """The keys of worktrees in which `setup` has yet to run on the current manifests."""
    tip: str | None = None
    """The latest commit merged into the run's branch."""
    tip_tree: str | None = None
    """The git tree of `tip`, if it is known."""
    last_position: int = 0
    """The position of the latest candidate or command's commit. Positions order the commits of a branch."""
    waived_check_keys: list[str] = field(default_factory=list)
    """The `CheckState.lasting_key` of the checks that audits no longer run."""
    has_changes: bool | None = None
    """Whether the files at `tip` differ from the base. None if that is unknown."""
    branch_problem: str | None = None
    """The error from the branch verification that precedes `done`, if any."""
    has_serial_checks: bool = False
    needs_unconfined_setup: bool = False
    """Whether `setup` has failed in the sandbox on the base commit, where it can run without the sandbox."""
    has_model_turns: bool = False
    """Whether a backend other than `command` has run a turn, so that the worktrees may contain untrusted
    code.
    """
    is_restored: bool = False
    """Whether the run was restored from a backup.

    Its unfinished tickets become uncertain when an operator resumes it.
    """
    warnings: list[str] = field(default_factory=list)
    pending_stash: PendingStash | None = None
    alerts: list[str] = field(default_factory=list)
    """The alerts that have not been sent yet."""
    is_operator_notified: bool = False
    state: RunState = RUNNING
    reason: Reason | None = None
    quiesced_at: float | None = None
    """The time at which the run became quiescent: not running, with no open turn and, if ended, no remaining
    process.
    """
    cost: float | None = None
    tokens: int | None = None
    cost_is_partial: bool = False
    may_have_processes: bool = False
    """Whether the run has launched a process since its processes were last killed."""
    worker_ids: list[str] = field(default_factory=list)
    """The ids of the workers that have executed the run's turns."""
    is_killing_processes: bool = False
    """Whether the run's processes are being killed.

    No turn can start meanwhile, since it would be killed too.
    """
    auth_failures: dict[str, AuthFailure] = field(default_factory=dict)
    """The authentication failures, keyed by backend and model.

    No turn starts with such a pair until an operator resumes the run.
    """
    credentials_renewed_at: float = 0
    """The time at which an operator last cleared `auth_failures`."""
    revision: int = 0
    """The number of revisions that have been applied to the run."""
    pending_history_update: HistoryUpdate | None = None
    """The reverts that revisions have requested, and that no ticket has taken yet."""
    used_position: int = 0
    """The `last_position` when a command or function last started. It may have published those commits."""
    needs_squash: bool = False
    """Whether a revision or a repair may have added commits that are squashed before the run is done."""
    has_unverified_reverts: bool = False
    """Whether a revision has requested a revert after which the landed tasks' checks have not passed."""
    published_commits: list[str] = field(default_factory=list)
    """The commits of the run's branch that were pushed. They and their ancestors are never rewritten."""
    discard_state: Literal["pending", "complete"] | None = None
    """None unless an operator discarded the run. It is `pending` until its branches are deleted."""

    @property
    def is_discarded(self) -> bool:
        return self.discard_state is not None

    def require_not_discarded(self) -> None:
        """Raise RUN_DISCARDED if an operator discarded the run."""
        if self.discard_state:
            raise RequestError("RUN_DISCARDED", f"run {self.id} was discarded; start a new run")

    def require_verified_reverts(self) -> None:
        """Raise WRONG_STATE if the run's branch has replaced work, or a revert that no check has covered."""
        if self.has_unverified_reverts and self.state is not DONE:
            raise RequestError(
                "WRONG_STATE",
                f"run {self.id} reverts replaced or dropped work, and its checks have not passed on what is "
                f"left; see `watchbill inbox`, or run `watchbill resume {self.id}`",
            )

    @property
    def branch(self) -> str | None:
        return format_run_branch(self.id, self.repository.branch_namespace) if self.repository else None

    @property
    def is_paused_by_daily_cost(self) -> bool:
        return self.reason is not None and self.reason.cause is Cause.DAILY_COST

    @property
    def is_active(self) -> bool:
        """Whether an engine must load the run at startup.

        A blocked run is active, since the engine may have evidence or a function that unblocks it.
        """
        has_pending_effect = bool(self.alerts) or self.discard_state == "pending"
        is_waiting = self.state is BLOCKED or self.is_paused_by_daily_cost
        return self.quiesced_at is None or is_waiting or has_pending_effect
