"""Estimating a run's remaining time, by simulating the dispatch of its unfinished tasks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from heapq import heappop, heappush

from watchbill.catalog.live_settings import LiveSettings, choose_backend
from watchbill.core.model.agent_slots import build_slot_request, list_slot_resources
from watchbill.core.model.ready_queue import build_start_order
from watchbill.core.model.resource_pool import Resource
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.task_durations import DurationEstimator
from watchbill.core.model.ticket import PENDING, SATISFYING, TERMINAL_STATES, Ticket
from watchbill.core.model.ticket_timing import get_active_seconds
from watchbill.core.pipeline.work_locations import get_in_place_lock, get_task_label
from watchbill.core.scheduling.duration_history import measure_durations

_MAX_DEFAULT_SHARE = 0.1
"""The largest share of the remaining work that may have a default duration instead of a recorded one."""


def estimate_remaining_seconds(
    run_context: RunContext, now: float, capacities: Mapping[Resource, int] | None = None
) -> float | None:
    """Return the expected time from `now` until the run of `run_context` ends or can proceed only with an
    operator's action. `capacities` has the run's share of each `agents` resource that is limited.

    Return None if no ticket is in progress, or if too much of the remaining work has no recorded duration.
    """
    tickets = _list_runnable_tickets(run_context)
    if all(ticket.active_since is None for ticket in tickets):
        return None
    estimator = DurationEstimator(run_context.plan, measure_durations(run_context))
    durations, seconds_by_lock, default_seconds = dict[int, float](), defaultdict[str, float](float), 0.0
    for ticket in tickets:
        task = run_context.get_task(ticket)
        is_container = bool(task.for_each or task.graph)
        if is_container and run_context.dependencies.list_members(ticket):
            continue
        seconds = estimator.estimate_seconds(task)
        if not estimator.is_recorded(task):
            seconds = max(seconds, get_active_seconds(ticket, now))
            default_seconds += seconds
        elif ticket.active_since is not None:
            # A task that has overrun is expected to overrun by as much again.
            seconds = abs(seconds - get_active_seconds(ticket, now))
        durations[ticket.seq] = seconds
        if not is_container and (lock := get_in_place_lock(run_context, ticket)):
            seconds_by_lock[lock] += seconds
    if not durations or default_seconds > _MAX_DEFAULT_SHARE * sum(durations.values()):
        return None
    return max(
        [_simulate_dispatch(run_context, tickets, durations, capacities or {}), *seconds_by_lock.values()]
    )


def _list_runnable_tickets(run_context: RunContext) -> list[Ticket]:
    """Return the unfinished required tickets of `run_context` that can run without an operator's action,
    other than an approval that is not yet due.
    """
    tickets = [
        ticket
        for ticket in run_context.tickets.values()
        if ticket.is_required
        and not (ticket.state is PENDING or ticket.state in TERMINAL_STATES or ticket.needs_operator)
    ]
    unmet_counts = _count_unmet_dependencies(run_context)
    for ticket in tickets:  # The list grows.
        tickets += _release_dependants(run_context, ticket, unmet_counts)
    return tickets


def _simulate_dispatch(
    run_context: RunContext,
    tickets: list[Ticket],
    durations: Mapping[int, float],
    capacities: Mapping[Resource, int],
) -> float:
    """Return the time at which the last of `tickets` of `run_context` finishes, if they start in the order of
    the ready queue, take `durations` and hold their agent slots within `capacities` throughout.

    A ticket that is not in `durations` is an expanded container, which needs no time and no slot.
    """
    running: list[tuple[float, int, tuple[Resource, ...]]] = []
    ready_queues: defaultdict[tuple[Resource, ...], list[tuple[int, float, bool, int]]] = defaultdict(list)
    holder_counts, clock = Counter[Resource](), 0.0

    def list_resources(ticket: Ticket) -> tuple[Resource, ...]:
        resources = _list_agent_resources(run_context, ticket) if capacities else ()
        return tuple(resource for resource in resources if resource in capacities)

    def enqueue_ticket(ticket: Ticket) -> None:
        task = run_context.get_task(ticket)
        sort_key = task.priority, *build_start_order(ticket, task)
        heappush(ready_queues[list_resources(ticket)], sort_key)

    def start_ticket(seq: int, resources: tuple[Resource, ...]) -> None:
        holder_counts.update(resources)
        heappush(running, (clock + durations.get(seq, 0), seq, resources))

    def start_ready_tickets() -> None:
        while len(running) < run_context.plan.max_concurrency and (
            candidates := [
                (queue[0], resources)
                for resources, queue in ready_queues.items()
                if queue and all(holder_counts[resource] < capacities[resource] for resource in resources)
            ]
        ):
            _, resources = min(candidates)
            start_ticket(heappop(ready_queues[resources])[-1], resources)

    for ticket in tickets:
        if ticket.active_since:
            start_ticket(ticket.seq, list_resources(ticket))
        elif ticket.state is not PENDING:
            enqueue_ticket(ticket)
    unmet_counts = _count_unmet_dependencies(run_context)
    start_ready_tickets()
    while running:
        clock, seq, resources = heappop(running)
        holder_counts.subtract(resources)
        for dependant in _release_dependants(run_context, run_context.tickets[seq], unmet_counts):
            if dependant.seq in durations:
                enqueue_ticket(dependant)
            else:
                start_ticket(dependant.seq, ())
        start_ready_tickets()
    return clock


def _list_agent_resources(run_context: RunContext, ticket: Ticket) -> list[Resource]:
    """Return the `agents` resources that the turns of `ticket` in `run_context` are expected to hold."""
    task, plan = run_context.get_task(ticket), run_context.plan
    if task.kind != "agent" or run_context.dependencies.list_members(ticket):
        return []
    assignment = run_context.get_session(ticket) or ticket.assignment or task
    agent = run_context.generation.agents[task.target]
    backend = assignment.backend or choose_backend(
        agent, task.model or LiveSettings().get_model(agent), plan.backends, plan.default_backend
    )
    if backend is None or backend not in plan.backends:
        return []
    return list_slot_resources(build_slot_request(plan, backend, get_task_label(run_context, ticket)))


def _count_unmet_dependencies(run_context: RunContext) -> dict[int, int]:
    """Return the number of tickets that each pending ticket of `run_context` waits for, by `seq`."""
    counts: dict[int, int] = defaultdict(int)
    for ticket in run_context.tickets.values():
        if ticket.state not in SATISFYING:
            for dependant in run_context.dependencies.iterate_pending_dependants(ticket):
                counts[dependant.seq] += 1
    return counts


def _release_dependants(
    run_context: RunContext, ticket: Ticket, unmet_counts: dict[int, int]
) -> list[Ticket]:
    """Decrement `unmet_counts` for the dependants of `ticket` in `run_context`, and return those at zero."""
    released = []
    for dependant in run_context.dependencies.iterate_pending_dependants(ticket):
        unmet_counts[dependant.seq] -= 1
        if not unmet_counts[dependant.seq]:
            released.append(dependant)
    return released
