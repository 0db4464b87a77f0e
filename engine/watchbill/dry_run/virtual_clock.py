"""A manually advanced clock, for running the core without real delays."""

import heapq
import itertools
from collections.abc import Iterator

from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.events import BackendPauseExpired, Event, RunTimerFired, TicketTimerFired


class VirtualClock:
    """A clock that delivers scheduled events and the timers in the engine's state."""

    def __init__(self, now: float) -> None:
        self.now = now
        self._scheduled: list[tuple[float, int, Event]] = []
        self._sequence = itertools.count()

    def schedule_event(self, event: Event, delay_seconds: float = 0) -> None:
        heapq.heappush(self._scheduled, (self.now + delay_seconds, next(self._sequence), event))

    def find_next_event_time(self, engine_state: EngineState) -> float | None:
        """Return the time at which the next timer in `engine_state` or scheduled event is due, or None if
        there is neither.
        """
        due_times = [due_time for due_time, _ in _list_timers(engine_state)]
        if self._scheduled:
            due_times.append(self._scheduled[0][0])
        return min(due_times, default=None)

    def pop_due_events(self, engine_state: EngineState) -> list[Event]:
        """Return the events that are due by `now`. A timer is returned until the core has handled it."""
        events = [event for due_time, event in _list_timers(engine_state) if due_time <= self.now]
        while self._scheduled and self._scheduled[0][0] <= self.now:
            events.append(heapq.heappop(self._scheduled)[2])
        return events


def _list_timers(engine_state: EngineState) -> Iterator[tuple[float, Event]]:
    for run_context in engine_state.runs.values():
        for ticket in (run_context.tickets[seq] for seq in sorted(run_context.seqs_with_timers)):
            if ticket.timer_deadline is not None:
                yield ticket.timer_deadline, TicketTimerFired(ticket.run, ticket.seq, ticket.revision)
    for run_id, run_context in engine_state.runs.items():
        if run_context.run.timer_deadline is not None:
            yield run_context.run.timer_deadline, RunTimerFired(run_id)
    for pause in engine_state.resources.pauses.values():
        yield pause.until, BackendPauseExpired(pause.key, pause.until)
