"""Imports a path as validated project files, writing either all of them or none."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from watchbill.catalog.project import get_settings_path, load_project
from watchbill.errors import UnavailableError
from watchbill.graphs.planner import check_graph
from watchbill.importers.draft import BRACES_INPUT, Diagnostics, ImportOptions, ProjectDraft
from watchbill.importers.formats import detect_format
from watchbill.importers.rendering import SETTINGS_TEMPLATE, get_graph_path, has_escaped_braces, render_files
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError, format_path, sort_diagnostics


@dataclass(frozen=True, slots=True, kw_only=True)
class ImportResult:
    format: str
    draft: ProjectDraft
    graph: Path | None
    written: tuple[Path, ...]
    notes: tuple[Diagnostic, ...]
    """The `ASSUMED` and `DROPPED` diagnostics."""


def import_path(
    path: Path, project_root: Path, options: ImportOptions, *, force: bool = False
) -> ImportResult:
    """Import `path` into `project_root` with `options`, overwriting existing files only if `force` is true.

    Raise `InvalidFilesError` with all errors in the source or in the resulting project.
    """
    source_format, source = detect_format(path, options)
    diagnostics = Diagnostics().bind_file(source)
    draft = source_format.reader(source, options, diagnostics)
    diagnostics.raise_errors()
    for task in filter(has_escaped_braces, draft.tasks):
        description = f"task {task.id!r} has text that looks like a placeholder"
        diagnostics.report_assumption(
            task.line, f"{description}, which the input {BRACES_INPUT} preserves literally"
        )
    files = {project_root / name: text for name, text in render_files(draft, project_root).items()}
    if not force:
        _check_files_absent(files)
    if not os.path.lexists(settings := get_settings_path(project_root)):
        files[settings] = SETTINGS_TEMPLATE
    graph = project_root / name if (name := get_graph_path(draft)) else None
    with ExitStack() as rollback:
        for file, text in files.items():
            _write_file(file, text, rollback)
        _validate_project(project_root, graph)
        rollback.pop_all()
    return ImportResult(
        format=source_format.name,
        draft=draft,
        graph=graph,
        written=tuple(files),
        notes=sort_diagnostics(diagnostics.notes),
    )


def _check_files_absent(files: Mapping[Path, str]) -> None:
    message = "the file already exists; pass --force to replace it, or choose another --out"
    if conflicts := [
        Diagnostic(format_path(file), None, "EXISTS", message) for file in files if os.path.lexists(file)
    ]:
        raise InvalidFilesError(conflicts)


def _write_file(file: Path, text: str, rollback: ExitStack) -> None:
    try:
        for directory in reversed(file.parents):
            if not directory.exists():
                directory.mkdir()
                rollback.callback(directory.rmdir)
        previous_content = file.read_bytes() if file.exists() else None
        with file.open("w", encoding="utf-8") as output:
            if previous_content is None:
                rollback.callback(file.unlink)
            else:
                rollback.callback(file.write_bytes, previous_content)
            output.write(text)
    except OSError as error:
        raise UnavailableError(
            "UNWRITABLE", f"{format_path(file)}: {error.strerror}; choose another --out"
        ) from None


def _validate_project(project_root: Path, graph: Path | None) -> None:
    """Validate `project_root` and `graph` on disk, because the new files must be consistent with the existing
    agents and settings.
    """
    try:
        project = load_project(project_root)
        if graph:
            check_graph(graph, project, env={})
    except InvalidFilesError as error:
        raise InvalidFilesError(
            replace(diagnostic, message=f"{diagnostic.message} (so nothing was imported)")
            for diagnostic in error.diagnostics
        ) from None
