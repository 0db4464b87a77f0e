"""Applying a revision in one transaction.

The graph changes at once. A ticket is reset as soon as its turns, its children and its landing have ended,
which for an idle ticket is in the same transaction. Until then its dependants wait for it, and no task
starts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from watchbill.core.collaboration import ticket_notifications
from watchbill.core.model import graph_patch
from watchbill.core.model.rework import PendingChange, TaskAction
from watchbill.core.model.run import RUN
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import READY, Ticket
from watchbill.core.model.turn import KillReason
from watchbill.core.pipeline import steps, ticket_finalization, watchdog, work_locations
from watchbill.core.revisions import branch_history, legacy_commits, replaced_results, task_reset, work_status
from watchbill.core.revisions.changes import RESTARTING_ACTIONS, PlannedChange, Revision
from watchbill.core.revisions.planning import plan_revision
from watchbill.core.scheduling import ticket_reset

KEEP, REGATHER, RECHECK, RESUME, RERUN, ADD, REMOVE = TaskAction
_PARENT_REVISED = Reason("PARENT_ENDED", "the parent ticket was revised", Cause.PARENT_ENDED)
_ACTION_ORDER = tuple(TaskAction)


def apply_revision(run_context: RunContext, revision: Revision) -> list[PlannedChange]:
    """Apply `revision` to `run_context`, and return its effects as `plan_revision` does.

    Nothing changes if a `RequestError` is raised.
    """
    changes = plan_revision(run_context, revision)
    apply_planned_changes(run_context, revision, changes)
    return changes


def apply_planned_changes(
    run_context: RunContext, revision: Revision, changes: Sequence[PlannedChange]
) -> None:
    """Apply `changes`, which `plan_revision` has just returned for `run_context` and `revision`."""
    run = run_context.run
    if run.repository and not run.revision:
        legacy_commits.record_legacy_commits(run_context)
    run.revision += 1
    run.is_operator_notified, run_context.uses_run_worktree = False, None
    run_context.save_run("revision", f"{run.revision}: {revision.summary or 'the graph changed'}")
    replace_pinned_settings(run_context, revision)
    _add_tickets(run_context, [change for change in changes if change.seq is None])
    redefined = {run_context.tickets[change.seq]: change for change in changes if change.seq is not None}
    task_reset.replace_edges(run_context, {ticket: change.task for ticket, change in redefined.items()})
    for ticket, change in redefined.items():
        _schedule_change(run_context, ticket, change)
    if RUN.can_fire(run, "revise") and any(change.action is not KEEP for change in changes):
        run_context.transition_run("revise")
    _reset_idle_tickets(run_context, is_requested=True)
    ticket_reset.release_unblocked_tickets(run_context)


def advance_revisions(run_context: RunContext) -> None:
    """Apply the pending changes of `run_context` that no longer wait, and update the branch after them."""
    if run_context.revision_index.pending and _reset_idle_tickets(run_context, is_requested=False):
        ticket_reset.release_unblocked_tickets(run_context)
        ticket_notifications.process_settled_tickets(run_context)
    branch_history.start_pending_reverts(run_context)
    branch_history.end_outdated_audit(run_context)


def replace_pinned_settings(run_context: RunContext, revision: Revision) -> None:
    """Make the plan and the generation of `revision` those that `run_context` pins."""
    run = run_context.run
    run_context.generation = revision.generation or run_context.generation
    if revision.plan:
        run_context.plan = run_context.changes.plans[run.id] = replace(revision.plan, tasks=())
        run.generation = revision.plan.generation
        run_context.engine_state.resources.set_capacity(
            run_context.slot_resource, revision.plan.max_concurrency
        )


def _add_tickets(run_context: RunContext, additions: Sequence[PlannedChange]) -> None:
    tasks_by_scope = defaultdict(list)
    for change in additions:
        tasks_by_scope[change.scope_seq].append(change.task)
    for scope_seq, tasks in tasks_by_scope.items():
        scope = None if scope_seq is None else run_context.tickets[scope_seq]
        for ticket in graph_patch.extend_scope(run_context, scope, tasks):
            task = run_context.get_task(ticket)
            ticket.location = work_locations.choose_task_location(run_context, task, ticket.id)
            steps.compile_pipeline(ticket, task)


def _schedule_change(run_context: RunContext, ticket: Ticket, change: PlannedChange) -> None:
    """Store `change` on `ticket`, and interrupt the work that it makes obsolete."""
    action, pending = change.action, ticket.pending_change
    if action is KEEP and ticket.step is None and ticket.state is READY and not change.has_started:
        action = RERUN  # It may have gained a dependency.
    is_stored = action is KEEP and (pending is None or pending.action is KEEP)
    if is_stored:  # A pending KEEP has no definition, since it would never apply one.
        task_reset.replace_task(run_context, ticket, change.task)
        if not change.has_new_inputs:
            return
    code = "REMOVED" if action is REMOVE else "REVISED"
    reason = Reason(code, change.reason or f"revision {run_context.run.revision} changed it")
    new_pending = PendingChange(
        action,
        reason,
        None if is_stored else change.task,
        change.feedback,
        change.has_new_inputs,
        change.has_new_result,
        change.is_dropped,
    )
    _set_pending_change(
        run_context, ticket, _combine_changes(pending, new_pending) if pending else new_pending
    )
    if action in RESTARTING_ACTIONS:
        for member in run_context.dependencies.list_descendants(ticket):
            member_reason = Reason("SUPERSEDED", f"its container {change.task.id} was revised")
            _set_pending_change(run_context, member, PendingChange(REMOVE, member_reason))


def _combine_changes(earlier: PendingChange, later: PendingChange) -> PendingChange:
    """Return one change that has the effect of `earlier` followed by `later`."""
    is_revived = earlier.action is REMOVE and later.action in RESTARTING_ACTIONS
    is_later_stronger = is_revived or _ACTION_ORDER.index(later.action) >= _ACTION_ORDER.index(earlier.action)
    stronger = later if is_later_stronger else earlier
    return PendingChange(
        stronger.action,
        stronger.reason,
        later.task,
        later.feedback or earlier.feedback,
        earlier.has_new_inputs or later.has_new_inputs,
        earlier.has_new_result or later.has_new_result,
        stronger.is_dropped,
    )


def _set_pending_change(run_context: RunContext, ticket: Ticket, change: PendingChange) -> None:
    ticket.pending_change = change
    run_context.save_ticket(ticket)
    if ticket.awaits_change:
        run_context.revision_index.pending[ticket.seq] = ticket
    if change.action is not KEEP:
        ticket_finalization.cancel_children(run_context, ticket, _PARENT_REVISED)
        if turn := run_context.turns.get(ticket.last_turn_id):
            watchdog.interrupt_turn(run_context, turn, KillReason.SUPERSEDED, change.reason.message)


def _reset_idle_tickets(run_context: RunContext, *, is_requested: bool) -> bool:
    """Apply each pending change of `run_context` that waits for nothing, and return whether there was one.

    A change in a restored backup may have run since, so it waits for an operator unless `is_requested`.
    """
    ticket_notifications.process_settled_tickets(run_context)
    pending, idle_tickets, busy_scopes = run_context.revision_index.pending, [], set[int | None]()
    for seq in sorted(pending, reverse=True):  # Members come before their containers.
        ticket = pending[seq]
        has_turns = ticket.last_turn_id in run_context.turns or seq in run_context.children
        is_uncertain = work_status.is_landing(ticket) or (ticket.is_restored and not is_requested)
        if has_turns or is_uncertain or seq in busy_scopes:
            busy_scopes.add(ticket.parent_seq)
        else:
            idle_tickets.append(pending.pop(seq))
    if not idle_tickets:
        return False
    replaced_results.record_replaced_results(run_context, idle_tickets)
    for ticket in idle_tickets:
        task_reset.apply_pending_change(run_context, ticket)
    branch_history.restart_stuck_update(run_context)
    branch_history.end_audit(run_context)
    run_context.save_run()
    return True
