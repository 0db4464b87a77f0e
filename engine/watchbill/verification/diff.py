"""The representation of a task's changes that the verification rules read."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

ABSENT_MODE = "000000"
SYMLINK_MODE = "120000"
REGULAR_MODES = ("100644", "100755")
_MAX_TEXT_BYTES = 2**20
_MAX_PATHS_SHOWN = 20


@dataclass(frozen=True)
class Diff:
    root: Path
    """The worktree directory, which contains the new version of every file."""
    modes: Mapping[str, tuple[str, str]]
    """The old and new git mode of each changed path."""
    read_old_blob: Callable[[str], bytes]

    def read_old_text(self, path: str) -> str:
        """Return the text of `path` before the change; empty if it was not a regular file."""
        if path not in self.modes:
            return self.read_new_text(path)
        return (
            self.read_old_blob(path).decode(errors="replace") if self.modes[path][0] in REGULAR_MODES else ""
        )

    def read_new_text(self, path: str, max_bytes: int = _MAX_TEXT_BYTES) -> str:
        """Return up to `max_bytes` of `path` after the change; empty if it is not a regular file."""
        file = self.root / path
        if not os.path.isfile(file) or file.is_symlink():
            return ""
        with file.open("rb") as stream:
            return stream.read(max_bytes).decode(errors="replace")

    def is_added(self, path: str) -> bool:
        return path in self.modes and self.modes[path][0] == ABSENT_MODE


def format_path(path: str) -> str:
    """Return `path` as valid Unicode, which a file name need not be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def format_paths(paths: Collection[str]) -> str:
    formatted_paths = ", ".join(map(format_path, sorted(paths)[:_MAX_PATHS_SHOWN]))
    return (
        formatted_paths
        if len(paths) <= _MAX_PATHS_SHOWN
        else f"{formatted_paths} and {len(paths) - _MAX_PATHS_SHOWN} more"
    )
