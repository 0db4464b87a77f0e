"""The view of an amendment: what happens to each task, and the estimated cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

import msgspec

from watchbill.core.amendment.preview import Amendment, Effect, TaskOutcome, iterate_outcomes
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import DONE
from watchbill.graphs.plan import Task
from watchbill.ledger.reader import LedgerReader
from watchbill.queries.views import View
from watchbill.runtime.requests import Accepted, AcceptedWithResult


@dataclass(slots=True)
class TaskChangeView(View):
    task: str
    action: str
    """One of `kept`, `checked again`, `run again`, `added` and `removed`."""
    reason: str
    needs_confirmation: bool
    """Whether the task is a command or function that is kept only because its repetition is unconfirmed."""
    estimated_cost: float | None
    """The estimated cost of the action in US dollars, or None if there is no basis for an estimate."""


@dataclass(slots=True)
class AmendmentView(View):
    run: str
    tasks: list[TaskChangeView]
    counts: dict[str, int]
    """The number of tasks with each action."""
    settings: list[str]
    """The changed settings."""
    agents: list[str]
    """The added, removed and changed agents."""
    has_changes: bool
    estimated_cost: float
    cost_is_partial: bool
    """Whether some task has no estimate, which makes `estimated_cost` a lower bound."""
    digest: str
    """Identifies the tasks that are not kept. An amendment can require it, in order to match its preview."""
    is_applied: bool = False


@dataclass(frozen=True, slots=True)
class TaskCosts:
    """What the tasks of a run have cost in US dollars, by `seq`."""

    totals: dict[int, float]
    """The cost of each task, including its reviews and delegations."""
    reviews: dict[int, float]
    """The cost of each task's latest review."""


def read_task_costs(records: LedgerReader, run_id: str) -> TaskCosts:
    """Attribute the cost of each turn of the run `run_id` in `records` to the task that caused it."""
    costs, ticket_costs = TaskCosts({}, {}), defaultdict[int, float](float)
    if records.get_run(run_id).cost is None:
        return costs
    for turn in records.list_turns(run_id):
        if turn.usage and turn.usage.cost is not None:
            ticket_costs[turn.ticket] += turn.usage.cost
    owner_seqs: dict[int, int] = {}
    for ticket in records.list_tickets(run_id):  # A parent precedes its children.
        parent_seq = ticket.parent_seq
        is_task = parent_seq is None or ticket.is_required
        owner_seq = owner_seqs[ticket.seq] = ticket.seq if is_task else owner_seqs[parent_seq or 0]
        if ticket.seq in ticket_costs:
            costs.totals[owner_seq] = costs.totals.get(owner_seq, 0) + ticket_costs[ticket.seq]
            if ticket.policy.is_review:
                costs.reviews[owner_seq] = ticket_costs[ticket.seq]
    return costs


def build_amendment_view(run_context: RunContext, amendment: Amendment, costs: TaskCosts) -> AmendmentView:
    """Return the view of `amendment`, not yet applied to `run_context`, with estimates from `costs`."""
    estimator = _CostEstimator(run_context, costs)
    tasks = [
        TaskChangeView(
            outcome.task.id,
            outcome.effect.value,
            outcome.reason,
            outcome.needs_confirmation,
            estimator.estimate_cost(outcome),
        )
        for outcome in iterate_outcomes(run_context, amendment)
    ]
    return AmendmentView(
        run=run_context.run.id,
        tasks=tasks,
        counts=dict(Counter(task.action for task in tasks)),
        settings=[*amendment.changed_settings],
        agents=[*amendment.changed_agents],
        has_changes=amendment.has_changes,
        digest=amendment.digest,
        estimated_cost=sum(task.estimated_cost or 0 for task in tasks),
        cost_is_partial=any(task.estimated_cost is None for task in tasks),
    )


def parse_amendment_view(response: Accepted) -> AmendmentView:
    """Return the view in `response`, the response to an `Amend` request."""
    assert isinstance(response, AcceptedWithResult)
    result = response.result
    return result if isinstance(result, AmendmentView) else msgspec.convert(result, AmendmentView)


class _CostEstimator:
    def __init__(self, run_context: RunContext, costs: TaskCosts) -> None:
        """Create an estimator from the `costs` of the tasks of `run_context`."""
        self._run_context, self._costs, self._review_costs = run_context, costs.totals, costs.reviews
        costs_by_agent = defaultdict(list)
        for seq, cost in self._costs.items():
            if (ticket := run_context.tickets.get(seq)) and ticket.state is DONE:
                costs_by_agent[run_context.tasks[seq].target].append(cost)
        self._mean_costs = {agent: fmean(costs) for agent, costs in costs_by_agent.items()}

    def estimate_cost(self, outcome: TaskOutcome) -> float | None:
        """Return the expected cost of `outcome`: its task's earlier cost, or else its agent's mean."""
        seq = outcome.seq
        if outcome.effect is Effect.CHECKED_AGAIN and outcome.needs_review:
            review_costs = self._review_costs.values()
            return self._review_costs.get(seq or 0, fmean(review_costs) if review_costs else None)
        if outcome.effect not in (Effect.RUN_AGAIN, Effect.ADDED):
            return 0
        if self._costs and seq is not None and (ticket := self._run_context.tickets[seq]).state is DONE:
            tickets = [ticket, *self._run_context.dependencies.list_descendants(ticket)]
            if costs := [self._costs[each.seq] for each in tickets if each.seq in self._costs]:
                return sum(costs)
        estimate = self._estimate_new_task(outcome.task)
        return self._costs.get(seq) if estimate is None and seq is not None else estimate

    def _estimate_new_task(self, task: Task) -> float | None:
        """Return the expected cost of `task`, with its items and one iteration of its sub-graph."""
        if task.finished or task.kind in ("run", "call"):
            return 0
        costs = (
            [*map(self._estimate_new_task, task.graph.tasks)]
            if task.graph
            else [self._mean_costs.get(task.target)]
        )
        if None in costs:
            return None
        cost = sum(filter(None, costs))
        if task.for_each and task.for_each.task:
            return None if cost else 0
        return cost * (len(task.for_each.items) if task.for_each else 1)
