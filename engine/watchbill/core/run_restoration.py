"""Recovery of a run in a ledger that was restored from a backup.

Any unfinished ticket may have run since the backup.
"""

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import SESSION
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import (
    FAILED,
    NEEDS_HUMAN,
    PENDING,
    RESTORED,
    TERMINAL_STATES,
    PipelineStep,
    Ticket,
)
from watchbill.core.model.usage_accounting import track_contribution
from watchbill.core.pipeline import control_flow, session_lifecycle, work_locations
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome

_TURN_LOST = Reason(RESTORED, "it was open when the ledger's backup was made")
_NOT_NEEDED = Reason(RESTORED, "the ticket that it verifies is uncertain, since the ledger was restored")


def mark_tickets_uncertain(run_context: RunContext) -> None:
    """Close the run's open turns, and mark as uncertain each ticket that could still run."""
    run = run_context.run
    if run.discard_state == "complete":  # No command can have retried its failed tickets, or resolve them.
        return
    for turn in run_context.turns.values():
        with track_contribution(run_context.changes, turn):
            turn.mark_lost(_TURN_LOST, run_context.changes.now)
        run_context.changes.turns[turn] = None
        run_context.engine_state.agent_slots.release_slot(run.id, turn.ticket)
    run_context.turns.clear()
    for session in run_context.sessions.values():
        if SESSION.can_fire(session, "end"):
            session.launched = True
            run_context.transition_session(session, "end")
    for ticket in run_context.tickets.values():
        if ticket.state is PENDING and ticket.step is PipelineStep.GATHER:  # Its members do the work.
            if (task := run_context.get_task(ticket)).loop and not task.for_each:
                control_flow.suspend_restored_loop(run_context, ticket, task.loop)
        elif not ticket.is_restored and (ticket.state not in TERMINAL_STATES or ticket.state is FAILED):
            _mark_ticket_uncertain(run_context, ticket)
    # Stashing would reset the branch and discard every commit merged since the backup.
    run.pending_stash = None
    run.is_restored = False
    run.cost_is_partial |= run.session_count > 0
    run_context.save_run("restore")


def _mark_ticket_uncertain(run_context: RunContext, ticket: Ticket) -> None:
    ticket.conversation.question = ticket.pending_cancellation = None
    if ticket.policy.result_target != "caller":
        run_context.transition_ticket(ticket, "cancel", _NOT_NEEDED)
        session_lifecycle.release_session(run_context, ticket)
        return
    if (
        ticket.merge
        and not ticket.merge.stash_name
        and work_locations.is_run_worktree_command(run_context, ticket)
    ):
        ticket.merge = None
    if ticket.step is PipelineStep.APPROVAL:
        apply_outcome(run_context, ticket, StepOutcome.RESET)
    cause = f" ({ticket.reason})" if ticket.state in (FAILED, NEEDS_HUMAN) else ""
    ticket.conversation.previous_turn_reason = Reason(
        RESTORED,
        f"the ledger is a backup in which its state was {ticket.state}{cause}, and it may have run since",
        Cause.RESTORE,
    )
    run_context.transition_ticket(ticket, "restore", ticket.conversation.previous_turn_reason)
