"""Deletion of large directories in the background, so that no step holds a lock while it deletes.

Each trash directory has at most one thread, which exits when the directory is empty.
"""

import subprocess
import uuid
from contextlib import suppress
from pathlib import Path
from threading import Lock, Thread

from watchbill.git import filesystem

_threads_lock = Lock()
_thread_by_directory: dict[Path, Thread] = {}


def discard_path(path: Path, trash_directory: Path) -> None:
    """Remove `path` if it exists. A directory moves to `trash_directory`, and is deleted in the background.

    A failed or interrupted deletion leaves files in `trash_directory`, until the next directory is discarded
    there, or its owner deletes it.
    """
    if path.is_symlink() or not path.is_dir():
        filesystem.delete_path(path)
        return
    try:
        trash_directory.mkdir(parents=True, exist_ok=True)
        path.rename(trash_directory / uuid.uuid4().hex)
    except OSError:  # `path` is read-only, or the disk is full.
        filesystem.delete_path(path)
        return
    _start_deletion(trash_directory)


def empty_trash(trash_directory: Path) -> None:
    """Delete everything in `trash_directory`, including what a killed process left there."""
    _start_deletion(trash_directory)
    wait_for_deletions(trash_directory)


def _start_deletion(trash_directory: Path) -> None:
    with _threads_lock:
        if trash_directory not in _thread_by_directory:
            thread = Thread(
                target=_delete_entries, args=(trash_directory,), name="watchbill-trash", daemon=True
            )
            thread.start()
            _thread_by_directory[trash_directory] = thread


def wait_for_deletions(trash_directory: Path) -> None:
    """Block until this process has no background deletion in `trash_directory`."""
    with _threads_lock:
        thread = _thread_by_directory.get(trash_directory)
    if thread:
        thread.join()


def _delete_large_directory(path: Path) -> None:
    """Delete `path` with `rm`, which does not contend for the GIL, and then the read-only directories that
    `rm` leaves.
    """
    with suppress(OSError):  # `rm` could not start.
        subprocess.run(
            ["/bin/rm", "-rf", "--", path], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    filesystem.delete_path(path)


def _delete_entries(trash_directory: Path) -> None:
    failed_paths: set[Path] = set()
    while True:
        # Without the lock, a path discarded between the listing and the exit would remain.
        with _threads_lock:
            paths: set[Path] = set()
            with suppress(OSError):  # `prune` has deleted the directory.
                paths = set(trash_directory.iterdir()) - failed_paths
            if not paths:
                del _thread_by_directory[trash_directory]
                return
        for path in paths:
            try:
                _delete_large_directory(path)
            except OSError:
                failed_paths.add(path)
