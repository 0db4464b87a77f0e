"""The step table's conditions and callbacks for an operator's `accept`, `resume`, `retry` and `answer`."""

from watchbill.core.model.merge_state import MergeState
from watchbill.core.model.state_machine import Cause
from watchbill.core.pipeline import retries, steps, work_locations
from watchbill.core.pipeline.step_event import StepEvent


def is_verified_elsewhere(event: StepEvent) -> bool:
    """Return whether the ticket of `event` is restored, and is verified as part of its parent's work."""
    ticket = event.ticket
    merge_target = ticket.location.merge_target if ticket.location and ticket.merge is None else None
    is_child = merge_target not in (None, work_locations.RUN_WORKTREE)
    return ticket.is_restored and is_child


def rebuild_merge_state(event: StepEvent) -> None:
    """Create the merge state of the ticket of `event` if the ticket is restored and has none.

    The ticket's work is assumed to be on the run's branch.
    """
    run, ticket = event.run_context.run, event.ticket
    if not (ticket.is_restored and run.repository and ticket.location and ticket.merge is None):
        return
    tip = run.tip or run.repository.base
    if ticket.location.merge_target:  # Like stashed changes, it gets a worktree and skips WORK.
        ticket.merge = MergeState(tip, stash_name=ticket.location.worktree)
    elif work_locations.is_run_worktree_command(event.run_context, ticket):
        ticket.merge = MergeState(tip)


def has_stashed_complete_work(event: StepEvent) -> bool:
    merge_state = event.ticket.merge
    return bool(merge_state and merge_state.stash_name and merge_state.is_work_complete)


def is_waiting_on_git(event: StepEvent) -> bool:
    return event.ticket.cause is Cause.GIT_FAILURE


def is_replaced_while_landing(event: StepEvent) -> bool:
    """Return whether a revision resets the ticket of `event` once its interrupted landing has ended."""
    ticket = event.ticket
    return ticket.awaits_change and bool(
        ticket.merge and ticket.merge.branch_update and not ticket.suspended_result
    )


def reset_retry_counters(event: StepEvent) -> None:
    event.ticket.retries.reset_failures()
    _reset_conflicts(event)


def is_isolated_command(event: StepEvent) -> bool:
    """Return whether the ticket of `event` is a command that has started in a worktree."""
    ticket = event.ticket
    if ticket.merge:
        return event.task.kind == "run"
    return ticket.has_reached_work and work_locations.is_run_worktree_command(event.run_context, ticket)


def prepare_new_checkout(event: StepEvent) -> None:
    """Reset the ticket of `event` to its task's original work location, so that the command starts from a
    clean worktree.
    """
    ticket = event.ticket
    ticket.location, ticket.merge = (
        work_locations.choose_task_location(event.run_context, event.task, ticket.id),
        None,
    )
    steps.compile_pipeline(ticket, event.task)
    prepare_new_attempt(event)


def prepare_new_attempt(event: StepEvent) -> None:
    retries.reset_attempts(event.ticket)
    _reset_conflicts(event)


def discard_verdict(event: StepEvent) -> None:
    event.ticket.verdict = None


def _reset_conflicts(event: StepEvent) -> None:
    if event.ticket.merge:
        event.ticket.merge.conflict_count = 0
