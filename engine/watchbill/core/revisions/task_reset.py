"""Applying one ticket's change. The ticket keeps its id, its turns and its journal."""

from collections.abc import Mapping

import msgspec

from watchbill.core.collaboration import message_delivery
from watchbill.core.model import graph_patch, suspended_results
from watchbill.core.model.retry_counters import RetryCounters
from watchbill.core.model.rework import PendingChange, Rework, TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import (
    ACTIVE,
    PENDING,
    TERMINAL_STATES,
    WAITING,
    OutputState,
    PipelineStep,
    Ticket,
    WorkLocation,
)
from watchbill.core.pipeline import (
    approvals,
    check_plan,
    landed_commits,
    session_lifecycle,
    steps,
    work_locations,
)
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome
from watchbill.core.revisions import branch_history, replaced_results, work_status
from watchbill.graphs.plan import Task

KEEP, REGATHER, RECHECK, RESUME, RERUN, ADD, REMOVE = TaskAction


def replace_edges(run_context: RunContext, new_tasks: Mapping[Ticket, Task]) -> None:
    """Give each ticket in `new_tasks` the dependencies of its new definition, and no other field of it."""
    changed_tasks = {
        ticket: msgspec.structs.replace(run_context.get_task(ticket), dependencies=task.dependencies)
        for ticket, task in new_tasks.items()
        if task.dependencies != run_context.get_task(ticket).dependencies
    }
    for ticket, task in changed_tasks.items():
        _store_task(run_context, ticket, task)
    graph_patch.reconnect_tickets(run_context, [*changed_tasks])


def replace_task(run_context: RunContext, ticket: Ticket, task: Task) -> None:
    """Make `task` the definition of `ticket`, which continues from its current step."""
    if task == run_context.get_task(ticket):
        return
    had_lasting_checks = bool(ticket.checks and ticket.checks.lasting_key)
    old_suite = check_plan.build_suite(run_context, ticket) if had_lasting_checks else ()
    _store_task(run_context, ticket, task)
    if ticket.step is None and not (ticket.merge or ticket.conversation.session_id):
        ticket.location = work_locations.choose_task_location(run_context, task, ticket.id)
    steps.compile_pipeline(ticket, task)
    if had_lasting_checks and check_plan.build_suite(run_context, ticket) != old_suite:
        landed_commits.unregister_lasting_checks(run_context, ticket)
        landed_commits.register_lasting_checks(run_context, ticket)


def _store_task(run_context: RunContext, ticket: Ticket, task: Task) -> None:
    """Store `task` for `ticket`, and journal the definition that it replaces."""
    replaced_results.record_replaced_task(run_context, ticket, task)
    if ticket.checks and task.checks != run_context.get_task(ticket).checks:
        ticket.checks.shared_indexes = ()
    run_context.tasks[ticket.seq] = run_context.changes.tasks[ticket] = task


def apply_pending_change(run_context: RunContext, ticket: Ticket) -> None:
    """Apply the pending change of `ticket`, which has no open turn or child, nor a member that has one.

    The caller must then call `release_unblocked_tickets`.
    """
    change, ticket.pending_change = ticket.pending_change, None
    assert change
    task = change.task or run_context.get_task(ticket)
    if change.action is KEEP:
        suspended_results.keep_result(run_context, ticket, change.reason.message)
    elif change.action is REGATHER:
        _regather_members(run_context, ticket, task, change)
    elif change.action in (RECHECK, RESUME):
        _continue_from_work(run_context, ticket, task, change)
    else:
        _restart_ticket(run_context, ticket, task, change)


def _rewind_ticket(run_context: RunContext, ticket: Ticket, reason: Reason) -> None:
    """Make `ticket` pending with `reason`, which releases its slot and locks."""
    if ticket.state in ACTIVE:
        run_context.transition_ticket(ticket, "requeue", reason)
    elif ticket.state is WAITING:
        run_context.transition_ticket(ticket, "wake", reason)
    run_context.transition_ticket(ticket, "rewind", reason)
    ticket.suspended_result = ticket.pending_cancellation = ticket.conversation.question = None


def _regather_members(run_context: RunContext, container: Ticket, task: Task, change: PendingChange) -> None:
    replace_task(run_context, container, task)
    # A loop whose result stays the same must not start another iteration.
    had_finished = work_status.is_done(container) or bool(
        container.rework and container.rework.skips_conditions
    )
    container.rework = Rework(REGATHER, skips_conditions=had_finished and not change.has_new_result)
    if change.has_new_result:
        approvals.invalidate_approvals(run_context, container)
    is_waiting = container.state is PENDING and container.step is PipelineStep.GATHER
    if change.has_new_inputs or container.suspended_result:
        container.pending_change = PendingChange(KEEP, change.reason, has_new_inputs=True)
    if container.suspended_result or not is_waiting:
        _rewind_ticket(run_context, container, change.reason)
        apply_outcome(run_context, container, StepOutcome.REGATHER)


