"""A PermissionRequest hook that approves writes for which Claude Code would prompt the user in a worktree.

Claude Code protects files that tools execute, such as .husky/ and .vscode/, even where a rule allows edits.
In a worktree no unsandboxed process executes them. This module runs as a script with only the standard
library. Its arguments are the writable directory, then the tools whose requests may be approved.
"""

import json
import os
import sys
from typing import Any


def is_approved(request: dict[str, Any], write_root: str, tools: list[str]) -> bool:
    """Return whether `request` is for a tool in `tools`, and is a Bash call or a write under `write_root`
    outside `.git`.

    No request originates from an `ask` rule, since a turn's settings convert `ask` rules to `deny` rules.
    """
    if request["tool_name"] not in tools:
        return False
    if request["tool_name"] == "Bash":  # The sandbox confines it.
        return True
    arguments = request["tool_input"]
    path = os.path.join(
        request["cwd"], os.path.expanduser(arguments.get("file_path") or arguments["notebook_path"])
    )
    parts = os.path.relpath(os.path.realpath(path), write_root).lower().split(os.sep)
    return parts[0] != os.pardir and ".git" not in parts


if __name__ == "__main__" and is_approved(json.load(sys.stdin.buffer), sys.argv[1], sys.argv[2:]):
    output = {"hookEventName": "PermissionRequest", "decision": {"behavior": "allow"}}
    json.dump({"hookSpecificOutput": output}, sys.stdout)
