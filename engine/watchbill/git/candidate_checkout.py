"""Checking out the merge queue's candidates in a ticket's worktree, and returning to the ticket's own commit.

A candidate may contain other tickets' changes that never land. While one is checked out, the worktree's
`own` metadata names the commit to return to.
"""

from collections.abc import Collection

from watchbill.git import checkout, refs
from watchbill.git.worktree import LockedWorktree, WorktreeRef, lock_worktree


def check_out_candidate(worktree: WorktreeRef, commit: str, own_commit: str | None) -> None:
    """Move the branch and files of `worktree` from `own_commit` or another candidate to `commit`, discarding
    uncommitted changes.
    """
    with lock_worktree(worktree) as locked_worktree:
        tip = checkout.prepare_worktree(locked_worktree)
        if own_commit:
            locked_worktree.write_metadata("own", own_commit)
        checkout.reset_files(locked_worktree, tip)
        _move_branch(locked_worktree, tip, commit)


def adopt_candidate(worktree: WorktreeRef, commit: str) -> None:
    """Make `commit` the work of `worktree`. If it is checked out, the changes that checks made are kept."""
    with lock_worktree(worktree) as locked_worktree:
        if (tip := checkout.prepare_worktree(locked_worktree)) != commit:
            checkout.reset_files(locked_worktree, tip)
            _move_branch(locked_worktree, tip, commit)
        locked_worktree.delete_metadata("own")


def restore_own_commit(
    worktree: WorktreeRef, own_commit: str | None, known_commits: Collection[str | None], backup_branch: str
) -> bool:
    """Move `worktree` back to `own_commit`, by default the one in its metadata, keeping uncommitted changes.

    A tip that is not in `known_commits` is first saved on `backup_branch`. Return False if there is no such
    commit, or the branch has been deleted.
    """
    with lock_worktree(worktree) as locked_worktree:
        own_commit = own_commit or next(iter(locked_worktree.read_metadata("own")), None)
        if not (own_commit and refs.find_branch_tip(locked_worktree.refs, worktree.branch)):
            return False
        tip = checkout.prepare_worktree(locked_worktree)
        if tip != own_commit and tip not in known_commits:
            checkout.save_to_branch(locked_worktree, backup_branch, tip, [tip])
        _move_branch(locked_worktree, tip, own_commit)
        locked_worktree.delete_metadata("own")
        return True


def replace_tip(worktree: WorktreeRef, old_commits: Collection[str | None], commit: str) -> None:
    """Move the branch and files of `worktree` to `commit` if the branch is at one of `old_commits`."""
    with lock_worktree(worktree) as locked_worktree:
        tip = refs.find_branch_tip(locked_worktree.refs, worktree.branch)
        if tip and tip != commit and tip in old_commits:
            _move_branch(locked_worktree, checkout.prepare_worktree(locked_worktree), commit)
        locked_worktree.delete_metadata("own")


def _move_branch(worktree: LockedWorktree, tip: str, commit: str) -> None:
    if tip != commit:
        checkout.update_branch_and_files(worktree, old_commit=tip, new_commit=commit, files_commit=tip)
