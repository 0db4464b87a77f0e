"""A run's bounded pool of slots. A slot is the directory of a removed worktree and its `setup` record.

A slot enters and leaves the pool with one rename, so a crash leaves no partial slot.
Slot names are never reused, so a slot that is claimed by name is the one whose record was read.
"""

import logging
import uuid
from contextlib import suppress
from pathlib import Path
from threading import Lock

import psutil

from watchbill.provisioning import trash
from watchbill.provisioning.spec import POOL_NAME, RECORD_NAME, WorktreeSpec

log = logging.getLogger("watchbill")

FILES_NAME = "files"
"""The name of the worktree's directory in a slot."""
_capacity_lock = Lock()


def add_slot(spec: WorktreeSpec) -> None:
    """Add the removed worktree of `spec` to the pool, or discard it if it has no `setup` record.

    The oldest slots beyond `spec.pool_size` are discarded.
    """
    removed_path = spec.worktree.removal_path
    if removed_path is None:
        return
    has_record = removed_path.is_dir() and (spec.record_directory / RECORD_NAME).exists()
    # A process would move with the files into the next task's worktree, and could write to it.
    if not has_record or _has_processes(removed_path):
        trash.discard_path(removed_path, spec.trash_directory)
        return
    trash.discard_path(spec.record_directory / FILES_NAME, spec.trash_directory)
    removed_path.rename(spec.record_directory / FILES_NAME)
    with _capacity_lock:
        slots = list_slots(spec)
        for slot in slots[spec.pool_size - 1 :]:
            trash.discard_path(slot, spec.trash_directory)
        spec.record_directory.rename(spec.pool_directory / f"{uuid.uuid4().hex}.slot")


def list_slots(spec: WorktreeSpec) -> list[Path]:
    """Return the idle slots in the pool of `spec`, most recently added first."""
    mtime_by_slot = {}
    for slot in spec.pool_directory.glob("*.slot"):
        with suppress(FileNotFoundError):  # Another step has claimed it.
            mtime_by_slot[slot] = slot.stat().st_mtime_ns
    return sorted(mtime_by_slot, key=mtime_by_slot.__getitem__, reverse=True)


def claim_slot(slot: Path) -> Path | None:
    """Take `slot` out of its pool and return its new path, or None if another step claimed it."""
    claimed_path = slot.with_suffix(".claimed")
    with _capacity_lock, suppress(FileNotFoundError):
        return slot.rename(claimed_path)
    return None


def discard_pool(run_directory: Path, trash_directory: Path) -> None:
    """Move the pool in `run_directory`, whose run must have no running step, to `trash_directory`.

    Deleting its installations can take longer than the run. A failure is only logged, since `prune` deletes
    `run_directory`.
    """
    pool_directory = run_directory / POOL_NAME
    try:
        trash.discard_path(pool_directory, trash_directory)
    except OSError as error:
        log.warning("The worktree pool %s could not be deleted: %s", pool_directory, error)


def _has_processes(directory: Path) -> bool:
    """Return whether `directory` contains the working directory of any process."""
    prefix = f"{directory.resolve()}/"
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if f"{psutil.Process(pid).cwd()}/".startswith(prefix):
                return True
    return False
