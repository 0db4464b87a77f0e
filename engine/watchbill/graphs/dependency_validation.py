"""Validates task ids and the dependencies between tasks."""

import unicodedata
from collections.abc import Container, Sequence

from watchbill.formatting import quote_value
from watchbill.graphs.for_each import build_item_id, parse_item_id
from watchbill.graphs.plan import Task
from watchbill.parsing import limits
from watchbill.parsing.cycles import find_cycles, format_cycle
from watchbill.parsing.document import Document, KeyPath

_MAX_FILE_NAME_BYTES = 255


def check_dependencies(
    document: Document,
    tasks: Sequence[Task],
    list_path: KeyPath = ("tasks",),
    enclosing_ids: Container[str] = (),
) -> None:
    """Add an error to `document` for each invalid id, unknown dependency and cycle in `tasks`, the list at
    `list_path`. `enclosing_ids` are the ids of the tasks around an inline sub-graph.
    """
    index_by_id = _index_tasks(document, tasks, list_path)
    _check_item_ids(document, tasks, list_path)
    has_forward_dependency = False
    for index, task in enumerate(tasks):
        for dependency in task.dependencies:
            if dependency in index_by_id:
                has_forward_dependency |= index_by_id[dependency] >= index
                continue
            key_path = (*list_path, index, *_get_dependency_path(task, dependency))
            if dependency in enclosing_ids:
                remediation = "move the reference to the sub-graph's task, and pass values in `with`"
                message = f"task {quote_value(dependency)} is outside this sub-graph; {remediation}"
                document.add_error(key_path, "UNKNOWN_DEPENDENCY", message)
            else:
                document.report_unknown_name(key_path, "UNKNOWN_DEPENDENCY", "task", dependency, index_by_id)
    if not has_forward_dependency:  # Tasks that depend only on earlier ones cannot form a cycle.
        return
    for cycle in find_cycles({task_id: tasks[index].dependencies for task_id, index in index_by_id.items()}):
        message = f"tasks have a dependency cycle: {format_cycle(cycle)}; remove one of these dependencies"
        index = index_by_id[cycle[0]]
        document.add_error(
            (*list_path, index, *_get_dependency_path(tasks[index], cycle[1])), "CYCLE", message
        )


def _get_dependency_path(task: Task, dependency: str) -> KeyPath:
    if task.for_each and task.for_each.task == dependency:
        return ("for_each", "task")
    if task.condition and task.condition.source.task == dependency:
        return ("if_", "task")
    for binding in task.graph.bindings if task.graph else ():
        if binding.source and binding.source.task == dependency:
            return ("with_", binding.name, "task")
    return ("dependencies", dependency)


def _check_item_ids(document: Document, tasks: Sequence[Task], list_path: KeyPath) -> None:
    """Add an error to `document` for each `forEach` expansion in `tasks` that would produce an overlong or
    duplicate id.
    """
    for_each_ids = {}
    for index, task in enumerate(tasks):
        if not task.for_each:
            continue
        for_each_ids[_normalize_file_name(task.id)] = task.id
        if len(build_item_id(task.id, limits.MAX_TASK_COUNT).encode()) > _MAX_FILE_NAME_BYTES:
            message = f"the id with an item number would exceed {_MAX_FILE_NAME_BYTES} bytes; shorten the id"
            document.add_error((*list_path, index, "id"), "BAD_ID", message)
    for index, task in enumerate(tasks if for_each_ids else ()):
        if (parts := parse_item_id(task.id)) and (
            parent_id := for_each_ids.get(_normalize_file_name(parts[0]))
        ):
            message = (
                f"an item of {quote_value(parent_id)} would also have the id {quote_value(task.id)}; "
                f"rename one task"
            )
            document.add_error((*list_path, index, "id"), "DUPLICATE_ID", message)


def _normalize_file_name(task_id: str) -> str:
    """Return `task_id` case-folded and NFD-normalized, for detecting file name collisions on any file
    system.
    """
    return unicodedata.normalize("NFD", task_id).casefold()


def _index_tasks(document: Document, tasks: Sequence[Task], list_path: KeyPath) -> dict[str, int]:
    """Return the index of each of `tasks` by id.

    Ids are used as output file names, so add an error to `document` for each id that is invalid or collides
    on any file system.
    """
    index_by_id: dict[str, int] = {}
    index_by_file_name: dict[str, int] = {}
    for index, task in enumerate(tasks):
        name = task.id
        if (
            "/" in name
            or name in (".", "..")
            or not name.isprintable()
            or len(name.encode()) > _MAX_FILE_NAME_BYTES
        ):
            remediation = f"use up to {_MAX_FILE_NAME_BYTES} bytes, with no slash or invisible character"
            document.add_error(
                (*list_path, index, "id"),
                "BAD_ID",
                f"{quote_value(name)} is not a valid file name; {remediation}",
            )
        first_index = index_by_file_name.setdefault(_normalize_file_name(name), index)
        if first_index != index:
            first_id = tasks[first_index].id
            collision_note = "" if first_id == name else ", which some file systems treat as equal"
            message = f"task {first_index + 1} has the id {quote_value(first_id)}{collision_note}; rename one"
            document.add_error((*list_path, index, "id"), "DUPLICATE_ID", message)
        index_by_id.setdefault(name, index)
    return index_by_id
