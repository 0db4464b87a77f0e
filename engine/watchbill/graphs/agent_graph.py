"""Graphs submitted by agents, which cannot contain commands, paths or limits."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from watchbill.catalog.generation import Generation
from watchbill.catalog.settings import DEFAULT_AGENT, DEFAULT_REVIEWER
from watchbill.formatting import format_list, quote_value
from watchbill.graphs.dependency_validation import check_dependencies
from watchbill.graphs.loader import check_has_tasks, check_task_name, normalize_task_list
from watchbill.graphs.plan import Check, Plan, Task, TaskDefaults
from watchbill.graphs.schema import Graph, GraphTask, Priority
from watchbill.parsing import limits
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.key_matching import to_camel_case
from watchbill.parsing.scalar_types import Name, OneOrMany, Text
from watchbill.parsing.strict_model import StrictModel
from watchbill.parsing.validation import validate_document

_OPERATOR_ONLY_ERROR = ("NOT_ALLOWED", "only a graph that a person runs may set this; remove it")


class _SubmittedTask(StrictModel):
    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = {
        **GraphTask.misplaced_keys,
        **dict.fromkeys(
            map(to_camel_case, (*GraphTask.model_fields, *Graph.model_fields)), _OPERATOR_ONLY_ERROR
        ),
    }

    id: Name | None = None
    title: Name | None = None
    description: Text | None = None
    assignee: Name | None = None
    dependencies: OneOrMany[Name] = ()
    priority: Priority = 1
    acceptance_criteria: OneOrMany[Name] = ()
    checks: OneOrMany[Name] = ()


class _SubmittedGraph(StrictModel):
    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = dict.fromkeys(
        map(to_camel_case, Graph.model_fields), _OPERATOR_ONLY_ERROR
    )

    tasks: tuple[_SubmittedTask, ...] = ()


def plan_submitted_graph(
    graph: object, generation: Generation, plan: Plan, allowed_agents: Collection[str]
) -> tuple[Task, ...]:
    """Resolve `graph` into tasks, using the agents of `generation` and the checks, defaults and limits of
    `plan`.

    Each assignee must be in `allowed_agents`. Raise `InvalidFilesError` with all errors.
    """
    document = normalize_task_list(Document(graph), limits.MAX_SUBMITTED_TASK_COUNT)
    entries = validate_document(document, _SubmittedGraph).tasks
    check_has_tasks(document, entries)
    tasks = tuple(
        _resolve_task(document, index, entry, generation, plan, allowed_agents)
        for index, entry in enumerate(entries)
    )
    check_dependencies(document, tasks)
    document.raise_errors()
    return tasks


def build_submitted_graph_schema(plan: Plan, allowed_agents: Collection[str]) -> dict[str, object]:
    """Return the JSON Schema of a graph for a caller that may assign `allowed_agents` and use the named
    checks of `plan`.

    The schema avoids references and unions, which some models do not support.
    """
    string_schema = {"type": "string"}
    property_schemas: dict[str, Mapping[str, object]] = {
        "id": string_schema,
        "title": string_schema,
        "description": string_schema,
        "dependencies": {"type": "array", "items": string_schema},
        "priority": {"type": "integer"},
        "acceptance_criteria": {"type": "array", "items": string_schema},
    }
    properties = {
        to_camel_case(name): {**property_schema, "description": GraphTask.model_fields[name].description}
        for name, property_schema in property_schemas.items()
    }
    properties["assignee"] = {**string_schema, "enum": sorted(allowed_agents)}
    if plan.checks:
        properties["checks"] = {"type": "array", "items": {**string_schema, "enum": sorted(plan.checks)}}
    required = ["title"] if _get_default_assignee(allowed_agents) else ["title", "assignee"]
    return _build_object_schema(
        {"tasks": {"type": "array", "items": _build_object_schema(properties, required)}}, ["tasks"]
    )


def _build_object_schema(properties: Mapping[str, object], required: list[str]) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": required}


def _resolve_task(
    document: Document,
    index: int,
    entry: _SubmittedTask,
    generation: Generation,
    plan: Plan,
    allowed_agents: Collection[str],
) -> Task:
    key_path = ("tasks", index)
    check_task_name(document, key_path, entry.id or entry.title)
    for name in entry.checks:
        if name not in plan.checks:
            document.report_unknown_name(
                (*key_path, "checks", name), "UNKNOWN_CHECK", "named check", name, plan.checks
            )
    task_id = entry.id or f"t{index + 1}"
    assignee = _resolve_assignee(document, key_path, entry.assignee, generation, allowed_agents)
    role_config = generation.agents[assignee].child if assignee in generation.agents else None
    defaults = plan.task_defaults if role_config and role_config.can_write else TaskDefaults()
    return Task(
        id=task_id,
        title=entry.title or task_id,
        kind="agent",
        target=assignee,
        description=entry.description or entry.title or task_id,
        dependencies=tuple(dict.fromkeys(entry.dependencies)),
        priority=entry.priority,
        criteria=entry.acceptance_criteria,
        checks=tuple(Check(name=name, command=plan.checks.get(name, "")) for name in entry.checks)
        or defaults.checks,
        requires_changes=defaults.requires_changes,
        limits=plan.agent_limits,
        reviewer=DEFAULT_REVIEWER
        if entry.acceptance_criteria and DEFAULT_REVIEWER in allowed_agents
        else None,
    )


def _resolve_assignee(
    document: Document,
    task_path: KeyPath,
    declared_assignee: str | None,
    generation: Generation,
    allowed_agents: Collection[str],
) -> str:
    key_path, name = (*task_path, "assignee"), declared_assignee or _get_default_assignee(allowed_agents)
    remediation = (
        f"assign one of {format_list(sorted(allowed_agents))}" if allowed_agents else "do the work yourself"
    )
    if name is None:
        if not document.has_error(key_path):
            document.add_error(task_path, "MISSING_KEY", f"the task has no assignee; {remediation}")
    elif name not in generation.agents:
        document.report_unknown_name(key_path, "UNKNOWN_ASSIGNEE", "agent", name, sorted(allowed_agents))
    elif name not in allowed_agents:
        document.add_error(key_path, "NOT_ALLOWED", f"you may not call {quote_value(name)}; {remediation}")
    return name or ""


def _get_default_assignee(allowed_agents: Collection[str]) -> str | None:
    if len(allowed_agents) == 1:
        return next(iter(allowed_agents))
    return DEFAULT_AGENT if DEFAULT_AGENT in allowed_agents else None
