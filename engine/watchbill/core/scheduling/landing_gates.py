"""The conditions under which the merge queue or an audit withholds a ticket's step from the dispatcher."""

from collections.abc import Callable

from watchbill.core.model.ready_queue import BlockingResource
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import QUEUE_STEPS, PipelineStep, Ticket
from watchbill.core.pipeline import audit, merge_queue
from watchbill.core.pipeline.audit import BranchStatus
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome

GATE_KINDS = ("merge queue", "audit")
BlockTicket = Callable[[RunContext, Ticket, BlockingResource, Reason], None]

DIRECTORY_BUSY = Reason("DIRECTORY_BUSY", "another ticket is changing the directory that it needs")
_AWAITS_AUDIT = Reason("EARLIER_CHECKS", "waits until the checks of the landed tasks pass on the branch")
_BRANCH_BROKEN = Reason(
    audit.EARLIER_CHECK_FAILED, "it did not start, since a landed task's check fails on the run's branch"
)


def withhold_step(
    run_context: RunContext, ticket: Ticket, step: PipelineStep, block_ticket: BlockTicket
) -> bool:
    """Return whether `step` of `ticket`, which holds the locks for it, must not start now.

    The ticket is then waiting in a merge queue, has been passed to `block_ticket`, or has been given
    another step or state.
    """
    if step in audit.GATED_STEPS:
        return audit.is_gated(run_context, ticket) and _withhold_command(run_context, ticket, block_ticket)
    if step not in QUEUE_STEPS:
        return False
    if ticket.policy.is_audit:
        return step is PipelineStep.LAND and audit.continue_audit(run_context, ticket)
    if ticket.merge and ticket.merge.entry:
        return merge_queue.park_member(run_context, ticket, step)
    # A ticket that version 0.1.0 left in mid-merge may hold locks that the queue's members need.
    run_context.release_check_lock(ticket)
    if ticket.locked_directory:
        run_context.release_lock(ticket)
    if merge_queue.can_join_queue(run_context, ticket.target_lock_key):
        merge_queue.join_queue(run_context, ticket)
    else:
        block_ticket(run_context, ticket, ("merge queue", ticket.target_lock_key), DIRECTORY_BUSY)
    return True


def is_gate_open(run_context: RunContext, gate: BlockingResource) -> bool:
    """Return whether a ticket that `withhold_step` blocked on `gate` should be dispatched again."""
    kind, name = gate
    if kind == "merge queue":
        return merge_queue.can_join_queue(run_context, name)
    return audit.get_branch_status(run_context) not in (BranchStatus.AUDITING, BranchStatus.REPAIRING)


def update_gates(run_context: RunContext) -> None:
    """Update the merge queues and the audit of `run_context` after a batch of events."""
    if run_context.run.repository:
        merge_queue.update_members(run_context)
        audit.update_audit(run_context)


def _withhold_command(run_context: RunContext, ticket: Ticket, block_ticket: BlockTicket) -> bool:
    """Return whether the command `ticket` cannot start on the run's branch as it stands.

    The command keeps the lock on the run's worktree during the audit, so that nothing lands in between.
    """
    status = audit.get_branch_status(run_context)
    if status is BranchStatus.VERIFIED or (
        status is BranchStatus.BROKEN and run_context.get_task(ticket).always
    ):
        return False
    if status is BranchStatus.BROKEN:
        run_context.transition_ticket(ticket, "start")
        apply_outcome(run_context, ticket, StepOutcome.FAIL, _BRANCH_BROKEN)
        return True
    if status is BranchStatus.UNVERIFIED:
        audit.start_audit(run_context)
    elif status is BranchStatus.REPAIRING:
        run_context.release_lock(ticket)
    run_context.save_ticket(ticket)
    block_ticket(run_context, ticket, ("audit", ""), _AWAITS_AUDIT)
    return True
