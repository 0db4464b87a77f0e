"""Validates a document against its schema, and converts pydantic's errors to diagnostics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from watchbill.formatting import quote_value
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.scalar_types import MAPPING_TAG, TEXT_TAG, InvalidValueError
from watchbill.parsing.strict_model import RejectedKey, StrictModel

S = TypeVar("S", bound=StrictModel)

_EXPECTED_TYPES = {
    "string": ("text", "put it in quotes if it contains a colon or starts with a bracket"),
    "int": ("an integer", "write digits only"),
    "float": ("a number", "write digits only, with a point for decimals"),
    "finite": ("a number", "write digits only, with a point for decimals"),
    "bool": ("true or false", "write `true` or `false`"),
    "tuple": ("a list", "write [a, b], or one `- item` to a line"),
    "dict": ("a mapping", "write one `key: value` to a line"),
    "model": ("a mapping", "write one `key: value` to a line"),
}
_BOUND_PHRASES = {"ge": "at least", "gt": "more than", "le": "at most"}


def validate_document(document: Document, schema: type[S]) -> S:
    """Add every `schema` violation to `document` and return a model of the valid remainder, so that later
    checks can run in the same pass.
    """
    try:
        return schema.model_validate(document.data)
    except ValidationError as validation_error:
        violations = [_translate_error(error) for error in validation_error.errors(include_url=False)]
    for violation in violations:
        document.add_error(*violation)
    valid_data = _remove_entries(
        document.data, [_get_entry_keys(document, key_path) for key_path, _, _ in violations]
    )
    try:
        return schema.model_validate(valid_data)
    # One error masked another, which can happen when a key has two spellings.
    except ValidationError:
        document.raise_errors()
        raise


def _translate_error(error: ErrorDetails) -> tuple[KeyPath, str, str]:
    key_path = tuple(step for step in error["loc"] if step not in ("[key]", TEXT_TAG, MAPPING_TAG))
    error_type, value, context = error["type"], error["input"], error.get("ctx", {})
    if isinstance(value, RejectedKey):
        return (*key_path[:-1], value.key), value.code, value.message
    if isinstance(cause := context.get("error"), InvalidValueError):
        return key_path, cause.code, str(cause)
    if value is None or (isinstance(value, str) and not value.strip()):
        return key_path, "EMPTY_VALUE", "a value is missing; specify a value or remove the entry"
    if error_type in ("string_pattern_mismatch", "string_unicode"):
        return key_path, "BAD_CHARACTER", "the value contains a NUL or an unpaired surrogate; remove it"
    for bound, phrase in _BOUND_PHRASES.items():
        if bound in context:
            return (
                key_path,
                "OUT_OF_RANGE",
                f"{_describe_value(value)} is out of range; use {phrase} {context[bound]}",
            )
    expected, remediation = _EXPECTED_TYPES.get(
        error_type.split("_")[0], (context.get("expected", "a plain value"), "correct it")
    )
    return key_path, "WRONG_TYPE", f"expected {expected}, found {_describe_value(value)}; {remediation}"


def _describe_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    return "a list" if isinstance(value, list | tuple) else quote_value(value)


def _get_entry_keys(document: Document, key_path: KeyPath) -> Sequence[object]:
    """Return the keys, as spelled in `document`, of the innermost mapping entry that contains `key_path`."""
    steps = list(document.walk_path(key_path))
    while steps and not isinstance(steps[-1][0], Mapping):
        steps.pop()
    return [key for _, key, _ in steps]


def _remove_entries(data: object, entries: Sequence[Sequence[object]]) -> object:
    """Return a copy of `data` without the entries at the key paths in `entries`."""
    if not entries:
        return data
    if not all(entries):
        return {}
    nested_entries = defaultdict(list)
    for key, *remaining_keys in entries:
        nested_entries[key].append(remaining_keys)
    if isinstance(data, Mapping):
        return {
            key: _remove_entries(value, nested_entries[key])
            for key, value in data.items()
            if all(nested_entries[key])
        }
    assert isinstance(data, list | tuple)
    return [_remove_entries(item, nested_entries[index]) for index, item in enumerate(data)]
