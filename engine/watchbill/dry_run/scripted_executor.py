"""An executor whose turns run no process and end with a scripted result."""

from dataclasses import dataclass

from watchbill.core.model.events import ProgressSampled, StepResult, TurnEnded
from watchbill.core.model.outcome import Outcome, TurnResult
from watchbill.core.model.turn import TurnProgress
from watchbill.dry_run.virtual_clock import VirtualClock
from watchbill.execution.turn_spec import TurnSpec

LOST_RESULT = TurnResult(Outcome.LOST, "rehearsal", detail="scripted crash with no evidence of its result")
_ROUNDING_SECONDS = 1e-3
"""The margin added to a turn's age, so that a sample taken exactly at a timeout exceeds the timeout."""


@dataclass(frozen=True, slots=True)
class ScriptedWork:
    result: TurnResult | None
    """The turn's result, or None if the turn hangs until it is killed."""
    duration_seconds: float = 0
    exit_status: int | None = None
    step_result: StepResult | None = None


class ScriptedExecutor:
    """An executor that schedules each turn's events on `clock`."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._specs: dict[str, TurnSpec[ScriptedWork]] = {}

    def start_turn(self, spec: TurnSpec[ScriptedWork]) -> None:
        turn, work = spec.turn, spec.work
        if turn.id in self._specs:
            return
        self._specs[turn.id] = spec
        if work.result:
            report = TurnEnded(
                turn.run, turn.id, work.result, exit_status=work.exit_status, step_result=work.step_result
            )
            self._clock.schedule_event(report, work.duration_seconds)

    adopt_turn = start_turn

    def kill_turn(self, turn_id: str, grace_seconds: float | None) -> None:
        if spec := self._specs.get(turn_id):
            self._clock.schedule_event(TurnEnded(spec.turn.run, turn_id, LOST_RESULT))

    def sample_progress(self, turn_id: str) -> None:
        if spec := self._specs.get(turn_id):
            age_seconds = self._clock.now - spec.turn.started_at + _ROUNDING_SECONDS
            progress = TurnProgress(
                runtime_seconds=age_seconds, idle_seconds=0 if spec.work.result else age_seconds
            )
            self._clock.schedule_event(ProgressSampled(spec.turn.run, turn_id, progress))
