"""The schemas of a task's structured values: conditions, references to outputs, checks and settings."""

import json
import re
from collections.abc import Mapping
from math import isfinite
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from watchbill.formatting import quote_value
from watchbill.graphs.plan import JsonScalar, OutputReference
from watchbill.parsing import limits
from watchbill.parsing.key_matching import suggest_correction
from watchbill.parsing.scalar_types import Boolean, InvalidValueError, Name, TextOrMapping
from watchbill.parsing.strict_model import StrictModel
from watchbill.parsing.tree_builder import BLANK

OUTPUT_REFERENCE_SCHEMA = {
    "type": "object",
    "properties": {"task": {"type": ["string", "number"]}, "field": {"type": ["string", "number"]}},
    "required": ["task"],
    "additionalProperties": False,
}
_SCALAR_TYPES = ["string", "number", "boolean", "null"]


def split_field(field: str | None) -> tuple[str, ...]:
    """Return the keys of the dotted path `field`."""
    return tuple(field.split(".")) if field else ()


def _validate_field(field: str) -> str:
    if field.count(".") >= limits.MAX_FIELD_DEPTH or not all(field.split(".")):
        remediation = f"write up to {limits.MAX_FIELD_DEPTH} keys with dots between them, such as result.kind"
        raise InvalidValueError("BAD_NAME", f"{quote_value(field)} is not a field's path; {remediation}")
    return field


def parse_output_reference(value: Mapping[Any, object]) -> OutputReference:
    """Parse the mapping `value`, which has the keys `task` and optionally `field`."""
    task, field = value.get("task"), value.get("field")
    if not isinstance(task, str | int | float) or not str(task).strip():
        raise InvalidValueError("WRONG_TYPE", "the mapping names no task; write {task: ID}, or a list")
    for key in value:
        if key not in ("task", "field"):
            remediation = suggest_correction(str(key), ("task", "field"))
            raise InvalidValueError(
                "UNKNOWN_KEY", f"a reference has no key {quote_value(key)}; {remediation}"
            )
    if not isinstance(field, str | int | None):
        raise InvalidValueError(
            "WRONG_TYPE", "`field` is not text; write a dotted path, such as result.files"
        )
    path = () if field is None else split_field(_validate_field(str(field).strip()))
    return OutputReference(task=str(task).strip(), field=path)


def _parse_binding_value(value: object) -> OutputReference | str | dict[Any, object] | list[object]:
    if isinstance(value, OutputReference):
        return value
    if isinstance(value, Mapping) and ("task" in value or "field" in value):
        return parse_output_reference(value)
    if value is None or value is BLANK:
        raise InvalidValueError("EMPTY_VALUE", "a value is missing; specify a value, or '' for empty text")
    try:
        text = str.__str__(value) if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise InvalidValueError("WRONG_TYPE", "the value is neither text nor JSON; correct it") from None
    return value if isinstance(value, dict | list) else text


def _validate_scalar(value: object) -> object:
    if (
        value is BLANK
        or not isinstance(value, JsonScalar)
        or (isinstance(value, float) and not isfinite(value))
    ):
        raise InvalidValueError("WRONG_TYPE", "expected text, a number, true, false or null; write one value")
    return value


def _validate_scalars(values: object) -> object:
    if not (isinstance(values, list | tuple) and values):
        raise InvalidValueError("WRONG_TYPE", "expected a list of at least one value; write [a, b]")
    return tuple(map(_validate_scalar, values))


def _validate_output_schema(value: object) -> object:
    if not isinstance(value, str | Mapping):
        raise InvalidValueError("WRONG_TYPE", "expected a JSON Schema or a path; write {type: object, …}")
    if isinstance(value, str) and limits.INVALID_ARGUMENT_CHARACTER.search(value):
        raise InvalidValueError("BAD_CHARACTER", "the path contains a NUL or is not UTF-8; correct it")
    return value


def _validate_env_name(name: str) -> str:
    if not re.fullmatch(r"(?!WATCHBILL_)[A-Za-z_][A-Za-z0-9_]*", name):
        remediation = "use letters, digits and underscores, without the reserved prefix WATCHBILL_"
        raise InvalidValueError(
            "BAD_NAME", f"{quote_value(name)} is not a valid variable name; {remediation}"
        )
    return name


def _validate_working_directory(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in path.split("/"):
        message = f"{quote_value(path)} is not inside the workspace; write a relative path without .."
        raise InvalidValueError("BAD_PATH", message)
    return path


def _reject_unquoted_command(value: object) -> object:
    """Reject the mapping that YAML makes of an unquoted command with a colon."""
    if isinstance(value, Mapping) and value.keys().isdisjoint(CheckEntry.model_fields):
        remediation = "put it in quotes if it contains a colon or starts with a bracket, or write {run: …}"
        raise InvalidValueError("WRONG_TYPE", f"expected text, found a mapping; {remediation}")
    return value


class ConditionEntry(StrictModel):
    """A comparison of a field of a typed output, by the type that its schema declares."""

    verbatim_fields: ClassVar[frozenset[str]] = frozenset({"equals"})

    task: Name | None = Field(None, description="A task with `output`. In `until`, default: the final task.")
    field: Annotated[Name, AfterValidator(_validate_field)] | None = Field(
        None, description="A dotted path, such as result.kind or files.0. Default: the whole output."
    )
    equals: Annotated[
        JsonScalar, PlainValidator(_validate_scalar), WithJsonSchema({"type": _SCALAR_TYPES})
    ] = Field(None, description="The value that satisfies the condition.")
    in_: Annotated[
        tuple[JsonScalar, ...],
        PlainValidator(_validate_scalars),
        WithJsonSchema({"type": "array", "items": {"type": _SCALAR_TYPES}, "minItems": 1}),
    ] = Field((), description="Or the values that satisfy it.")


class CheckEntry(StrictModel):
    """A task's check, written as a mapping."""

    run: Name | None = Field(None, description="Required. A named check or a command.")
    once: Boolean = Field(False, description="It must pass only at its own task, not when later tasks merge.")


CheckValue = Annotated[TextOrMapping[Name, CheckEntry], BeforeValidator(_reject_unquoted_command)]
BindingValue = Annotated[
    Any,
    PlainValidator(_parse_binding_value),
    WithJsonSchema({"anyOf": [OUTPUT_REFERENCE_SCHEMA, {"not": {"type": "object", "required": ["task"]}}]}),
]
"""An `OutputReference`, text, or a list or mapping that is passed as JSON text."""
OutputSchema = Annotated[
    Any, PlainValidator(_validate_output_schema), WithJsonSchema({"type": ["string", "object"]})
]
"""A path or a mapping. The mapping is not copied, because its document records quoting by identity."""
EnvName = Annotated[Name, AfterValidator(_validate_env_name)]
WorkingDirectory = Annotated[Name, AfterValidator(_validate_working_directory)]
