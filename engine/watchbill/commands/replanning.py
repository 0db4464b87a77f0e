"""Compiling a run's graph, settings and team again, with the options that the run was submitted with."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from watchbill.catalog.project import Project, assemble_project, has_settings_file, load_project
from watchbill.commands import submission
from watchbill.commands.context_files import find_exclusion_reason
from watchbill.commands.setup_planning import resolve_provisioning
from watchbill.commands.submission import GraphSource, LeadRunSource, SubmitOptions
from watchbill.core.model.run import Run
from watchbill.errors import RequestError
from watchbill.git import repository
from watchbill.graphs.builtin import list_builtin_graphs, locate_graph
from watchbill.graphs.loader import read_graph
from watchbill.graphs.plan import Plan, Task
from watchbill.graphs.plan_source import PlanSource
from watchbill.graphs.schema import Graph, Isolation
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader
from watchbill.parsing.diagnostics import InvalidFilesError
from watchbill.parsing.document import Document

_LocatedSource = Path | Mapping[str, Any] | list[Any] | Graph | LeadRunSource


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceEdits:
    """What replaces the options with which a run was submitted."""

    graph: GraphSource | None = None
    """The graph to use instead of the run's own."""
    inputs: Mapping[str, str] | None = None
    checks: Sequence[str] | None = None
    """The checks of a mission, or of a run that has one task and no graph file."""


@dataclass(frozen=True, slots=True)
class Replan:
    project: Project
    plan: Plan
    notes: Sequence[str]
    """The warnings about the files."""


@dataclass(frozen=True, slots=True)
class PinnedRun:
    """The records of a run that compiling it again requires, whose size is independent of its task count."""

    run: Run
    plan: Plan
    lead_task: Task | None
    """The task of a mission's lead, or None for any other run."""


def load_pinned_run(records: LedgerReader, run_id: str) -> PinnedRun:
    """Return the `PinnedRun` of `run_id` in `records`."""
    plan = records.get_plan(run_id)
    lead_tasks = records.list_tasks(run_id, 0) if plan.kind == "mission" else []
    if plan.kind == "mission" and not lead_tasks:
        raise CorruptRecordError(run_id, "a task record in the ledger is missing or corrupt")
    return PinnedRun(records.get_run(run_id), plan, lead_tasks[0] if lead_tasks else None)


def replan_run(pinned_run: PinnedRun, edits: SourceEdits, env: Mapping[str, str]) -> Replan:
    """Compile the current files of `pinned_run`, with `edits`. `env` locates installed backends.

    Raise `InvalidFilesError` for an error in the files, and `RequestError` for a change to something that is
    fixed when a run starts.
    """
    pinned_plan, checkout = pinned_run.plan, pinned_run.run.repository
    pinned_source = pinned_plan.source or PlanSource(
        input_names=tuple(pinned_plan.inputs), has_workspace_override=True
    )
    source = _locate_source(pinned_run, pinned_source, edits)
    project = _load_project(pinned_plan, source)
    inputs = {name: pinned_plan.inputs[name] for name in pinned_source.input_names}
    is_workspace_fixed = pinned_source.has_workspace_override or not isinstance(source, Path)
    options = SubmitOptions(
        env=env,
        inputs=inputs | dict(edits.inputs or {}),
        workspace=Path(pinned_plan.workspace) if is_workspace_fixed else None,
        sandbox=not pinned_source.has_sandbox_override,
    )
    # A backend that was detected at submission stays the default, whatever is installed now.
    backend = (
        pinned_plan.default_backend if pinned_plan.default_backend in project.settings.backend_names else None
    )
    try:
        project, result = submission.plan_source(source, project, options, backend=backend)
    except InvalidFilesError as error:
        if all(diagnostic.code != "UNKNOWN_INPUT" for diagnostic in error.diagnostics):
            raise
        # The graph may no longer declare a pinned input. Only this rare case parses the file twice.
        declared_inputs = read_graph(source)[1].inputs
        inputs = {name: value for name, value in inputs.items() if name in declared_inputs}
        options = replace(options, inputs=inputs | dict(edits.inputs or {}))
        project, result = submission.plan_source(source, project, options, backend=backend)
    plan = result.plan
    _require_same_location(pinned_run, plan)
    if checkout:
        plan, _ = resolve_provisioning(plan, checkout)
    notes = [*map(str, (*project.warnings, *result.warnings))]
    new_source = submission.describe_source(source, options, plan)
    context_digests = dict(new_source.context_digests)
    for path in sorted(new_source.find_changed_context(pinned_source)):
        if reason := find_exclusion_reason(pinned_run.run, pinned_plan.workspace, path):
            context_digests[path] = pinned_source.context_digests[path]
            notes.append(f"{path} changed, but no task runs again for it: {reason}. See `watchbill redo`.")
    plan = replace(
        plan,
        sandbox=plan.sandbox and options.sandbox,
        isolation=pinned_plan.isolation,
        requested_isolation=plan.isolation,
        base=pinned_plan.base,
        forge=plan.forge or pinned_plan.forge,  # A trigger sets it, to withhold the token from agents.
        recorded_durations=pinned_plan.recorded_durations,
        source=replace(
            new_source,
            context_digests=context_digests,
            has_workspace_override=pinned_source.has_workspace_override,
        ),
    )
    if isinstance(source, LeadRunSource):
        plan = replace(plan, lead_model=pinned_plan.lead_model)
    return Replan(project, plan, notes)


