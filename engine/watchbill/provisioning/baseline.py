"""The baseline: the untracked files that `copy` and `setup` created, which may remain present during checks.

Its records are in the worktree's own git directory, so they have the same lifetime as the worktree.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from msgspec import Struct, msgpack

from watchbill.git import filesystem, staging
from watchbill.git.worktree import LockedWorktree
from watchbill.provisioning import trash, untracked
from watchbill.provisioning.listing import FileListing
from watchbill.provisioning.untracked import DIRECTORY_SIGNATURE, Signature


class _Snapshot(Struct, frozen=True):
    """The state of a worktree at the start of a recording."""

    untracked_files: FileListing
    uncommitted_paths: frozenset[bytes]


def scan_entries(worktree: LockedWorktree) -> dict[str, Signature]:
    """Return the signature of every untracked path in `worktree`."""
    return untracked.scan_untracked_files(worktree.path, untracked.list_tracked_files(worktree.git))


def begin_recording(worktree: LockedWorktree) -> None:
    """Snapshot the untracked files of `worktree`, unless an interrupted recording left a snapshot.

    That snapshot is reused, since the repeated step may not write the same files again.
    """
    if not _get_snapshot_path(worktree).exists():
        snapshot = _Snapshot(
            FileListing.from_entries(scan_entries(worktree)),
            frozenset(map(os.fsencode, staging.read_status(worktree.git).changed)),
        )
        filesystem.write_atomically(_get_snapshot_path(worktree), msgpack.encode(snapshot), durable=True)


def list_recorded_changes(worktree: LockedWorktree) -> list[str]:
    """Return the unignored paths in `worktree` that have changed since `begin_recording`."""
    if not (snapshot := _load_snapshot(worktree)):
        return []
    changed_paths = staging.read_status(worktree.git).changed
    return [path for path in changed_paths if os.fsencode(path) not in snapshot.uncommitted_paths]


def select_created_entries(
    worktree: LockedWorktree, entries: Mapping[str, Signature]
) -> dict[str, Signature]:
    """Return the `entries` of `worktree` that were created since `begin_recording`."""
    if not (snapshot := _load_snapshot(worktree)):
        return {}
    snapshot_entries = snapshot.untracked_files.read_entries()
    return {path: signature for path, signature in entries.items() if path not in snapshot_entries}


def select_written_entries(
    worktree: LockedWorktree, entries: Mapping[str, Signature]
) -> dict[str, Signature]:
    """Return the `entries` of `worktree` that were created or modified since `begin_recording`."""
    if not (snapshot := _load_snapshot(worktree)):
        return {}
    snapshot_entries = snapshot.untracked_files.read_entries()
    return {path: signature for path, signature in entries.items() if snapshot_entries.get(path) != signature}


def end_recording(worktree: LockedWorktree, entries: Mapping[str, Signature]) -> None:
    """Add the untracked files written in `worktree` since `begin_recording` to the baseline.

    `entries` is the current result of `scan_entries`.
    """
    if not _get_snapshot_path(worktree).exists():
        return
    baseline = load_baseline(worktree).read_entries()
    # An entry that an agent changed keeps its old signature, so it still counts as modified.
    retained_entries = {path: signature for path, signature in baseline.items() if path in entries}
    written_entries = select_written_entries(worktree, entries)
    parents = dict.fromkeys(
        untracked.list_parent_directories(written_entries) & entries.keys(), DIRECTORY_SIGNATURE
    )
    save_baseline(worktree, FileListing.from_entries(retained_entries | written_entries | parents))
    abort_recording(worktree)


def abort_recording(worktree: LockedWorktree) -> None:
    _get_snapshot_path(worktree).unlink(missing_ok=True)


def load_baseline(worktree: LockedWorktree) -> FileListing:
    path = _get_baseline_path(worktree)
    return msgpack.decode(path.read_bytes(), type=FileListing) if path.exists() else FileListing()


def save_baseline(worktree: LockedWorktree, listing: FileListing) -> None:
    filesystem.write_atomically(_get_baseline_path(worktree), msgpack.encode(listing), durable=True)


def clear_baseline(worktree: LockedWorktree, trash_directory: Path) -> None:
    """Delete the baseline of `worktree`, and discard the files that it lists into `trash_directory`."""
    top_entries = untracked.scan_untracked_files(
        worktree.path, untracked.list_tracked_files(worktree.git), ()
    )
    delete_entries(worktree.path, load_baseline(worktree).find_entries(top_entries), trash_directory)
    _get_baseline_path(worktree).unlink(missing_ok=True)


def compare_to_baseline(
    worktree: LockedWorktree, changed_directories: Collection[str] | None = None
) -> tuple[list[str], bool]:
    """Return the untracked paths in `worktree` that are new or modified, and whether any baseline entry has
    changed.

    With `changed_directories`, which include their ancestors, no other untracked directory is compared.
    """
    listing, tracked = load_baseline(worktree), untracked.list_tracked_files(worktree.git)
    tracked_directories = untracked.list_parent_directories(tracked)
    if changed_directories is None:
        baseline = listing.read_entries()
        known_paths: Iterable[str] = baseline
    else:
        # A root was tracked, and may have been deleted with its contents.
        baseline = listing.read_entries(tracked_directories.union(changed_directories, listing.list_roots()))
        known_paths = baseline.keys() & changed_directories
    entries = untracked.scan_untracked_files(worktree.path, tracked, known_paths)
    extra_paths = [path for path, signature in entries.items() if baseline.get(path) != signature]
    committed = tracked | tracked_directories
    is_baseline_modified = any(
        entries.get(path) != signature and path not in committed and not untracked.is_cache_path(path)
        for path, signature in baseline.items()
    )
    return extra_paths, is_baseline_modified


def delete_entries(root: Path, paths: Iterable[str], trash_directory: Path) -> None:
    """Discard `paths` under `root` into `trash_directory`."""
    for path in sorted(paths):
        filesystem.make_paths_removable(root, [path], is_recursive=False)
        trash.discard_path(root / path, trash_directory)


def _get_baseline_path(worktree: LockedWorktree) -> Path:
    return worktree.git.private_directory / "watchbill-baseline"


def _get_snapshot_path(worktree: LockedWorktree) -> Path:
    return worktree.git.private_directory / "watchbill-snapshot"


def _load_snapshot(worktree: LockedWorktree) -> _Snapshot | None:
    path = _get_snapshot_path(worktree)
    return msgpack.decode(path.read_bytes(), type=_Snapshot) if path.exists() else None
