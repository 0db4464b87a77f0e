"""The files that git reports as changed in a directory, for reconciling a lost turn or a handoff summary."""

import os
import re
from dataclasses import replace
from pathlib import Path

from watchbill.errors import WatchbillError
from watchbill.git import refs, repository
from watchbill.git.command import Git, translate_os_errors

_MAX_REFLOG_ENTRIES = 1000
_COMMIT_ACTION = re.compile(r"(commit|cherry-pick|revert|am|merge|rebase|pull)\b(?! \(initial\))")


def list_changed_paths(directory: Path, since: float) -> tuple[list[str], list[str]] | None:
    """Return the paths in `directory` that are uncommitted or were committed after `since`, and the ignored
    paths.

    All paths are relative to `directory`. Return None if git cannot determine the paths.
    """
    try:
        with translate_os_errors():
            if isinstance(source_repository := repository.locate_repository(directory), str):
                return None
            git = _disable_filters(source_repository.checkout)
            pathspec = f":(literal){source_repository.prefix or '.'}"
            options = ("--porcelain", "-z", "--no-renames", "--ignore-submodules=dirty")
            entries = git.read_fields(
                "status", *options, "--untracked-files=all", "--ignored=matching", "--", pathspec
            )
            changed = [entry[3:] for entry in entries if not entry.startswith("!!")]
            changed += _list_committed_paths(git, since, pathspec)
    except WatchbillError:
        return None
    ignored = [entry[3:] for entry in entries if entry.startswith("!!")]
    changed, ignored = (
        sorted({os.path.relpath(f"/{path}", f"/{source_repository.prefix}") for path in paths})
        for paths in (changed, ignored)
    )
    return None if any(set(path.split("/")) <= {".", ".."} for path in ignored) else (changed, ignored)


def _disable_filters(git: Git) -> Git:
    """Return `git` with every filter disabled, since a filter could execute an agent's files.

    Without filters, git at worst lists an unchanged file.
    """
    keys = git.read_fields(
        "config", "-z", "--name-only", "--get-regexp", r"^filter\.", allowed_statuses=(0, 1)
    )
    return replace(git, settings=dict.fromkeys(keys, ""))


def _list_committed_paths(git: Git, since: float, pathspec: str) -> list[str]:
    if refs.resolve_commit(git, "HEAD") is None:
        return []
    options = ("--walk-reflogs", f"--max-count={_MAX_REFLOG_ENTRIES}", "--date=unix", "--no-show-signature")
    entries = re.findall(
        r"^(\w+) \S*@\{(\d+)\} (.*)$", git("log", *options, "--format=%H %gd %gs", "HEAD", "--"), re.MULTILINE
    )
    commits = "".join(
        f"{commit}\n"
        for commit, timestamp, action in entries
        if int(timestamp) >= int(since) and _COMMIT_ACTION.match(action)
    )
    arguments = ("--stdin", "-r", "-z", "--name-only", "--no-commit-id", "--no-renames", "--", pathspec)
    return git.read_fields("diff-tree", *arguments, stdin=commits)
