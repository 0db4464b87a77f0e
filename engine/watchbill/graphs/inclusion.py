"""Loads a graph and the files that it includes, and enforces the limits on nesting and expansion.

Each file is read and measured once, however often it is included, so an expansion that would be exponential
is rejected before any task is resolved.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from watchbill.graphs.builtin import locate_graph
from watchbill.graphs.loader import TOO_DEEP_MESSAGE, read_graph
from watchbill.graphs.schema import Graph, GraphTask
from watchbill.parsing import limits
from watchbill.parsing.cycles import format_cycle
from watchbill.parsing.diagnostics import InvalidFilesError, format_path
from watchbill.parsing.document import Document, KeyPath

_EXPANDING_FIELDS = frozenset({"for_each", "until", "graph", "tasks"})


@dataclass(frozen=True, slots=True, eq=False)
class GraphFile:
    document: Document
    graph: Graph
    directory: Path
    """The base of the graph's relative paths."""


@dataclass(slots=True)
class _Size:
    """The size of a list of tasks after every inclusion and literal `forEach` is expanded."""

    task_count: int = 0
    byte_count: int = 0
    depth: int = 0


def get_inline_tasks(task_path: KeyPath, entry: GraphTask) -> tuple[KeyPath, Sequence[GraphTask]] | None:
    """Return the key path and the tasks of the inline sub-graph of `entry`, at `task_path`, if it has one."""
    if isinstance(entry.graph, Graph):
        return (*task_path, "graph", "tasks"), entry.graph.tasks
    return None if entry.tasks is None or entry.graph else ((*task_path, "tasks"), entry.tasks)


def report_load_error(document: Document, key_path: KeyPath, error: InvalidFilesError) -> None:
    """Add to `document` the `error` from loading the file that `key_path` names.

    A diagnostic that has no line in that file is reported at `key_path`.
    """
    for diagnostic in error.diagnostics:
        if diagnostic.line is None:
            prefix = f"{diagnostic.file}: " if diagnostic.file else ""
            document.add_error(key_path, diagnostic.code, prefix + diagnostic.message)
        else:
            document.errors.append(diagnostic)


class GraphFiles:
    def __init__(self, source: object) -> None:
        """Load `source`, a path, plain data or a `Graph`, and every file that it includes.

        All diagnostics accumulate in the document of `root`. Raise `InvalidFilesError` if a file includes
        itself or a limit is exceeded.
        """
        directory = Path(os.path.abspath(source)).parent if isinstance(source, Path) else Path.cwd()
        self.root = GraphFile(*read_graph(source), directory)
        self._files_by_reference: dict[tuple[GraphFile, str], GraphFile] = {}
        self._loaded_files: dict[Path, tuple[GraphFile, _Size] | None] = {}
        self._open_paths = [_normalize_path(source)] if isinstance(source, Path) else []
        self._measure_tasks(self.root, ("tasks",), self.root.graph.tasks, 0)

    def get_included_file(self, file: GraphFile, reference: str) -> GraphFile | None:
        """Return the file that `reference` names in `file`, or None if it could not be loaded."""
        return self._files_by_reference.get((file, reference))

    def _measure_tasks(
        self, file: GraphFile, list_path: KeyPath, entries: Sequence[GraphTask], depth: int
    ) -> _Size:
        size = _Size(task_count=len(entries))
        for index, entry in enumerate(entries):
            if _EXPANDING_FIELDS.isdisjoint(entry.model_fields_set):
                continue
            task_path = (*list_path, index)
            nested_size = self._measure_subgraph(file, task_path, entry, depth)
            copy_count = (len(entry.for_each.items) or 1) if entry.for_each else 1
            size.task_count += copy_count * nested_size.task_count
            size.task_count += len(entry.for_each.items) if entry.for_each else 0
            size.byte_count += nested_size.byte_count
            size.depth = max(size.depth, nested_size.depth)
            key_path = (*task_path, "for_each" if entry.for_each else "graph" if entry.graph else "tasks")
            if size.task_count > limits.MAX_TASK_COUNT:
                message = f"the graph expands past the limit of {limits.MAX_TASK_COUNT:,} tasks; split it"
                raise self.build_error(file, key_path, "TOO_MANY_TASKS", message)
            if size.byte_count > limits.MAX_GRAPH_BYTES:
                limit = limits.format_size(limits.MAX_GRAPH_BYTES)
                message = f"the included files expand past the limit of {limit}; include fewer"
                raise self.build_error(file, key_path, "TOO_LARGE", message)
        return size

    def _measure_subgraph(self, file: GraphFile, task_path: KeyPath, entry: GraphTask, depth: int) -> _Size:
        if entry.graph is None and entry.tasks is None:
            return _Size(task_count=1 if entry.until else 0)
        key_path = (*task_path, "graph" if entry.graph else "tasks")
        if depth == limits.MAX_SUBGRAPH_DEPTH:
            raise self.build_error(file, key_path, "TOO_DEEP", TOO_DEEP_MESSAGE)
        if inline_tasks := get_inline_tasks(task_path, entry):
            size = self._measure_tasks(file, *inline_tasks, depth + 1)
        else:
            size = self._include_file(file, key_path, str(entry.graph), depth + 1)
        if depth + 1 + size.depth > limits.MAX_SUBGRAPH_DEPTH:  # The file was measured at a lower depth.
            raise self.build_error(file, key_path, "TOO_DEEP", TOO_DEEP_MESSAGE)
        return _Size(size.task_count, size.byte_count, size.depth + 1)

    def _include_file(self, file: GraphFile, key_path: KeyPath, reference: str, depth: int) -> _Size:
        try:
            path = _normalize_path(locate_graph(os.path.expanduser(reference), file.directory))
        except InvalidFilesError as error:
            report_load_error(file.document, key_path, error)
            return _Size()
        if path in self._open_paths:
            cycle = [*map(format_path, (*self._open_paths[self._open_paths.index(path) :], path))]
            message = f"the graph includes itself: {format_cycle(cycle)}; to repeat tasks, use `until`"
            raise self.build_error(file, key_path, "RECURSIVE_GRAPH", message)
        if path not in self._loaded_files:
            self._loaded_files[path] = self._load_file(file, key_path, path, depth)
        if not (loaded_file := self._loaded_files[path]):
            return _Size()
        self._files_by_reference[file, reference], size = loaded_file
        return size

    def _load_file(
        self, including_file: GraphFile, key_path: KeyPath, path: Path, depth: int
    ) -> tuple[GraphFile, _Size] | None:
        try:
            file = GraphFile(*read_graph(path), path.parent)
        except InvalidFilesError as error:
            report_load_error(including_file.document, key_path, error)
            return None
        file.document.forward_diagnostics(self.root.document)
        self._open_paths.append(path)
        size = self._measure_tasks(file, ("tasks",), file.graph.tasks, depth)
        self._open_paths.pop()
        size.byte_count += file.document.expanded_size
        return file, size

    def build_error(self, file: GraphFile, key_path: KeyPath, code: str, message: str) -> InvalidFilesError:
        """Return an error with all diagnostics so far, and `code` and `message` at `key_path` in `file`."""
        file.document.add_error(key_path, code, message)
        return InvalidFilesError(self.root.document.errors)


def _normalize_path(path: Path) -> Path:
    """Resolve only the directory of `path`: the relative paths in a linked file start beside the link."""
    return Path(os.path.realpath(path.parent), path.name)
