"""Recording the durations of a run's tasks for later runs of the same graph."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice

from watchbill.core.model.digests import compute_digest
from watchbill.core.model.run import ENDED
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.task_durations import build_target_key, build_task_key, compute_makespan_bound
from watchbill.core.model.ticket import DONE, Ticket
from watchbill.graphs.durations import TaskDurations
from watchbill.graphs.plan import Plan

MAX_RECORDED_KEYS = 10_000
"""The maximum number of keys of each kind that are stored for one graph. The oldest are dropped."""
_MIN_DISTINCT_SECONDS = 0.1
"""The mean duration below which a target's tasks get no keys of their own, unless they are slower."""


def build_graph_key(plan: Plan) -> str:
    """Return the key of the shared `TaskDurations` record of the graph of `plan`."""
    return compute_digest(plan.workspace, plan.name)


def record_durations(run_context: RunContext) -> None:
    """Store the durations of the done tasks of `run_context`, if it is a graph's run that has ended."""
    run = run_context.run
    if run.kind == "graph" and run.state in ENDED and run_context.state_counts[DONE]:
        run_context.changes.shared[TaskDurations, build_graph_key(run_context.plan)] = measure_durations(
            run_context
        )


def measure_durations(run_context: RunContext) -> TaskDurations:
    """Return the durations that the plan of `run_context` has, updated with those of the run's done tasks."""
    recorded, tasks = run_context.plan.recorded_durations, run_context.tasks
    tickets_by_target, samples_by_task = defaultdict[tuple[str, str], list[Ticket]](list), defaultdict(list)
    container_seconds: dict[int, float] = {}
    for ticket in reversed(run_context.tickets.values()):  # Members precede their container.
        task = tasks[ticket.seq]
        if ticket.state is not DONE or task.finished:
            continue
        if task.for_each or task.graph:
            container_seconds[ticket.seq] = _measure_container(run_context, ticket, container_seconds)
            samples_by_task[build_task_key(task)].append(container_seconds[ticket.seq])
        elif ticket.path_seconds:  # A ticket from ledger format 1 has no path length, and was not timed.
            tickets_by_target[task.kind, task.target].append(ticket)
    by_target = {}
    for (kind, target), tickets in tickets_by_target.items():
        mean_seconds = _compute_mean([ticket.active_seconds for ticket in tickets])
        by_target[build_target_key(kind, target)] = mean_seconds
        # An earlier duration must be replaced even by a short one.
        min_seconds = (
            0 if recorded.by_task or mean_seconds >= _MIN_DISTINCT_SECONDS else _MIN_DISTINCT_SECONDS
        )
        for ticket in tickets:
            if ticket.active_seconds >= min_seconds:
                samples_by_task[build_task_key(tasks[ticket.seq])].append(ticket.active_seconds)
    by_task = {key: _compute_mean(samples) for key, samples in samples_by_task.items()}
    return TaskDurations(
        by_task=_merge_durations(by_task, recorded.by_task),
        by_target=_merge_durations(by_target, recorded.by_target),
    )


def _measure_container(
    run_context: RunContext, container: Ticket, container_seconds: Mapping[int, float]
) -> float:
    """Return the time that the members of `container` need when no other ticket competes for a slot.

    `container_seconds` has that time for each member that is itself a container, by sequence number. Only the
    last iteration of a loop is in memory, so it stands for every iteration.
    """
    members = run_context.dependencies.list_members(container)
    durations = {member.seq: container_seconds.get(member.seq, member.active_seconds) for member in members}
    edges = {
        member.seq: [
            seq for seq in run_context.dependencies.get_dependency_seqs(member).values() if seq in durations
        ]
        for member in members
    }
    task = run_context.get_task(container)
    iteration_count = container.iteration_count if task.loop and not task.for_each else 1
    return iteration_count * compute_makespan_bound(durations, edges, run_context.plan.max_concurrency)


def _compute_mean(samples: Collection[float]) -> float:
    """Return the mean of `samples`, but not 0, so that a longer chain of trivial tasks is a longer path."""
    return max(round(sum(samples) / len(samples), 2), 0.01)


def _merge_durations(new: Mapping[str, float], old: Mapping[str, float]) -> dict[str, float]:
    """Return up to `MAX_RECORDED_KEYS` entries: those of `new`, then the other entries of `old`."""
    return dict(islice({**new, **old, **new}.items(), MAX_RECORDED_KEYS))
