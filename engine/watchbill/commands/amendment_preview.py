"""The effect that an `Amend` request would have on a run, as the ledger now has it."""

from watchbill.core.amendment.preview import Amendment, AmendmentOptions, plan_amendment
from watchbill.core.model.run_context import RunContext
from watchbill.ledger.run_loader import load_run
from watchbill.queries.amendment_views import AmendmentView, build_amendment_view, read_task_costs
from watchbill.runtime.amendment_requests import Amend
from watchbill.runtime.registry import LocalContext, Query, register_handler


class PreviewAmendment(Query[AmendmentView], frozen=True):
    """A query for the effect of `request`, whose `id` must be a complete run id."""

    request: Amend


@register_handler(PreviewAmendment)
def preview_amendment(context: LocalContext, query: PreviewAmendment) -> AmendmentView:
    with context.ledger.open_snapshot() as records:
        run_context = load_run(records, query.request.id)
        costs = read_task_costs(records, query.request.id)
    amendment = plan_request(run_context, query.request)
    if amendment.removes_tasks:
        from watchbill.commands.rework import require_clean_reverts  # Slow to import.

        require_clean_reverts(context.home, run_context, amendment.revision)
    return build_amendment_view(run_context, amendment, costs)


def plan_request(run_context: RunContext, request: Amend) -> Amendment:
    """Return the effect of `request` on `run_context`."""
    options = AmendmentOptions(confirmed_ids=frozenset(request.repeat), keeps_work=request.keep_work)
    return plan_amendment(run_context, request.plan, request.catalog.generation, options)
