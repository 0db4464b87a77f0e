"""Diagnostics for input files, each with a location, a stable code and a remediation."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from watchbill.errors import WatchbillError


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """An error or a warning. `file` and `line` are None if the input did not come from a file."""

    file: str | None
    line: int | None
    code: str
    message: str
    """The description and the remediation, separated by a semicolon."""

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return ": ".join(part for part in (location, self.code, self.message) if part)

    def to_dict(self) -> dict[str, object]:
        return asdict(self)


class InvalidFilesError(WatchbillError):
    """All errors that one validation pass found in the input files. No state was modified."""

    exit_status = 2

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = sort_diagnostics(diagnostics)
        super().__init__(self.diagnostics[0].code, self.diagnostics[0].message)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))

    def to_json_entries(self) -> list[dict[str, object]]:
        return [diagnostic.to_dict() for diagnostic in self.diagnostics]


def sort_diagnostics(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """Return `diagnostics` deduplicated and sorted by file and line."""
    return tuple(
        sorted(
            dict.fromkeys(diagnostics), key=lambda diagnostic: (diagnostic.file or "", diagnostic.line or 0)
        )
    )


def build_file_error(file: str | None, line: int | None, code: str, message: str) -> InvalidFilesError:
    """Return an `InvalidFilesError` with one diagnostic that has `code` and `message`, for an error at `line`
    that prevents further parsing of `file`.
    """
    return InvalidFilesError([Diagnostic(file, line, code, message)])


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise as an absolute
    path.
    """
    return os.path.abspath(path).removeprefix(os.getcwd() + os.sep)
