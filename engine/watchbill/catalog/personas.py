"""Loads persona text, normalized so that it is independent of the editor and operating system."""

import os
from dataclasses import dataclass
from pathlib import Path

from watchbill import resources
from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.decoding import read_text
from watchbill.parsing.diagnostics import format_path
from watchbill.parsing.key_matching import find_closest_match
from watchbill.parsing.scalar_types import InvalidValueError


@dataclass(frozen=True, slots=True)
class Persona:
    text: str
    file: str | None = None
    """The path of the persona file, or None if the persona is inline in `instructions`."""


class PersonaLoader:
    """The persona loader of one catalog.

    The load methods raise `InvalidValueError` for an invalid reference and `InvalidFilesError` for an invalid
    file.
    """

    def __init__(self, root: Path | None) -> None:
        self._root = root
        self._cache: dict[str, Persona] = {}
        self._total_bytes = 0

    @property
    def is_over_limit(self) -> bool:
        return self._total_bytes > limits.MAX_TOTAL_PERSONA_BYTES

    def load_inline(self, text: str) -> Persona:
        if len(text.encode()) > limits.MAX_PERSONA_BYTES:
            limit = limits.format_size(limits.MAX_PERSONA_BYTES)
            raise InvalidValueError(
                "TOO_LARGE", f"the persona is larger than its limit of {limit}; shorten it"
            )
        return self._register_persona(Persona(_normalize_text(text)))

    def load_file(self, reference: str) -> Persona:
        if reference not in self._cache:
            path = self._resolve_reference(reference.replace("\\", "/"))
            self._cache[reference] = Persona(
                _normalize_text(read_text(path, limits.MAX_PERSONA_BYTES)), format_path(path)
            )
        return self._register_persona(self._cache[reference])

    def _register_persona(self, persona: Persona) -> Persona:
        if not persona.text.strip():
            description = f"{persona.file or 'the persona'} has no text"
            raise InvalidValueError("PERSONA_EMPTY", f"{description}; describe the agent's role and behavior")
        self._total_bytes += len(persona.text.encode())  # A generation stores one copy per use.
        return persona

    def _resolve_reference(self, reference: str) -> Path:
        relative_path = Path(os.path.normpath(reference))
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise _build_outside_project_error(reference)
        if self._root and os.path.lexists(path := self._root / relative_path):
            if not Path(os.path.realpath(path)).is_relative_to(self._root):
                raise _build_outside_project_error(reference)
            return path
        built_in_path = resources.get_resource_directory("prompts") / relative_path.name
        if relative_path.parent == Path("prompts") and os.path.isfile(built_in_path):
            return built_in_path
        existing_paths = (
            [f"prompts/{path.name}" for path in self._root.glob("prompts/*")] if self._root else []
        )
        match = find_closest_match(reference, existing_paths, min_similarity=0.8)
        remediation = f"did you mean {quote_value(match)}?" if match else "create it, or correct the path"
        raise InvalidValueError(
            "PERSONA_MISSING", f"the project has no file {quote_value(reference)}; {remediation}"
        )


def _build_outside_project_error(reference: str) -> InvalidValueError:
    remediation = "keep the file inside it, and give its path relative to the project directory"
    return InvalidValueError(
        "PERSONA_OUTSIDE", f"{quote_value(reference)} resolves outside the project; {remediation}"
    )


def _normalize_text(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip() + "\n"
