"""The interface between the engine and the executors of turns."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from watchbill.core.model.change_set import AdoptTurn, InspectTurn, KillTurn, LaunchTurn, TurnEffect
from watchbill.core.model.turn import Turn
from watchbill.execution.turn_spec import TurnSpec

WorkT = TypeVar("WorkT")


class Executor(Protocol[WorkT]):
    """An executor of one kind of turn, which posts each turn's events, the last of which is `TurnEnded`.

    No method blocks. Effects are repeated after the engine's state is reloaded, so a turn that is already
    running is never started again, and an unknown `turn_id` is ignored.
    """

    def start_turn(self, spec: TurnSpec[WorkT]) -> None:
        """Start the turn in `spec`, which has just been committed."""

    def adopt_turn(self, spec: TurnSpec[WorkT]) -> None:
        """Resume monitoring the previously committed turn in `spec`. Only idempotent work may start again."""

    def kill_turn(self, turn_id: str, grace_seconds: float | None) -> None:
        """Terminate the turn `turn_id`, and force-kill it after `grace_seconds` (the executor's default if
        None).
        """

    def sample_progress(self, turn_id: str) -> None:
        """Post `ProgressSampled` with the current progress of the turn `turn_id`."""


def dispatch_turn_effect(
    effect: TurnEffect, executor: Executor[WorkT], build_spec: Callable[[Turn], TurnSpec[WorkT]]
) -> None:
    """Call the method of `executor` that performs `effect`, using `build_spec` to build the `TurnSpec` of a
    turn to launch or adopt.
    """
    match effect:
        case _ if effect.turn.outcome:
            pass  # The turn ended later in the same batch.
        case LaunchTurn(turn):
            executor.start_turn(build_spec(turn))
        case AdoptTurn(turn):
            executor.adopt_turn(build_spec(turn))
        case KillTurn(turn, grace_seconds):
            executor.kill_turn(turn.id, grace_seconds)
        case InspectTurn(turn):
            executor.sample_progress(turn.id)
