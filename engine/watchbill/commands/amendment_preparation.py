"""The caller's side of `amend`: compiling the edited files into a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from watchbill.commands import preflight, submission
from watchbill.commands.commit_planning import resolve_commit_settings
from watchbill.commands.forge_access import locate_forge_with_token
from watchbill.commands.replanning import SourceEdits, load_pinned_run, replan_run
from watchbill.errors import RequestError
from watchbill.execution.environment_store import EnvironmentStore
from watchbill.queries.id_resolution import find_named_run
from watchbill.runtime import alerts
from watchbill.runtime.amendment_requests import Amend
from watchbill.runtime.registry import LocalContext, Query, register_handler


@dataclass(frozen=True, slots=True)
class PreparedAmendment:
    request: Amend
    notes: Sequence[str]


class PrepareAmendment(Query[PreparedAmendment], frozen=True, kw_only=True):
    """A query for the request that applies the current files, with `edits`, to the run `id`.

    The other fields are those of `Amend`.
    """

    id: str
    env: Mapping[str, str]
    edits: SourceEdits = SourceEdits()
    repeat: Sequence[str] = ()
    keep_work: bool = False
    refresh_env: bool = False


@register_handler(PrepareAmendment)
def prepare_amendment(context: LocalContext, request: PrepareAmendment) -> PreparedAmendment:
    with context.ledger.open_snapshot() as records:
        run_id = find_named_run(records, request.id)
        records.require_not_quarantined(run_id)
        pinned_run = load_pinned_run(records, run_id)
    run, pinned_plan = pinned_run.run, pinned_run.plan
    run.require_not_discarded()
    replan, checkout = replan_run(pinned_run, request.edits, request.env), run.repository
    project = replan.project
    catalog = submission.build_publish_request(context.ledger, project)
    plan, required_checkout = preflight.add_worker_requirements(project, replan.plan, checkout)
    if checkout and required_checkout and required_checkout.remote and not checkout.remote:
        raise RequestError(
            "CANNOT_AMEND", f"run {run_id} was started without workers; remove runsOn, or start a new run"
        )
    alerts.validate_urls(plan.notify)
    stored_environment = None if request.refresh_env else EnvironmentStore(context.home).load(run_id)
    turn_env = stored_environment.shell if stored_environment else request.env
    notes = [*replan.notes, *preflight.check_backends(context.home, project, plan, turn_env)]
    new_hooks = None
    if checkout and plan.runs_hooks and not pinned_plan.runs_hooks:
        checkout, hook_notes = resolve_commit_settings(plan, checkout, turn_env)
        new_hooks, notes = checkout.hooks, notes + hook_notes
    if checkout and plan.deliver not in ("branch", pinned_plan.deliver):
        locate_forge_with_token(checkout.root, plan.forge, turn_env)  # A dry run reports its errors too.
    if checkout and checkout.hooks and plan.runs_hooks:
        preflight.require_hook_sandbox(project, plan, turn_env)
    plan = replace(plan, has_sandboxed_agents=preflight.has_sandboxed_agents(project, plan))
    amend_request = Amend.from_arguments(
        id=run_id,
        plan=plan,
        catalog=catalog,
        env=dict(request.env),
        refresh_env=request.refresh_env,
        repeat=tuple(request.repeat),
        keep_work=request.keep_work,
        hooks=new_hooks,
        base_revision=run.revision,
    )
    return PreparedAmendment(amend_request, notes)
