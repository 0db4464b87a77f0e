"""Checks references to outputs against their schemas, and gives the values of conditions their types."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from watchbill.formatting import format_list, quote_value
from watchbill.graphs.conditions import format_reference
from watchbill.graphs.output_types import FieldType, UnknownField, get_field_type
from watchbill.graphs.plan import Binding, Condition, JsonScalar, OutputReference, Task
from watchbill.graphs.subgraphs import has_typed_output
from watchbill.graphs.task_entries import ConditionEntry, split_field
from watchbill.parsing.document import Document, KeyPath, parse_literal
from watchbill.parsing.key_matching import suggest_correction

_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def parse_condition(
    document: Document, key_path: KeyPath, entry: ConditionEntry, default_task_id: str | None = None
) -> Condition | None:
    """Return the condition for `entry`, at `key_path` in `document`, with its values as written.

    `default_task_id` applies if `entry` names no task. Return None if `entry` is invalid.
    """
    if document.has_error(key_path):
        return None
    has_equals, task_id = "equals" in entry.model_fields_set, entry.task or default_task_id
    if task_id is None:
        document.add_error(key_path, "MISSING_KEY", "the condition names no task; add `task`")
    elif has_equals and entry.in_:
        document.add_error(key_path, "CONFLICTING_KEYS", "the condition has `equals` and `in`; remove one")
    elif not (has_equals or entry.in_):
        document.add_error(key_path, "MISSING_KEY", "the condition has no value; add `equals` or `in`")
    else:
        source = OutputReference(task=task_id, field=split_field(entry.field))
        return Condition(source=source, values=entry.in_ or (entry.equals,))
    return None


class ReferenceChecker:
    def __init__(
        self, document: Document, list_path: KeyPath, tasks: Sequence[Task], invalid_ids: set[str]
    ) -> None:
        """Create a checker for references to the outputs of `tasks`, the list at `list_path` in `document`.

        `invalid_ids` are the tasks whose output type is unknown because of an earlier error.
        """
        self.document = document
        self.list_path = list_path
        self._tasks: Mapping[str, Task] = {task.id: task for task in tasks if task.id not in invalid_ids}
        self._typed_flags: dict[str, bool] = {}
        self._field_types: dict[OutputReference, FieldType | UnknownField] = {}

    def resolve_references(self, index: int, task: Task) -> Task:
        """Check the `if`, `forEach` and `with` of `task`, at `index` in the list, and return it with their
        types.
        """
        task_path = (*self.list_path, index)
        if task.condition:
            condition = self.resolve_condition(self.document, (*task_path, "if_"), task.condition)
            task = replace(task, condition=condition)
        if task.for_each and task.for_each.task:
            source = OutputReference(task=task.for_each.task, field=task.for_each.field)
            self._check_item_source((*task_path, "for_each"), source)
        if task.graph and task.graph.bindings:
            bindings = tuple(self._resolve_binding(task_path, binding) for binding in task.graph.bindings)
            task = replace(task, graph=replace(task.graph, bindings=bindings))
        return task

    def resolve_condition(
        self, document: Document, key_path: KeyPath, condition: Condition
    ) -> Condition | None:
        """Return `condition`, at `key_path` in `document`, with each value in the field's type, or None if it
        is invalid.
        """
        if not (field_type := self._check_field(document, key_path, condition.source)):
            return None
        has_list, error_count = document.has_path((*key_path, "in_")), len(document.errors)
        values = []
        for index, value in enumerate(condition.values):
            value_path = (*key_path, "in_", index) if has_list else (*key_path, "equals")
            values.append(_convert_value(document, value_path, value, condition.source, field_type))
        return replace(condition, values=tuple(values)) if len(document.errors) == error_count else None

    def get_field_type(self, source: OutputReference) -> FieldType | UnknownField:
        """Return the type of the value at `source`, whose task exists."""
        if source not in self._field_types:
            self._field_types[source] = get_field_type(self._tasks[source.task], source.field)
        return self._field_types[source]

    def _is_typed(self, task_id: str) -> bool:
        if task_id not in self._typed_flags:
            self._typed_flags[task_id] = task_id in self._tasks and has_typed_output(self._tasks[task_id])
        return self._typed_flags[task_id]

    def _check_field(
        self, document: Document, key_path: KeyPath, source: OutputReference
    ) -> FieldType | None:
        if source.task not in self._tasks:  # `check_dependencies` reports an unknown task.
            return None
        name = quote_value(source.task)
        if not self._is_typed(source.task):
            owner = "its final task" if self._tasks[source.task].graph else "it"
            message = f"task {name} has no typed output; add a JSON Schema to {owner} as `output`"
            document.add_error((*key_path, "task"), "UNTYPED_OUTPUT", message)
        elif self._tasks[source.task].finished:
            message = f"task {name} has `status: done`, so it has no output; remove `status`"
            document.add_error((*key_path, "task"), "MISSING_VALUE", message)
        elif isinstance(field_type := self.get_field_type(source), FieldType):
            return field_type
        else:
            remediation = suggest_correction(field_type.key, field_type.known_keys)
            message = f"the output of {name} has no field {quote_value(field_type.key)}; {remediation}"
            document.add_error((*key_path, "field"), "UNKNOWN_FIELD", message)
        return None

    def _check_item_source(self, key_path: KeyPath, source: OutputReference) -> None:
        field_type = (source.field or self._is_typed(source.task)) and self._check_field(
            self.document, key_path, source
        )
        if field_type and "array" not in field_type.types:
            message = f"{quote_value(format_reference(source))} is not an array; set `field` to an array"
            self.document.add_error((*key_path, "field"), "WRONG_TYPE", message)

    def _resolve_binding(self, task_path: KeyPath, binding: Binding) -> Binding:
        if not (source := binding.source):
            return binding
        if source.field:
            self._check_field(self.document, (*task_path, "with_", binding.name), source)
        return replace(binding, source=replace(source, is_typed=self._is_typed(source.task)))


def _convert_value(
    document: Document, key_path: KeyPath, value: JsonScalar, source: OutputReference, field_type: FieldType
) -> JsonScalar:
    """Return the first interpretation of `value` that `field_type` allows, preferring the written type."""
    text = str.__str__(value) if isinstance(value, str) else json.dumps(value)
    written_value: Any = value
    if document.file:
        container, key, _ = list(document.walk_path(key_path))[-1]
        written_value = document.get_typed_value(container, key)
    candidates: list[Any] = [text if isinstance(written_value, str) else written_value]
    if value is not None:
        candidates += [text, parse_literal(text), _BOOLEAN_WORDS.get(text.lower(), text)]
    for candidate in filter(field_type.allows_value, candidates):
        converted_value: JsonScalar = candidate
        return converted_value
    name = quote_value(format_reference(source))
    if field_type.values is not None:
        choices = [choice if isinstance(choice, str) else json.dumps(choice) for choice in field_type.values]
        message = f"{quote_value(text)} is not in the enum of {name}; {suggest_correction(text, choices)}"
        document.add_error(key_path, "UNKNOWN_VALUE", message)
    else:
        types = format_list(sorted(field_type.types))
        message = f"{quote_value(text)} never equals {name}, whose type is {types}; correct the condition"
        document.add_error(key_path, "WRONG_TYPE", message)
    return value
