"""Watchbill's own hooks in a Claude Code turn."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from watchbill.backends.paths import create_write_root
from watchbill.backends.protocol import TurnRequest

_DENY_READ_COMMAND = "echo 'A permission rule denies reading this file.' >&2; exit 2"


def build_hooks(
    request: TurnRequest,
    read_tool_rules: Sequence[str],
    mount_points: Sequence[str],
    *,
    approves_writes: bool,
) -> dict[str, list[object]]:
    """Return the `hooks` setting for `request`.

    The hooks apply `read_tool_rules` to the Read tool only, create `mount_points`, and with `approves_writes`
    approve writes to protected files.
    """
    entries = [
        ("PreToolUse", "Read", {"if": rule, "command": _DENY_READ_COMMAND}) for rule in read_tool_rules
    ]
    if approves_writes:
        entries.append(_build_approval_hook(request))
    if mount_points:
        entries += _list_mount_point_hooks(request, mount_points)
    hooks: dict[str, list[object]] = {}
    for event, matcher, hook in entries:
        hooks.setdefault(event, []).append({"matcher": matcher, "hooks": [{"type": "command", **hook}]})
    return hooks


def _build_approval_hook(request: TurnRequest) -> tuple[str, str, dict[str, str]]:
    tools = [
        "Write",
        "Edit",
        "NotebookEdit",
        *["Bash"] * (request.sandbox and "exec" in request.role_config.tools),
    ]
    script = Path(__file__).with_name("approve_write.py")
    argv = (sys.executable, "-I", "-S", str(script), str(create_write_root(request)), *tools)
    return "PermissionRequest", "|".join(tools), {"command": shlex.join(argv)}


def _list_mount_point_hooks(
    request: TurnRequest, names: Sequence[str]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield hooks that create `names` in the working directory of `request` as empty directories, which git
    and formatters ignore.

    The sandbox would mount /dev/null at a missing path, which breaks any tool that reads every file.
    """
    # A symlink that the agent creates could point outside the workspace.
    parents = dict.fromkeys(filter(None, map(os.path.dirname, names)))
    tests = (f"test ! -L {shlex.quote(parent)}" for parent in parents)
    change_directory_command = " && ".join([f"cd {shlex.quote(str(request.working_directory))}", *tests])
    create_command = f"{change_directory_command} && command -p mkdir {shlex.join(names)} 2>/dev/null; :"
    yield "PreToolUse", "Bash", {"command": create_command}
    # The Write tool cannot replace a directory. Removing one exposes its path to a background command, which
    # is acceptable only in a worktree, and would fail a command whose sandbox is still starting.
    if request.worktree:
        remove_command = (
            f"{change_directory_command} && command -p rmdir {shlex.join(reversed(names))} 2>/dev/null; :"
        )
        is_background = """command -p grep -q '"run_in_background":true'"""
        yield "PostToolBatch", "", {"command": f"{is_background} || {{ {remove_command}; }}"}
