"""Loads a graph and applies the checks common to all graphs: a bounded, non-empty list of named tasks."""

from collections.abc import Mapping, Sized
from itertools import count
from pathlib import Path

from watchbill.graphs.schema import Graph
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import build_file_error
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.validation import validate_document

TOO_DEEP_MESSAGE = (
    f"sub-graphs nest deeper than the limit of {limits.MAX_SUBGRAPH_DEPTH} levels; flatten them"
)


def read_graph(source: object) -> tuple[Document, Graph]:
    """Return the document and the validated graph for `source`, which is a file path, plain data or a
    `Graph`.
    """
    document = (
        Document.from_file(source, limits.MAX_GRAPH_BYTES) if isinstance(source, Path) else Document(source)
    )
    if isinstance(source, Graph):
        # The graph is already validated. This data only lets a diagnostic name its task.
        document.data = {"tasks": [{"id": task.id, "title": task.title} for task in source.tasks]}
    normalize_task_list(document, limits.MAX_TASK_COUNT)
    graph = source if isinstance(source, Graph) else validate_document(document, Graph)
    check_has_tasks(document, graph.tasks)
    return document, graph


def normalize_task_list(document: Document, max_task_count: int) -> Document:
    """Wrap a top-level list in `document` as `tasks`, and reject more than `max_task_count` tasks or
    too many levels of inline sub-graphs before validating any task.
    """
    if isinstance(document.data, list | tuple):
        document.data = {"tasks": document.data}
    level, task_count = _list_inline_tasks(document.data), 0
    for depth in count():
        parents, level, task_count = level, [], task_count + len(level)
        for parent in parents:
            if task_count + len(level) > max_task_count:
                total = f"{task_count + len(level):,} tasks"
                message = f"{total} exceed the limit of {max_task_count:,}; split the graph"
                raise build_file_error(document.file, None, "TOO_MANY_TASKS", message)
            if isinstance(parent, (dict, Mapping)) and ("tasks" in parent or "graph" in parent):
                level += (*_list_inline_tasks(parent), *_list_inline_tasks(parent.get("graph")))
        if not level:
            break
        if depth == limits.MAX_SUBGRAPH_DEPTH:
            line = min(document.lines.get(id(level[0]), {}).values(), default=None)
            raise build_file_error(document.file, line, "TOO_DEEP", TOO_DEEP_MESSAGE)
    return document


def _list_inline_tasks(data: object) -> list[object]:
    tasks = data.get("tasks") if isinstance(data, Mapping) else None
    return list(tasks) if isinstance(tasks, list | tuple) else []


def check_has_tasks(document: Document, tasks: Sized) -> None:
    if not tasks and not document.errors:
        document.add_error((), "NO_TASKS", "the graph has no tasks; add a task under `tasks:`")


def check_task_name(document: Document, task_path: KeyPath, name: str | None) -> None:
    if not (name or document.has_error((*task_path, "id")) or document.has_error((*task_path, "title"))):
        document.add_error(task_path, "MISSING_KEY", "the task has no title and no id; add `title` or `id`")
