"""Handling the result of stashing a command's changes.

The run holds the lock on its worktree until the stash succeeds.
"""

from dataclasses import replace

from watchbill.branch_names import format_child_branch
from watchbill.core.model.change_set import StashChanges
from watchbill.core.model.run import BLOCKED, PendingStash
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import WorkLocation
from watchbill.core.pipeline import work_locations


def handle_stash_success(run_context: RunContext, pending_stash: PendingStash) -> None:
    reset_stash_failures(run_context)
    run_context.run.pending_stash = None
    run_context.save_run("set aside", format_child_branch(run_context.run.branch, pending_stash.name))
    run_context.engine_state.release_directory_lock(
        work_locations.get_lock_key(run_context, WorkLocation(worktree=work_locations.RUN_WORKTREE))
    )


def handle_stash_failure(run_context: RunContext, pending_stash: PendingStash, error_message: str) -> None:
    run_context.changes.effects.append(StashChanges(run_context.run.id))
    if not pending_stash.has_failed_repeatedly:
        run_context.run.pending_stash = replace(
            pending_stash, failure_count=pending_stash.failure_count + 1, last_error=error_message
        )
        run_context.save_run()


def reset_stash_failures(run_context: RunContext) -> None:
    """Reset the failure count of a repeatedly failing stash and reopen the run if it is blocked, since the
    cause may have been removed.
    """
    run = run_context.run
    if run.pending_stash and run.pending_stash.has_failed_repeatedly:
        run.pending_stash = replace(run.pending_stash, failure_count=0)
        run_context.save_run()
        if run.state is BLOCKED:
            run_context.transition_run("reopen")
