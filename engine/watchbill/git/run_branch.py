"""Detection of commits on a run's branch that the engine did not create: external commits and a lead's
rewrites.
"""

from collections.abc import Sequence
from itertools import pairwise

from watchbill.errors import UnavailableError
from watchbill.git import checkout, refs
from watchbill.git.command import Git, translate_os_errors
from watchbill.git.worktree import WorktreeRef, lock_worktree


def require_expected_tip(worktree: WorktreeRef, expected_tips: Sequence[str]) -> None:
    """Raise BRANCH_RESET if `expected_tips` is not empty and the branch of `worktree` is at none of them."""
    with translate_os_errors():
        tip = refs.find_branch_tip(worktree.refs, worktree.branch)
    if expected_tips and tip and tip not in expected_tips:
        raise UnavailableError(
            "BRANCH_RESET",
            f"the branch {worktree.branch} has unverified commits, up to {tip}; remove them "
            f"with `git update-ref refs/heads/{worktree.branch} {expected_tips[0]}`, and keep any that you "
            "need on a branch of your own",
        )


def is_rewritten(worktree: WorktreeRef, merged_commit: str) -> bool:
    """Return whether the branch of `worktree` has replaced `merged_commit` by amending or squashing it."""
    with translate_os_errors():
        git = worktree.refs
        tip = refs.find_branch_tip(git, worktree.branch)
        if tip is None or refs.is_ancestor(git, merged_commit, tip):
            return False
        if refs.is_ancestor(git, _follow_amendments(git, worktree.branch, merged_commit), tip):
            return True
        return refs.is_merge_unchanged(git, tip, merged_commit)


def restore_ancestry(worktree: WorktreeRef, merged_commit: str) -> None:
    """Make `merged_commit` an ancestor of the branch of `worktree` again, without changing a file."""
    with lock_worktree(worktree) as locked_worktree:
        tip = checkout.recover_worktree(locked_worktree).tip or refs.get_branch_tip(
            locked_worktree.git, worktree.branch
        )
        locked_worktree.update_branch(
            tip, refs.ensure_commit(locked_worktree.git, tip, [tip, merged_commit], "Merge rewritten commits")
        )


def _follow_amendments(git: Git, branch: str, commit: str) -> str:
    """Return the latest `git commit --amend` successor of `commit` in the reflog of `branch`."""
    reflog = git(
        "log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs", f"refs/heads/{branch}", "--"
    )
    entries = [line.partition(" ") for line in reversed(reflog.splitlines())]
    for (old_commit, _, _), (new_commit, _, action) in pairwise(entries):
        if old_commit == commit and action.startswith("commit (amend)"):
            commit = new_commit
    return commit
