"""The output of each task in a dry run: the script's, or else a default with which the graph can finish."""

import json
from typing import Any

from watchbill.dry_run.sample_values import generate_sample, parse_scripted_value
from watchbill.dry_run.script_keys import (
    build_member_key,
    iterate_keyed_tasks,
    list_matching_keys,
    to_script_key,
)
from watchbill.graphs.conditions import is_array_index
from watchbill.graphs.plan import Condition, Plan, Task
from watchbill.graphs.subgraphs import list_final_tasks
from watchbill.parsing.output_values import serialize_output

_DEFAULT_ITEMS = json.dumps(["first item", "second item"])


class ScriptedOutputs:
    def __init__(self, plan: Plan) -> None:
        """Derive the default outputs of the tasks of `plan`."""
        self._item_source_keys = {task.for_each.task for task in plan.tasks if task.for_each}
        self._samples: dict[str, Any] = {}
        keyed_tasks = list(iterate_keyed_tasks(plan.tasks))
        self._keys = {key for key, _ in keyed_tasks}
        for key, task in keyed_tasks:
            if task.output_schema:
                self._samples[key] = generate_sample(task.output_schema)
            for member in task.graph.tasks if task.graph else ():
                if member.for_each and member.for_each.task:
                    self._item_source_keys.add(build_member_key(key, task, member.for_each.task))
        for key, task in keyed_tasks:
            if task.loop and task.loop.condition:
                self._satisfy_condition(key, task, task.loop.condition)

    def build_output(self, task: Task, scripted_text: str) -> bytes:
        """Return the output of the running `task` for `scripted_text`, or its default if that is empty.

        Raise `INVALID_OUTPUT` if a scripted value violates the task's schema. A default is not validated.
        """
        key = next(filter(self._keys.__contains__, list_matching_keys(to_script_key(task.id))))
        if task.output_schema is None:
            default_text = _DEFAULT_ITEMS if key in self._item_source_keys else f"(the output of {task.id})"
            return (scripted_text or default_text).encode()
        if scripted_text:
            value = parse_scripted_value(task.output_schema, scripted_text)
            return serialize_output(task.output_schema, value)
        return json.dumps(self._samples[key], ensure_ascii=False).encode()

    def _satisfy_condition(self, key: str, task: Task, condition: Condition) -> None:
        """Change the sample that `condition` reads, so that it ends the loop `task`, whose key is `key`."""
        member_id, path = condition.source.task, list(condition.source.field)
        while task.graph:
            member = next(member for member in task.graph.tasks if member.id == member_id)
            key, task = build_member_key(key, task, member_id), member
            if task.for_each:  # The first key selects an item, and all items have the same sample.
                path = path[1:]
            if task.graph:
                final_tasks = list_final_tasks(task.graph)
                member_id = path.pop(0) if len(final_tasks) > 1 else final_tasks[0].id
        self._samples[key] = _replace_value(self._samples.get(key), path, condition.values[0])


def _replace_value(document: object, path: list[str], value: object) -> object:
    """Return a copy of `document` that has `value` at `path`."""
    if not path:
        return value
    key, *remaining_path = path
    if isinstance(document, list) and is_array_index(key):
        items = document + document[-1:] * min(int(key) + 1 - len(document), 1000)
        return [
            _replace_value(item, remaining_path, value) if index == int(key) else item
            for index, item in enumerate(items)
        ]
    members = document if isinstance(document, dict) else {}
    return {**members, key: _replace_value(members.get(key), remaining_path, value)}
