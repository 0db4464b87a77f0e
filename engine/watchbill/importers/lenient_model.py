"""Models for other tools' YAML and JSON, in which an unknown key produces a note instead of an error."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from pydantic import model_validator

from watchbill.formatting import format_list
from watchbill.importers.draft import Diagnostics
from watchbill.parsing.document import Document
from watchbill.parsing.key_matching import to_camel_case
from watchbill.parsing.strict_model import StrictModel
from watchbill.parsing.validation import validate_document


class LenientModel(StrictModel):
    @classmethod
    def find_field_name(cls, key: object) -> str | None:
        return next(
            (name for name in cls.model_fields if to_camel_case(str(key)) == to_camel_case(name)), None
        )

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_keys(cls, data: object) -> object:
        if isinstance(data, Mapping):
            return {key: value for key, value in data.items() if cls.find_field_name(key)}
        return data


F = TypeVar("F", bound=LenientModel)


def validate_fragment(document: Document, data: object, schema: type[F], diagnostics: Diagnostics) -> F:
    """Validate `data`, a mapping nested in `document`, against `schema`.

    Add the validation errors to `diagnostics`, and return a model of the valid entries.
    """
    fragment = Document(data, document.file, document.lines)
    entry = validate_document(fragment, schema)
    diagnostics.errors.extend(fragment.errors)
    return entry


def report_unused_keys(
    mappings: Iterable[object], schema: type[LenientModel], entry_kind: str, diagnostics: Diagnostics
) -> None:
    keys = {
        str(key)
        for mapping in mappings
        if isinstance(mapping, Mapping)
        for key, value in mapping.items()
        if value and not schema.find_field_name(key)
    }
    if keys:
        diagnostics.report_dropped(None, f"unsupported keys of {entry_kind}: {format_list(sorted(keys))}")
