"""Idle timeouts, runtime limits and deadlines of running turns.

A timer only requests a progress sample. The decision uses the sample, whose clocks stop while the machine is
suspended, so a timer that fires late or early never causes a stall.
"""

from math import inf

from watchbill.core.model.change_set import KillTurn, TurnWentIdle
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import Session
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.turn import KillReason, Turn, TurnProgress
from watchbill.core.pipeline import check_plan
from watchbill.graphs.plan import Limits

_MIN_TIMER_SECONDS = 0.01
_INITIAL_PROGRESS = TurnProgress()


def arm_timer(run_context: RunContext, ticket: Ticket, turn: Turn) -> None:
    """Set the timer of `ticket` to the earliest time at which `turn` could reach its idle warning, idle
    timeout or runtime limit.
    """
    limits, progress = _get_limits(run_context, ticket, turn), turn.progress or _INITIAL_PROGRESS
    delay_seconds = (
        inf
        if turn.kind == "chore"
        else min(limits.max_runtime or inf, _get_remaining_seconds(ticket, turn)) - progress.runtime_seconds
    )
    if (limit := _get_idle_timeout(limits, turn, progress)) < inf:
        idle_threshold = limit / 2 if progress.idle_seconds < limit / 2 else limit
        # A tool call may open or close at any moment, and the other limit then applies.
        delay_seconds = min(
            delay_seconds,
            idle_threshold - progress.idle_seconds,
            min(limits.idle_timeout or inf, limits.tool_timeout or inf) / 2,
        )
    run_context.set_timer(
        ticket,
        run_context.changes.now + max(delay_seconds, _MIN_TIMER_SECONDS) if delay_seconds < inf else None,
    )


def enforce_timeouts(run_context: RunContext, turn: Turn, progress: TurnProgress) -> None:
    if turn.kill_reason:
        return
    ticket = run_context.tickets[turn.ticket]
    limits = _get_limits(run_context, ticket, turn)
    limit = _get_idle_timeout(limits, turn, progress)
    turn.progress = progress
    run_context.changes.turns[turn] = None
    if progress.runtime_seconds >= _get_remaining_seconds(ticket, turn):
        interrupt_turn(
            run_context, turn, KillReason.DEADLINE, "its deadline passed", run_context.budget.drain_grace
        )
    elif progress.idle_seconds >= limit:
        tool_call_suffix = " during a tool call" if progress.is_in_tool_call else ""
        kill_stalled_turn(
            run_context, turn, KillReason.IDLE_TIMEOUT, f"no progress for {limit:g}s{tool_call_suffix}"
        )
    elif progress.runtime_seconds >= (limits.max_runtime or inf):
        kill_stalled_turn(
            run_context, turn, KillReason.RUNTIME_EXCEEDED, f"still running after {limits.max_runtime:g}s"
        )
    else:
        arm_timer(run_context, ticket, turn)
        if turn.session:
            _set_idle_warning(
                run_context,
                ticket,
                turn,
                run_context.sessions[turn.session],
                progress.idle_seconds >= limit / 2,
            )


def kill_stalled_turn(run_context: RunContext, turn: Turn, kill_reason: KillReason, message: str) -> None:
    interrupt_turn(run_context, turn, kill_reason, message)
    if turn.session:
        run_context.transition_session(run_context.sessions[turn.session], "stall")


def interrupt_turn(
    run_context: RunContext,
    turn: Turn,
    kill_reason: KillReason,
    message: str,
    grace_seconds: float | None = None,
) -> None:
    """Record `kill_reason` and `message`, and request that `turn` be killed with `grace_seconds` to exit.

    The first reason takes precedence. An internal step is short and is never killed.
    """
    if turn.kill_reason or turn.kind == "chore":
        return
    ticket = run_context.tickets[turn.ticket]
    turn.kill_reason = ticket.reason = Reason(kill_reason, message)
    run_context.set_timer(ticket, None)
    run_context.save_ticket(ticket, "interrupt", turn.kill_reason)
    run_context.changes.turns[turn] = None
    run_context.changes.effects.append(KillTurn(turn, grace_seconds))


def _set_idle_warning(
    run_context: RunContext, ticket: Ticket, turn: Turn, session: Session, has_idle_warning: bool
) -> None:
    if session.has_idle_warning != has_idle_warning:
        session.has_idle_warning = has_idle_warning
        run_context.save_session(session, "quiet" if has_idle_warning else "busy")
    if has_idle_warning and not turn.has_idle_warning:
        turn.has_idle_warning = True
        run_context.changes.notifications.append(TurnWentIdle(ticket, turn))


def _get_limits(run_context: RunContext, ticket: Ticket, turn: Turn) -> Limits:
    owner = ticket if turn.check_index is None else check_plan.get_check_owner(run_context, turn)
    return run_context.get_task(owner).limits


def _get_remaining_seconds(ticket: Ticket, turn: Turn) -> float:
    """Return the running time that `ticket` had left before its deadline when `turn` started."""
    deadline = ticket.provenance.deadline_seconds if ticket.provenance and turn.kind == "agent" else None
    return inf if deadline is None else deadline - ticket.runtime_seconds


def _get_idle_timeout(limits: Limits, turn: Turn, progress: TurnProgress) -> float:
    if turn.kind in ("shell", "chore") or limits.idle_timeout is None:
        return inf
    return (limits.tool_timeout if progress.is_in_tool_call else None) or limits.idle_timeout
