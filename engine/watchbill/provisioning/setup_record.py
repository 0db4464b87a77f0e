"""The record of a worktree's files just after `setup`, to which a later worktree can revert them.

A record is written only if `setup` started from an unmodified commit with no file of an agent, so the files
that it lists are those of a new worktree. It is stored where no sandboxed process can write.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import msgpack

from watchbill.git import filesystem, refs, staging
from watchbill.git.command import read_text_or_empty
from watchbill.git.worktree import LockedWorktree
from watchbill.provisioning import baseline, copying, file_search, setup_inputs, untracked
from watchbill.provisioning.file_loops import serialize_file_loop
from watchbill.provisioning.listing import FileListing
from watchbill.provisioning.markers import delete_markers, get_marker_path
from watchbill.provisioning.setup_inputs import SetupInputs
from watchbill.provisioning.spec import RECORD_NAME, WorktreeSpec
from watchbill.provisioning.untracked import DIRECTORY_SIGNATURE, Signature

INDEX_NAME = "index"
"""The name of the record's copy of the git index."""
TIMESTAMP_NAME = "timestamp"
"""The name of a file whose mtime precedes every change since the record was written."""
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_LISTING_NAME = "listing"
_SOURCES_NAME = "sources"


@dataclass(frozen=True)
class SetupRecord:
    """The conditions under which the files of a `setup` are valid."""

    command: str
    fingerprint: str
    sources_digest: str
    inputs: SetupInputs


@dataclass(frozen=True)
class SetupFiles:
    """The listing of a worktree, without the contents of its submodules."""

    worktree_id: str
    """The name of the worktree whose path the files contain."""
    baseline: FileListing
    tracked: dict[str, Signature]
    directories: dict[str, tuple[int, int]]
    """The inode and mode of each directory."""
    copied_listing: str
    """The content of the `copied` marker."""
    references: list[str] | None = None
    """The baseline entries that contain `worktree_id`, or None if they have not been searched yet."""


@dataclass(frozen=True)
class _DirectoryListing:
    """One field of a stored `SetupFiles`, which decodes in a fraction of the time."""

    directories: dict[str, tuple[int, int]]


def compute_sources_digest(spec: WorktreeSpec, env: Mapping[str, str]) -> str:
    """Return a hash of `env` and of the signatures of the checkout's files that `spec` copies."""
    signatures = {}
    for path in copying.list_source_files(spec) if spec.copy_patterns else ():
        with suppress(FileNotFoundError):
            signatures[path] = untracked.get_signature((spec.checkout / path).lstat())
    return hashlib.sha256(ascii((sorted(env.items()), signatures)).encode()).hexdigest()


def enable_recording(spec: WorktreeSpec, sources_digest: str) -> None:
    """Allow records of `spec`, for a `sources_digest` that was computed before any file was copied."""
    spec.record_directory.mkdir(parents=True, exist_ok=True)
    filesystem.write_atomically(spec.record_directory / _SOURCES_NAME, sources_digest)


def disable_recording(spec: WorktreeSpec) -> None:
    (spec.record_directory / _SOURCES_NAME).unlink(missing_ok=True)


def begin_tracing(spec: WorktreeSpec, worktree: LockedWorktree) -> None:
    """Delete the record of `spec`, and start to trace the reads of `setup` if `worktree` is unmodified.

    The trace of an interrupted `setup` continues.
    """
    (spec.record_directory / RECORD_NAME).unlink(missing_ok=True)
    if (
        (spec.record_directory / _SOURCES_NAME).exists()
        and not get_marker_path(worktree, "tracing").exists()
        and not get_marker_path(worktree, "fingerprint").exists()
        and baseline.compare_to_baseline(worktree) == ([], False)
        and not staging.read_status(worktree.git).changed
    ):
        setup_inputs.reset_access_times(worktree.path, untracked.list_tracked_files(worktree.git))
        get_marker_path(worktree, "tracing").touch()


def end_tracing(
    spec: WorktreeSpec, worktree: LockedWorktree, tracked_paths: Collection[str], command: str
) -> SetupInputs | None:
    """Return the inputs of `command` among the `tracked_paths` of `worktree`, or None if it was not traced.

    The engine must not have read the files of `spec` since `command` ended.
    """
    if not get_marker_path(worktree, "tracing").exists():
        return None
    delete_markers(worktree, "tracing")
    with suppress(FileNotFoundError, NotADirectoryError):  # `setup` deleted a tracked file, which fails it.
        return setup_inputs.collect_inputs(
            spec, tracked_paths, refs.get_branch_tip(worktree.git, worktree.branch), command
        )
    return None


