"""Keeping the run's branch in step with its revisions.

While tasks are in progress the branch only gains commits: discarded work is reverted, and a resumed or
repaired task lands a follow-up commit. Before the run is done, a squash removes both kinds from the
unpublished history. It keeps the tip's git tree, so every check result stays valid.
"""

from watchbill.core.model.merge_queue import LandedCommit
from watchbill.core.model.resource_pool import RUN_WORKTREE
from watchbill.core.model.rework import HistoryUpdate, Revert, Rework, TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import (
    DONE,
    FAILED,
    NEEDS_HUMAN,
    SKIPPED,
    Provenance,
    Ticket,
    TicketKind,
    WorkLocation,
)
from watchbill.core.pipeline import check_plan, landed_commits, past_checks, steps
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome
from watchbill.core.revisions import legacy_commits
from watchbill.graphs.plan import Task

_REVISED = Reason("RETRY", "the run was revised")


def withdraw_checks(run_context: RunContext, ticket: Ticket) -> None:
    """Stop requiring the checks of `ticket` on the run's branch, and end any repair by it or for it."""
    if ticket.checks is None:
        return
    landed_commits.unregister_lasting_checks(run_context, ticket)
    ticket.checks.repair_count, repairs = 0, run_context.merge_index.repairs
    for repair in list(repairs.values()):
        check_state = check_plan.get_check_state(repair)
        if ticket.seq in (repair.seq, check_state.broken_seq):
            del repairs[repair.seq]
            check_state.broken_seq = None
            run_context.save_ticket(repair)


def withdraw_commits(run_context: RunContext, ticket: Ticket, *, is_removed: bool) -> None:
    """Request a revert of each commit of `ticket` and of its past iterations.

    If `is_removed`, and no container runs the task again, a conflict needs an operator.
    """
    task_id, owner = run_context.get_task(ticket).id, ticket
    while (container := run_context.get_parent(owner)) and (change := container.pending_change):
        if change.action not in (TaskAction.RERUN, TaskAction.REMOVE):
            break
        owner, is_removed = container, change.action is TaskAction.REMOVE
    for landed in landed_commits.list_landed_commits(ticket):
        _get_pending_update(run_context).reverts.append(Revert(owner.seq, task_id, landed, is_removed))
        run_context.run.has_unverified_reverts = True
    if ticket.checks:
        ticket.checks.commits = ticket.checks.past_commits = ticket.checks.landed_files = ()
    if ticket.previous_outputs:
        past_checks.evict_loop_owners(run_context, ticket)


def withdraw_worktree(run_context: RunContext, ticket: Ticket) -> None:
    """Request the removal of the worktree or the stash branch of `ticket`, which has not landed."""
    location = ticket.location
    name = (
        location.worktree if location and location.merge_target else ticket.merge and ticket.merge.stash_name
    )
    if name:
        _get_pending_update(run_context).obsolete_worktrees.append(name)


def restart_stuck_update(run_context: RunContext) -> None:
    """Retry the branch update of `run_context` if it is stuck, together with the reverts that a revision has
    just requested, which may resolve its conflict.
    """
    ticket, run = run_context.revision_index.history_ticket, run_context.run
    if ticket and ticket.state in (NEEDS_HUMAN, FAILED):
        update, pending_update = ticket.history_update, run.pending_history_update
        if update and pending_update and not (update.prepared or update.is_squash):
            update.reverts += pending_update.reverts
            update.obsolete_worktrees += pending_update.obsolete_worktrees
            run.pending_history_update = None
        apply_outcome(run_context, ticket, StepOutcome.RETRY, _REVISED)


def end_audit(run_context: RunContext) -> None:
    """Make the open audit of `run_context`, if any, finish with no conclusion.

    Another starts when a command or the end of the run needs a verified branch.
    """
    if (audit := run_context.merge_index.audit) and audit.state is not DONE:
        audit.rework = Rework(TaskAction.KEEP)
        run_context.save_ticket(audit)
        if audit.state in (NEEDS_HUMAN, FAILED):
            apply_outcome(run_context, audit, StepOutcome.RETRY, _REVISED)


def end_outdated_audit(run_context: RunContext) -> None:
    """End the escalated audit of `run_context` if revised work has landed since, and may pass its check."""
    audit = run_context.merge_index.audit
    is_escalated = audit is not None and audit.state is NEEDS_HUMAN and not audit.rework
    if is_escalated and audit and audit.merge and audit.merge.base_commit != run_context.run.tip:
        end_audit(run_context)


def start_pending_reverts(run_context: RunContext) -> None:
    """Start the ticket that applies the requested reverts, once all tickets are reset."""
    run, index = run_context.run, run_context.revision_index
    if index.history_ticket and index.history_ticket.state is DONE:
        index.history_ticket = None
    if run.pending_history_update and not (index.pending or index.history_ticket):
        update, run.pending_history_update = run.pending_history_update, None
        if update.reverts:
            legacy_commits.register_legacy_checks(run_context)
        _start_update(run_context, update, "revert", "Revert the replaced work")


def start_final_update(run_context: RunContext) -> None:
    """Start the next branch update that must precede `done`, if the run is otherwise finished."""
    run = run_context.run
    if not run.needs_squash or run_context.unsatisfied_count or run_context.optional_tickets:
        return
    for ticket in run_context.tickets.values():
        # A resumed or kept ticket is skipped if the revision leads to another branch.
        if ticket.state is SKIPPED and ticket.result and landed_commits.list_landed_commits(ticket):
            withdraw_checks(run_context, ticket)
            withdraw_commits(run_context, ticket, is_removed=False)
            ticket.result = None
            run_context.save_ticket(ticket)
    start_pending_reverts(run_context)
    if not run_context.unsatisfied_count:
        run.needs_squash = False
        run_context.save_run()
        if any(list_squash_groups(run_context)):
            _start_update(
                run_context, HistoryUpdate(is_squash=True), "squash", "Leave one commit for each task"
            )


def list_squash_groups(
    run_context: RunContext,
) -> tuple[list[list[LandedCommit]], list[tuple[LandedCommit, str]]]:
    """Return the commits of each revised or repaired task that has several, and each reverted commit with
    its revert.

    No operator asked for a repair, so it never rewrites a commit that a command or function may have used.
    """
    folded_groups, reverted_commits = [], []
    for ticket in run_context.tickets.values():
        if (update := ticket.history_update) and update.prepared:
            reverted_commits += [
                (revert.landed_commit, revert_commit)
                for revert in update.reverts
                if (revert_commit := update.prepared.revert_commits.get(revert.landed_commit.commit))
            ]
        elif ticket.checks and (ticket.rework or ticket.checks.repair_count):
            commits = [landed for landed in ticket.checks.commits if landed.commit != landed.parent]
            if len(commits) > 1 and (ticket.rework or commits[0].position > run_context.run.used_position):
                folded_groups.append(commits)
    return folded_groups, reverted_commits


def _get_pending_update(run_context: RunContext) -> HistoryUpdate:
    run = run_context.run
    run.pending_history_update, run.needs_squash = run.pending_history_update or HistoryUpdate(), True
    return run.pending_history_update


def _start_update(run_context: RunContext, update: HistoryUpdate, name: str, title: str) -> None:
    task = Task(id=f"{name}-{run_context.run.ticket_count}", title=title, kind="run", target=":", priority=0)
    ticket = steps.create_ticket(
        run_context, task, Provenance(TicketKind.HISTORY), WorkLocation(worktree=RUN_WORKTREE)
    )
    ticket.history_update, run_context.revision_index.history_ticket = update, ticket
    run_context.transition_ticket(ticket, "release")
