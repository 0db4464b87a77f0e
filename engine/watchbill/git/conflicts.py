"""Merge conflicts that git cannot mark inside a file: binary, modify/delete, rename and type conflicts.

Git leaves one side's version, which a commit would treat as the resolution. So each such path gets a
companion file, and nothing is committed until the agent has changed the path or deleted the companion.
"""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from watchbill.errors import RequestError
from watchbill.git import change_validation, filesystem
from watchbill.git.worktree import LockedWorktree
from watchbill.verification.diff import format_paths

COMPANION_SUFFIX = ".watchbill-conflict"
_NO_OTHER_VERSION = (
    b"The other side deleted or moved this path. Delete this file to keep the path as it is.\n"
)


def write_companions(worktree: LockedWorktree, paths: Collection[str], sides: Collection[str]) -> None:
    """Write a companion file in `worktree` for each of `paths` that has no conflict markers, containing the
    other version from the commits `sides`.
    """
    choices = []
    for path in paths:
        file = worktree.path / path
        if change_validation.count_markers(worktree.git, path):
            continue
        blobs = [
            worktree.git.run_command("cat-file", "blob", f"{side}:{path}", allowed_statuses=(0, 128))
            for side in sides
        ]
        current_hash = _hash_path(file)
        other_versions = [
            blob.stdout for blob in blobs if not blob.returncode and _hash_bytes(blob.stdout) != current_hash
        ]
        companion = _get_companion_path(worktree, path)
        companion.parent.mkdir(parents=True, exist_ok=True)
        filesystem.write_atomically(companion, other_versions[0] if other_versions else _NO_OTHER_VERSION)
        # `git clean` skips a file in the index, so it cannot resolve the conflict by accident.
        worktree.git("update-index", "--add", "--", str(companion.relative_to(worktree.path)))
        choices += [path, current_hash]
    worktree.write_metadata("choices", *choices)


def list_unresolved_paths(worktree: LockedWorktree) -> list[str]:
    """Return the unresolved conflict paths in `worktree`, and delete the companion files of resolved
    paths.
    """
    choices, unresolved = worktree.read_metadata("choices"), []
    for path, initial_hash in zip(choices[::2], choices[1::2], strict=True):
        companion = _get_companion_path(worktree, path)
        if companion.is_file() and _hash_path(worktree.path / path) == initial_hash:
            unresolved.append(path)
        elif companion.is_file():
            companion.unlink()
    return unresolved


def describe_choices(paths: Collection[str]) -> str:
    return (
        f"git cannot put conflict markers in {format_paths(paths)}, so each needs an explicit choice. "
        f"PATH holds one side's version and PATH{COMPANION_SUFFIX} the other's. Write the combined result to "
        f"PATH, or delete PATH; to keep PATH as it is and discard the other side, "
        f"delete PATH{COMPANION_SUFFIX}"
    )


def require_choices(worktree: LockedWorktree) -> None:
    if unresolved := list_unresolved_paths(worktree):
        raise RequestError("CONFLICT", describe_choices(unresolved))


def _get_companion_path(worktree: LockedWorktree, path: str) -> Path:
    """Return the path in `worktree` of the companion file for `path`, where "." denotes a conflict that
    belongs to no file.
    """
    return worktree.path / f"{'' if path == '.' else path}{COMPANION_SUFFIX}"


def _hash_path(path: Path) -> str:
    if path.is_symlink():
        return _hash_bytes(os.fsencode(os.readlink(path)))
    if not path.is_file():
        return "directory" if path.exists() else "absent"
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
