"""Validation and serialization of a typed task's output. JSON is never extracted from surrounding text."""

import json
from contextlib import suppress

from watchbill.errors import RequestError
from watchbill.parsing import limits
from watchbill.parsing.json_schema import find_violations

MAX_OUTPUT_BYTES = limits.MIB
"""The maximum size of a typed output. It bounds the time for which validation blocks the commit loop."""


def parse_output(content: bytes) -> object:
    """Return the JSON value that is the whole of `content`. Raise `INVALID_OUTPUT` if there is none."""
    _require_size_within_limit(content)
    if not content.strip():
        raise RequestError("INVALID_OUTPUT", "the output is empty; give one JSON value")
    try:
        return json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        message = f"the output is not JSON ({error}); give one JSON value, and write other text to stderr"
        raise RequestError("INVALID_OUTPUT", message) from None


def serialize_output(schema_text: str, value: object) -> bytes:
    """Return `value` as UTF-8 JSON. Raise `INVALID_OUTPUT` if it violates `schema_text` or a limit."""
    _require_depth_within_limit(value)
    try:
        content = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError as error:
        message = f"the output is not valid JSON ({error}); use finite numbers and valid Unicode"
        raise RequestError("INVALID_OUTPUT", message) from None
    _require_size_within_limit(content)
    if violations := find_violations(schema_text, value):
        message = f"the output violates its schema: {'; '.join(violations)}; correct the value"
        raise RequestError("INVALID_OUTPUT", message)
    return content


def decode_nested_json(schema_text: str, value: object) -> object:
    """Return the object or array of which `value` is the JSON text, if `schema_text` rejects `value` itself.

    Otherwise return `value`. Some providers serialize every structured tool argument as a string.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(RequestError):
            decoded_value = parse_output(value.encode(errors="surrogatepass"))
            return decoded_value if find_violations(schema_text, value) else value
    return value


def _require_size_within_limit(content: bytes) -> None:
    if len(content) > MAX_OUTPUT_BYTES:
        size = limits.format_size(MAX_OUTPUT_BYTES)
        message = f"the output is larger than the limit of {size}; write large results to a file"
        raise RequestError("INVALID_OUTPUT", message)


def _require_depth_within_limit(value: object) -> None:
    level = [value]
    for _ in range(limits.MAX_NESTING_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        if not containers:
            return
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
    message = f"the output is nested deeper than {limits.MAX_NESTING_DEPTH} levels; flatten it"
    raise RequestError("INVALID_OUTPUT", message)
