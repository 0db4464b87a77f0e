"""Reduces a tool's JSON Schema to the subset that model providers and local servers all accept.

The subset is `type`, `description`, `properties`, `required`, `items`, an `enum` of strings, and `anyOf`.
One other keyword in one tool can fail every request:

- llama.cpp compiles all tools into one grammar. It rejects an unanchored `pattern` and large length bounds.
- Gemini's `Schema` has no `exclusiveMinimum`, `const` or `oneOf`, and requires `items` on an array.
- vLLM's xgrammar backend lacks `uniqueItems`, `multipleOf`, `propertyNames` and several `format`s.
- Ollama's tool types have no field for a property's `$ref`.

The result is only advertised. Whoever serves the tool validates arguments against the full schema.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from watchbill.parsing.json_schema import resolve_reference

Schema = dict[str, Any]

_ANNOTATIONS = frozenset({"title", "$schema", "$id", "$comment", "$defs", "definitions"})
_ENUM_TYPE_NAMES: Mapping[frozenset[type], str] = {
    frozenset({bool}): "boolean",
    frozenset({int}): "integer",
    frozenset({float}): "number",
    frozenset({int, float}): "number",
}
_MAX_REFERENCE_DEPTH = 16
_MAX_INLINED_REFERENCES = 500
"""Without this limit, definitions that each refer twice to the next would grow exponentially."""


def simplify_schema(schema: Mapping[str, Any], *, describes_constraints: bool = False) -> Schema:
    """Return a tool's `schema` reduced to the portable subset of JSON Schema.

    If `describes_constraints` is true, each dropped keyword is appended to the `description`, and an open
    object keeps `additionalProperties`. Set it for a third-party schema, whose descriptions may rely on those
    keywords.
    """
    return {"type": "object", "properties": {}} | _Simplifier(schema, describes_constraints).simplify_node(
        schema
    )


def simplify_value_schema(schema: object) -> Schema:
    """Return a user's `schema` of any root type in the portable subset, for use as one tool argument.

    References are inlined, and dropped keywords are described. A nullable value remains nullable, since a
    provider that constrains decoding could otherwise never produce a required `null`.
    """
    root = schema if isinstance(schema, Mapping) else {}
    return _Simplifier(root, describes_constraints=True, keeps_null=True).simplify_node(root)


@dataclass(frozen=True, slots=True)
class _Simplifier:
    root: Mapping[str, Any]
    describes_constraints: bool
    keeps_null: bool = False
    open_references: frozenset[str] = frozenset()
    reference_counter: Iterator[int] = field(default_factory=count)

    def simplify_node(self, schema: object) -> Schema:
        remaining_keywords = dict(schema) if isinstance(schema, Mapping) else {}
        if isinstance(reference := remaining_keywords.pop("$ref", None), str):
            resolved_schema = resolve_reference(self.root, reference)
            target = resolved_schema if isinstance(resolved_schema, Mapping) else {}
            if not self._can_inline_reference(reference):
                target = {key: target[key] for key in ("type", "description") if key in target}
            nested_simplifier = replace(self, open_references=self.open_references | {reference})
            return nested_simplifier.simplify_node({**target, **remaining_keywords})
        all_variants = _pop_variants(remaining_keywords)
        # Callers omit an optional argument, so its `null` alternative is redundant.
        variants = [variant for variant in all_variants if variant.get("type") != "null"] or all_variants
        simplified_schema = self._simplify_variants(variants, remaining_keywords)
        if self.keeps_null and len(variants) < len(all_variants):
            return {"anyOf": [simplified_schema, {"type": "null"}]}
        return simplified_schema

    def _can_inline_reference(self, reference: str) -> bool:
        """Return whether `reference` is not recursive and is within the limits, and count it."""
        return (
            reference not in self.open_references
            and len(self.open_references) < _MAX_REFERENCE_DEPTH
            and next(self.reference_counter) < _MAX_INLINED_REFERENCES
        )

    def _simplify_variants(self, variants: list[Mapping[str, Any]], remaining_keywords: Schema) -> Schema:
        """Return the simplified schema that has the alternatives `variants` and `remaining_keywords`."""
        if len(variants) == 1:
            return self.simplify_node({**variants[0], **remaining_keywords})
        simplified_schema = self._pop_portable_keywords(remaining_keywords)
        if (
            variants and "properties" in simplified_schema
        ):  # OpenAI and Anthropic reject `anyOf` beside root properties.
            remaining_keywords["anyOf"] = variants
        elif variants:
            simplified_schema["anyOf"] = [self.simplify_node(variant) for variant in variants]
        if self.describes_constraints:
            _describe_constraints(simplified_schema, remaining_keywords)
        return simplified_schema

    def _pop_portable_keywords(self, schema: Schema) -> Schema:
        portable_schema: Schema = {key: schema.pop(key) for key in ("type", "description") if key in schema}
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if (enum_values := schema.get("enum")) and all(isinstance(value, str) for value in enum_values):
            portable_schema |= {"type": "string", "enum": schema.pop("enum")}
        elif type_name := _ENUM_TYPE_NAMES.get(frozenset(map(type, enum_values or ()))):
            portable_schema.setdefault("type", type_name)
        if isinstance(schema.get("properties"), Mapping):
            portable_schema["properties"] = {
                key: self.simplify_node(property_schema)
                for key, property_schema in schema.pop("properties").items()
            }
            portable_schema.setdefault("type", "object")
            # Gemini rejects a required name that is not among the properties.
            if schema.get("required") and set(schema["required"]) <= portable_schema["properties"].keys():
                portable_schema["required"] = schema.pop("required")
        if portable_schema.get("type") == "array":
            portable_schema["items"] = self.simplify_node(schema.pop("items", None))
        return portable_schema


def _pop_variants(schema: Schema) -> list[Mapping[str, Any]]:
    """Remove and return the alternatives of `schema`."""
    if isinstance(schema.get("type"), list):
        variants = [{"type": name} for name in schema.pop("type")]
    elif len(schema.get("allOf", ())) == 1:
        variants = schema.pop("allOf")
    else:
        variants = schema.pop("anyOf", None) or schema.pop("oneOf", ())
    return [variant for variant in variants if isinstance(variant, Mapping)]


def _describe_constraints(simplified_schema: Schema, dropped_keywords: Schema) -> None:
    is_map = simplified_schema.get("type") == "object" and "properties" not in simplified_schema
    extra_properties = dropped_keywords.get("additionalProperties", is_map)
    if extra_properties is not False:  # llama.cpp allows only the listed properties by default.
        simplified_schema["additionalProperties"] = True
    if isinstance(extra_properties, bool):
        dropped_keywords.pop("additionalProperties", None)
    if constraints := {
        key: value for key, value in dropped_keywords.items() if key not in _ANNOTATIONS and value is not None
    }:
        simplified_schema["description"] = (
            f"{simplified_schema.get('description', '')} {json.dumps(constraints)}".lstrip()
        )