def _locate_source(pinned_run: PinnedRun, pinned_source: PlanSource, edits: SourceEdits) -> _LocatedSource:
    """Return what `pinned_run`, which has `pinned_source`, is compiled from after `edits`."""
    run, plan = pinned_run.run, pinned_run.plan
    if plan.kind != "graph":
        if edits.graph is not None or edits.inputs or (edits.checks is not None and plan.kind == "chat"):
            raise RequestError(
                "USAGE", f"run {run.id} is a {plan.kind}, which has no graph; pass only the run's id"
            )
        return _build_lead_source(pinned_run, edits.checks)
    if edits.checks is not None and (edits.graph is not None or not pinned_source.inline_graph):
        raise RequestError(
            "USAGE", f"run {run.id} is neither a mission nor a `run --task`; edit `checks` in its graph"
        )
    if edits.graph is not None:
        return locate_graph(edits.graph) if isinstance(edits.graph, str | PathLike) else edits.graph
    if pinned_source.graph_path:
        return list_builtin_graphs().get(pinned_source.graph_path) or Path(pinned_source.graph_path)
    if not pinned_source.inline_graph:
        raise RequestError("NO_GRAPH_FILE", f"run {run.id} has no recorded graph file; pass the edited graph")
    graph: dict[str, Any] = json.loads(pinned_source.inline_graph)
    if edits.checks is not None:
        graph["tasks"][0]["checks"] = list(edits.checks)
    return graph


def _build_lead_source(pinned_run: PinnedRun, checks: Sequence[str] | None) -> LeadRunSource:
    """Return the source of the mission or chat `pinned_run`. `checks` replaces a mission's checks."""
    plan = pinned_run.plan
    if plan.kind == "chat":
        return LeadRunSource("chat", plan.lead)
    task = pinned_run.lead_task
    assert task
    if checks is None:
        checks = () if task.checks == plan.task_defaults.checks else [check.name for check in task.checks]
    return LeadRunSource("mission", plan.lead, task.description, checks, isolation=_get_isolation(plan))


def _get_isolation(plan: Plan) -> Isolation | None:
    """Return the isolation that was requested explicitly for `plan`, or None."""
    isolation = plan.requested_isolation or plan.isolation
    return None if isolation == "if-possible" else isolation


def _load_project(pinned_plan: Plan, source: _LocatedSource) -> Project:
    """Load the project of `pinned_plan`. If it has none, look for a new one above `source` or the workspace.

    The caller's working directory is irrelevant.
    """
    if pinned_plan.project:
        return load_project(Path(pinned_plan.project))
    workspace = Path(pinned_plan.workspace)
    is_own_file = isinstance(source, Path) and source not in list_builtin_graphs().values()
    directories = [*source.absolute().parents] if isinstance(source, Path) and is_own_file else []
    root = next(filter(has_settings_file, (*directories, workspace)), None)
    return load_project(root) if root else assemble_project(None, Document({}))


def _require_same_location(pinned_run: PinnedRun, plan: Plan) -> None:
    """Raise CANNOT_AMEND if `plan` would work in another directory than `pinned_run` does."""
    run, pinned_plan = pinned_run.run, pinned_run.plan
    if plan.workspace != pinned_plan.workspace:
        raise RequestError(
            "CANNOT_AMEND",
            f"the workspace of run {run.id} is {pinned_plan.workspace}, and the graph names "
            f"{plan.workspace}; restore `workspace`, or start a new run",
        )
    is_newly_requested = plan.isolation not in ("none", pinned_plan.requested_isolation)
    if (
        not run.repository
        and is_newly_requested
        and (plan.isolation == "worktree" or repository.is_in_repository(Path(plan.workspace)))
    ):
        raise RequestError(
            "CANNOT_AMEND",
            f"run {run.id} works in the checkout itself, and the edited graph needs a worktree; "
            "set `isolation: none`, or start a new run",
        )
