"""Selects values from typed outputs, and evaluates `if` and `until` conditions on them."""

import json

from watchbill.errors import RequestError
from watchbill.formatting import quote_value
from watchbill.graphs.plan import Condition, OutputReference


def select_value(output: bytes | None, reference: OutputReference) -> object:
    """Return the value at `reference` in the JSON `output`, which is None if the task was skipped.

    Raise `RequestError` if there is no such value.
    """
    try:
        value = json.loads(output or b"")
    except (ValueError, RecursionError):
        raise build_missing_output_error(reference) from None
    for key in reference.field:
        if isinstance(value, dict) and key in value:
            value = value[key]
        elif isinstance(value, list) and is_array_index(key) and int(key) < len(value):
            value = value[int(key)]
        else:
            message = f"{format_reference(reference)} is missing; list it under `required` in the schema"
            raise RequestError("MISSING_VALUE", message)
    return value


def build_missing_output_error(reference: OutputReference) -> RequestError:
    """Return the error for a `reference` to a task that has no output."""
    message = f"task {quote_value(reference.task)} has no output; refer to a task that is not skipped"
    return RequestError("MISSING_VALUE", message)


def is_array_index(key: str) -> bool:
    """Return whether the path element `key` can select an element of an array."""
    return key.isascii() and key.isdigit() and len(key) < 10


def evaluate_condition(condition: Condition, output: bytes | None) -> bool:
    """Return whether `condition` holds for `output`. Raise `RequestError` if its value is missing."""
    actual = select_value(output, condition.source)
    return any(is_json_equal(actual, expected) for expected in condition.values)


def is_json_equal(left: object, right: object) -> bool:
    """Return whether the scalars `left` and `right` are equal in JSON, where `true` is not 1."""
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def format_reference(reference: OutputReference) -> str:
    """Return `reference` as a dotted path, such as `triage.kind`."""
    return ".".join((reference.task, *reference.field))


def format_condition(condition: Condition) -> str:
    """Return `condition` as text, such as `triage.kind = "bug"`."""
    values = ", ".join(json.dumps(value, ensure_ascii=False) for value in condition.values)
    comparison = f"= {values}" if len(condition.values) == 1 else f"in [{values}]"
    return f"{format_reference(condition.source)} {comparison}"
