"""A per-machine readers-writer lock for checks that may listen on a fixed port.

A ticket holds the lock from its first check to its last. The lock is shared unless a run's checks are known
or suspected to use a fixed port, in which case that run's tickets acquire it exclusively.
"""

from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.turn import Turn

_MAX_PORT_RETRIES = 6


def acquire_lock(run_context: RunContext, turn: Turn) -> None:
    """Record the check `turn`, whose ticket holds the lock, and mark the holders' turns if they overlap."""
    previous_check = run_context.check_turns.get(turn.ticket)
    turn.is_exclusive = previous_check.is_exclusive if previous_check else run_context.run.has_serial_checks
    turn.has_overlapped = bool(previous_check and previous_check.has_overlapped)
    run_context.check_turns[turn.ticket] = turn
    holders = _list_holders(run_context.engine_state, turn.runs_on or "")
    for holder in holders if len(holders) > 1 else ():
        if not holder.has_overlapped:
            holder.has_overlapped = True
            run_context.changes.turns[holder] = None


def is_inconclusive(run_context: RunContext, ticket: Ticket, turn: Turn, *, has_port_conflict: bool) -> bool:
    """Return whether another turn may have determined the result of the check `turn` of `ticket` by using the
    check's port.

    `has_port_conflict` is whether the check reported that a port was in use.
    """
    if turn.has_overlapped:
        return has_port_conflict or (run_context.run.has_serial_checks and turn.reason is not None)
    # An agent that runs the tests itself acquires no lock, so the check waits for that agent's turn.
    has_other_turns = any(loaded_run.turns for loaded_run in run_context.engine_state.runs.values())
    is_port_taken = has_port_conflict and turn.reason is not None and has_other_turns
    return is_port_taken and ticket.retries.port_conflicts < _MAX_PORT_RETRIES


def serialize_checks(run_context: RunContext) -> None:
    if not run_context.run.has_serial_checks:
        run_context.run.has_serial_checks = True
        for resource in run_context.ready_queue.list_blocking_resources():
            if resource and resource[0] == "checks":
                run_context.engine_state.resources.add_waiter(resource, run_context.run.id, is_exclusive=True)
        run_context.save_run()


def _list_holders(engine_state: EngineState, label: str) -> list[Turn]:
    holders = engine_state.resources.list_holders(("checks", label))
    return [engine_state.runs[run_id].check_turns[seq] for run_id, seq in holders if seq is not None]
