"""Normalizes imported task lists.

A defect is a note in a finished task, and an error in a task that will run.
"""

from collections.abc import Sequence
from dataclasses import replace

import networkx as nx

from watchbill.formatting import quote_value
from watchbill.importers.draft import Diagnostics, DraftTask, make_unique_name
from watchbill.parsing.cycles import find_cycles, format_cycle
from watchbill.parsing.key_matching import suggest_correction


def deduplicate_ids(tasks: Sequence[DraftTask], diagnostics: Diagnostics, *, strict: bool) -> list[DraftTask]:
    """Return `tasks` with unique ids, and report each duplicate to `diagnostics`. The first task keeps a
    duplicated id, and later tasks get a numeric suffix.

    If `strict` is true, the unfinished task keeps the id, because its dependents must wait for it, and two
    unfinished tasks with the same id are an error. Set `strict` for formats in which only dependencies order
    the tasks.
    """
    owners: dict[str, DraftTask] = {}
    for task in sorted(tasks, key=lambda task: strict and task.finished):
        owners.setdefault(task.id, task)
    used_ids, unique_tasks = set(owners), []
    for task in tasks:
        owner = owners[task.id]
        if task is not owner:
            description = f"the task on line {owner.line} has the id {quote_value(task.id)} too"
            task = replace(task, id=make_unique_name(task.id, used_ids))
            used_ids.add(task.id)
            if strict and not task.finished:
                diagnostics.add_error(
                    task.line, "DUPLICATE_ID", f"{description}, and neither is finished; rename one"
                )
            else:
                diagnostics.report_assumption(
                    task.line, f"{description}, so the duplicate is renamed to {quote_value(task.id)}"
                )
        unique_tasks.append(task)
    return unique_tasks


def validate_dependencies(tasks: Sequence[DraftTask], diagnostics: Diagnostics) -> list[DraftTask]:
    """Return `tasks`, whose ids must be unique, with the invalid dependencies of finished tasks removed and
    noted in `diagnostics`.

    Raise `InvalidFilesError` for any remaining unknown dependency or cycle.
    """
    by_id = {task.id: task for task in tasks}
    finished_ids: set[str] = set()
    normalized_tasks = []
    for task in tasks:
        if task.finished:
            task = _prune_finished_dependencies(task, finished_ids, by_id, diagnostics)
            finished_ids.add(task.id)
        for name in task.dependencies:
            if name not in by_id:
                description = (
                    f"task {quote_value(task.id)} depends on {quote_value(name)}, which is not a task"
                )
                diagnostics.add_error(
                    task.line, "UNKNOWN_DEPENDENCY", f"{description}; {suggest_correction(name, by_id)}"
                )
        normalized_tasks.append(task)
    for cycle in find_cycles({task.id: task.dependencies for task in normalized_tasks}):
        message = (
            f"unfinished tasks have a dependency cycle: {format_cycle(cycle)}; "
            f"remove one of these dependencies"
        )
        diagnostics.add_error(by_id[cycle[0]].line, "CYCLE", message)
    diagnostics.raise_errors()
    return normalized_tasks


def _prune_finished_dependencies(
    task: DraftTask, finished_ids: set[str], by_id: dict[str, DraftTask], diagnostics: Diagnostics
) -> DraftTask:
    """Return the finished `task` with only its dependencies in `finished_ids`, which precede `task` and so
    cannot form a cycle.

    Each dropped dependency is noted in `diagnostics`, with a reason derived from the tasks in `by_id`.
    """
    for name in task.dependencies:
        if name not in finished_ids:
            description = (
                "not a task"
                if name not in by_id
                else "not an earlier task"
                if by_id[name].finished
                else "unfinished"
            )
            message = (
                f"the dependency of finished task {quote_value(task.id)} on {quote_value(name)}, which "
                f"is {description}"
            )
            diagnostics.report_dropped(task.line, message)
    return replace(task, dependencies=tuple(name for name in task.dependencies if name in finished_ids))


def sort_topologically(tasks: Sequence[DraftTask], diagnostics: Diagnostics) -> list[DraftTask]:
    """Return the validated `tasks` in file order, except that each task follows its unfinished dependencies.

    Each reordering is noted in `diagnostics`.
    """
    index_by_id = {task.id: index for index, task in enumerate(tasks)}
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(range(len(tasks)))
    for index, task in enumerate(tasks):
        for name in task.dependencies:
            if tasks[index_by_id[name]].finished:
                continue
            graph.add_edge(index_by_id[name], index)
            if index_by_id[name] > index:
                message = (
                    f"task {quote_value(task.id)} depends on {quote_value(name)} below it, so it "
                    f"moves after that"
                )
                diagnostics.report_assumption(task.line, message)
    return [tasks[index] for index in nx.lexicographical_topological_sort(graph)]
