"""Migration of an agent's stash entries to branches, out of the stash list that it shares with the user."""

from dataclasses import dataclass, replace

from watchbill.branch_names import format_stash_branch
from watchbill.errors import RequestError
from watchbill.git import equivalence, filesystem, refs
from watchbill.git.command import Git, read_text_or_empty
from watchbill.git.worktree import LockedWorktree, WorktreeRef, lock_worktree


@dataclass(frozen=True, slots=True)
class SavedStash:
    branch: str
    is_new: bool
    """Whether the stash entry was moved out of the stash list by the call that returned this value."""


def check_stashes(worktree: WorktreeRef, commit: str, *, is_agent: bool) -> list[str]:
    """Return a warning for each stash made on the branch of `worktree`.

    With `is_agent`, only stashes whose changes `commit` lacks count, and a new one raises STASHED.
    """
    if not is_agent:
        return describe_remaining_stashes(worktree)
    saved_stashes = save_unapplied_stashes(worktree, commit)
    reject_new_stashes(saved_stashes)
    return [format_warning(stash.branch) for stash in saved_stashes]


def save_unapplied_stashes(worktree: WorktreeRef, commit: str) -> list[SavedStash]:
    """Return the stashes made on the branch of `worktree` whose changes `commit` lacks, and delete the
    others.
    """
    with lock_worktree(worktree) as locked_worktree:
        moved_stashes, saved_stashes = _move_stashes_to_branches(locked_worktree), []
        for stash in locked_worktree.read_metadata("stashes"):
            branch = _build_branch_name(locked_worktree, stash)
            if refs.find_branch_tip(locked_worktree.git, branch) != stash:
                continue
            if _is_applied(locked_worktree.git, stash, commit):
                refs.delete_branch(locked_worktree.git, branch, stash)
            else:
                saved_stashes.append(SavedStash(branch, is_new=stash in moved_stashes))
        return saved_stashes


def reject_new_stashes(stashes: list[SavedStash]) -> None:
    """Raise STASHED if any of `stashes` is new, so that the agent decides once whether it belongs to the
    work.
    """
    if commands := [f"`git stash apply {stash.branch}`" for stash in stashes if stash.is_new]:
        raise RequestError(
            "STASHED",
            "changes left in `git stash` are not in the commit, and were moved to a branch; "
            f"restore them with {' and '.join(commands)}, or finish again if they are not needed",
        )


def format_warning(branch: str) -> str:
    return f"stashed changes were not committed, and are on {branch}"


def describe_remaining_stashes(worktree: WorktreeRef) -> list[str]:
    """Return a warning for each stash entry created on the branch of `worktree`.

    The entries remain in the stash list for a later `git stash pop`.
    """
    return [
        f"a command stashed changes; unless a later command popped them, "
        f"they are in `git stash list` as {stash}"
        for _, stash, _ in _list_branch_entries(worktree.refs, worktree.branch)
    ]


def save_remaining_stashes(worktree: WorktreeRef) -> list[str]:
    """Move the entries made on the branch of `worktree` out of the stash list, and return their new
    branches.
    """
    with lock_worktree(worktree) as locked_worktree:
        return [
            _build_branch_name(locked_worktree, stash) for stash in _move_stashes_to_branches(locked_worktree)
        ]


def has_stash_log(git: Git) -> bool:
    """Return whether the stash list of `git` may have entries, without starting a process."""
    return git.has_reftable or bool(read_text_or_empty(git.common_directory / "logs/refs/stash"))


def list_entries(git: Git) -> list[list[str]]:
    """Return the selector, commit and subject of each stash entry of `git`, newest first."""
    if not has_stash_log(git):
        return []
    entries = git.read_fields("stash", "list", "-z", "--no-show-signature", "--format=%gd %H %s")
    return [entry.split(" ", 2) for entry in entries]


def read_subject(git: Git, stash: str) -> str:
    return git("log", "-1", "--no-show-signature", "--format=%s", stash, "--")


def _move_stashes_to_branches(worktree: LockedWorktree) -> list[str]:
    """Move each stash entry of `worktree` to its own branch, and return the commits of the moved entries."""
    if not has_stash_log(worktree.refs):
        return []
    moved_stashes = []
    with filesystem.lock_file(worktree.refs.common_directory / "watchbill/stash.lock") as lock:
        git = replace(worktree.refs, lock_descriptors=(*worktree.refs.lock_descriptors, lock))
        while entries := _list_branch_entries(git, worktree.branch):
            selector, stash, _ = entries[0]
            worktree.write_metadata("stashes", *dict.fromkeys((*worktree.read_metadata("stashes"), stash)))
            if not refs.find_branch_tip(git, branch := _build_branch_name(worktree, stash)):
                refs.update_branch(git, branch, None, stash)
            # Git drops only by index, which a concurrent `git stash` shifts. It prints what it dropped.
            dropped = git("stash", "drop", selector).rpartition("(")[2].rstrip(")")
            if dropped != stash:
                git("stash", "store", "--message", read_subject(git, dropped), dropped)
            moved_stashes.append(stash)
    return moved_stashes


def _list_branch_entries(git: Git, branch: str) -> list[list[str]]:
    """Return the stash entries of `git` that were created on `branch`, which each entry's subject names."""
    prefixes = (f"WIP on {branch}: ", f"On {branch}: ")
    return [entry for entry in list_entries(git) if entry[2].startswith(prefixes)]


def _build_branch_name(worktree: LockedWorktree, stash: str) -> str:
    return format_stash_branch(worktree.branch, stash)


def _is_applied(git: Git, stash: str, commit: str) -> bool:
    """Return whether `commit` in the repository of `git` contains the changes of `stash`, including the
    untracked files in the third parent of `stash`.
    """
    parts = filter(None, (stash, refs.resolve_commit(git, f"{stash}^3")))
    return all(equivalence.contains_changes(git, commit, part) for part in parts)
