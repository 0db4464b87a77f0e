"""An assertion that a tool schema uses only the keywords that every model provider and local server
accepts.
"""

_KEYWORDS_BY_TYPE = {
    "object": {"properties", "required"},
    "array": {"items"},
    "string": {"enum"},
    "integer": set(),
    "number": set(),
    "boolean": set(),
}


def assert_schema_portable(schema):
    assert (schema["type"], type(schema["properties"])) == ("object", dict)
    _assert_portable_node(schema)


def _assert_portable_node(schema):
    allowed = {"anyOf"} if "anyOf" in schema else {"type", *_KEYWORDS_BY_TYPE[schema["type"]]}
    assert schema.keys() <= {"description", *allowed}, schema
    assert all(isinstance(value, str) for value in schema.get("enum", ())), schema
    assert schema.get("enum") != [], schema
    assert set(schema.get("required", ())) <= schema.get("properties", {}).keys(), schema
    items = [schema["items"]] if schema.get("type") == "array" else []
    for child in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        _assert_portable_node(child)
