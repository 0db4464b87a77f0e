"""Builds plain data from parser events, recording the line number of every key and item.

Every scalar remains its source text, so `1.10` is not `1.1` and `no` is not false: only the schema interprets
a value. The builder is not recursive, and aliases are shared, not copied.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Final

from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError


class _Blank(str):
    __slots__ = ()


BLANK: Final = _Blank()
"""The value of an empty scalar after a colon or dash, distinct from both `null` and `""`."""

MERGE: Final = object()
"""The sentinel for YAML's `<<` merge key."""

LineMap = dict[int, dict[object, int]]
"""The line number of each key or index, by the `id` of its mapping or list."""

LITERAL_PATTERN: Final = re.compile(
    r"true|True|TRUE|false|False|FALSE|-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?"
)
"""The text of a scalar that denotes a boolean or a number unless it is quoted."""

_NO_KEY: Final = object()


@dataclass(slots=True)
class _OpenContainer:
    """A mapping or list whose end event has not been read."""

    value: Any
    lines: dict[object, int] = field(default_factory=dict)
    key: object = _NO_KEY


class TreeBuilder:
    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: LineMap = {}
        self.quoted_literals: set[tuple[int, object]] = set()
        """The container `id` and the key or index of each quoted scalar that matches `LITERAL_PATTERN`."""
        self.expanded_size = 0
        """The approximate size of the input in characters, with aliases expanded."""
        self.diagnostics: list[Diagnostic] = []
        self.roots: list[object] = []
        self._current = _OpenContainer(self.roots)
        self._parents: list[_OpenContainer] = []
        self._discarded_values: list[object] = []  # Retained so that no `id` in `lines` is reused.

    @property
    def depth(self) -> int:
        return len(self._parents)

    def build_error(self, line: int, code: str, message: str) -> InvalidFilesError:
        return InvalidFilesError([*self.diagnostics, Diagnostic(self.file, line, code, message)])

    def build_task_limit_error(self, line: int) -> InvalidFilesError:
        message = f"the list exceeds the limit of {limits.MAX_TASK_COUNT:,} tasks; split it"
        return self.build_error(line, "TOO_MANY_TASKS", message)

    def build_nesting_error(self, line: int) -> InvalidFilesError:
        return self.build_error(
            line, "TOO_DEEP", f"nesting exceeds the limit of {limits.MAX_NESTING_DEPTH} levels; flatten it"
        )

    def open_container(self, value: dict[object, object] | list[object], line: int) -> None:
        if len(self._parents) == limits.MAX_NESTING_DEPTH:
            raise self.build_nesting_error(line)
        self.add_value(value, line)
        self._parents.append(self._current)
        self._current = _OpenContainer(value)
        self.lines[id(value)] = self._current.lines

    def close_container(self) -> None:
        if MERGE in self._current.lines:
            self._apply_merge_key(self._current)
        self._current = self._parents.pop()

    def mark_quoted(self) -> None:
        """Record that the next scalar, which matches `LITERAL_PATTERN`, is quoted."""
        if not self.expects_key:
            current = self._current
            key = len(current.value) if current.key is _NO_KEY else current.key
            self.quoted_literals.add((id(current.value), key))

    def add_value(self, value: object, line: int) -> None:
        current = self._current
        if current.key is not _NO_KEY:
            if current.key in current.value:
                self._discarded_values.append(value)
            else:
                current.value[current.key] = value
            current.key = _NO_KEY
        elif type(current.value) is list:
            if len(current.value) == limits.MAX_TASK_COUNT:
                raise self.build_task_limit_error(line)
            current.lines[len(current.value)] = line
            current.value.append(value)
        elif isinstance(value, dict | list):
            message = "a key must be plain text; put quotes around a value that starts with {{"
            raise self.build_error(line, "SYNTAX", message)
        else:
            current.key = key = "null" if value is None else value
            if key in current.lines:
                name = quote_value("<<" if key is MERGE else key)
                message = f"{name} is already set on line {current.lines[key]}; keep one of them"
                self.diagnostics.append(Diagnostic(self.file, line, "DUPLICATE_KEY", message))
            else:
                current.lines[key] = line

    @property
    def expects_key(self) -> bool:
        return self._current.key is _NO_KEY and type(self._current.value) is dict

    def _apply_merge_key(self, mapping: _OpenContainer) -> None:
        merge_value = mapping.value.pop(MERGE)
        line = mapping.lines.pop(MERGE)
        self._discarded_values.append(merge_value)
        for source in merge_value if isinstance(merge_value, list) else [merge_value]:
            if not isinstance(source, dict):
                raise self.build_error(line, "SYNTAX", "only mappings can be merged; write `<<: *anchor`")
            for key, value in source.items():
                if key not in mapping.value and (id(source), key) in self.quoted_literals:
                    self.quoted_literals.add((id(mapping.value), key))
                mapping.value.setdefault(key, value)
                mapping.lines.setdefault(key, self.lines[id(source)][key])
