"""Git's per-worktree state: HEAD, its reflog, and the state files of an unfinished command.

With the files ref backend these are read without a subprocess. In a reftable, only git can read them.
"""

import os
from collections.abc import Iterator

from watchbill.git import filesystem, loose_reader
from watchbill.git.command import Git, read_text_or_empty

# Each state file, and the command whose `--quit` removes it.
_COMMAND_BY_STATE_FILE = {
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "rebase-merge": "rebase",
    "sequencer": "cherry-pick",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "MERGE_HEAD": "merge",
}
# MERGE_HEAD is a file in either format.
_PSEUDO_REFS = ("CHERRY_PICK_HEAD", "REVERT_HEAD")


def initialize_head(git: Git, branch: str, commit: str | None) -> None:
    """Point HEAD in the new worktree of `git` at `branch` and record `commit` in its reflog, as `git worktree
    add` does.
    """
    ref = f"refs/heads/{branch}"
    if git.has_reftable:
        filesystem.create_shared_directory(git.private_directory / "reftable")
        (git.private_directory / "HEAD").write_text("ref: refs/heads/.invalid\n")
        git("symbolic-ref", "-m", "watchbill", "HEAD", ref)
        return
    (git.private_directory / "HEAD").write_bytes(os.fsencode(f"ref: {ref}\n"))
    filesystem.create_shared_directory(git.private_directory / "logs")
    if commit:
        (git.private_directory / "logs/HEAD").write_text(loose_reader.format_reflog_entry(None, commit))


def is_on_branch(git: Git, branch: str) -> bool:
    ref = f"refs/heads/{branch}"
    if not git.has_reftable:
        return loose_reader.is_checked_out(git.private_directory, ref)
    # Git exits with status 128 if the worktree's git directory is incomplete or was just removed.
    result = git.run_command("symbolic-ref", "--quiet", "--no-recurse", "HEAD", allowed_statuses=(0, 1, 128))
    return result.stdout == os.fsencode(f"{ref}\n")


def read_last_reflog_commit(git: Git) -> str | None:
    """Return the newest commit in the HEAD reflog of `git`, or None.

    The branch that HEAD names must exist.
    """
    if git.has_reftable:
        # If HEAD's reflog is missing or empty, git would walk the branch's reflog instead.
        for probe in (("reflog", "exists", "HEAD"), ("rev-parse", "--quiet", "--verify", "HEAD@{now}")):
            if git.run_command(*probe, allowed_statuses=(0, 1, 128)).returncode:
                return None
        return git("rev-list", "--walk-reflogs", "--max-count=1", "HEAD", "--") or None
    entry = (
        read_text_or_empty(git.private_directory / "logs/HEAD")
        .removesuffix("\n")
        .rpartition("\n")[2]
        .split(" ")
    )
    return entry[1] if len(entry) > 2 else None


def iter_unfinished_commands(git: Git) -> Iterator[str]:
    """Yield the names of the unfinished git commands in the worktree of `git`.

    Each command is detected lazily, after the caller has handled the previous one.
    """
    for state_file, command in _COMMAND_BY_STATE_FILE.items():
        if git.has_reftable and state_file in _PSEUDO_REFS:
            is_present = (
                git.run_command("show-ref", "--exists", state_file, allowed_statuses=(0, 2)).returncode == 0
            )
        else:
            is_present = (git.private_directory / state_file).exists()
        if is_present:
            yield command
