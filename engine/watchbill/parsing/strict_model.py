"""The base model for mappings with fixed keys. It handles key spellings, empty values and unknown keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from keyword import iskeyword
from typing import Any, ClassVar, get_args

from pydantic import AliasGenerator, BaseModel, ConfigDict, model_validator

from watchbill.formatting import quote_value
from watchbill.parsing.key_matching import suggest_correction, to_camel_case
from watchbill.parsing.scalar_types import Duration, Milliseconds
from watchbill.parsing.tree_builder import BLANK


@dataclass(frozen=True, slots=True)
class RejectedKey:
    """A placeholder value for a rejected key, which makes pydantic report it together with all other
    errors.
    """

    key: str
    code: str
    message: str


def _add_key_aliases(schema: dict[str, Any], model_class: type["StrictModel"]) -> None:
    """Add every key spelling that `model_class` accepts to its JSON `schema`.

    Editors suggest only the camelCase keys.
    """
    fields = schema["properties"]
    properties: dict[str, object] = {}
    for alias, (name, is_milliseconds) in _build_key_aliases(model_class).items():
        property_schema = {"type": "number"} if is_milliseconds else fields[name]
        property_schema = {
            key: value for key, value in property_schema.items() if key not in ("title", "default")
        }
        properties[alias] = (
            property_schema if alias == to_camel_case(name) else {**property_schema, "doNotSuggest": True}
        )
    schema["properties"] = {**properties, "$schema": {"type": "string", "doNotSuggest": True}}


class StrictModel(BaseModel):
    """A model that rejects unknown keys.

    Every field has a default, so that validation can continue after an error.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=AliasGenerator(serialization_alias=to_camel_case),
        json_schema_extra=_add_key_aliases,
    )

    nullable: ClassVar[frozenset[str]] = frozenset()
    """Limit fields that `null` disables. For any other field, `null` is equivalent to omitting the key."""
    non_empty_fields: ClassVar[Mapping[str, str]] = {}
    """The remediation for each field that must not be blank because its default grants a permission."""
    verbatim_fields: ClassVar[frozenset[str]] = frozenset()
    """Fields for which `null` and an empty string are ordinary values."""
    misplaced_keys: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """The error code and message for each camelCase key that is commonly misplaced in this mapping."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: object) -> object:
        if not isinstance(data, (dict, Mapping)):
            return data
        aliases = _build_key_aliases(cls)
        fields: dict[str, object] = {}
        for key, value in data.items():
            is_empty = value is None or (isinstance(value, str) and not value.strip())
            name, is_milliseconds = aliases.get(key, ("", False))
            if not name:
                rejected_key = _reject_key(cls, str(key))
            elif name in fields:
                rejected_key = RejectedKey(
                    key,
                    "DUPLICATE_KEY",
                    f"{quote_value(key)} is already set in another spelling; remove one of the keys",
                )
            elif not is_empty or (name in cls.verbatim_fields and value is not BLANK):
                fields[name] = Milliseconds(value) if is_milliseconds else value
                continue
            elif name in cls.non_empty_fields and value is not cls.model_fields[name].default:
                rejected_key = RejectedKey(
                    key, "EMPTY_VALUE", f"the value is empty; {cls.non_empty_fields[name]}, or remove the key"
                )
            else:
                if value is None and name in cls.nullable:
                    fields[name] = None
                continue
            if rejected_key:
                fields[f"rejected {len(fields)}"] = rejected_key
        return fields

    def get_explicit_fields(self) -> dict[str, Any]:
        """Return the explicitly set fields by name, for overriding those of another model."""
        return {name: getattr(self, name) for name in self.model_fields_set}


@cache
def _build_key_aliases(model_class: type[StrictModel]) -> Mapping[str, tuple[str, bool]]:
    """Map each key that `model_class` accepts to its field name and whether its value is in milliseconds."""
    aliases = {}
    for name, field in model_class.model_fields.items():
        aliases[to_camel_case(name)] = aliases[name.removesuffix("_")] = (name, False)
        if iskeyword(name.removesuffix("_")):  # A keyword argument needs the underscore.
            aliases[name] = (name, False)
        if Duration in get_args(field.annotation) or get_args(Duration)[1] in field.metadata:
            aliases[f"{to_camel_case(name)}Ms"] = aliases[f"{name}_ms"] = (name, True)
    return aliases


def _reject_key(model_class: type[StrictModel], key: str) -> RejectedKey | None:
    if key == "$schema":
        return None
    if to_camel_case(key) in model_class.misplaced_keys:
        return RejectedKey(key, *model_class.misplaced_keys[to_camel_case(key)])
    return RejectedKey(key, "UNKNOWN_KEY", _format_unknown_key_message(model_class, key))


@lru_cache(maxsize=256)
def _format_unknown_key_message(model_class: type[StrictModel], key: str) -> str:
    remediation = suggest_correction(key, [to_camel_case(name) for name in model_class.model_fields])
    return (
        f"there is no key {quote_value(key)} in this mapping; "
        f"{'put a space after the colon' if ':' in key else remediation}"
    )
