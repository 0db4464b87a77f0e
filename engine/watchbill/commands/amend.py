"""The engine side of `amend`: one transaction that publishes the team and changes the run."""

import asyncio

from watchbill.commands import run_admission
from watchbill.commands.amendment_preview import PreviewAmendment, plan_request
from watchbill.commands.context import CommandContext
from watchbill.commands.forge_access import locate_delivery
from watchbill.commands.rework_transaction import commit_with_environment
from watchbill.core import run_creation
from watchbill.core.amendment import application, settings_changes
from watchbill.core.model.run_context import RunContext
from watchbill.errors import RequestError
from watchbill.execution.environment_store import Environment
from watchbill.queries.amendment_views import AmendmentView, build_amendment_view, read_task_costs
from watchbill.queries.id_resolution import find_named_run
from watchbill.runtime.amendment_requests import Amend
from watchbill.runtime.registry import execute_local_request, register_handler
from watchbill.runtime.requests import AcceptedWithResult


class _UnvalidatedRevertsError(RequestError):
    """The refusal of an amendment that may revert commits, which git cannot test within a batch.

    The handler catches it, so no client receives it.
    """

    def __init__(self) -> None:
        super().__init__(type(self).__name__, "the reverts have not been validated")


@register_handler(Amend)
async def amend_run(context: CommandContext, request: Amend) -> AcceptedWithResult:
    """Amend the run `request.id`, and return its ID and the `AmendmentView` of what was applied."""
    loop = context.loop
    with context.open_snapshot() as records:
        request = request.model_copy(update={"id": find_named_run(records, request.id)})
    await loop.require_workers(request.plan)
    try:
        view = await _commit_amendment(context, request, are_reverts_validated=False)
    except _UnvalidatedRevertsError:
        preview = await asyncio.to_thread(
            execute_local_request, PreviewAmendment(request), loop.home, lambda: loop.ledger
        )
        request = request.model_copy(update={"digest": request.digest or preview.digest})
        view = await _commit_amendment(context, request, are_reverts_validated=True)
    view.is_applied = True
    return AcceptedWithResult(request.id, result=view)


async def _commit_amendment(
    context: CommandContext, request: Amend, *, are_reverts_validated: bool
) -> AmendmentView:
    """Plan and apply `request` in one batch of `context`, and return the view of its effect.

    Unless `are_reverts_validated`, raise `_UnvalidatedRevertsError` if it removes a task from a run that has
    a branch.
    """
    run_id = request.id

    def apply_request(run_context: RunContext) -> AmendmentView:
        engine_state = run_context.engine_state
        project = run_admission.build_published_project(engine_state, request.catalog)
        amendment = plan_request(run_context, request)
        application.require_current_amendment(run_context, amendment, request.digest, request.base_revision)
        if run_context.run.repository and amendment.removes_tasks and not are_reverts_validated:
            raise _UnvalidatedRevertsError
        view = build_amendment_view(run_context, amendment, costs)
        application.apply_amendment(run_context, amendment)
        settings_changes.enable_hooks(run_context, request.hooks)
        settings_changes.enable_delivery(run_context, location)
        run_creation.publish_project(engine_state, project, request.catalog.generation)
        return view

    async with context.lock_runs(run_id):
        environment = _build_environment(request, context.loop.environment_store.load(run_id))
        with context.open_snapshot() as records:
            has_new_mode = records.get_plan(run_id).deliver != request.plan.deliver
            costs = read_task_costs(records, run_id)
        location = await locate_delivery(request.plan, environment.shell) if has_new_mode else None
        return await commit_with_environment(context.loop, run_id, environment, apply_request)


def _build_environment(request: Amend, stored_environment: Environment | None) -> Environment:
    """Return the environment with the secrets of `request.plan`.

    Its shell variables are those of `stored_environment`, unless that is None or `request` replaces them.
    """
    shell = stored_environment.shell if stored_environment and not request.refresh_env else request.env
    backends = {name: dict(spec.env) for name, spec in request.plan.backends.items()}
    return Environment(shell, backends, request.plan.notify)
