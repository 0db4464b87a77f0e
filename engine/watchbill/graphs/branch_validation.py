"""Finds the tasks that no combination of outputs lets run, and the enum values that no branch handles."""

import json
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import islice

from watchbill.formatting import format_list, quote_value
from watchbill.graphs.conditions import format_reference
from watchbill.graphs.output_types import FieldType
from watchbill.graphs.plan import Condition, OutputReference, Task
from watchbill.graphs.references import ReferenceChecker
from watchbill.parsing.document import Document, KeyPath

_Requirements = Mapping[OutputReference, frozenset[str]]
"""For each field, the JSON texts of the values with which a task is not skipped."""

_MAX_TRACKED_FIELD_COUNT = 64
"""Keeps the analysis linear. Omitting a requirement can only omit an error."""


def check_reachability(document: Document, list_path: KeyPath, tasks: Sequence[Task]) -> None:
    """Add an error to `document` for each of `tasks`, at `list_path`, whose conditions exclude each other,
    and a warning for each that can run without an output that it refers to.
    """
    index_by_id = {task.id: index for index, task in enumerate(tasks)}
    try:
        order = list(TopologicalSorter({task.id: task.dependencies for task in tasks}).static_order())
    except CycleError:  # `check_dependencies` reports it.
        return
    requirements_by_id: dict[str, _Requirements] = {}
    for task_id in filter(index_by_id.__contains__, order):
        task = tasks[index_by_id[task_id]]
        if task.finished:
            continue
        inherited = [] if task.always else [requirements_by_id.get(name, {}) for name in task.dependencies]
        requirements = (
            _unite_requirements(inherited) if task.join == "any" else _intersect_requirements(inherited)
        )
        key, remediation = "dependencies", "add `join: any`"
        if task.condition and all(requirements.values()):
            own_requirements = {task.condition.source: _encode_values(task.condition.values)}
            requirements = _intersect_requirements([own_requirements, requirements])
            key, remediation = "if_", "correct the condition or the dependencies"
        if source := next((source for source, values in requirements.items() if not values), None):
            description = (
                f"it needs branches that exclude each other on {quote_value(format_reference(source))}"
            )
            message = f"the task can never run, since {description}; {remediation}"
            document.add_error((*list_path, index_by_id[task_id], key), "NEVER_RUNS", message)
            continue
        requirements_by_id[task_id] = dict(islice(requirements.items(), _MAX_TRACKED_FIELD_COUNT))
        for key, source_id in _list_references(task) if task.always or task.join == "any" else ():
            if not _is_implied(requirements_by_id.get(source_id, {}), requirements):
                description = f"the task fails if `if` skips {quote_value(source_id)}, whose output it needs"
                message = f"{description}; refer to a task that always runs, or use `join: all`"
                document.add_warning((*list_path, index_by_id[task_id], key), "SKIPPABLE_SOURCE", message)


def _list_references(task: Task) -> list[tuple[str, str]]:
    """Return the key and the source task's id of each reference of `task` to an output."""
    references = [("if_", task.condition.source.task)] if task.condition else []
    references += [("for_each", task.for_each.task)] if task.for_each and task.for_each.task else []
    bindings = task.graph.bindings if task.graph else ()
    return references + [("with_", binding.source.task) for binding in bindings if binding.source]


def _is_implied(conclusion: _Requirements, premise: _Requirements) -> bool:
    return all(source in premise and premise[source] <= values for source, values in conclusion.items())


def check_enum_coverage(
    checker: ReferenceChecker, tasks: Sequence[Task], exit_condition: Condition | None
) -> None:
    """Warn of each enum value that no `if` in `tasks`, the list of `checker`, selects.

    The `exit_condition` of the enclosing loop handles its values too.
    """
    first_indexes: dict[OutputReference, int] = {}
    handled_values = (
        {exit_condition.source: {*_encode_values(exit_condition.values)}} if exit_condition else {}
    )
    for index, task in enumerate(tasks):
        if condition := task.condition:
            first_indexes.setdefault(condition.source, index)
            handled_values.setdefault(condition.source, set()).update(_encode_values(condition.values))
    for source, index in first_indexes.items():
        field_type = checker.get_field_type(source)
        values = field_type.values if isinstance(field_type, FieldType) else None
        if unhandled_values := sorted(_encode_values(values or ()) - handled_values[source]):
            name = quote_value(format_reference(source))
            description = f"no branch handles {format_list(unhandled_values)} in {name}"
            message = f"{description}; add a task for each value, or remove it from the enum"
            checker.document.add_warning((*checker.list_path, index, "if_"), "UNHANDLED_VALUE", message)


def _encode_values(values: Sequence[object]) -> frozenset[str]:
    return frozenset(
        json.dumps(
            int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False
        )
        for value in values
    )


def _intersect_requirements(conjuncts: Sequence[_Requirements]) -> _Requirements:
    requirements: dict[OutputReference, frozenset[str]] = {}
    for conjunct in conjuncts:
        for source, values in conjunct.items():
            requirements[source] = requirements[source] & values if source in requirements else values
    return requirements


def _unite_requirements(alternatives: Sequence[_Requirements]) -> _Requirements:
    return {
        source: frozenset[str]().union(*(alternative[source] for alternative in alternatives))
        for source in (alternatives[0] if alternatives else ())
        if all(source in alternative for alternative in alternatives)
    }
