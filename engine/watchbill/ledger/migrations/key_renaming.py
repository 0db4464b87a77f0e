"""Table-driven renaming and moving of the keys of decoded JSON.

No value is validated or dropped, so a record that was corrupt before is still corrupt afterwards.
"""

from collections.abc import Callable, Mapping
from typing import Any

Converter = Callable[[Any], Any]


def build_renamer(**fields: str | tuple[str, Converter]) -> Converter:
    """Return a function that converts one JSON object, and returns any other value unchanged.

    Each of `fields` maps an old key to its new key, optionally with a converter for its value. A new key of
    the form `group.key` moves the value into the nested object `group`. Other keys are copied.
    """
    targets: dict[str, tuple[str, str, Converter | None]] = {}
    for old_key, target in fields.items():
        path, convert_value = (target, None) if isinstance(target, str) else target
        group, _, new_key = path.rpartition(".")
        targets[old_key] = group, new_key, convert_value

    def rename_keys(record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        result: dict[str, Any] = {}
        groups: dict[str, dict[str, Any]] = {}
        for key, value in record.items():
            group, new_key, convert_value = targets.get(key, ("", key, None))
            destination = groups.setdefault(group, {}) if group else result
            destination[new_key] = convert_value(value) if convert_value else value
        return result | groups

    return rename_keys


def build_collection_converter(convert_element: Converter) -> Converter:
    """Return a function that applies `convert_element` to each value of a JSON array or object."""

    def convert_elements(collection: Any) -> Any:
        if isinstance(collection, Mapping):
            return {key: convert_element(value) for key, value in collection.items()}
        return [*map(convert_element, collection)] if isinstance(collection, list) else collection

    return convert_elements
