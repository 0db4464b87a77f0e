"""Validation of a project and a graph, shared by all interfaces. It executes no task."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from watchbill.catalog.abi import Abi
from watchbill.catalog.delegation_depth import find_unreachable_agents
from watchbill.catalog.project import (
    Project,
    build_missing_settings_error,
    find_owning_project,
    get_abi_diagnostics,
    has_settings_file,
    load_project,
)
from watchbill.commands.effort_validation import validate_efforts
from watchbill.commands.published_abi import find_published_abi
from watchbill.graphs.builtin import locate_graph
from watchbill.graphs.mermaid import render_mermaid
from watchbill.graphs.plan import iterate_tasks
from watchbill.graphs.planner import GraphSource, PlanResult, check_graph, plan_graph
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError, sort_diagnostics
from watchbill.runtime.registry import LocalContext, Query, register_handler


@dataclass(slots=True)
class ValidationResult:
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    agent_count: int = 0
    task_count: int | None = None
    """The number of planned tasks, including nested ones, or None if no graph was planned."""
    mermaid: str | None = None
    """The graph as a Mermaid flowchart, if it was requested and the graph was planned."""

    def to_document(self) -> dict[str, object]:
        return {
            "ok": not self.errors,
            "errors": [diagnostic.to_dict() for diagnostic in self.errors],
            "warnings": [diagnostic.to_dict() for diagnostic in self.warnings],
            **({"mermaid": self.mermaid} if self.mermaid else {}),
        }


class Validate(Query[ValidationResult], frozen=True):
    """A query that validates a project and, if `source` is a graph, that graph.

    Errors in files are returned, not raised.
    """

    source: GraphSource | str | None
    """A graph, its path or a built-in graph's name; or the path of a settings or agent file."""
    project_root: Path | None = None
    inputs: Mapping[str, str] | None = None
    """The graph's inputs. If not None, validation also requires every input and an installed backend, as a
    run does.
    """
    workspace: Path | None = None
    """The override for the graph's workspace. It applies only if `inputs` is not None."""
    mermaid: bool = False
    """Whether to render the graph as a Mermaid flowchart."""


@register_handler(Validate)
def validate_files(context: LocalContext, request: Validate) -> ValidationResult:
    result = ValidationResult()
    try:
        project, graph = _load_sources(request)
        project = replace(project, published_abi=get_published_abi(context, GetPublishedAbi(project.root)))
        result.errors += (*get_abi_diagnostics(project, project.published_abi), *validate_efforts(project))
        result.warnings += (*project.warnings, *find_unreachable_agents(project))
        result.agent_count = len(project.generation.agents)
        if graph is not None:
            plan_result = _plan_graph(graph, project, request)
            result.errors += (*validate_efforts(project, plan_result),)
            result.warnings += plan_result.warnings
            result.task_count = sum(1 for _ in iterate_tasks(plan_result.plan.tasks))
            result.mermaid = render_mermaid(plan_result.plan.tasks) if request.mermaid else None
    except InvalidFilesError as error:
        result.errors += error.diagnostics
    return replace(result, errors=sort_diagnostics(result.errors))


class GetPublishedAbi(Query[Abi], frozen=True):
    """A query for the ABI declared by the published generations of the project at `project_root`."""

    project_root: Path | None


@register_handler(GetPublishedAbi)
def get_published_abi(context: LocalContext, request: GetPublishedAbi) -> Abi:
    # Avoids the slow import of the database library when there is no ledger.
    if not (context.home.database_url or context.home.ledger_path.exists()):
        return Abi()
    return find_published_abi(context.ledger, request.project_root) or Abi()


def _load_sources(request: Validate) -> tuple[Project, GraphSource | None]:
    """Return the project, and `request.source` unless it is one of the project's own files."""
    source, root = request.source, request.project_root
    if not isinstance(source, str | Path):
        return load_project(root), source
    path = locate_graph(source)
    if (owner_root := find_owning_project(path)) is None:
        return load_project(root, near=path), path
    if not has_settings_file(owner_root) and not (root and root.resolve() == owner_root.resolve()):
        raise build_missing_settings_error(owner_root)
    return load_project(owner_root), None


def _plan_graph(graph: GraphSource, project: Project, request: Validate) -> PlanResult:
    if request.inputs is None:
        return check_graph(graph, project, env=os.environ)
    return plan_graph(graph, project, inputs=request.inputs, workspace=request.workspace, env=os.environ)
