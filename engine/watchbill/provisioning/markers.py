"""Marker files, in a worktree's own git directory, that record the progress of its provisioning."""

from pathlib import Path
from typing import Literal

from watchbill.git.worktree import LockedWorktree

# copied: the paths that `copy` created. provisioned: `copy` has finished. fingerprint: the manifests on which
# `setup` last ran. succeeded: `setup` has succeeded once. tracing: `setup` is running, and its files may be
# reused.
MarkerName = Literal["copied", "provisioned", "fingerprint", "succeeded", "tracing"]


def get_marker_path(worktree: LockedWorktree, name: MarkerName) -> Path:
    return worktree.git.private_directory / f"watchbill-{name}"


def delete_markers(worktree: LockedWorktree, *names: MarkerName) -> None:
    for name in names:
        get_marker_path(worktree, name).unlink(missing_ok=True)
