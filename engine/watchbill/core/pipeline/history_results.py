"""The step table's conditions and callbacks for the tickets that revert and squash commits."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from watchbill.core.model.merge_queue import LandedCommit
from watchbill.core.model.rework import HistoryUpdate, Revert, RewrittenCommit
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import DONE, Ticket
from watchbill.core.pipeline import check_plan, landed_commits
from watchbill.core.pipeline.step_event import StepEvent


def is_history_update(event: StepEvent) -> bool:
    return event.ticket.history_update is not None


def may_have_moved_branch(event: StepEvent) -> bool:
    return is_history_update(event) and _get_update(event.ticket).prepared is not None


def record_prepared_history(event: StepEvent) -> None:
    """Store the commits that the step of `event` built, or discard them if it reports none."""
    _get_update(event.ticket).prepared = event.result.prepared_history


def record_branch_update(event: StepEvent) -> None:
    """Record that the prepared commits of the ticket of `event` are on the run's branch."""
    run_context, ticket, update = event.run_context, event.ticket, _get_update(event.ticket)
    prepared, run = update.prepared, run_context.run
    assert prepared
    if update.is_squash:
        _remap_commits(run_context, prepared.rewritten_commits)
        update.prepared = None
        return
    _return_commits(
        run_context,
        (revert for revert in update.reverts if revert.landed_commit.commit not in prepared.revert_commits),
    )
    if prepared.new_tip != prepared.old_tip:  # An audit can trace a failure to it.
        run.last_position += 1
        tree = event.result.run_tree or prepared.new_tip
        check_plan.get_check_state(ticket).commits = (
            LandedCommit(run.last_position, prepared.old_tip, prepared.new_tip, tree),
        )
        run_context.save_run()


def abandon_update(event: StepEvent) -> None:
    """Leave on the run's branch the commits that the ticket of `event` was to revert."""
    _return_commits(event.run_context, _get_update(event.ticket).reverts)


def _get_update(ticket: Ticket) -> HistoryUpdate:
    assert ticket.history_update
    return ticket.history_update


def _return_commits(run_context: RunContext, reverts: Iterable[Revert]) -> None:
    """Record the commit of each of `reverts`, which stays on the branch, with its owner again."""
    for revert in reverts:
        run_context.add_warning(
            f"commit {revert.landed_commit.commit[:12]} of {revert.task_id} was not reverted, so its changes "
            "are still on the run's branch"
        )
        if owner := run_context.tickets.get(revert.owner_seq):
            check_state = check_plan.get_check_state(owner)
            if run_context.get_task(owner).id == revert.task_id:
                check_state.commits += (revert.landed_commit,)
            else:
                check_state.past_commits += (revert.landed_commit,)
            run_context.save_ticket(owner)


def _remap_commits(run_context: RunContext, successors: Mapping[str, RewrittenCommit]) -> None:
    """Replace each commit that the tickets and the pending reverts of `run_context` record with its entry in
    `successors`.
    """

    def remap_commit(landed: LandedCommit) -> LandedCommit:
        if (successor := successors.get(landed.commit)) is None:
            return landed
        parent = successors[landed.parent].commit if landed.parent in successors else landed.parent
        return LandedCommit(landed.position, parent, successor.commit, successor.tree)

    if update := run_context.run.pending_history_update:  # A revision arrived after the squash was created.
        update.reverts = [
            replace(revert, landed_commit=landed)
            for revert in update.reverts
            if (landed := remap_commit(revert.landed_commit)).commit != landed.parent
        ]
        run_context.save_run()
    for ticket in run_context.tickets.values():
        check_state = ticket.checks
        if check_state and any(
            landed.commit in successors for landed in (*check_state.commits, *check_state.past_commits)
        ):
            check_state.commits = tuple(map(remap_commit, check_state.commits))
            check_state.past_commits = tuple(map(remap_commit, check_state.past_commits))
            if ticket.state is DONE and not ticket.history_update:
                landed_commits.select_latest_commit(ticket)
            run_context.save_ticket(ticket)
