"""Converts a JSON Schema in a document to checked, self-contained JSON text."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.cycles import find_cycles
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.json_schema import get_validator_class, resolve_reference, shorten_message
from watchbill.parsing.key_matching import find_closest_match

_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
"""The keywords whose subschemas apply to the same value as their parent."""
_MAPPING_KEYWORDS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_SUBSCHEMA_KEYWORDS = _MAPPING_KEYWORDS.union(
    _IN_PLACE_KEYWORDS,
    ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    ("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_VALUE_KEYWORDS = frozenset({"enum", "const", "default", "examples"})
_TEXT_KEYWORDS = frozenset(
    {"required", "dependentRequired", "pattern", "format", "title", "description", "$comment", "$schema"}
    | {"$id", "$anchor", "$dynamicAnchor", "contentEncoding", "contentMediaType", *_REFERENCE_KEYWORDS}
)
_ANNOTATION_KEYWORDS = frozenset({"deprecated", "readOnly", "writeOnly", "discriminator"})
_KEYWORDS = _SUBSCHEMA_KEYWORDS.union(
    _VALUE_KEYWORDS, _TEXT_KEYWORDS, _ANNOTATION_KEYWORDS, ("minContains", "maxContains")
)


class SchemaCompiler:
    def __init__(self) -> None:
        self._valid_texts: dict[str, str] = {}

    def compile_schema(self, document: Document, key_path: KeyPath, source: object) -> str | None:
        """Return the JSON text of the schema `source`, which is at `key_path` in `document`.

        If it is invalid, add errors to `document` and return None.
        """
        if not isinstance(source, Mapping):
            document.add_error(key_path, "BAD_SCHEMA", "a schema must be a mapping; write {type: object, …}")
            return None
        error_count = len(document.errors)
        try:
            _check_size(source)
            text = json.dumps(_convert_schema(document, source), ensure_ascii=False, allow_nan=False)
            if text not in self._valid_texts:
                _check_schema(document, key_path, json.loads(text.encode()))
        except _SchemaTooLargeError:
            message = f"the schema is larger than the limit of {limits.format_size(limits.MAX_SCHEMA_BYTES)}"
            document.add_error(key_path, "TOO_LARGE", f"{message}; share its repeated parts with $ref")
        except RecursionError:
            document.add_error(key_path, "TOO_DEEP", "the schema is nested too deeply; flatten it")
        except (TypeError, ValueError) as error:
            document.add_error(key_path, "BAD_SCHEMA", f"the schema is not JSON ({error}); correct it")
        return self._valid_texts.setdefault(text, text) if len(document.errors) == error_count else None


class _SchemaTooLargeError(Exception):
    pass


def _check_size(source: object) -> None:
    """Raise `_SchemaTooLargeError` as soon as `source`, whose parts may be shared, exceeds the size limit."""
    size = 0
    for chunk in json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(source):
        size += len(chunk.encode())
        if size > limits.MAX_SCHEMA_BYTES:
            raise _SchemaTooLargeError


def convert_value(document: Document, container: Any, key: object) -> object:
    """Return a copy of the value at `key` in `container`, with the scalar types of `document` restored."""
    value = document.get_typed_value(container, key)
    if isinstance(value, Mapping):
        return {name: convert_value(document, value, name) for name in value}
    if isinstance(value, list | tuple):
        return [convert_value(document, value, index) for index in range(len(value))]
    return value


def _convert_schema(document: Document, schema: Mapping[str, Any]) -> dict[str, object]:
    """Return `schema` with each scalar of `document` in the type that its keyword takes."""
    declared_types = schema.get("type", ())
    types = declared_types if isinstance(declared_types, list | tuple) else [declared_types]
    types = ["null" if name is None else name for name in types]
    is_text = "string" in types and all(name in ("string", "null") for name in types)

    def convert_subschema(container: Any, key: object) -> object:
        value = container[key]
        if isinstance(value, list | tuple):
            return [convert_subschema(value, index) for index in range(len(value))]
        if isinstance(value, Mapping):
            return _convert_schema(document, value)
        return document.get_typed_value(container, key)

    def convert_keyword(keyword: str, value: object) -> object:
        if keyword == "type":
            return types if isinstance(value, list | tuple) else types[0]
        if keyword in _TEXT_KEYWORDS or (keyword in _VALUE_KEYWORDS and is_text):
            return value
        if keyword in _MAPPING_KEYWORDS and isinstance(value, Mapping):
            return {name: convert_subschema(value, name) for name in value}
        if keyword in _SUBSCHEMA_KEYWORDS:
            return convert_subschema(schema, keyword)
        return convert_value(document, schema, keyword)

    return {keyword: convert_keyword(keyword, value) for keyword, value in schema.items()}


def _check_schema(document: Document, key_path: KeyPath, schema: dict[str, Any]) -> None:
    from jsonschema.exceptions import SchemaError, best_match

    validator_class = get_validator_class(schema if isinstance(schema.get("$schema"), str) else {})
    try:
        validator_class.check_schema(schema)
    except SchemaError as schema_error:
        error = best_match(schema_error.context) or schema_error
        message = f"{shorten_message(error.message)}; correct the JSON Schema"
        document.add_error((*key_path, *error.absolute_path), "BAD_SCHEMA", message)
        return
    subschemas = list(_walk_subschemas(schema, key_path))
    keywords = _KEYWORDS.union(validator_class.VALIDATORS)
    for path, subschema in subschemas:
        for keyword in subschema.keys() - keywords:
            _report_unknown_keyword(document, (*path, keyword), keywords)
        if subschema is not schema and not subschema.keys().isdisjoint(("$id", "$schema")):
            message = "only the root of a schema may have $id or $schema; remove the keyword"
            document.add_error(path, "BAD_SCHEMA", message)
        for pattern in subschema.get("patternProperties", ()):
            try:
                re.compile(pattern)
            except re.error as pattern_error:
                message = f"invalid regular expression ({pattern_error}); correct it"
                document.add_error((*path, "patternProperties", pattern), "BAD_PATTERN", message)
    _check_references(document, schema, subschemas)


def _report_unknown_keyword(document: Document, key_path: KeyPath, keywords: frozenset[str]) -> None:
    keyword = str(key_path[-1])
    description = f"JSON Schema has no keyword {quote_value(keyword)}"
    if match := find_closest_match(keyword, sorted(keywords), min_similarity=0.8):
        document.add_error(key_path, "UNKNOWN_KEY", f"{description}; did you mean {quote_value(match)}?")
    elif not keyword.startswith("x-"):
        remediation = "put a field under `properties`, or start an annotation with x-"
        document.add_error(key_path, "UNKNOWN_KEY", f"{description}; {remediation}")


def _check_references(
    document: Document, root: dict[str, Any], subschemas: list[tuple[KeyPath, dict[str, Any]]]
) -> None:
    """Add an error to `document` for each reference in `subschemas` that leaves `root` or is cyclic."""
    paths = {str(id(subschema)): path for path, subschema in subschemas}
    in_place_edges: dict[str, list[str]] = {}
    for path, subschema in subschemas:
        targets = [child for key, child in _list_children(subschema) if key[0] in _IN_PLACE_KEYWORDS]
        for keyword in filter(subschema.__contains__, _REFERENCE_KEYWORDS):
            target = resolve_reference(root, str(subschema[keyword]))
            if isinstance(target, dict) and str(id(target)) in paths:
                targets.append(target)
            elif not isinstance(target, bool):
                remediation = (
                    "references are never fetched, so put the target under $defs and write #/$defs/NAME"
                )
                message = f"{quote_value(subschema[keyword])} is not a part of this schema; {remediation}"
                document.add_error((*path, keyword), "BAD_SCHEMA", message)
        in_place_edges[str(id(subschema))] = [str(id(target)) for target in targets]
    for cycle in find_cycles(in_place_edges):
        message = "a $ref leads back to this schema for the same value; move it under `properties` or `items`"
        document.add_error(paths[cycle[0]], "BAD_SCHEMA", message)


def _walk_subschemas(schema: dict[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    yield path, schema
    for keys, child in _list_children(schema):
        yield from _walk_subschemas(child, (*path, *keys))


def _list_children(schema: dict[str, Any]) -> list[tuple[KeyPath, dict[str, Any]]]:
    children: list[tuple[KeyPath, object]] = []
    for keyword, value in schema.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            children += [((keyword, name), child) for name, child in value.items()]
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, list):
            children += [((keyword, index), child) for index, child in enumerate(value)]
        elif keyword in _SUBSCHEMA_KEYWORDS:
            children.append(((keyword,), value))
    return [(keys, child) for keys, child in children if isinstance(child, dict)]
