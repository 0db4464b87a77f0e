"""Wall-clock timers, which post an event when a committed deadline expires."""

import asyncio
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from math import inf

from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.asyncio import AsyncIOScheduler

from watchbill.core.model.events import TicketTimerFired
from watchbill.core.model.ticket import Ticket

_MAX_FLUSH_DELAY_SECONDS = 1.0
"""The maximum delay before ticket timers are passed to APScheduler, so that a short turn never schedules
one.
"""
_WALL_CLOCK_CHECK_SECONDS = 30
"""The wake-up interval. Timers use wall-clock time, but the event loop's clock stops during system
suspend.
"""


class Timers:
    def __init__(self, post_event: Callable[[TicketTimerFired], None]) -> None:
        self._post_event = post_event
        self._changed_tickets: dict[Ticket, None] = {}
        self._scheduled_keys: set[str] = set()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flush_at = inf
        self._scheduler = AsyncIOScheduler(
            timezone=UTC,
            # Runs each job synchronously, on the event loop.
            executors={"default": DebugExecutor()},
            # By default, a job that is a second late is dropped.
            job_defaults={"misfire_grace_time": None},
        )
        self._scheduler.start()
        self._scheduler.add_job(lambda: None, "interval", seconds=_WALL_CLOCK_CHECK_SECONDS, coalesce=True)

    def close(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
        self._scheduler.shutdown(wait=False)

    def set_timer(self, key: str, deadline: float | None, callback: Callable[[], None]) -> None:
        """Schedule `callback` at `deadline`, replacing any timer with `key`.

        If `deadline` is None, only cancel the existing timer.
        """
        if deadline is not None:
            self._scheduled_keys.add(key)
            # Rounded up, so that the timer never fires early, and clamped to the range of `datetime`.
            run_date = datetime.fromtimestamp(min(deadline + 1e-6, 2**35), UTC)
            self._scheduler.add_job(
                self._fire_timer, "date", (key, callback), id=key, run_date=run_date, replace_existing=True
            )
        elif key in self._scheduled_keys:
            self._scheduled_keys.remove(key)
            self._scheduler.remove_job(key)

    def sync_ticket_timers(self, tickets: Iterable[Ticket]) -> None:
        """Update the timer of each of `tickets` to match its deadline."""
        earliest_deadline = inf
        for ticket in tickets:
            if ticket.timer_deadline is not None:
                self._changed_tickets[ticket], earliest_deadline = (
                    None,
                    min(earliest_deadline, ticket.timer_deadline),
                )
            elif self._scheduled_keys and ticket.run + ticket.id in self._scheduled_keys:
                self._changed_tickets[ticket] = None
            else:
                self._changed_tickets.pop(ticket, None)
        if self._changed_tickets and (self._flush_timer is None or earliest_deadline < self._flush_at):
            if self._flush_timer:
                self._flush_timer.cancel()
            now = time.time()
            self._flush_at = min(earliest_deadline, now + _MAX_FLUSH_DELAY_SECONDS)
            self._flush_timer = asyncio.get_running_loop().call_later(
                self._flush_at - now, self._flush_changes
            )

    def _flush_changes(self) -> None:
        changed_tickets, self._changed_tickets, self._flush_timer = self._changed_tickets, {}, None
        for ticket in changed_tickets:
            event = TicketTimerFired(ticket.run, ticket.seq, ticket.revision)
            self.set_timer(ticket.run + ticket.id, ticket.timer_deadline, partial(self._post_event, event))

    def _fire_timer(self, key: str, callback: Callable[[], None]) -> None:
        self._scheduled_keys.discard(key)
        callback()
