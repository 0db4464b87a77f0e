"""Values for a JSON Schema: a generated sample, or a script's text converted to the schema's types."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from watchbill.parsing.json_schema import build_validator, find_violations, resolve_reference
from watchbill.parsing.output_values import decode_nested_json

if TYPE_CHECKING:
    from jsonschema import ValidationError

_DEFAULT_ITEM_COUNT = 2
_MAX_NODE_COUNT = 2000
_MAX_DEPTH = 16
_MAX_STRING_LENGTH = 2**16
_TYPE_BY_KEYWORD = {"properties": "object", "required": "object", "items": "array", "minimum": "number"}


def generate_sample(schema_text: str) -> object:
    """Return a sample value for the JSON Schema `schema_text`.

    Optional properties are included if the result is valid, so that a condition on one has a value. Keywords
    such as `pattern` and `not` are ignored, so the value may be invalid.
    """
    schema = json.loads(schema_text)
    root = schema if isinstance(schema, Mapping) else {}
    full_sample = _SampleGenerator(root).generate_value(root, "output", is_minimal=False)
    if not find_violations(schema_text, full_sample):
        return full_sample
    minimal_sample = _SampleGenerator(root).generate_value(root, "output", is_minimal=True)
    return full_sample if find_violations(schema_text, minimal_sample) else minimal_sample


def parse_scripted_value(schema_text: str, text: str) -> object:
    """Return the value that a script's `text` denotes under the JSON Schema `schema_text`.

    Every scalar in a file is text. Those that the schema rejects as text become booleans or numbers.
    """
    holder: list[Any] = [decode_nested_json(schema_text, text)]
    for error in list(_iterate_leaf_errors(build_validator(schema_text).iter_errors(holder[0]))):
        if isinstance(error.instance, str) and error.validator in ("type", "enum", "const"):
            *parent_path, key = (0, *error.absolute_path)
            parent: Any = holder
            for parent_key in parent_path:
                parent = parent[parent_key]
            parent[key] = _parse_scalar(error.instance)
    return holder[0]


def _iterate_leaf_errors(errors: "Iterator[ValidationError]") -> "Iterator[ValidationError]":
    for error in errors:
        yield from _iterate_leaf_errors(iter(error.context)) if error.context else (error,)


def _parse_scalar(text: str) -> object:
    try:
        value = json.loads(text.lower())
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, bool | int | float) else text


@dataclass(frozen=True, slots=True)
class _SampleGenerator:
    root: Mapping[str, Any]
    node_counter: Iterator[int] = field(default_factory=count)

    def generate_value(
        self, schema: object, name: str, *, is_minimal: bool, index: int = 0, references: tuple[str, ...] = ()
    ) -> object:
        """Return a value for `schema`, which describes the property `name`, inside the open `references`.

        If `is_minimal`, optional parts are omitted. Values with different `index` differ where possible.
        """
        if len(references) > _MAX_DEPTH or next(self.node_counter) > _MAX_NODE_COUNT:
            return None
        keywords, new_references = self._merge_subschemas(schema, references)
        is_minimal |= len(set(new_references)) < len(new_references)  # Recursion must end.
        if "const" in keywords:
            return keywords["const"]
        if "default" in keywords:
            return keywords["default"]
        if choices := keywords.get("enum") or keywords.get("examples"):
            return choices[index % len(choices)]

        def generate_child(child_schema: object, child_name: str, child_index: int) -> object:
            return self.generate_value(
                child_schema, child_name, is_minimal=is_minimal, index=child_index, references=new_references
            )

        match _select_type(keywords, is_minimal=is_minimal):
            case "object":
                properties = keywords.get("properties", {})
                keys = dict.fromkeys([*(() if is_minimal else properties), *keywords.get("required", ())])
                other_schema = keywords.get("additionalProperties")
                return {key: generate_child(properties.get(key, other_schema), key, index) for key in keys}
            case "array":
                schemas = _list_item_schemas(keywords, is_minimal=is_minimal)
                return [generate_child(item, name, item_index) for item_index, item in enumerate(schemas)]
            case "integer" | "number" as type_name:
                return _generate_number(keywords, index, is_integer=type_name == "integer")
            case "boolean":
                return index % 2 == 0
            case "null":
                return None
        min_length = min(int(keywords.get("minLength", 0)), _MAX_STRING_LENGTH)
        return f"{name}-{index + 1}".ljust(min_length, "x")[-int(keywords.get("maxLength", 0)) :]

    def _merge_subschemas(
        self, schema: object, references: tuple[str, ...]
    ) -> tuple[dict[str, Any], tuple[str, ...]]:
        """Return the keywords of `schema` merged with those of its `$ref`, its `allOf` and one alternative,
        and `references` followed by the references that were resolved.
        """
        merged: dict[str, Any] = {}
        pending = [schema]
        while pending and len(references) <= _MAX_DEPTH:
            if not isinstance(part := pending.pop(), Mapping):
                continue
            if reference := part.get("$ref"):
                references += (reference,)
                pending.append(resolve_reference(self.root, reference))
            alternatives = [*part.get("anyOf", ()), *part.get("oneOf", ())]
            # A recursive alternative is the last resort, and `null` the one before it.
            alternatives.sort(key=lambda item: _rank_alternative(item, references))
            pending += [*part.get("allOf", ()), *alternatives[:1]]
            for key, value in part.items():
                if key == "properties":
                    merged[key] = {**value, **merged.get(key, {})}
                elif key == "required":
                    merged[key] = [*merged.get(key, ()), *value]
                else:
                    merged.setdefault(key, value)
        return merged, references


def _rank_alternative(schema: object, references: tuple[str, ...]) -> tuple[bool, bool]:
    keywords = schema if isinstance(schema, Mapping) else {}
    return keywords.get("$ref") in references, keywords.get("type") == "null"


def _select_type(keywords: Mapping[str, Any], *, is_minimal: bool) -> str:
    """Return a type that `keywords` allow. `null` is preferred only if `is_minimal`."""
    implied_types = [name for keyword, name in _TYPE_BY_KEYWORD.items() if keyword in keywords]
    names = keywords.get("type") or implied_types or "string"
    return names if isinstance(names, str) else min(names, key=lambda name: (name == "null") != is_minimal)


def _list_item_schemas(keywords: Mapping[str, Any], *, is_minimal: bool) -> list[object]:
    """Return the element schemas of a sample array for `keywords`, as few as allowed if `is_minimal`."""
    item_schema = keywords.get("items")
    prefix = item_schema if isinstance(item_schema, list) else keywords.get("prefixItems", [])
    item_count = max(keywords.get("minItems", 0), 0 if is_minimal else len(prefix) or _DEFAULT_ITEM_COUNT)
    item_count = int(min(item_count, keywords.get("maxItems", item_count), _MAX_NODE_COUNT))
    return [*prefix, *[item_schema] * item_count][:item_count]


def _generate_number(keywords: Mapping[str, Any], index: int, *, is_integer: bool) -> float:
    """Return a number within the bounds of `keywords`, offset by `index`, and whole if `is_integer`."""
    step = keywords.get("multipleOf", 1)
    lower, upper = keywords.get("minimum", -math.inf), keywords.get("maximum", math.inf)
    open_lower = keywords.get("exclusiveMinimum", -math.inf)
    open_upper = keywords.get("exclusiveMaximum", math.inf)
    start = math.ceil(min(max(0, lower, open_lower), upper, open_upper) / step)
    for multiple in (start + index, start + index + 1, start, start - 1):
        value: float = multiple * step
        if lower <= value <= upper and open_lower < value < open_upper:
            return int(value) if is_integer else value
    return float(max(lower, open_lower) + min(upper, open_upper)) / 2
