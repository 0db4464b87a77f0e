"""Scalar types shared by the file formats, parsed from their source text."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    PlainSerializer,
    StringConstraints,
    Tag,
    WithJsonSchema,
)
from pydantic_core import CoreSchema

from watchbill.formatting import quote_value
from watchbill.parsing.key_matching import suggest_correction

T = TypeVar("T")
M = TypeVar("M")


class InvalidValueError(ValueError):
    """A validator's error, with a stable code and a message that includes the remediation."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Milliseconds:
    """The value of a duration key that has the `Ms` suffix."""

    raw_value: object


_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER_PATTERN = r"\d{1,15}(?:\.\d{1,15})?"
_COMPONENT_PATTERN = rf"({_NUMBER_PATTERN}) *(ms|[dhms]) *"
_MAX_DURATION_SECONDS = 366 * _SECONDS_PER_UNIT["d"]


def parse_duration(value: object) -> float:
    if isinstance(value, timedelta):
        total_seconds = value.total_seconds()
    elif isinstance(value, Milliseconds):
        if not re.fullmatch(_NUMBER_PATTERN, raw_text := _require_scalar(value.raw_value)):
            raise InvalidValueError(
                "BAD_DURATION",
                f"{quote_value(raw_text)} is not a number of milliseconds; "
                f"omit the unit, or remove the Ms suffix",
            )
        total_seconds = float(raw_text) / 1000
    elif re.fullmatch(_NUMBER_PATTERN, raw_text := _require_scalar(value)):
        raise InvalidValueError(
            "BAD_DURATION", f"{raw_text} has no unit; write {raw_text}s, {raw_text}m or {raw_text}ms"
        )
    elif re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", raw_text):
        total_seconds = sum(
            float(count) * _SECONDS_PER_UNIT[unit] for count, unit in re.findall(_COMPONENT_PATTERN, raw_text)
        )
    else:
        raise InvalidValueError(
            "BAD_DURATION", f"{quote_value(raw_text)} is not a duration; write it like 90s, 1h30m or 250ms"
        )
    if not 0.001 <= total_seconds <= _MAX_DURATION_SECONDS:
        raise InvalidValueError(
            "OUT_OF_RANGE", f"the duration {total_seconds:g}s is out of range; use 1ms to 366d"
        )
    return float(total_seconds)


def format_duration(total_seconds: float) -> str:
    remaining_ms, parts = round(total_seconds * 1000), []
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        count, remaining_ms = divmod(remaining_ms, round(unit_seconds * 1000))
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)


def _require_scalar(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise InvalidValueError(
            "WRONG_TYPE", "a duration must be a scalar; write it like 90s, 1h30m or 250ms"
        )
    return str(value).strip()


def _reject_ambiguous_integer(value: object) -> object:
    """Reject a `value` such as True or 1.000, which pydantic parses as 1 although many locales read the
    latter as 1000.
    """
    if isinstance(value, bool) or (isinstance(value, str) and re.fullmatch(r"\s*\d+\.000\s*", value)):
        raise InvalidValueError(
            "WRONG_TYPE", f"{quote_value(value)} is not an unambiguous integer; write digits only"
        )
    return value


def _wrap_scalar(value: object) -> object:
    return [value] if isinstance(value, (str, int, float)) else value


def _strip_whitespace(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _build_list_or_item_schema(schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, object]:
    list_schema = handler(schema)
    return {"anyOf": [list_schema, list_schema["items"]]}


def _validate_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidValueError("BAD_PATTERN", f"invalid regular expression ({error}); correct it") from None
    return pattern


def build_choice_validator(names: Collection[str], code: str, kind: str) -> BeforeValidator:
    """Return a validator for a `Literal` that reports a value outside `names` with `code` and the closest
    match. `kind` is the noun for the value in the message.
    """

    def validate_choice(value: object) -> object:
        if isinstance(value, str) and (value := value.strip()) not in names:
            raise InvalidValueError(
                code, f"there is no {kind} {quote_value(value)}; {suggest_correction(value, names)}"
            )
        return value

    return BeforeValidator(validate_choice)


TEXT_TAG, MAPPING_TAG = "[text]", "[mapping]"
"""The tags of the alternatives of `TextOrMapping`, which pydantic inserts in the location of an error."""


def get_value_tag(value: object) -> str:
    """Return the tag of the alternative that validates `value` in a union of text and a mapping."""
    return MAPPING_TAG if isinstance(value, Mapping | BaseModel) else TEXT_TAG


def _build_any_of_schema(schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, object]:
    return {"anyOf": handler(schema)["oneOf"]}


_NO_NUL = r"^[^\x00]*$"
_ANY_SCALAR = WithJsonSchema({"type": ["string", "number", "boolean"]})

Text = Annotated[str, StringConstraints(pattern=_NO_NUL), _ANY_SCALAR]
"""A string, preserved verbatim."""
Name = Annotated[str, StringConstraints(pattern=_NO_NUL, strip_whitespace=True, min_length=1), _ANY_SCALAR]
"""A non-empty string, with surrounding whitespace removed."""
Pattern = Annotated[Text, AfterValidator(_validate_regex)]
Boolean = Annotated[
    bool,
    BeforeValidator(_strip_whitespace),
    WithJsonSchema({"enum": [True, False, "on", "off", "yes", "no"]}),
]
UNAMBIGUOUS_INTEGER = BeforeValidator(_reject_ambiguous_integer)
Count = Annotated[int, Field(ge=0, le=10**15), UNAMBIGUOUS_INTEGER]
PositiveInteger = Annotated[int, Field(ge=1, le=10**15), UNAMBIGUOUS_INTEGER]
Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration),
    WithJsonSchema({"type": "string", "pattern": f"^({_COMPONENT_PATTERN})+$", "examples": ["90s", "1h30m"]}),
]
OneOrMany = Annotated[
    tuple[T, ...],
    BeforeValidator(_wrap_scalar),
    GetPydanticSchema(get_pydantic_json_schema=_build_list_or_item_schema),
]
"""A tuple that also accepts a single scalar as a list of one item."""
TextOrMapping = Annotated[
    Annotated[T, Tag(TEXT_TAG)] | Annotated[M, Tag(MAPPING_TAG)],
    Discriminator(get_value_tag),
    GetPydanticSchema(get_pydantic_json_schema=_build_any_of_schema),
]
"""A union that reports only the errors of the alternative that has the value's form."""
