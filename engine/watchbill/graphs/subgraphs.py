"""Instantiates the tasks of a sub-graph at run time, and defines its output."""

import json
from collections.abc import Mapping

from msgspec.structs import replace

from watchbill.errors import RequestError
from watchbill.formatting import quote_value
from watchbill.graphs.conditions import build_missing_output_error, select_value
from watchbill.graphs.plan import OutputReference, ScopeValues, Subgraph, Task, get_task_item
from watchbill.graphs.templates import render_task, render_text
from watchbill.parsing import limits


def bind_inputs(
    task: Task, enclosing_inputs: Mapping[str, str], outputs: Mapping[str, bytes | None]
) -> dict[str, str]:
    """Return the inputs of the sub-graph of `task`, whose own inputs are `enclosing_inputs`.

    `outputs` has the output of each task that a binding refers to, or None if that task was skipped. Raise
    `RequestError` if a value is missing or is not valid in an environment variable.
    """
    assert task.graph
    inputs = dict(enclosing_inputs) if task.graph.source is None else {}
    for binding in task.graph.bindings:
        if binding.source:
            text = _select_text(outputs.get(binding.source.task), binding.source)
        elif binding.is_template:
            text = render_text(binding.text, enclosing_inputs, get_task_item(task)[0])
        else:
            text = binding.text
        _validate_input(binding.name, text)
        inputs[binding.name] = text
    return inputs


def instantiate_subgraph(task: Task, inputs: Mapping[str, str], iteration: int) -> list[Task]:
    """Return the tasks of the sub-graph of `task` for `inputs` and the 1-based `iteration`."""
    assert task.graph
    item, is_json_item = get_task_item(task) if task.graph.source is None else (None, False)
    enclosing_iteration = task.scope_values.iteration if task.scope_values else None
    scope_values = ScopeValues(
        inputs=inputs,
        item=item,
        is_json_item=is_json_item,
        iteration=iteration if task.loop else enclosing_iteration,
        env=task.env,
        cwd=task.cwd,
    )
    members = (replace(member, scope_values=scope_values) for member in task.graph.tasks)
    # `expand_task` renders a `forEach` task, when the item is known too.
    return [member if member.for_each else render_task(member) for member in members]


def list_final_tasks(graph: Subgraph) -> list[Task]:
    """Return the tasks of `graph` that no other task depends on."""
    dependency_ids = {dependency for task in graph.tasks for dependency in task.dependencies}
    return [task for task in graph.tasks if task.id not in dependency_ids]


def has_typed_output(task: Task) -> bool:
    """Return whether the output of `task` is JSON. With `forEach`, it is the array of its items' values."""
    while task.graph:
        task, *other_tasks = list_final_tasks(task.graph)
        if other_tasks:
            return True
    return task.output_schema is not None


def _select_text(output: bytes | None, reference: OutputReference) -> str:
    if output is None:
        raise build_missing_output_error(reference)
    if not reference.is_typed:
        return output.decode(errors="surrogateescape").rstrip("\r\n")
    value = select_value(output, reference)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _validate_input(name: str, text: str) -> None:
    if limits.INVALID_ARGUMENT_CHARACTER.search(text):
        message = f"input {quote_value(name)} contains a NUL or is not UTF-8; correct the output"
        raise RequestError("BAD_CHARACTER", message)
    if len(text.encode()) > limits.MAX_ARGUMENT_BYTES:
        size = limits.format_size(limits.MAX_ARGUMENT_BYTES)
        message = f"input {quote_value(name)} is larger than the limit of {size}; pass a file's name"
        raise RequestError("TOO_LARGE", message)
