"""Typed outputs as values, and the schema with which `submit_output` advertises them."""

import json

import pytest

from tests.support.tool_schemas import assert_schema_portable
from watchbill.agent_tools.outputs import build_argument_schema
from watchbill.errors import RequestError
from watchbill.parsing.output_values import (
    MAX_OUTPUT_BYTES,
    decode_nested_json,
    parse_output,
    serialize_output,
)


def get_value_schema(schema):
    return build_argument_schema(json.dumps(schema))["properties"]["value"]


@pytest.mark.parametrize(
    "content",
    [b"NaN", b"1e999", b'"\\ud800"', b'"\xff"', b"[" * 65 + b"]" * 65, b"[" * 10**5, b"1" * 5000],
    ids=lambda content: ascii(content[:8]),
)
def test_a_value_that_other_json_readers_would_reject_is_invalid(content):
    with pytest.raises(RequestError) as raised:
        serialize_output("{}", parse_output(content))
    assert raised.value.code == "INVALID_OUTPUT"


def test_the_size_and_depth_limits_are_inclusive():
    assert len(serialize_output("{}", "x" * (MAX_OUTPUT_BYTES - 2))) == MAX_OUTPUT_BYTES
    assert len(serialize_output("{}", parse_output(b"[" * 64 + b"]" * 64))) == 128
    with pytest.raises(RequestError, match="larger than the limit of 1 MiB"):
        serialize_output("{}", "x" * (MAX_OUTPUT_BYTES - 1))


def test_unique_items_of_a_large_array_are_compared_as_json_values():
    schema_text = json.dumps({"uniqueItems": True})
    # Comparing every pair of these would exceed the test's timeout.
    items = [{"id": index} for index in range(50_000)] + [{"id": True}, {"id": [1]}, {"id": "1"}]
    assert json.loads(serialize_output(schema_text, items)) == items
    with pytest.raises(RequestError, match="elements 1 and 50003 are equal"):
        serialize_output(schema_text, [*items, {"id": 1.0}])


@pytest.mark.parametrize(
    ("type_name", "text", "expected"),
    [
        ("object", '{"a": 1}', {"a": 1}),
        ("string", '{"a": 1}', '{"a": 1}'),
        ("object", '{"a": 1} is the answer', '{"a": 1} is the answer'),
        ("boolean", "true", "true"),
    ],
)
def test_only_a_wholly_serialized_structure_is_decoded(type_name, text, expected):
    assert decode_nested_json(json.dumps({"type": type_name}), text) == expected


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": ["a", "b"]}, {"type": "string", "enum": ["a", "b"]}),
        ({"enum": [1, 2]}, {"type": "integer", "description": '{"enum": [1, 2]}'}),
        ({"type": "integer", "minimum": 0}, {"type": "integer", "description": '{"minimum": 0}'}),
        (
            {"type": "array", "items": {"$ref": "#/$defs/a%20b"}, "$defs": {"a b": {"type": "boolean"}}},
            {"type": "array", "items": {"type": "boolean"}},
        ),
    ],
)
def test_a_schema_of_any_root_type_is_the_portable_argument_value(schema, expected):
    argument_schema = build_argument_schema(json.dumps(schema))
    assert argument_schema == {"type": "object", "properties": {"value": expected}, "required": ["value"]}
    assert_schema_portable(argument_schema)


def test_a_recursive_schema_refers_to_its_own_root_and_keeps_null():
    schema = {
        "type": "object",
        "required": ["owner"],
        "additionalProperties": False,
        "properties": {"owner": {"type": ["string", "null"]}, "parent": {"$ref": "#"}},
    }
    value_schema = get_value_schema(schema)
    assert value_schema["properties"]["owner"] == {"anyOf": [{"type": "string"}, {"type": "null"}]}
    assert value_schema["properties"]["parent"]["required"] == ["owner"]
    assert "$ref" not in json.dumps(value_schema)


def test_references_do_not_expand_exponentially():
    definitions = {
        f"level{index}": {"properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/level{index + 1}"})}  # noqa: RUF024
        for index in range(300)
    }
    schema = {"$ref": "#/$defs/level0", "$defs": definitions | {"level300": {"type": "string"}}}
    assert len(json.dumps(get_value_schema(schema))) < 100_000
