"""Imports Task Master's tasks.json, with or without tags, as a graph."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from watchbill.formatting import format_list, quote_value
from watchbill.importers.draft import (
    Diagnostics,
    DraftTask,
    ImportOptions,
    ProjectDraft,
    escape_placeholders,
    format_section,
    join_paragraphs,
)
from watchbill.importers.lenient_model import LenientModel, report_unused_keys, validate_fragment
from watchbill.importers.task_normalization import deduplicate_ids, validate_dependencies
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import build_file_error
from watchbill.parsing.document import Document
from watchbill.parsing.scalar_types import Name, OneOrMany, Text

_DEFAULT_TAG = "master"
_PRIORITIES = {"critical": "high", "urgent": "high", "high": "high", "medium": "medium", "low": "low"}
_DONE_STATUSES = ("done", "completed", "complete")
_CANCELLED_STATUSES = ("cancelled", "canceled")


def _normalize_id(raw_id: str) -> str:
    """Strip a trailing `.0` from a numeric `raw_id`.

    Task Master is written in JavaScript, where 7.0 equals 7.
    """
    return re.sub(r"^(\d+)\.0$", r"\1", raw_id)


_Id = Annotated[Name, AfterValidator(_normalize_id)]
_LowercaseName = Annotated[Name, AfterValidator(str.lower)]


class _WorkItem(LenientModel):
    id: _Id | None = None
    title: Name = ""
    description: OneOrMany[Text] = ()
    details: OneOrMany[Text] = ()
    test_strategy: OneOrMany[Text] = ()
    acceptance_criteria: OneOrMany[Text] = ()
    status: _LowercaseName = "pending"
    dependencies: OneOrMany[_Id] = ()

    @property
    def finished(self) -> bool:
        return self.status in (*_DONE_STATUSES, *_CANCELLED_STATUSES)

    @property
    def text(self) -> str:
        return join_paragraphs(*self.description, *self.details)

    @property
    def criteria(self) -> list[str]:
        return [text.strip() for text in (*self.test_strategy, *self.acceptance_criteria) if text.strip()]


class _Task(_WorkItem):
    priority: _LowercaseName = "medium"
    subtasks: tuple[_WorkItem, ...] = ()


class _Tag(LenientModel):
    tasks: tuple[_Task, ...] = ()


def read_taskmaster_tasks(path: Path, options: ImportOptions, diagnostics: Diagnostics) -> ProjectDraft:
    document = Document.from_file(path, limits.MAX_GRAPH_BYTES)
    diagnostics.errors.extend(document.errors)
    tag = options.tag or _DEFAULT_TAG
    data = _select_tag(document, tag, diagnostics)
    entries = validate_fragment(document, data, _Tag, diagnostics).tasks
    diagnostics.raise_errors()
    fragment = Document(data, document.file, document.lines)
    tasks = [
        _convert_task(entry, fragment.get_line_number("tasks", index), diagnostics)
        for index, entry in enumerate(entries)
    ]
    if not tasks:
        diagnostics.add_error(
            None, "NO_TASKS", f"the tag {quote_value(tag)} has no tasks; choose another with --tag"
        )
    diagnostics.raise_errors()
    report_unused_keys(data["tasks"], _Task, "tasks", diagnostics)
    subtasks = (subtask for task in data["tasks"] for subtask in task.get("subtasks") or ())
    report_unused_keys(subtasks, _WorkItem, "subtasks", diagnostics)
    tasks = _resolve_subtask_dependencies(
        deduplicate_ids(tasks, diagnostics, strict=True), entries, diagnostics
    )
    return ProjectDraft(name=f"taskmaster-{tag}", tasks=tuple(validate_dependencies(tasks, diagnostics)))


def _select_tag(
    document: Document, tag: str, diagnostics: Diagnostics
) -> Mapping[str, list[Mapping[str, list[object]]]]:
    """Return the data of `tag` in `document`, and note the other tags in `diagnostics`.

    A file without tags is treated as the default tag.
    """
    root = {"tasks": document.data} if isinstance(document.data, list) else document.data
    candidates = {_DEFAULT_TAG: root, **root} if isinstance(root, dict) else {}
    tags = {
        name: tag_data
        for name, tag_data in candidates.items()
        if isinstance(tag_data, dict) and isinstance(tag_data.get("tasks"), list)
    }
    if not tags:
        message = "there is no list of `tasks`, at the top or under a tag; give Task Master's tasks.json"
        raise build_file_error(document.file, 1, "NO_TASKS", message)
    if tag not in tags:
        message = f"there is no tag {quote_value(tag)}; pass --tag with one of {format_list(tags)}"
        raise build_file_error(document.file, None, "UNKNOWN_TAG", message)
    if other_tags := [name for name in tags if name != tag]:
        diagnostics.report_dropped(None, f"the other tags, which --tag imports: {format_list(other_tags)}")
    return tags[tag]


def _convert_task(entry: _Task, line: int | None, diagnostics: Diagnostics) -> DraftTask:
    name = f"task {quote_value(entry.id)}"
    if entry.id is None:
        diagnostics.add_error(line, "MISSING_KEY", "the task has no id; add `id`")
    if entry.status in _CANCELLED_STATUSES:
        diagnostics.report_assumption(line, f"{name} is cancelled, so it is marked done and does not run")
    elif entry.status == "deferred":
        diagnostics.report_assumption(
            line, f"{name} is deferred, so it runs only once an operator approves it"
        )
    elif entry.status not in (*_DONE_STATUSES, "pending"):
        diagnostics.report_assumption(
            line, f"{name} is {quote_value(entry.status)}, which is not finished, so it runs"
        )
    priority = _PRIORITIES.get(entry.priority, "medium")
    if priority != entry.priority:
        diagnostics.report_assumption(
            line, f"{name} has the priority {priority}, in place of {quote_value(entry.priority)}"
        )
    subtasks = join_paragraphs(*map(_render_subtask, entry.subtasks))
    return DraftTask(
        id=entry.id or "",
        line=line,
        title=escape_placeholders(" ".join(entry.title.split())),
        description=escape_placeholders(join_paragraphs(entry.text, format_section("## Subtasks", subtasks))),
        criteria=tuple(map(escape_placeholders, entry.criteria)),
        dependencies=entry.dependencies,
        priority=priority,
        approval=entry.status == "deferred",
        finished=entry.finished,
    )


def _render_subtask(entry: _WorkItem) -> str:
    heading = f"### {f'{entry.id}. ' if entry.id else ''}{entry.title} ({entry.status})"
    dependency_line = f"Depends on: {', '.join(entry.dependencies)}" if entry.dependencies else ""
    return join_paragraphs(
        heading, dependency_line, entry.text, *(f"Test: {text}" for text in entry.criteria)
    )


def _resolve_subtask_dependencies(
    tasks: list[DraftTask], entries: tuple[_Task, ...], diagnostics: Diagnostics
) -> list[DraftTask]:
    """Return `tasks` with each dependency on a subtask in `entries` redirected to its parent task, or dropped
    if the subtask is finished or the task's own. Each change is noted in `diagnostics`.

    `3.2` names subtask 2 of task 3, unless a task has that id.
    """
    ids = {task.id for task in tasks}
    subtasks = {
        f"{entry.id}.{subtask.id.rpartition('.')[2]}": (task.id, subtask)
        for task, entry in zip(tasks, entries, strict=True)
        for subtask in entry.subtasks
        if subtask.id
    }

    def resolve_targets(task: DraftTask, name: str) -> list[str]:
        if name in ids or name not in subtasks:
            return [name]
        parent, subtask = subtasks[name]
        if subtask.finished or parent == task.id:
            description = "finished" if subtask.finished else "its own"
            diagnostics.report_dropped(
                task.line, f"the dependency of task {quote_value(task.id)} on {description} subtask {name}"
            )
            return []
        diagnostics.report_assumption(
            task.line, f"task {quote_value(task.id)} waits for all of {quote_value(parent)}, not just {name}"
        )
        return [parent]

    return [
        replace(
            task,
            dependencies=tuple(
                target for name in task.dependencies for target in resolve_targets(task, name)
            ),
        )
        for task in tasks
    ]
