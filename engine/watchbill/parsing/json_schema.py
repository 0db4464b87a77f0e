"""Validation against a user's JSON Schema. References resolve only within the schema and are never fetched.

`jsonschema` is imported on first use, because it would slow the start of every command.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_MAX_VIOLATION_COUNT = 10
_MAX_MESSAGE_LENGTH = 300


def get_validator_class(schema: Mapping[str, Any]) -> type["Validator"]:
    """Return the validator class for the draft that `schema` declares, by default draft 2020-12."""
    from jsonschema.validators import Draft202012Validator, validator_for

    return validator_for(schema, default=Draft202012Validator)


@lru_cache(maxsize=256)
def build_validator(schema_text: str) -> "Validator":
    """Return a validator for the JSON `schema_text`, with a registry that retrieves nothing."""
    from jsonschema.validators import extend
    from referencing import Registry

    from watchbill.parsing.unique_items import validate_unique_items

    schema = json.loads(schema_text)
    validator_class: type[Validator] = extend(  # type: ignore[no-untyped-call]
        get_validator_class(schema), {"uniqueItems": validate_unique_items}
    )
    return validator_class(schema, registry=Registry())


def find_violations(schema_text: str, value: Any) -> list[str]:
    """Return a message, with the JSON path, for each of the first violations of `schema_text` by `value`."""
    try:
        errors = list(islice(build_validator(schema_text).iter_errors(value), _MAX_VIOLATION_COUNT))
    except RecursionError:
        return ["$: the value is nested too deeply"]
    return [f"{error.json_path}: {shorten_message(error.message)}" for error in errors]


def shorten_message(message: str) -> str:
    """Return `message` without the middle of a long quoted value. The violated rule is at its end."""
    half_length = _MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= 2 * half_length else f"{message[:half_length]}…{message[-half_length:]}"


def resolve_reference(root: Mapping[str, Any], reference: str) -> object:
    """Return the part of the schema `root` that `reference` names, or None if it names no part of `root`."""
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not reference.startswith("#"):
        return None
    resolver = Registry[Any]().resolver_with_root(
        Resource.from_contents(root, default_specification=DRAFT202012)
    )
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # A pointer into a scalar, or a key as an array's index.
        return None
