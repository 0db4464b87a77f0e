"""Protection of the user's stash entries, which `git stash pop` in any worktree of the repository can
remove.
"""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from watchbill.branch_names import BRANCH_NAMESPACES, format_dropped_stash_branch
from watchbill.git import refs, stashes
from watchbill.git.command import Git, build_git_error, translate_os_errors
from watchbill.git.worktree import LockedWorktree, WorktreeRef, lock_worktree

_ENGINE_PREFIXES = tuple(f"{verb} {name}/" for verb in ("WIP on", "On") for name in BRANCH_NAMESPACES)


def record_entries(worktree: WorktreeRef) -> None:
    """Record the user's stash entries before a turn runs in `worktree`, as the baseline for
    `recover_entries`.
    """
    with lock_worktree(worktree) as locked_worktree:
        _write_entries(locked_worktree, _list_user_entries(locked_worktree.refs))


def recover_entries(worktree: WorktreeRef, base: str, checkout: Git) -> list[str]:
    """Preserve each recorded stash entry that is no longer in the stash list, and return a warning for each.

    An entry applied in `worktree` since `base` is restored to the list. An entry whose changes are in
    `checkout` was popped by the user and is skipped. Any other entry is saved on a branch, since git does not
    log who dropped it.
    """
    with lock_worktree(worktree) as locked_worktree:
        warnings, entries = [], _list_user_entries(locked_worktree.refs)
        for stash in reversed(
            [
                recorded_stash
                for recorded_stash in locked_worktree.read_metadata("user-stashes")
                if recorded_stash not in entries
            ]
        ):
            patch, subject = (
                _read_patch(locked_worktree.refs, stash),
                stashes.read_subject(locked_worktree.refs, stash),
            )
            branch = format_dropped_stash_branch(locked_worktree.branch, stash)
            if _is_newly_applied(locked_worktree, patch, base):
                locked_worktree.refs("stash", "store", "--message", subject, stash)
                entries.insert(0, stash)
                warnings.append(
                    f"a task popped your stash entry {subject!r}, which was restored to the stash list"
                )
            elif not _contains_patch(checkout, patch):
                if not refs.find_branch_tip(locked_worktree.refs, branch):
                    refs.update_branch(locked_worktree.refs, branch, None, stash)
                warnings.append(
                    f"your stash entry {subject!r} was dropped while a task ran, and the task may have "
                    f"used its changes; it is saved on {branch}"
                )
        _write_entries(locked_worktree, entries)
        return warnings


def reject_applied_stashes(worktree: WorktreeRef, base: str, reported_file: Path) -> None:
    """Raise GIT_FAILED if the files of `worktree` have gained a user stash entry's changes since `base`.

    Each entry is rejected once per `reported_file`, so that the operator can accept it.
    """
    if not stashes.has_stash_log(worktree.refs):
        return
    with lock_worktree(worktree) as locked_worktree:
        applied_stashes = [
            stash
            for stash in _list_user_entries(locked_worktree.refs)
            if _is_newly_applied(locked_worktree, _read_patch(locked_worktree.refs, stash), base)
        ]
    with translate_os_errors():
        reported_stashes = reported_file.read_text().split() if reported_file.exists() else []
        if unreported_stashes := [stash for stash in applied_stashes if stash not in reported_stashes]:
            reported_file.parent.mkdir(parents=True, exist_ok=True)
            reported_file.write_text("\n".join([*reported_stashes, *unreported_stashes]))
            subjects = " and ".join(
                repr(stashes.read_subject(worktree.refs, stash)) for stash in unreported_stashes
            )
            raise build_git_error(
                f"the task's changes include those of your stash entry {subjects}",
                "decide whether they may be merged, and cancel the task if not",
            )


def _list_user_entries(git: Git) -> list[str]:
    entries = stashes.list_entries(git)
    return [stash for _, stash, subject in entries if not subject.startswith(_ENGINE_PREFIXES)]


def _write_entries(worktree: LockedWorktree, entries: list[str]) -> None:
    if entries != worktree.read_metadata("user-stashes"):
        worktree.write_metadata("user-stashes", *entries)


def _read_patch(git: Git, stash: str) -> str:
    """Return the patch of `stash` in the repository of `git`, including the untracked files in its third
    parent, which is a root commit.
    """
    command = ("diff-tree", "-r", "--patch", "--binary", "--no-commit-id")
    patch = git.run_command(*command, f"{stash}^1", stash, "--").stdout
    if untracked := refs.resolve_commit(git, f"{stash}^3"):
        patch += git.run_command(*command, "--root", untracked, "--").stdout
    return os.fsdecode(patch)


def _is_newly_applied(worktree: LockedWorktree, patch: str, base: str) -> bool:
    """Return whether the files of `worktree` contain `patch` and the commit `base` does not."""
    if not (worktree.exists and _contains_patch(worktree.git, patch)):
        return False
    with TemporaryDirectory() as directory:
        git = replace(worktree.git, variables={"GIT_INDEX_FILE": f"{directory}/index"})
        git("read-tree", base)
        return not _contains_patch(git, patch, "--cached")


def _contains_patch(git: Git, patch: str, *options: str) -> bool:
    arguments = ("apply", "--reverse", "--check", "--whitespace=nowarn", *options)
    return git.run_command(*arguments, stdin=patch, allowed_statuses=(0, 1, 128)).returncode == 0
