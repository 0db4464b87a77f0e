"""The reasons for which a revision is refused."""

from collections.abc import Sequence

from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import ACTIVE, CANCELLED, FAILED, QUEUE_STEPS, READY, Ticket
from watchbill.core.revisions import work_status
from watchbill.core.revisions.changes import PlannedChange, Revision
from watchbill.errors import RequestError
from watchbill.formatting import format_list, format_state
from watchbill.graphs.plan import Task
from watchbill.graphs.task_paths import get_local_id


def require_revisable_run(run_context: RunContext, expected_revision: int | None) -> None:
    """Raise `RequestError` unless the run of `run_context` is a graph run at `expected_revision`."""
    run = run_context.run
    run.require_not_discarded()
    if run.kind != "graph":
        raise RequestError(
            "WRONG_STATE", f"run {run.id} is a {run.kind}, and has no graph to change; use `watchbill send`"
        )
    if expected_revision not in (None, run.revision):
        raise RequestError(
            "STALE_REVISION",
            f"run {run.id} is at revision {run.revision}, but the request expects {expected_revision}; "
            f"see `watchbill why {run.id}`, then repeat the command",
        )
    if run.is_restored:
        raise RequestError(
            "WRONG_STATE", f"run {run.id} was restored from a backup; first run `watchbill resume {run.id}`"
        )


def get_graph_ticket(run_context: RunContext, seq: int) -> Ticket:
    """Return the ticket `seq`. Raise `WRONG_STATE` unless it belongs to the run's current graph."""
    ticket = run_context.tickets.get(seq)
    if ticket is None or not ticket.policy.has_task_location or ticket.state is CANCELLED:
        raise RequestError(
            "WRONG_STATE",
            f"ticket number {seq} of run {run_context.run.id} is not a current task of its graph; "
            "name the task that requested it, or its loop",
        )
    return ticket


def validate_revision(run_context: RunContext, revision: Revision) -> None:
    """Raise `RequestError` if `revision` names a run state or a task that `run_context` does not have."""
    require_revisable_run(run_context, revision.expected_revision)
    for change in revision.changes:
        if change.seq is not None:
            get_graph_ticket(run_context, change.seq)
    if unknown_ids := set(revision.confirmed_ids):
        unknown_ids -= {task.id for task in run_context.tasks.values()}
    if unknown_ids:
        raise RequestError(
            "NOT_FOUND",
            f"run {run_context.run.id} has no task {format_list(sorted(unknown_ids))} to repeat; "
            f"`watchbill status {run_context.run.id}` lists the tasks",
        )


def validate_planned_changes(run_context: RunContext, changes: Sequence[PlannedChange]) -> None:
    """Raise `RequestError` if `changes` leave a dependency unresolved, or affect an interrupted landing."""
    for change in changes:
        if change.seq is None:
            continue
        ticket = run_context.tickets[change.seq]
        if change.action is TaskAction.KEEP:
            _require_known_checks(run_context, ticket, change.task)
            continue
        _require_known_landing(run_context, ticket)
        if change.action is not TaskAction.REGATHER:
            for member in run_context.dependencies.list_descendants(ticket):
                _require_known_landing(run_context, member)
    if not any(change.seq is None or change.action is TaskAction.REMOVE for change in changes):
        return
    tasks: dict[tuple[int | None, str], Task] = {}
    removed_keys, changes_by_seq = set(), {change.seq: change for change in changes}
    for ticket in run_context.tickets.values():
        if ticket.policy.has_task_location:
            planned, pending = changes_by_seq.get(ticket.seq), ticket.pending_change
            task = planned.task if planned else (pending and pending.task) or run_context.get_task(ticket)
            key = ticket.parent_seq, get_local_id(task.id)
            if planned and planned.action is TaskAction.REMOVE:
                removed_keys.add(key)
            elif not ticket.is_removed or (planned and planned.action is not TaskAction.KEEP):
                tasks[key] = task
    for change in changes:
        key = change.scope_seq, get_local_id(change.task.id)
        if change.seq is None and tasks.setdefault(key, change.task) is not change.task:
            raise RequestError("BAD_REQUEST", f"the run already has a task {change.task.id}; use another id")
    for (scope, _), task in tasks.items() if removed_keys else ():
        for task_id in task.dependencies if task.item is None else ():
            if (scope, task_id) in removed_keys:
                raise RequestError(
                    "HAS_DEPENDANTS", f"{task.id} depends on {task_id}; remove it too, or that dependency"
                )


def _require_known_landing(run_context: RunContext, ticket: Ticket) -> None:
    """Raise `WRONG_STATE` if `ticket` may have landed, and only an operator or a turn could find out."""
    if not work_status.is_landing(ticket) or (
        ticket.state in (READY, *ACTIVE) and ticket.step in QUEUE_STEPS
    ):
        return
    if ticket.needs_operator:
        remediation = f"first run `watchbill resolve {ticket.id} resume`"
    elif ticket.state is FAILED:
        remediation = f"first run `watchbill retry {ticket.id}`"
    else:
        remediation = "wait until it has finished"
    raise RequestError(
        "WRONG_STATE",
        f"task {run_context.get_task(ticket).id} {format_state(ticket.state)}, and its commit may be on "
        f"the run's branch; {remediation}",
    )


def _require_known_checks(run_context: RunContext, ticket: Ticket, task: Task) -> None:
    """Raise `WRONG_STATE` if `task` changes the checks that `ticket` was running in a restored backup."""
    if ticket.is_restored and ticket.is_past_work and task.checks != run_context.get_task(ticket).checks:
        raise RequestError(
            "WRONG_STATE",
            f"task {task.id} is uncertain, so its checks cannot change; "
            f"first use `watchbill resolve {ticket.id}`",
        )
