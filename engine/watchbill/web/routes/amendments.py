"""Routes that amend a run, and that preview its removal."""

import asyncio
from typing import Any

from fastapi import APIRouter
from pydantic import Field

from watchbill.commands.amendment_preparation import PrepareAmendment
from watchbill.commands.amendment_preview import PreviewAmendment
from watchbill.commands.discard import DiscardView, PreviewDiscard
from watchbill.commands.replanning import SourceEdits
from watchbill.queries.amendment_views import AmendmentView, parse_amendment_view
from watchbill.web.dashboard_environment import load_dashboard_environment
from watchbill.web.routes.dependencies import AbsolutePath, AppDependency, QueryAppDependency, RequestBody
from watchbill.web.routes.run_start import RunVariables, capture_inherited_variables

router = APIRouter(tags=["runs"])


class AmendRunRequest(RequestBody):
    graph: AbsolutePath | dict[str, Any] | list[Any] | None = Field(
        None, description="The edited graph, or its absolute path. Default: the run's own file."
    )
    dry_run: bool = Field(False, description="Only return what would happen.")
    digest: str | None = Field(
        None, description="The `digest` of a dry run. The request is refused if its effect would differ."
    )
    inputs: dict[str, str] = Field({}, description="The inputs that change.")
    checks: tuple[str, ...] | None = Field(None, description="The new checks of a mission or a single task.")
    repeat: tuple[str, ...] = Field((), description="The commands and functions that may run a second time.")
    keep_work: bool = Field(False, description="Keep work whose only change is its agent or model.")
    env: RunVariables = Field(
        {}, description="Variables that replace the run's environment, if any are given."
    )
    use_dashboard_env: bool = Field(
        False, description="A run without a stored environment gets that of the latest `watchbill ui`."
    )


@router.post("/runs/{run}/amend", name="amend_run")
async def amend_run(operator_app: AppDependency, run: str, body: AmendRunRequest) -> AmendmentView:
    """Apply the edited graph, settings and team to `run`, and return what happens to each task."""
    home = operator_app.commands.loop.home
    dashboard_env = load_dashboard_environment(home) if body.use_dashboard_env else {}
    query = PrepareAmendment(
        id=run,
        env=capture_inherited_variables() | dashboard_env | body.env,
        edits=SourceEdits(graph=body.graph, inputs=body.inputs, checks=body.checks),
        repeat=body.repeat,
        keep_work=body.keep_work,
        refresh_env=bool(body.env),
    )
    prepared = await asyncio.to_thread(operator_app.execute, query)
    if body.dry_run:
        return await asyncio.to_thread(operator_app.execute, PreviewAmendment(prepared.request))
    request = prepared.request.model_copy(update={"digest": body.digest})
    return parse_amendment_view(await operator_app.commands.execute(request))


@router.get("/runs/{run}/discard", name="preview_discard")
def preview_discard(operator_app: QueryAppDependency, run: str) -> DiscardView:
    """Return what `POST /operations/discard` would remove from `run`."""
    return operator_app.execute(PreviewDiscard(run))