def _continue_from_work(run_context: RunContext, ticket: Ticket, task: Task, change: PendingChange) -> None:
    """Return `ticket` to its first step with its work and its session, to be checked or continued."""
    old_task, conversation, earlier = run_context.get_task(ticket), ticket.conversation, ticket.rework
    was_done, is_recheck, output_state = (
        work_status.is_done(ticket),
        change.action is RECHECK,
        ticket.output_state,
    )
    rework = msgspec.structs.replace(earlier or Rework(change.action), action=change.action)
    if ticket.state in TERMINAL_STATES or ticket.suspended_result:
        rework.resumes_session = task.kind == "agent" and not ticket.retries.context_overflows
    rework.skips_conditions = (
        ticket.has_reached_work or ticket.has_adopted_stash or rework.skips_conditions
    ) and not change.has_new_inputs
    rework.repeats_prompt |= change.has_new_inputs or task != old_task
    rework.feedback = change.feedback or rework.feedback
    has_valid_review = is_recheck and (task.criteria, task.reviewer) == (old_task.criteria, old_task.reviewer)
    rework.skips_review = has_valid_review and (was_done or rework.skips_review)
    if was_done and ticket.merge:
        check_state = check_plan.get_check_state(ticket)
        check_state.commits = check_state.commits or tuple(landed_commits.list_landed_commits(ticket))
        check_state.landed_files = ticket.result.changed_files if ticket.result else ()
    branch_history.withdraw_checks(run_context, ticket)
    _rewind_ticket(run_context, ticket, change.reason)
    apply_outcome(run_context, ticket, StepOutcome.RESET)
    if was_done and ticket.merge:
        ticket.merge, ticket.location = (
            None,
            work_locations.choose_task_location(run_context, task, ticket.id),
        )
    elif ticket.merge and ticket.merge.stash_name:
        ticket.location = WorkLocation(
            worktree=ticket.merge.stash_name, merge_target=work_locations.RUN_WORKTREE
        )
        ticket.merge.is_work_complete = True
    location = ticket.location
    replace_task(run_context, ticket, task)
    ticket.location = location  # A session's history is tied to its directory.
    steps.compile_pipeline(ticket, task)
    ticket.rework, ticket.retries = rework, RetryCounters()
    ticket.verdict = ticket.verdict if has_valid_review else None
    conversation.feedback, conversation.previous_turn_reason = change.feedback, None
    conversation.has_answered = ticket.pipeline.is_rejected_by_check = False
    rework.keeps_work = is_recheck and not ticket.has_stash
    if is_recheck:
        # Dependants may have used the output of a done ticket.
        ticket.output_state = OutputState.PUBLISHED if was_done else output_state
        if work_status.is_unrepeatable(task):
            ticket.retries.failures = task.limits.retries
    else:
        conversation.claim, ticket.counted_cost = None, 0
        run_context.run.needs_squash = run_context.run.repository is not None
        approvals.invalidate_approvals(run_context, ticket)
    if rework.skips_conditions and ticket.approval_digest:
        ticket.approval_digest = approvals.compute_current_digest(run_context, ticket)


def _restart_ticket(run_context: RunContext, ticket: Ticket, task: Task, change: PendingChange) -> None:
    """Discard the work, the session and the members of `ticket`, and leave it pending or removed."""
    members = run_context.dependencies.list_members(ticket)
    has_side_effects = change.action is REMOVE and (
        work_status.has_side_effects(run_context, ticket, run_context.get_task(ticket))
        or any(member.rework and member.rework.has_side_effects for member in members)
    )
    branch_history.withdraw_checks(run_context, ticket)
    branch_history.withdraw_commits(run_context, ticket, is_removed=change.action is REMOVE)
    has_worktree = not (work_status.is_done(ticket) or ticket.is_removed) and ticket.turn_count > 0
    if members:
        graph_patch.apply_graph_patch(run_context, ticket, remove_members=members)
    _rewind_ticket(run_context, ticket, change.reason)
    if has_worktree:
        branch_history.withdraw_worktree(run_context, ticket)
    apply_outcome(run_context, ticket, StepOutcome.RESET)
    if ticket.conversation.session_id or run_context.sessions:
        session_lifecycle.release_session(run_context, ticket)
    if run_context.unread_messages:
        message_delivery.mark_messages_read(run_context, ticket.id)
    ticket.clear_attempt()
    ticket.rework = Rework(
        change.action,
        ticket.turn_count,
        change.feedback,
        is_dropped=change.is_dropped,
        has_side_effects=has_side_effects,
    )
    ticket.conversation.feedback = change.feedback
    approvals.invalidate_approvals(run_context, ticket)
    if task != run_context.get_task(ticket):
        _store_task(run_context, ticket, task)
    ticket.location = work_locations.choose_task_location(run_context, task, ticket.id)
    steps.compile_pipeline(ticket, task)
    if change.action is REMOVE:
        run_context.transition_ticket(ticket, "skip", change.reason)
        run_context.settled_ticket_queue.pop()  # Nothing is left to release, and it may be evicted next.
    elif task.finished:
        run_context.transition_ticket(ticket, "finish", graph_patch.ALREADY_DONE)
