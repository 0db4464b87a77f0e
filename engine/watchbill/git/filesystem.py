"""File locks and file operations that stay consistent when the process is killed."""

import fcntl
import os
import shutil
import stat
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from watchbill.git.cancellation import Deadline

# Git holds a lock on a ref for milliseconds.
_STALE_LOCK_SECONDS = 2.0
_MIN_LOCK_POLL_SECONDS, _MAX_LOCK_POLL_SECONDS = 0.001, 0.05


@contextmanager
def lock_file(path: Path) -> Iterator[int]:
    """Lock the file `path` exclusively and yield its descriptor.

    The lock lasts until every process that inherited the descriptor exits.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("ab") as file:
            _acquire_lock(file.fileno(), path)
            # The previous lock owner has unlinked the file, unless it was killed.
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield file.fileno()
                finally:
                    path.unlink(missing_ok=True)
                return


def _acquire_lock(descriptor: int, path: Path) -> None:
    """Lock `descriptor`, the open file `path`, polling until the deadline.

    The lock's owner may be a hung git process of an earlier engine.
    """
    deadline = Deadline(f"the process that holds {path}")
    while not (error := deadline.find_error()):
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        elapsed = time.monotonic() - deadline.start_time
        time.sleep(min(max(elapsed / 10, _MIN_LOCK_POLL_SECONDS), _MAX_LOCK_POLL_SECONDS))
    raise error


def create_shared_directory(path: Path) -> None:
    """Create the directory `path` with its parent's mode, so that other users of a shared repository can
    write to it.
    """
    with suppress(FileExistsError):
        path.mkdir()
        with suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(path.parent, path)


def remove_stale_locks(*lock_paths: Path) -> None:
    """Remove git's lock files `lock_paths`, after waiting for another git process to release recent ones."""
    for lock_path in lock_paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            while abs(time.time() - lock_path.stat().st_mtime) < _STALE_LOCK_SECONDS:
                time.sleep(0.02)
            lock_path.unlink()


def write_atomically(path: Path, content: str | bytes, *, durable: bool = False, mode: int = 0o666) -> None:
    """Replace `path` with `content` atomically, never through a symlink. With `durable`, also fsync it.

    The new file is created with `mode`, less the umask.
    """
    temporary_path = path.with_name(f"{path.name}.draft")
    temporary_path.unlink(missing_ok=True)
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(os.fsencode(content))
    if durable:
        fsync_path(temporary_path)
    temporary_path.replace(path)
    if durable:
        fsync_path(path.parent)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_paths_removable(root: Path, paths: Iterable[str], *, is_recursive: bool = True) -> None:
    """Grant owner access to the directories from `root` down to each of `paths`, and within each if
    `is_recursive`, without following symlinks.
    """

    @cache  # Called for every file of every merge.
    def grant_ancestor_access(directory: Path) -> bool:
        return all(
            _grant_directory_access(root / ancestor) for ancestor in (*reversed(directory.parents), directory)
        )

    for path in map(Path, paths):
        if grant_ancestor_access(path.parent):
            unvisited = [root / path]
            while unvisited:
                if _grant_directory_access(current_path := unvisited.pop()) and is_recursive:
                    unvisited += current_path.iterdir()


def _grant_directory_access(path: Path) -> bool:
    """Grant owner access to `path` and return whether it is a directory.

    Raise `PermissionError` for another user's inaccessible directory.
    """
    if not _is_directory(path):
        return False
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        path.chmod(path.stat().st_mode | stat.S_IRWXU)
    return True


def delete_path(path: Path) -> None:
    """Remove `path` if it exists, including read-only directories such as Go's module cache."""
    if not _is_directory(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        make_paths_removable(path, ["."])
        shutil.rmtree(path)


def move_tree(source: Path, destination: Path, skip: Container[Path] = ()) -> None:
    """Move `source` to `destination`, merging directories and replacing anything else not in `skip`."""
    if _is_directory(source) and _is_directory(destination) and any(destination.iterdir()):
        for child in list(source.iterdir()):
            move_tree(child, destination / child.name, skip)
        with suppress(OSError):  # It still contains the skipped paths.
            source.rmdir()
    elif destination not in skip:
        delete_path(destination)
        for parent in reversed(destination.parents):
            if not parent.is_dir():
                delete_path(parent)
                parent.mkdir()
        shutil.move(source, destination)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
