"""Tracking of the worktrees in which `setup` must run: new worktrees, and worktrees whose manifests
changed.
"""

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import PipelineStep, Ticket, WorkLocation
from watchbill.core.pipeline import work_locations

_RUN_LOCATION = WorkLocation(worktree=work_locations.RUN_WORKTREE)


def is_worktree_stale(run_context: RunContext, work_location: WorkLocation | None) -> bool:
    if work_location is None:
        return False
    is_new_run_worktree = (
        work_location.worktree == work_locations.RUN_WORKTREE
        and bool(run_context.plan.setup)
        and not run_context.run.is_set_up
    )
    return is_new_run_worktree or work_location.worktree_key in run_context.run.stale_worktrees


def is_setup_stale(run_context: RunContext, ticket: Ticket) -> bool:
    """Return whether `ticket` is responsible for running `setup` in its worktree, and must do so again."""
    return not can_skip_setup(run_context, ticket) and has_exclusive_worktree(run_context, ticket)


def can_skip_setup(run_context: RunContext, ticket: Ticket) -> bool:
    return _can_skip_location_setup(run_context, ticket, ticket.location)


def can_skip_run_setup(run_context: RunContext, ticket: Ticket) -> bool:
    return _can_skip_location_setup(run_context, ticket, _RUN_LOCATION)


def _can_skip_location_setup(run_context: RunContext, ticket: Ticket, location: WorkLocation | None) -> bool:
    """Return whether the `setup` of `location` is up to date, or `ticket` runs on a worker, which runs
    `setup` itself.
    """
    return not is_worktree_stale(run_context, location) or bool(
        work_locations.get_worker_label(run_context, ticket)
    )


def has_exclusive_worktree(run_context: RunContext, ticket: Ticket) -> bool:
    """Return whether `ticket` has exclusive use of its worktree, and does not only read another ticket's."""
    work_location = ticket.location
    if work_location is None:
        return False
    if work_location.worktree is None:
        return work_location.session_worktree is not None and ticket.parent_seq is None
    return (
        bool(work_location.merge_target)
        or ticket.policy.is_mission_lead
        or work_locations.is_run_worktree_command(run_context, ticket)
    )


def get_setup_location(ticket: Ticket, step: PipelineStep) -> WorkLocation:
    """Return the worktree that `step`, which is SETUP or RUN_SETUP, prepares for `ticket`."""
    return ticket.location if ticket.location and step is PipelineStep.SETUP else _RUN_LOCATION


def mark_worktree_stale(run_context: RunContext, worktree_key: str) -> None:
    if worktree_key not in run_context.run.stale_worktrees:
        run_context.run.stale_worktrees.append(worktree_key)
        run_context.save_run()


def mark_worktree_current(run_context: RunContext, work_location: WorkLocation) -> None:
    if is_worktree_stale(run_context, work_location):
        run = run_context.run
        run.stale_worktrees = [key for key in run.stale_worktrees if key != work_location.worktree_key]
        run.is_set_up |= work_location.worktree == work_locations.RUN_WORKTREE
        run_context.save_run()
