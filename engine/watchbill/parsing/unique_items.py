"""The JSON Schema keyword `uniqueItems` in linear time. `jsonschema` compares every pair of objects."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from jsonschema import ValidationError


def validate_unique_items(
    _validator: object, is_required: object, instance: Any, _schema: Mapping[str, Any]
) -> Iterator[ValidationError]:
    """Yield an error if `is_required` and `instance` is an array with two equal elements."""
    if not (is_required and isinstance(instance, list)):
        return
    first_indexes: dict[Hashable, int] = {}
    for index, element in enumerate(instance):
        if (first_index := first_indexes.setdefault(_build_key(element), index)) != index:
            yield ValidationError(f"elements {first_index} and {index} are equal, but must be unique")
            return


def _build_key(value: Any) -> Hashable:
    """Return a key that is equal exactly for values that equal `value` in JSON, where `true` is not 1."""
    if isinstance(value, dict):
        return frozenset((key, _build_key(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(_build_key, value))
    return (bool, value) if isinstance(value, bool) else value
