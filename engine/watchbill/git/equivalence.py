"""Detection of a branch's changes under other commits in the user's history, as after a squash or a
rebase.
"""

from collections.abc import Sequence
from dataclasses import replace

from watchbill.git import refs
from watchbill.git.command import Git
from watchbill.git.environment import DEFAULT_MERGE_DRIVER

_MAX_TIPS = 10
_MAX_COMMITS = 100


def has_equivalent_commit(git: Git, tip: str, target_tips: Sequence[str]) -> bool:
    """Return whether merging `tip` into one of `target_tips`, ordered newest first, would change no file in
    the repository of `git`.

    Ancestors of `target_tips` are also tested, since a later edit to the same lines causes a merge conflict.
    """
    git = _disable_merge_drivers(git)
    if any(refs.is_merge_unchanged(git, target_tip, tip) for target_tip in target_tips[:_MAX_TIPS]):
        return True
    base = next(
        filter(None, (refs.find_merge_base(git, tip, target_tip) for target_tip in target_tips)), None
    )
    if base is None:
        return False
    pathspecs = [f":(literal){path}" for path in refs.list_changed_files(git, base, tip) if "\n" not in path]
    revisions = "".join(f"{line}\n" for line in (*target_tips, f"^{tip}", "--", *pathspecs))
    # No commit that is older than the branch's own start can have its changes.
    max_age_option = f"--max-age={git('log', '-1', '--format=%ct', base, '--')}"
    commits = git(
        "rev-list", "--reverse", "--full-history", max_age_option, "--stdin", stdin=revisions
    ).split()
    return any(refs.is_merge_unchanged(git, commit, tip) for commit in commits[:_MAX_COMMITS])


def contains_changes(git: Git, commit: str, other_commit: str) -> bool:
    """Return whether merging `other_commit` into `commit` in the repository of `git` would change no file."""
    return refs.is_merge_unchanged(_disable_merge_drivers(git), commit, other_commit)


def _disable_merge_drivers(git: Git) -> Git:
    """Return `git` with custom merge drivers replaced by the default.

    A custom driver may discard one side, as `merge=ours` does, so that unmerged changes appear merged.
    """
    keys = git.read_fields(
        "config", "-z", "--name-only", "--get-regexp", r"^merge\..*\.driver$", allowed_statuses=(0, 1)
    )
    return replace(git, settings={**git.settings, **dict.fromkeys(keys, DEFAULT_MERGE_DRIVER)})
