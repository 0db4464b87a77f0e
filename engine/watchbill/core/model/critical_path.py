"""The length of each ticket's longest remaining path, which orders the ready tickets of equal priority."""

from collections.abc import Sequence

from watchbill.core.model.dependency_graph import Edges
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.task_durations import DurationEstimator, compute_path_lengths
from watchbill.core.model.ticket import Ticket


def assign_path_lengths(
    run_context: RunContext, scope: Ticket | None, tickets: Sequence[Ticket], edges: Edges
) -> None:
    """Set `path_seconds` on `tickets`, which one graph patch added to `scope` with `edges` between them.

    A path that ends in `scope` continues with the dependants of `scope`. Tickets that need no slot keep their
    creation order, which a session's messages rely on.
    """
    if not tickets[0].requires_slot:
        return
    plan, tasks = run_context.plan, run_context.tasks
    estimate_seconds = DurationEstimator(plan, plan.recorded_durations).estimate_seconds
    downstream_seconds = max(scope.path_seconds - estimate_seconds(tasks[scope.seq]), 0) if scope else 0
    lengths = compute_path_lengths(
        {ticket.seq: estimate_seconds(tasks[ticket.seq]) for ticket in tickets},
        {target: sources.values() for target, sources in edges.items()},
    )
    for ticket in tickets:
        ticket.path_seconds = lengths[ticket.seq] + downstream_seconds
