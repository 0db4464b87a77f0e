"""The state machine that executes a table of `Row`s with the `transitions` library. No other code assigns a
ticket's step.

For an outcome, the first row whose source is the ticket's step and whose conditions hold is taken: the row's
counter is incremented, its callback runs, the step changes, and then its action runs. An outcome that no row
matches raises `MachineError`.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Final, Literal

from transitions import MachineError

from watchbill.core.model.state_machine import build_machine
from watchbill.core.model.ticket import PipelineStep, Ticket
from watchbill.core.pipeline import steps
from watchbill.core.pipeline.step_event import StepEvent, StepOutcome

START: Final = "start"
"""The position of a ticket before its first step, at which `Ticket.step` is None."""
SAME: Final = "same"
NEXT: Final = "next"
"""The next step of the ticket's pipeline that is not skipped."""
END: Final = "end"
"""The target that matches only if the pipeline has no next step. The ticket keeps its last step."""

Position = PipelineStep | Literal["start"]
Condition = Callable[[StepEvent], bool]
Callback = Callable[[StepEvent], None]

# WORK is first since `transitions` tests the candidates for NEXT in order, and most pipelines are only that.
_NEXT_CANDIDATES = sorted(PipelineStep, key=lambda step: step is not PipelineStep.WORK)
_MAX_DRAWN_SOURCES = 4
_RECOVERY_ONLY_STEPS = (PipelineStep.CHECKOUT, PipelineStep.TIDY)


@dataclass(frozen=True, slots=True)
class RetryCounter:
    """A limit on how many times a row may be taken.

    The next row in the table handles the exhausted counter.
    """

    is_below_limit: Condition
    increment: Callback


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One transition: `outcome` at any of `sources` leads to `target`."""

    sources: tuple[Position, ...]
    outcome: StepOutcome
    target: Position | Literal["same", "next", "end"]
    action: Callback | StepOutcome | None = None
    """The callback that changes the ticket's state after the step has changed, or an outcome to apply at the
    new step.
    """
    _: KW_ONLY
    condition: Condition | None = None
    counter: RetryCounter | None = None
    callback: Callback | None = None


class _Cursor:
    """The `transitions` model: one ticket's position, for the duration of one outcome."""

    __slots__ = ("event", "next_step", "ticket")

    def __init__(self, ticket: Ticket, event: StepEvent | None) -> None:
        self.ticket, self.event = ticket, event
        self.next_step: str | None = None
        """Computed on first use, and END if there is none."""

    @property
    def state(self) -> Position:
        return self.ticket.pipeline.step or START

    @state.setter
    def state(self, position: Position) -> None:
        pipeline = self.ticket.pipeline
        pipeline.step, pipeline.check_index = position if isinstance(position, PipelineStep) else None, 0


class StepMachine:
    """The `transitions` machine for `rows`, shared by all tickets."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._machine = build_machine([START, *PipelineStep])
        for row in rows:
            self._add_row(row)

    def fire_outcome(self, outcome: StepOutcome, ticket: Ticket, event: StepEvent | None) -> None:
        """Execute the first row that matches `outcome` at the step of `ticket`, or raise `MachineError`.

        `event` may be None only for a row that calls no function.
        """
        cursor = _Cursor(ticket, event)
        if not self._machine.events[outcome].trigger(cursor, cursor):
            raise MachineError(f"no row matches outcome `{outcome}` at step `{cursor.state}` of {ticket.id}")

    def render_diagram(self) -> str:
        """Return a Mermaid diagram of the declared order of steps and of every row that leaves that order."""
        ordered_steps = [START, *(step for step in PipelineStep if step not in _RECOVERY_ONLY_STEPS)]
        labels: dict[tuple[str, str], list[str]] = {
            edge: [NEXT] for edge in pairwise([*ordered_steps, "[*]"])
        }
        for row in self.rows:
            if row.target not in (SAME, NEXT, END):
                sources = row.sources if len(row.sources) <= _MAX_DRAWN_SOURCES else ("several steps",)
                for source in sources:
                    labels.setdefault((source, row.target), []).append(row.outcome)
        lines = ["stateDiagram-v2", f"    [*] --> {START}"]
        for edge, outcomes in labels.items():
            source, target = (name.replace(" ", "_") for name in edge)
            if source != target:
                lines.append(f"    {source} --> {target}: {', '.join(dict.fromkeys(outcomes))}")
        return "\n".join(lines)

    def _add_row(self, row: Row) -> None:
        counter = row.counter
        conditions = _bind_functions(row.condition, counter.is_below_limit if counter else None)
        before = _bind_functions(counter.increment if counter else None, row.callback)
        action = (
            partial(self._fire_chained_outcome, row.action)
            if isinstance(row.action, StepOutcome)
            else row.action
        )
        for target in _NEXT_CANDIDATES if row.target == NEXT else (row.target,):
            guard = [partial(_is_next_step, target)] if row.target in (NEXT, END) else []
            self._machine.add_transition(
                row.outcome,
                list(row.sources),
                None if target in (SAME, END) else target,
                conditions=[*guard, *conditions],
                before=before,
                after=_bind_functions(action),
            )

    def _fire_chained_outcome(self, outcome: StepOutcome, event: StepEvent) -> None:
        self.fire_outcome(outcome, event.ticket, event)


def _is_next_step(target: str, cursor: _Cursor) -> bool:
    if cursor.next_step is None:
        assert cursor.event
        cursor.next_step = steps.find_next_step(cursor.event.run_context, cursor.ticket) or END
    return cursor.next_step == target


def _bind_functions(*functions: Callable[[StepEvent], object] | None) -> list[Any]:
    """Adapt each of `functions` that is not None to the argument that `transitions` passes."""
    return [partial(_call_with_event, function) for function in functions if function]


def _call_with_event(function: Callable[[StepEvent], object], cursor: _Cursor) -> object:
    assert cursor.event
    return function(cursor.event)
