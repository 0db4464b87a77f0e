"""Creation of a worktree's directory from a pool slot, instead of a checkout followed by `setup`.

A worktree always has its own path, since agent sessions are tied to it, and its own git directory. A slot
keeps only the files that match its record. Unchanged tracked files keep their inodes and timestamps, which
build tools and `uv` use as cache keys.
"""

import logging
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from watchbill.git import filesystem
from watchbill.git.worktree import LockedWorktree
from watchbill.provisioning import (
    baseline,
    file_search,
    pool,
    relocation,
    setup_inputs,
    setup_record,
    trash,
    untracked,
)
from watchbill.provisioning.file_loops import serialize_file_loop
from watchbill.provisioning.manifests import compute_fingerprint
from watchbill.provisioning.markers import get_marker_path
from watchbill.provisioning.setup_record import SetupFiles, SetupRecord
from watchbill.provisioning.spec import WorktreeSpec

log = logging.getLogger("watchbill")


class _UnusableSlotError(Exception):
    """A slot's files differ from its record, or do not fit the new commit."""


# `ValueError` includes a record that a power failure truncated.
_SLOT_ERRORS = (_UnusableSlotError, relocation.NotRelocatableError, OSError, ValueError)


def restore_from_pool(
    spec: WorktreeSpec,
    load_environment: Callable[[], Mapping[str, str]],
    worktree: LockedWorktree,
    commit: str,
) -> bool:
    """Fill the empty `worktree` at `commit` from a slot in the pool of `spec`, and return whether one
    matched.

    The `setup` of the slot must have run with the result of `load_environment`, and on the same inputs.
    `worktree` is at a temporary path, which the next attempt deletes if this one is interrupted.
    """
    sources_digest = setup_record.compute_sources_digest(spec, load_environment())
    setup_record.enable_recording(spec, sources_digest)
    for slot in pool.list_slots(spec):
        try:
            record = setup_record.load_record(slot)
        except (OSError, ValueError):  # Another step has claimed the slot, or its record is truncated.
            continue
        if (
            record.sources_digest != sources_digest
            or setup_inputs.has_changed_inputs(worktree.git, spec.prefix, record.inputs, commit)
            or not (claimed_slot := pool.claim_slot(slot))
        ):
            continue
        try:
            files = _check_out_slot(spec, worktree, claimed_slot, record, commit)
        except _SLOT_ERRORS as error:
            log.info("The worktree %s cannot reuse the slot %s: %s", spec.worktree.path, slot.stem, error)
            trash.discard_path(worktree.path, spec.trash_directory)
            worktree.path.mkdir()
            worktree.index_path.unlink(missing_ok=True)
            continue
        finally:
            trash.discard_path(claimed_slot, spec.trash_directory)
        _mark_as_set_up(worktree, record, files)
        setup_record.save_record(
            spec, worktree, replace(record, inputs=replace(record.inputs, commit=commit)), files
        )
        return True
    return False


def _check_out_slot(
    spec: WorktreeSpec, worktree: LockedWorktree, slot: Path, record: SetupRecord, commit: str
) -> SetupFiles:
    """Move the files of the claimed `slot`, which has `record`, to `worktree` and check out `commit`.

    Return the listing of the files, which now contain the worktree path of `spec`.
    """
    root, files, worktree_id = worktree.path, setup_record.load_files(slot), spec.worktree.path.name
    shutil.copymode(root, slot / pool.FILES_NAME)
    (slot / pool.FILES_NAME).replace(root)
    missing_paths = _discard_changes(root, files, slot / setup_record.TIMESTAMP_NAME, spec.trash_directory)
    for path in missing_paths - (files.tracked.keys() - record.inputs.read_files):
        if not untracked.is_cache_path(path):
            raise _UnusableSlotError(f"{path} was modified or deleted")
    listing = files.baseline.update_entries(dict.fromkeys(missing_paths))

    shutil.copyfile(slot / setup_record.INDEX_NAME, worktree.index_path)
    if worktree.git.run_command("read-tree", "--reset", "-u", commit, allowed_statuses=(0, 128)).returncode:
        raise _UnusableSlotError(f"git cannot check out {commit}")
    tracked_entries, tracked_directories = setup_record.scan_tracked_files(worktree)
    if not setup_record.is_baseline_separate(listing, tracked_entries):
        raise _UnusableSlotError(f"{commit} adds a path that `setup` created, or deletes its directory")
    if compute_fingerprint(worktree.git, spec.prefix, record.command) != record.fingerprint:
        raise _UnusableSlotError(f"{commit} changes a file that `setup` names")

    references = files.references
    if references is None:
        references = relocation.find_references(root, listing.read_entries(), files.worktree_id)
    references = [path for path in references if path not in missing_paths]
    with serialize_file_loop():
        rewritten_entries = {
            path: untracked.get_signature(
                relocation.rewrite_reference(f"{root}/{path}", files.worktree_id, worktree_id)
            )
            for path in references
        }
    return replace(
        files,
        worktree_id=worktree_id,
        baseline=listing.update_entries(rewritten_entries),
        tracked=tracked_entries,
        directories=files.directories | tracked_directories,
        references=references,
    )


def _discard_changes(root: Path, files: SetupFiles, timestamp_path: Path, trash_directory: Path) -> set[str]:
    """Discard everything under `root` that differs from `files` into `trash_directory`, and return the paths
    of `files` that no longer exist.

    Any write, or any change to a directory's entries, sets a ctime. So only the directories with a ctime, or
    an entry's ctime, later than the mtime of `timestamp_path` are compared.
    """
    changed_paths = file_search.list_changed_paths(root, timestamp_path)
    directories = {"", *changed_paths, *map(posixpath.dirname, changed_paths)}
    recorded_entries = files.baseline.read_entries(directories) | files.tracked
    missing_paths = {path for path in recorded_entries if path.rpartition("/")[0] in directories}
    # A parent sorts before its children, so no directory is listed after it or an ancestor was discarded.
    for directory in sorted(directories):
        if directory and (directory not in files.directories or not (root / directory).exists()):
            continue
        for name in os.listdir(root / directory):
            path = posixpath.join(directory, name)
            status = os.lstat(f"{root}/{path}")
            if untracked.get_signature(status) == recorded_entries.get(path) and (
                not stat.S_ISDIR(status.st_mode) or files.directories[path] == (status.st_ino, status.st_mode)
            ):
                missing_paths.discard(path)
            else:
                trash.discard_path(root / path, trash_directory)
    if prefixes := tuple(f"{path}/" for path in missing_paths if path in files.directories):
        lost_directories = [path for path in files.directories if f"{path}/".startswith(prefixes)]
        missing_paths.update(files.baseline.read_entries(lost_directories))
        missing_paths.update(path for path in files.tracked if path.startswith(prefixes))
    return missing_paths


def _mark_as_set_up(worktree: LockedWorktree, record: SetupRecord, files: SetupFiles) -> None:
    """Give `worktree` the baseline and markers that `copy` and `setup` left for `record` and `files`."""
    baseline.save_baseline(worktree, files.baseline)
    if files.copied_listing:
        filesystem.write_atomically(get_marker_path(worktree, "copied"), files.copied_listing, durable=True)
    get_marker_path(worktree, "provisioned").touch()
    get_marker_path(worktree, "succeeded").touch()
    filesystem.write_atomically(get_marker_path(worktree, "fingerprint"), record.fingerprint)
