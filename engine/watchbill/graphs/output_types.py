"""Derives the type of a field from the schemas of a task's output, at compile time."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

from watchbill.graphs.conditions import is_array_index, is_json_equal
from watchbill.graphs.plan import OutputReference, Task
from watchbill.graphs.subgraphs import list_final_tasks
from watchbill.parsing.json_schema import resolve_reference

_ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


@dataclass(frozen=True, slots=True)
class FieldType:
    """A superset of the values that a field can have."""

    types: frozenset[str] = _ALL_TYPES
    values: tuple[object, ...] | None = None
    """The values of its `enum` or `const`, or None if it has neither."""

    def allows_value(self, value: object) -> bool:
        is_listed = self.values is None or any(is_json_equal(value, listed) for listed in self.values)
        return is_listed and _get_type_name(value) in self.types


@dataclass(frozen=True, slots=True)
class UnknownField:
    """The key of a path that the schema does not declare, and the `known_keys` in its position."""

    key: str
    known_keys: tuple[str, ...] = ()


_Lookup = FieldType | UnknownField | None
"""None means that a schema does not describe the field, and does not exclude it."""


def get_field_type(task: Task, path: tuple[str, ...]) -> FieldType | UnknownField:
    """Return the type of the field at `path` in the output of `task`."""
    if task.for_each:
        if not path:
            return FieldType(frozenset({"array"}))
        if not is_array_index(path[0]):
            return UnknownField(path[0], ("0",))
        path = path[1:]
    if task.graph:
        final_tasks = {member.id: member for member in list_final_tasks(task.graph)}
        if len(final_tasks) == 1:
            [final_task] = final_tasks.values()
            condition = task.loop and task.loop.condition
            if condition and condition.source == OutputReference(task=final_task.id, field=path):
                return FieldType(values=condition.values)  # The loop ends only with one of these values.
            return get_field_type(final_task, path)
        if not path:
            return FieldType(frozenset({"object"}))
        if path[0] not in final_tasks:
            return UnknownField(path[0], tuple(final_tasks))
        return get_field_type(final_tasks[path[0]], path[1:])
    if task.output_schema is None:
        return UnknownField(path[0]) if path else FieldType(frozenset({"string", "array"}))
    return _get_schema_field_type(task.output_schema, path)


@lru_cache(maxsize=1024)
def _get_schema_field_type(schema_text: str, path: tuple[str, ...]) -> FieldType | UnknownField:
    root = json.loads(schema_text)
    try:
        return _FieldFinder(root).find_field(root, path) or FieldType()
    except RecursionError:  # A chain of hundreds of references. The value is still checked at run time.
        return FieldType()


class _FieldFinder:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._lookups: dict[tuple[int, int], _Lookup] = {}  # References could otherwise multiply the work.

    def find_field(self, schema: object, path: tuple[str, ...]) -> _Lookup:
        """Return what `schema` says about the field at `path`, a suffix of the finder's only path."""
        if not isinstance(schema, dict):
            return None if path else FieldType()
        key = (id(schema), len(path))
        if key not in self._lookups:
            self._lookups[key] = self._combine_keywords(schema, path)
        return self._lookups[key]

    def _combine_keywords(self, schema: dict[str, Any], path: tuple[str, ...]) -> _Lookup:
        conjuncts = [*schema.get("allOf", ())]
        if "$ref" in schema:
            conjuncts.append(resolve_reference(self._root, schema["$ref"]))
        lookups = [self._find_child(schema, path) if path else _get_own_type(schema)]
        lookups += [self.find_field(conjunct, path) for conjunct in conjuncts]
        for alternatives in (schema.get("anyOf"), schema.get("oneOf")):
            if alternatives:
                lookups.append(
                    _unite_lookups([self.find_field(alternative, path) for alternative in alternatives])
                )
        if "if" in schema:
            lookups.append(
                _unite_lookups([self.find_field(schema.get(key), path) for key in ("then", "else")])
            )
        if field_types := [lookup for lookup in lookups if isinstance(lookup, FieldType)]:
            return reduce(_intersect_field_types, field_types)
        return _merge_unknown_fields(lookups)

    def _find_child(self, schema: dict[str, Any], path: tuple[str, ...]) -> _Lookup:
        key, types, properties = path[0], _get_own_type(schema).types, schema.get("properties", {})
        children = [properties[key]] if key in properties else []
        children += [
            child for pattern, child in schema.get("patternProperties", {}).items() if re.search(pattern, key)
        ]
        if "array" in types and is_array_index(key) and ("object" not in types or "items" in schema):
            children += schema.get("prefixItems", [])[int(key) : int(key) + 1] or [schema.get("items")]
        if isinstance(schema.get("additionalProperties"), dict):
            children.append(schema["additionalProperties"])
        if children:
            return self.find_field(children[0], path[1:]) or FieldType()
        if isinstance(required := schema.get("required"), list) and key in required:
            return FieldType()
        is_open = "object" in types and not properties and schema.get("additionalProperties") is not False
        return None if is_open else UnknownField(key, tuple(properties))


def _get_type_name(value: object) -> str:
    is_integral = isinstance(value, float) and value.is_integer()
    return "integer" if is_integral else _TYPE_NAMES.get(type(value), "null")


def _get_own_type(schema: dict[str, Any]) -> FieldType:
    declared_types = schema.get("type", _ALL_TYPES)
    types = _ALL_TYPES.intersection([declared_types] if isinstance(declared_types, str) else declared_types)
    if "number" in types:
        types |= {"integer"}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None:
        return FieldType(types)
    return FieldType(types.intersection(map(_get_type_name, values)), tuple(values))


def _intersect_field_types(left: FieldType, right: FieldType) -> FieldType:
    if left.values is None:
        left, right = right, left
    values = None if left.values is None else tuple(filter(right.allows_value, left.values))
    return FieldType(left.types & right.types, values)


def _unite_lookups(lookups: Sequence[_Lookup]) -> _Lookup:
    field_types = [lookup for lookup in lookups if isinstance(lookup, FieldType)]
    if None in lookups:
        return FieldType() if field_types else None
    if not field_types:
        return _merge_unknown_fields(lookups)
    types = frozenset[str]().union(*(field_type.types for field_type in field_types))
    value_lists = [(None,) if member.types == {"null"} else member.values for member in field_types]
    if None in value_lists:
        return FieldType(types)
    values = {json.dumps(value): value for value_list in value_lists for value in value_list or ()}
    return FieldType(types, tuple(values.values()))


def _merge_unknown_fields(lookups: Sequence[_Lookup]) -> UnknownField | None:
    unknown_fields = [lookup for lookup in lookups if isinstance(lookup, UnknownField)]
    if not unknown_fields:
        return None
    key = max(unknown_fields, key=lambda field: len(field.known_keys)).key
    known_keys = (name for field in unknown_fields if field.key == key for name in field.known_keys)
    return UnknownField(key, tuple(dict.fromkeys(known_keys)))
