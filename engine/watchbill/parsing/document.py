"""The parsed data of one file, with its accumulated diagnostics."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from watchbill.formatting import quote_value
from watchbill.parsing.decoding import read_text
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError, build_file_error, format_path
from watchbill.parsing.json_parser import parse_json
from watchbill.parsing.key_matching import find_matching_key, suggest_correction, to_camel_case
from watchbill.parsing.tree_builder import LITERAL_PATTERN, LineMap
from watchbill.parsing.yaml_parser import parse_yaml

SUFFIXES = (".yaml", ".yml", ".json")

KeyPath = tuple[str | int, ...]
"""The path to a value: mapping keys in any accepted spelling, and list items by index or by value."""

_PathStep = tuple[object, object, object]
"""A container, the key or index looked up in it, and the resulting value."""
_MAX_SUGGESTION_COUNT = 50


def parse_literal(text: str) -> object:
    """Return the boolean or number that `text` denotes, or else `text`."""
    return json.loads(text.lower()) if LITERAL_PATTERN.fullmatch(text) else text


class Document:
    def __init__(self, data: object, file: str | None = None, lines: LineMap | None = None) -> None:
        self.data = data
        self.file = file
        self.lines = lines or {}
        self.expanded_size = 0
        """The approximate size of the file in characters, with aliases expanded."""
        self._quoted_literals: Collection[tuple[int, object]] = ()
        self.errors: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self._error_paths: set[KeyPath] = set()

    @classmethod
    def from_file(cls, path: Path, max_bytes: int) -> "Document":
        if path.suffix.lower() not in SUFFIXES and path.is_file():
            message = "the file extension is not supported; use .yaml, .yml or .json"
            raise build_file_error(format_path(path), None, "UNKNOWN_FORMAT", message)
        return cls.from_text(read_text(path, max_bytes), path, max_bytes)

    @classmethod
    def from_text(cls, text: str, path: Path, max_bytes: int) -> "Document":
        file = format_path(path)
        tree = parse_json(text, file) if path.suffix.lower() == ".json" else parse_yaml(text, file, max_bytes)
        document = cls(tree.roots[0] if tree.roots else {}, tree.file, tree.lines)
        document.errors += tree.diagnostics
        document.expanded_size, document._quoted_literals = tree.expanded_size, tree.quoted_literals
        return document

    def get_typed_value(self, container: Any, key: object) -> object:
        """Return the value at `key` in `container`, with a file's unquoted boolean or number converted from
        its source text. Data that is not from a file already has its types.
        """
        value = container[key]
        is_text = self.file is None or (id(container), key) in self._quoted_literals
        return parse_literal(value) if isinstance(value, str) and not is_text else value

    def forward_diagnostics(self, target: "Document") -> None:
        """Add the current and future diagnostics of this document to `target`, which includes it."""
        target.errors += self.errors
        target.warnings += self.warnings
        self.errors, self.warnings = target.errors, target.warnings

    def add_error(self, key_path: KeyPath, code: str, message: str) -> None:
        self.errors.append(self.build_diagnostic(key_path, code, message))
        self._error_paths.update(key_path[:length] for length in range(len(key_path) + 1))

    def add_warning(self, key_path: KeyPath, code: str, message: str) -> None:
        self.warnings.append(self.build_diagnostic(key_path, code, message))

    def report_unknown_name(
        self, key_path: KeyPath, code: str, kind: str, name: str, known_names: Collection[str]
    ) -> None:
        """Add an error with `code` at `key_path` for a `name` that is not in `known_names`. `kind` is the
        noun for `name` in the message.

        Computing a suggestion is slow, so it is omitted once there are `_MAX_SUGGESTION_COUNT` errors.
        """
        remediation = (
            suggest_correction(name, known_names)
            if len(self.errors) < _MAX_SUGGESTION_COUNT
            else "correct or remove it"
        )
        self.add_error(key_path, code, f"there is no {kind} {quote_value(name)}; {remediation}")

    def has_error(self, key_path: KeyPath) -> bool:
        """Return whether an error was recorded at or under `key_path`."""
        return key_path in self._error_paths

    def has_path(self, key_path: KeyPath) -> bool:
        return len(list(self.walk_path(key_path))) == len(key_path)

    def raise_errors(self) -> None:
        if self.errors:
            raise InvalidFilesError(self.errors)

    def build_diagnostic(self, key_path: KeyPath, code: str, message: str) -> Diagnostic:
        """Return a diagnostic with `code` on the line of the longest existing prefix of `key_path`, with the
        path prepended to `message`.
        """
        task_label, keys = "", []
        steps = list(self.walk_path(key_path))
        for container, key, value in steps:
            if isinstance(container, Mapping):
                keys.append(str(key) if str(key).isprintable() else quote_value(key))
            elif keys in (["tasks"], ["graph", "tasks"]) and isinstance(key, int):
                name = value.get("id") or value.get("title") if isinstance(value, Mapping) else None
                task_label, keys = f"task {quote_value(name) if isinstance(name, str | int) else key + 1}", []
        if not steps or isinstance(steps[-1][2], Mapping):
            keys += [to_camel_case(step) for step in key_path[len(steps) :] if isinstance(step, str)]
        location = ", ".join(part for part in (task_label, ".".join(keys)) if part)
        return Diagnostic(
            self.file,
            self._resolve_line_number(steps),
            code,
            f"{location}: {message}" if location else message,
        )

    def get_line_number(self, *key_path: str | int) -> int | None:
        return self._resolve_line_number(self.walk_path(key_path))

    def _resolve_line_number(self, steps: Iterable[_PathStep]) -> int | None:
        line = 1 if self.file else None
        for container, key, _ in steps:
            line = self.lines.get(id(container), {}).get(key, line)
        return line

    def walk_path(self, key_path: KeyPath) -> Iterator[_PathStep]:
        """Yield one step for each element of `key_path`, stopping at the first element that does not
        exist.
        """
        container = self.data
        for step in key_path:
            if isinstance(container, Mapping) and (key := find_matching_key(step, container)) is not None:
                value = container[key]
            elif isinstance(container, list | tuple) and isinstance(step, int) and step < len(container):
                key, value = step, container[step]
            elif isinstance(container, list | tuple) and step in container:
                key, value = container.index(step), step
            else:
                return
            yield container, key, value
            container = value
