"""Differences between the live settings in watchbill.yaml and the published ones."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from watchbill.catalog.live_settings import LiveSettings
from watchbill.parsing.key_matching import to_camel_case
from watchbill.parsing.scalar_types import format_duration

_DURATION_FIELDS = ("wake", "question_wait", "notification_batch")


def compute_drift(
    file_settings: LiveSettings, published_settings: LiveSettings, key: str | None = None
) -> dict[str, object]:
    """Return the value in `published_settings`, or None if unset, of each dotted key that differs from
    `file_settings` and affects `key`.

    If `key` is None, every differing key is included.
    """
    file_values, published_values = (
        dict(_flatten_mapping(_to_file_format(file_settings))),
        dict(_flatten_mapping(_to_file_format(published_settings))),
    )
    return {
        name: published_values.get(name)
        for name in file_values | published_values
        if file_values.get(name) != published_values.get(name) and (key is None or _is_related_key(name, key))
    }


def _is_related_key(name: str, key: str) -> bool:
    """Return whether the dotted keys `name` and `key` are equal, one contains the other, or `name` determines
    the default of `key`.
    """
    name_prefix, key_prefix = (f"{to_camel_case(dotted_key)}." for dotted_key in (name, key))
    if name == "includeDefaults" and key_prefix.startswith("agents."):
        return True
    return name_prefix.startswith(key_prefix) or key_prefix.startswith(name_prefix)


def _to_file_format(live_settings: LiveSettings) -> dict[str, object]:
    """Return `live_settings` as a dictionary with the keys and value formats of watchbill.yaml."""

    def serialize_fields(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {
            to_camel_case(name): format_duration(value)
            if isinstance(value, int | float) and name in _DURATION_FIELDS
            else value
            for name, value in fields
        }

    values = asdict(live_settings, dict_factory=serialize_fields)
    del values["backends"]  # Each run pins its own backends.
    defaults = {name: values.pop(name) for name in ("wake", "questionWait")}
    return values | {"defaults": defaults}


def _flatten_mapping(mapping: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
