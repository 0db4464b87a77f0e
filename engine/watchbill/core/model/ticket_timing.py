"""Measuring the time for which a ticket is in progress."""

from watchbill.core.model.ticket import ACTIVE, FAILED, PENDING, WAITING, Ticket

_TIMED_STATES = frozenset({*ACTIVE, WAITING})
_RESOLUTION_SECONDS = 0.01
"""The shortest interval that is added, so that the record of a trivial task does not grow."""


def update_active_time(ticket: Ticket, now: float) -> None:
    """Start or stop the clock of `ticket`, which made a transition at `now`.

    The clock runs while the ticket is active or waits for another agent, but not while it waits for a
    dependency, a slot, a back-off or an operator. It is reset if the ticket can only start over.
    """
    state = ticket.state
    if state in _TIMED_STATES and not (state is WAITING and ticket.needs_operator):
        if ticket.active_since is None:
            ticket.active_since = now
    elif state is FAILED or state is PENDING:
        ticket.active_seconds, ticket.active_since = 0, None
    elif ticket.active_since is not None:
        if now - ticket.active_since >= _RESOLUTION_SECONDS:
            ticket.active_seconds = round(get_active_seconds(ticket, now), 2)
        ticket.active_since = None


def get_active_seconds(ticket: Ticket, now: float) -> float:
    """Return the total time for which `ticket` has been in progress at `now`."""
    return ticket.active_seconds + (0 if ticket.active_since is None else max(now - ticket.active_since, 0))
