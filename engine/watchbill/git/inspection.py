"""Application of the `verification` rules to a worktree's draft commit and its history."""

import stat
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from watchbill.git import refs, staging
from watchbill.git.change_validation import ModeChanges
from watchbill.git.command import Git
from watchbill.verification.diff import ABSENT_MODE, SYMLINK_MODE, Diff
from watchbill.verification.inspection import (
    Inspection,
    VerificationRules,
    inspect_diff,
    list_protected_paths,
)
from watchbill.verification.protection import MAX_FILE_BYTES, ProtectionMatcher, find_secrets, is_secret_name

_MAX_BATCHED_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class CommitGuard:
    """The rules for a lead's work in progress, which is committed on the run's branch itself."""

    rules: VerificationRules
    base: str
    """The commit that the run started from."""
    validated_commit: str
    """The last commit that the engine added to the run's branch."""


def inspect_commit(
    git: Git, diff_base: str, draft: str, changes: ModeChanges, rules: VerificationRules
) -> Inspection:
    """Return the inspection of `changes` from `diff_base` to `draft` in the repository of `git`.

    Raise PROTECTED if `changes` violate `rules`.
    """
    return inspect_diff(_build_diff(git, diff_base, changes), rules, partial(_get_blob_size, git, draft))


def derive_changes(git: Git, status: staging.GitStatus, index_modes: Mapping[str, str]) -> ModeChanges:
    """Return the equivalent of `git diff-tree` for a `status` with no staged change and no directory.

    Old file modes come from `index_modes`, and new ones from the worktree of `git`.
    """
    changes = {path: (index_modes[path], ABSENT_MODE) for path in status.deleted}
    for path in status.written:
        is_link = stat.S_ISLNK((git.directory / path).lstat().st_mode)
        changes[path] = index_modes.get(path, ABSENT_MODE), SYMLINK_MODE if is_link else "100644"
    return changes


def has_protected_history(git: Git, diff_base: str, tip: str, rules: VerificationRules) -> bool:
    """Return whether a commit after `diff_base` in the repository of `git` contains a secret or oversized
    file that `tip` does not.

    Paths that `rules` exempts from protection are skipped.
    """
    options = ("--objects", "--filter=object:type=blob", "--filter-provided-objects")
    listing = git("rev-list", *options, tip, f"^{diff_base}", f"^{tip}^{{tree}}", "--")
    protection = ProtectionMatcher(rules.protect, rules.prefix)
    entries = (line.partition(" ") for line in listing.splitlines())
    paths = {blob: path for blob, _, path in entries if path and protection.match_patterns(path) is not False}
    if not paths:
        return False
    if any(is_secret_name(path) or path in rules.copied_files for path in paths.values()):
        return True
    output = git("cat-file", "--batch-check=%(objectsize)", stdin="\n".join(paths) + "\n")
    sizes = dict(zip(paths, map(int, output.split()), strict=True))
    if max(sizes.values()) > MAX_FILE_BYTES:
        return True
    # A blob is read separately if it is large, or if its file name determines what counts as a secret.
    unbatched_blobs = {
        blob for blob in paths if sizes[blob] > _MAX_BATCHED_BYTES or paths[blob].endswith("rc")
    }
    batch = "".join(f"{blob}\n" for blob in paths if blob not in unbatched_blobs)
    return bool(find_secrets("", git("cat-file", "--batch", stdin=batch))) or any(
        find_secrets(paths[blob], git("cat-file", "blob", blob)) for blob in unbatched_blobs
    )


def exclude_protected_changes(git: Git, draft: str, guard: CommitGuard, message: str) -> str:
    """Return `draft` if `guard` allows it, otherwise one commit with `message` on `guard.validated_commit`
    that has the changes of `draft` except the protected ones.

    The second case overwrites the index of `git`. No working file is changed.
    """
    if draft == guard.validated_commit:
        return draft
    unvalidated_changes = refs.list_changed_files(git, guard.validated_commit, draft)
    diff = _build_diff(git, guard.base, refs.list_changed_files(git, guard.base, draft))
    protected_paths = unvalidated_changes.keys() & list_protected_paths(
        diff, guard.rules, partial(_get_blob_size, git, draft)
    )
    if not (protected_paths or has_protected_history(git, guard.validated_commit, draft, guard.rules)):
        return draft
    git("read-tree", "--reset", draft)
    staging.unstage_paths(git, protected_paths)
    entries = git.read_fields("ls-tree", "-r", "-z", guard.validated_commit)
    original_entries = "".join(
        f"{entry}\0" for entry in entries if entry.partition("\t")[2] in protected_paths
    )
    git("update-index", "-z", "--index-info", stdin=original_entries)
    return refs.ensure_commit(git, git("write-tree"), [guard.validated_commit], message)


def _build_diff(git: Git, diff_base: str, changes: ModeChanges) -> Diff:
    read_old_blob = cache(lambda path: git.run_command("cat-file", "blob", f"{diff_base}:{path}").stdout)
    return Diff(git.directory, changes, read_old_blob)


def _get_blob_size(git: Git, commit: str, path: str) -> int:
    return int(git("cat-file", "-s", f"{commit}:{path}"))
