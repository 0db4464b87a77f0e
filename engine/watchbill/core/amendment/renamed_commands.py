"""Detection of an edit that would repeat a command or function under another task id.

Tasks are matched by id. A renamed task, or one whose default id has shifted, therefore appears to be new.
"""

from collections.abc import Collection, Sequence

from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import Ticket
from watchbill.core.revisions import work_status
from watchbill.core.revisions.changes import RESTARTING_ACTIONS, TaskChange
from watchbill.core.revisions.planning import get_pinned_task
from watchbill.errors import RequestError
from watchbill.graphs.plan import Task, iterate_tasks


def require_no_renamed_command(
    run_context: RunContext, changes: Sequence[TaskChange], confirmed_ids: Collection[str]
) -> None:
    """Raise CANNOT_AMEND if `changes` move to another task a command or function that `run_context` has run,
    unless it is idempotent or the task that ran it is among `confirmed_ids`.
    """
    changes = [change for change in changes if change.action in RESTARTING_ACTIONS]
    new_tasks = {
        _identify_command(change.task, _get_scope_seq(run_context, change)): change.task
        for change in changes
        if change.task and work_status.has_unrepeatable_work(change.task)
    }
    for change in changes if new_tasks else ():
        if change.seq is None or change.action is TaskAction.ADD:
            continue
        ticket = run_context.tickets[change.seq]
        old_task = get_pinned_task(run_context, ticket)
        identity = _identify_command(old_task, ticket.parent_seq)
        is_moved = not change.task or _identify_command(change.task, ticket.parent_seq) != identity
        new_task = new_tasks.get(identity) if is_moved and old_task.id not in confirmed_ids else None
        if new_task and _has_run_command(run_context, ticket, new_task):
            raise RequestError(
                "CANNOT_AMEND",
                f"task {new_task.id} would repeat what has already run as task {old_task.id}, and is not "
                f"idempotent; give it `id: {old_task.id}`, or confirm with `--repeat {old_task.id}`",
            )


def _identify_command(task: Task, scope_seq: int | None) -> str:
    """Return a key that is equal for tasks in the container `scope_seq` that execute what `task` does."""
    members = [(each.kind, each.target, each.for_each, each.env, each.cwd) for each in iterate_tasks([task])]
    return repr((scope_seq, task.item, task.graph and task.graph.bindings, members))


def _get_scope_seq(run_context: RunContext, change: TaskChange) -> int | None:
    return change.scope_seq if change.seq is None else run_context.tickets[change.seq].parent_seq


def _has_run_command(run_context: RunContext, ticket: Ticket, new_task: Task) -> bool:
    """Return whether `new_task` would repeat a side effect of `ticket` or of one of its members."""
    tickets = (ticket, *run_context.dependencies.list_descendants(ticket))
    return any(work_status.has_side_effects(run_context, each, new_task) for each in tickets)
