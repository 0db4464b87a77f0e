"""Imports spec-kit's tasks.md as a graph, with one task per checkbox or per phase."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PurePosixPath

from watchbill.importers import dependency_inference
from watchbill.importers.draft import (
    Diagnostics,
    DraftTask,
    ImportOptions,
    ProjectDraft,
    escape_placeholders,
    join_paragraphs,
)
from watchbill.importers.front_matter import read_markdown
from watchbill.importers.speckit_parser import Checklist, ChecklistItem, Section, parse_checklist
from watchbill.importers.task_normalization import deduplicate_ids, sort_topologically, validate_dependencies

_DESIGN_FILE_NAMES = ("spec.md", "plan.md")
_MAX_TITLE_LENGTH = 120


def read_speckit_tasks(path: Path, options: ImportOptions, diagnostics: Diagnostics) -> ProjectDraft:
    checklist = parse_checklist(read_markdown(path), diagnostics)
    if not checklist.items:
        remediation = "write each as `- [ ] T001 What to do`, outside any code fence"
        diagnostics.add_error(None, "NO_TASKS", f"the file contains no tasks; {remediation}")
    diagnostics.raise_errors()
    tasks = (
        _build_phase_tasks(checklist, diagnostics)
        if options.by_phase
        else _build_checkbox_tasks(checklist, diagnostics)
    )
    directory = Path(os.path.abspath(path)).parent
    design_files = tuple(directory / name for name in _DESIGN_FILE_NAMES if (directory / name).is_file())
    return ProjectDraft(
        name=directory.name,
        tasks=tuple(task if task.finished else replace(task, context=design_files) for task in tasks),
    )


def _build_checkbox_tasks(checklist: Checklist, diagnostics: Diagnostics) -> Iterator[DraftTask]:
    drafts = [
        DraftTask(
            id=item.id,
            line=item.line,
            title=_format_title(item.headline),
            description=escape_placeholders(
                join_paragraphs(item.text, _render_phase_introduction(item.phase))
            ),
            approval=item.is_deferred,
            finished=item.is_checked,
        )
        for item in checklist.items
    ]
    drafts = deduplicate_ids(drafts, diagnostics, strict=False)
    items = {task.id: item for task, item in zip(drafts, checklist.items, strict=True)}
    explicit_dependencies = _collect_explicit_dependencies(items, checklist.text_lines, diagnostics)
    drafts = [replace(task, dependencies=tuple(explicit_dependencies[task.id])) for task in drafts]
    diagnostics.report_assumption(
        None, "tasks run in the file's order, and only adjacent tasks marked [P] run concurrently"
    )
    predecessors: list[str] = []
    # A checked task starts as done, so the ordering must not depend on it.
    for batch in _group_parallel_tasks(
        sort_topologically(validate_dependencies(drafts, diagnostics), diagnostics), items
    ):
        file_conflicts = _find_file_conflicts(
            {task.id: items[task.id] for task in batch if not task.finished}, diagnostics
        )
        for task in batch:
            implicit_dependencies = () if task.finished else (*predecessors, *file_conflicts[task.id])
            yield replace(task, dependencies=(*implicit_dependencies, *task.dependencies))
        predecessors = list(file_conflicts) or predecessors


def _collect_explicit_dependencies(
    items: Mapping[str, ChecklistItem], text_lines: Sequence[tuple[int, str]], diagnostics: Diagnostics
) -> Mapping[str, list[str]]:
    """Return the dependencies stated in `items` and `text_lines`, by task id.

    A dependency that names an unknown task is dropped, with a note in `diagnostics`.
    """
    passages: list[tuple[int, str, str | None]] = [
        (item.line, item.text, current_id) for current_id, item in items.items()
    ]
    passages += [(line, text, None) for line, text in text_lines]
    explicit_dependencies = defaultdict(list)
    for line, text, current_id in passages:
        for dependent, prerequisite in dependency_inference.extract_dependencies(text, items, current_id):
            if dependent in items and prerequisite in items:
                explicit_dependencies[dependent].append(prerequisite)
            else:
                diagnostics.report_dropped(
                    line,
                    f"the dependency of {dependent} on {prerequisite}, since one of the ids is not a task",
                )
    return explicit_dependencies


def _group_parallel_tasks(
    tasks: Sequence[DraftTask], items: Mapping[str, ChecklistItem]
) -> Iterator[list[DraftTask]]:
    """Group consecutive `tasks` into batches if their entries in `items` are marked [P] under one heading.

    Any other task forms its own batch.
    """

    def get_batch_key(task: DraftTask) -> int:
        item = items[task.id]
        return item.section.line if item.parallel else item.line

    return (list(batch) for _, batch in groupby(tasks, get_batch_key))


def _find_file_conflicts(
    batch: Mapping[str, ChecklistItem], diagnostics: Diagnostics
) -> dict[str, list[str]]:
    """Return, for each task in `batch`, the most recent earlier tasks that mention one of its files, and add
    a note to `diagnostics` for each conflict.
    """
    last_task_by_path: dict[str, dict[PurePosixPath, str]] = defaultdict(dict)
    file_conflicts = {}
    for task_id, item in batch.items():
        paths = sorted(dependency_inference.extract_file_paths(item.text))
        shared_files = {
            earlier_id: path.name
            for path in paths
            for earlier_path, earlier_id in last_task_by_path[path.name].items()
            if dependency_inference.can_be_same_file(path, earlier_path)
        }
        for earlier_id, name in shared_files.items():
            diagnostics.report_assumption(
                item.line, f"{task_id} waits for {earlier_id} despite [P], since both name {name}"
            )
        for path in paths:
            last_task_by_path[path.name][path] = task_id
        file_conflicts[task_id] = list(shared_files)
    return file_conflicts


def _build_phase_tasks(checklist: Checklist, diagnostics: Diagnostics) -> Iterator[DraftTask]:
    diagnostics.report_assumption(
        None, "phases run in the file's order, and each phase's agent orders its tasks"
    )
    predecessors: tuple[str, ...] = ()
    for number, (phase, group) in enumerate(groupby(checklist.items, lambda item: item.phase), start=1):
        items = list(group)
        finished = all(item.is_checked for item in items)
        task = DraftTask(
            id=f"phase-{number}",
            line=phase.line,
            title=_format_title(phase.title),
            description=escape_placeholders(
                join_paragraphs(_render_phase_introduction(phase), *_render_checkboxes(phase, items))
            ),
            dependencies=() if finished else predecessors,
            approval=any(item.is_deferred for item in items),
            finished=finished,
        )
        yield task
        predecessors = predecessors if finished else (task.id,)


def _render_checkboxes(phase: Section, items: Sequence[ChecklistItem]) -> Iterator[str]:
    for section, group in groupby(items, lambda item: item.section):
        if section is not phase:
            yield join_paragraphs(f"### {section.title}", _render_section_body(section))
        yield "\n".join(
            f"- [{item.mark or ' '}] {item.id} " + item.text.replace("\n", "\n  ") for item in group
        )


def _render_phase_introduction(phase: Section) -> str:
    return join_paragraphs(f"## {phase.title}" if phase.title else "", _render_section_body(phase))


def _render_section_body(section: Section) -> str:
    return "\n".join(line for line in section.body_lines if line.strip("- "))


def _format_title(text: str) -> str:
    return escape_placeholders(
        text if len(text) <= _MAX_TITLE_LENGTH else text[: _MAX_TITLE_LENGTH - 1] + "…"
    )
