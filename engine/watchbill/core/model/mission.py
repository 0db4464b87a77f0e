"""The mission record, its goal, and the goal's state machine."""

from dataclasses import dataclass, field
from enum import StrEnum

from watchbill.core.model.state_machine import StateMachine


class GoalState(StrEnum):
    ACTIVE = "active"
    PAUSED = "paused"
    BLOCKED = "blocked"
    COMPLETE = "complete"


ACTIVE, PAUSED, BLOCKED, COMPLETE = GoalState

GOAL = StateMachine(
    "goal",
    GoalState,
    {
        "pause": ((ACTIVE,), PAUSED),
        "block": ((ACTIVE, PAUSED), BLOCKED),
        "resume": ((PAUSED, BLOCKED), ACTIVE),
        "complete": ((ACTIVE,), COMPLETE),
        "reopen": ((COMPLETE,), ACTIVE),
    },
)


@dataclass(slots=True)
class Goal:
    id: str
    objective: str
    constraints: tuple[str, ...] = ()
    milestones: tuple[str, ...] = ()
    out_of_scope: tuple[str, ...] = ()
    state: GoalState = ACTIVE
    revision: int = 1
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class OpenQuestion:
    text: str
    assumption: str
    asked_at: float


@dataclass(slots=True)
class ProgressCheckpoint:
    """An agent's progress at the last progress check."""

    turn: str
    step_count: int = 0
    missed_check_count: int = 0


@dataclass(slots=True)
class Mission:
    max_rounds: int
    wake_interval_seconds: float | None = None
    """The value of `--wake`. It applies until the project's `wake` setting changes."""
    goal: Goal | None = None
    goal_was_read: bool = False
    rounds: int = 0
    idle_rounds: int = 0
    has_progress: bool = False
    """Whether anything has changed since the last round began."""
    question_count: int = 0
    """The number of questions and reminders ever created, used to generate their ids."""
    questions: dict[str, OpenQuestion] = field(default_factory=dict)
    assumptions: dict[str, str] = field(default_factory=dict)
    """The assumptions of the most recent unanswered questions, keyed by question text."""
    reminders: dict[str, tuple[float, str]] = field(default_factory=dict)
    last_progress_check_at: float | None = None
    """The time of the last progress check, or None while no agent other than the lead has an open turn."""
    progress_checkpoints: dict[int, ProgressCheckpoint] = field(default_factory=dict)
