"""Detection of writes that an agent attempted and Claude Code denied."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from watchbill.backends.claude.events import PermissionDenial
from watchbill.backends.protocol import TurnRequest
from watchbill.formatting import format_list

_WRITING_TOOLS = ("Write", "Edit", "NotebookEdit")
_DOTFILE_TARGET = re.compile(r"""(?:>>?|\btee(?: -a)?)\s*["']?((?:[\w./-]*/)?\.\w[\w./-]*)""")


def describe_denied_writes(request: TurnRequest, denials: Iterable[PermissionDenial]) -> str | None:
    """Return the reason to block the task, or None if no write in `denials` is in the write scope of
    `request`.

    A file modified after the turn started is ignored, since the agent wrote it by other means.
    """
    if not request.role_config.can_write:
        return None
    workspace = request.workspace.resolve()
    names = (name for denial in denials for name in _list_targets(denial))
    paths = dict.fromkeys(
        Path(os.path.realpath(request.working_directory / name)) for name in names if "\0" not in name
    )
    denied_paths = [
        str(path.relative_to(workspace))
        for path in paths
        if path.is_relative_to(workspace / (request.role_config.write_scope or ""))
        and _get_modification_time(path) <= _get_modification_time(request.persona)
    ]
    if not denied_paths:
        return None
    return (
        f"Claude Code denied writing {format_list(denied_paths, 5)}: a `deny` or `ask` rule forbids "
        f"the write, or the path is a "
        "protected file, which needs `isolation: worktree`; "
        "edit the file manually, or accept the work without the change"
    )


def _list_targets(denial: PermissionDenial) -> list[str]:
    arguments = denial.tool_input
    if denial.tool_name in _WRITING_TOOLS:
        return [str(arguments.get("file_path") or arguments.get("notebook_path"))]
    return _DOTFILE_TARGET.findall(str(arguments.get("command"))) if denial.tool_name == "Bash" else []


def _get_modification_time(path: Path) -> float:
    return path.stat().st_mtime if os.path.isfile(path) else 0
