"""The paths in the working directory that Claude Code's Linux sandbox prevents a command from creating."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

TOP_LEVEL_NAMES = (
    ".bash_profile", ".bashrc", ".claude", ".gitconfig", ".gitmodules", ".idea", ".mcp.json", ".profile",
    ".ripgreprc", ".vscode", ".zprofile", ".zshrc",
)  # fmt: skip
_CONFIGURATION_NAMES = (
    "agents", "commands", "hooks", "launch.json", "loop.md", "output-styles", "routines",
    "scheduled_tasks.json", "settings.json", "settings.local.json", "skills", "workflows",
)  # fmt: skip

MOUNT_POINTS = (*TOP_LEVEL_NAMES, *(f".claude/{name}" for name in _CONFIGURATION_NAMES))
"""All mount points, with parents before their children."""
_LITERAL_EDIT_RULE = re.compile(r"Edit\((?:\./)?([\w.][\w./-]*?)(?:/\*\*)?\)")


def find_mount_point(error: str) -> str | None:
    """Return the mount point that caused the Write tool's `error`, or None if there is none."""
    return next((name for name in reversed(MOUNT_POINTS) if f"{name} is a directory" in error), None)


def list_mount_points(workspace: Path, denied_rules: Iterable[str]) -> list[str]:
    """Return `MOUNT_POINTS` and the paths that `Edit` rules in `denied_rules` name and `workspace` lacks,
    parents first.
    """
    paths = (Path(match[1]) for match in map(_LITERAL_EDIT_RULE.fullmatch, denied_rules) if match)
    rule_paths = (
        ancestor for path in paths if ".." not in path.parts for ancestor in (*path.parents[-2::-1], path)
    )
    missing_paths = (str(path) for path in rule_paths if not os.path.lexists(workspace / path))
    names = dict.fromkeys((*MOUNT_POINTS, *missing_paths))
    return [name for name in names if _is_in_workspace(workspace, name)]


def remove_mount_points(workspace: Path, names: Sequence[str]) -> None:
    """Remove each path in `names` that is an empty directory in `workspace`."""
    for name in reversed(names):
        if _is_in_workspace(workspace, name):
            with suppress(OSError):
                (workspace / name).rmdir()


def _is_in_workspace(workspace: Path, name: str) -> bool:
    """Return whether the parent of `name` contains no symlink, which could point outside `workspace`."""
    parent = (workspace.resolve() / name).parent
    return os.path.realpath(parent) == str(parent)