def record_setup(spec: WorktreeSpec, worktree: LockedWorktree, command: str, inputs: SetupInputs) -> None:
    """Write the record of `spec` for `worktree`, in which `command` has just read `inputs` and succeeded.

    Submodules are cloned again for each worktree, so there is no record if `command` used their files.
    """
    listing = baseline.load_baseline(worktree)
    tracked_entries, tracked_directories = scan_tracked_files(worktree)
    if not (is_baseline_separate(listing, tracked_entries) and inputs.read_files <= tracked_entries.keys()):
        return
    record = SetupRecord(
        command,
        read_text_or_empty(get_marker_path(worktree, "fingerprint")),
        read_text_or_empty(spec.record_directory / _SOURCES_NAME),
        inputs,
    )
    directories = [path for path, entry in listing.read_entries().items() if entry == DIRECTORY_SIGNATURE]
    files = SetupFiles(
        worktree.path.name,
        listing,
        tracked_entries,
        _identify_directories(_read_statuses(worktree.path, directories)) | tracked_directories,
        read_text_or_empty(get_marker_path(worktree, "copied")),
    )
    # `read-tree` would rewrite a file whose ctime differs from the index.
    worktree.git.run_command(
        "update-index", "-q", "--ignore-submodules", "--refresh", allowed_statuses=(0, 1)
    )
    save_record(spec, worktree, record, files)


def scan_tracked_files(worktree: LockedWorktree) -> tuple[dict[str, Signature], dict[str, tuple[int, int]]]:
    """Return the signatures of the paths in the index of `worktree` and of their directories, and the inode
    and mode of each directory.
    """
    paths = worktree.git.read_fields("ls-files", "-z")
    status_by_path = _read_statuses(
        worktree.path, untracked.list_parent_directories(paths).union(paths) - {""}
    )
    entries = {path: untracked.get_signature(status) for path, status in status_by_path.items()}
    return entries, _identify_directories(status_by_path)


def is_baseline_separate(listing: FileListing, tracked_paths: Collection[str]) -> bool:
    """Return whether `listing` has none of `tracked_paths`, and is outside submodules and directories
    that are no longer tracked.
    """
    is_in_tracked_directories = listing.list_roots() <= untracked.list_parent_directories(tracked_paths)
    return is_in_tracked_directories and not listing.find_entries(tracked_paths)


def save_record(spec: WorktreeSpec, worktree: LockedWorktree, record: SetupRecord, files: SetupFiles) -> None:
    """Store `record`, `files` and the index of `worktree` for `spec`, unless a path is not valid UTF-8."""
    shutil.copyfile(worktree.index_path, spec.record_directory / INDEX_NAME)
    timestamp_ns = (spec.record_directory / INDEX_NAME).stat().st_mtime_ns - _TIMESTAMP_RESOLUTION_NS
    (spec.record_directory / TIMESTAMP_NAME).touch()
    os.utime(spec.record_directory / TIMESTAMP_NAME, ns=(timestamp_ns, timestamp_ns))
    with suppress(UnicodeEncodeError):
        filesystem.write_atomically(spec.record_directory / _LISTING_NAME, msgpack.encode(files))
        filesystem.write_atomically(spec.record_directory / RECORD_NAME, msgpack.encode(record))


def find_changed_directories(spec: WorktreeSpec) -> set[str] | None:
    """Return the directories in the worktree of `spec` below which anything has changed since its record was
    written, or None if that is unknown.

    Renaming a directory does not set the ctime of its contents, so a replaced directory gives None.
    """
    if not (spec.record_directory / RECORD_NAME).exists():
        return None
    root = spec.worktree.path
    try:
        listing = (spec.record_directory / _LISTING_NAME).read_bytes()
        recorded = msgpack.decode(listing, type=_DirectoryListing).directories
        paths = file_search.list_changed_paths(root, spec.record_directory / TIMESTAMP_NAME)
        status_by_path = _read_statuses(root, recorded.keys() & paths)
    except (OSError, ValueError):  # A directory is unreadable, or a power failure truncated the listing.
        return None
    if any(recorded[path] != (status.st_ino, status.st_mode) for path, status in status_by_path.items()):
        return None
    return untracked.list_parent_directories(paths).union(paths)


def load_record(slot: Path) -> SetupRecord:
    return msgpack.decode((slot / RECORD_NAME).read_bytes(), type=SetupRecord)


def load_files(slot: Path) -> SetupFiles:
    return msgpack.decode((slot / _LISTING_NAME).read_bytes(), type=SetupFiles)


@serialize_file_loop()
def _read_statuses(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    return {path: os.lstat(f"{root}/{path}") for path in paths}


def _identify_directories(status_by_path: Mapping[str, os.stat_result]) -> dict[str, tuple[int, int]]:
    """Return the inode and mode of each directory in `status_by_path`."""
    return {
        path: (status.st_ino, status.st_mode)
        for path, status in status_by_path.items()
        if stat.S_ISDIR(status.st_mode)
    }
