"""Parsing of the JSON Lines that agent programs print or store, and formatting of their events for logs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter
from pydantic.alias_generators import to_camel

T = TypeVar("T")

_MAX_LINE_BYTES = 8 * 2**20
_MAX_PREVIEW_LENGTH = 200
"""The number of characters of a tool call or result that the logs show."""

# JavaScript can truncate a string inside a surrogate pair, and a lone surrogate has no UTF-8 encoding.
Utf8Text = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]


class EventModel(BaseModel):
    """The base class for the subset of an event's fields that is parsed.

    Keys may be snake_case or camelCase.
    """

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, validate_by_name=True, defer_build=True)


def parse_json_line(adapter: TypeAdapter[T], line: bytes) -> T | None:
    """Return `line` validated by `adapter`, or None if it is truncated, malformed or an unused event type."""
    try:
        # pydantic's JSON parser would reject the whole line if it contained a lone surrogate.
        return adapter.validate_python(json.loads(line.decode(errors="replace")))
    except (ValueError, RecursionError):
        return None


class FileTailer:
    """An incremental reader of a file to which another process may still be appending."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new_lines(self) -> Iterator[bytes]:
        """Yield the complete lines appended since the last call.

        A line longer than `_MAX_LINE_BYTES` is yielded in chunks, none of which parses as an event.
        """
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n") or len(line) == _MAX_LINE_BYTES:
                self._offset += len(line)
                yield line


def serialize_call(tool: str, arguments: object) -> str:
    """Return a canonical string for a call to `tool` with `arguments`, so that identical calls compare
    equal.
    """
    return f"{tool} {json.dumps(arguments, sort_keys=True)}"


def format_call(tool: str, arguments: object) -> str:
    return f"> {tool} {_format_preview(arguments)}"


def format_result(result: object, *, is_error: bool) -> str:
    return f"{'!' if is_error else '<'} {_format_preview(result)}"


def _format_preview(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    preview = " ".join(text[:_MAX_PREVIEW_LENGTH].split()).encode(errors="replace").decode()
    return preview + "..." if len(text) > _MAX_PREVIEW_LENGTH else preview
