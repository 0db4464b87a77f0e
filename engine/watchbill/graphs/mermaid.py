"""Renders a plan's tasks as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from watchbill.graphs.conditions import format_condition, format_reference
from watchbill.graphs.plan import OutputReference, Task

_UNSAFE_CHARACTER = re.compile(r"[^\w .,=/()\[\]-]")
_MAX_LABEL_LENGTH = 120


def render_mermaid(tasks: Sequence[Task]) -> str:
    """Return a flowchart of `tasks`. Node ids are generated, so a task's id appears only in its label."""
    return "\n".join(("flowchart TD", *_render_tasks(tasks, count(1), "    ")))


def _render_tasks(tasks: Sequence[Task], numbers: Iterator[int], indent: str) -> Iterator[str]:
    node_ids = {task.id: f"n{next(numbers)}" for task in tasks}
    for task in tasks:
        node_id, label = node_ids[task.id], "<br>".join(map(_escape_text, _list_label_lines(task)))
        if task.graph:
            yield f'{indent}subgraph {node_id}["{label}"]'
            yield from _render_tasks(task.graph.tasks, numbers, indent + "    ")
            yield f"{indent}end"
        else:
            yield f'{indent}{node_id}["{label}"]'
    for task in tasks:
        for dependency in task.dependencies:
            arrow = "-.->" if task.join == "any" else "-->"
            if task.condition and task.condition.source.task == dependency:
                arrow += f'|"{_escape_text(format_condition(task.condition))}"|'
            yield f"{indent}{node_ids[dependency]} {arrow} {node_ids[task.id]}"


def _list_label_lines(task: Task) -> Iterator[str]:
    yield f"{task.id} ({task.graph.source})" if task.graph and task.graph.source else task.id
    if task.for_each and task.for_each.task:
        source = OutputReference(task=task.for_each.task, field=task.for_each.field)
        yield f"for each of {format_reference(source)}"
    elif task.for_each:
        yield f"for each of [{', '.join(task.for_each.items[:_MAX_LABEL_LENGTH])}]"
    if task.when:
        yield f"when {task.when}"
    if loop := task.loop:
        yield f"until {format_condition(loop.condition) if loop.condition else loop.command}"
        yield f"maxIterations {loop.max_iterations}"
    if task.approval:
        yield "approval"


def _escape_text(text: str) -> str:
    """Return `text` on one line, with each character that Mermaid or HTML could interpret as an entity."""
    text = " ".join(text.split())
    text = text if len(text) <= _MAX_LABEL_LENGTH else text[:_MAX_LABEL_LENGTH] + "…"
    return _UNSAFE_CHARACTER.sub(lambda match: f"#{ord(match[0])};", text)
