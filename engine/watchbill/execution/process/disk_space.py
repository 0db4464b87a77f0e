"""Full disk detection, and block preallocation so that appends to a turn's output succeed on a full disk."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

HEADROOM_BYTES = 4 * 2**20
"""The minimum number of bytes that are kept allocated past the end of an output file."""
MIN_FREE_BYTES_FOR_PREALLOCATION = 2**30
"""The minimum free space for preallocation.

With less, the disk could fill before a new turn's headroom is allocated.
"""
_MIN_FREE_BYTES = 2**18
"""The free space below which a disk counts as full.

File systems reject writes before the free count reaches zero.
"""
_FALLOC_FL_KEEP_SIZE = 1
_STAT_BLOCK_BYTES = 512

_supported_by_device: dict[int, bool] = {}


def is_disk_full(path: Path) -> bool:
    """Return whether this user is out of blocks or inodes at `path`. False if `path` does not exist."""
    try:
        usage = os.statvfs(path)
    except OSError:
        return False
    # A total of 0 means that the file system has no fixed limit.
    is_out_of_blocks = usage.f_blocks > 0 and _count_free_bytes(usage) < _MIN_FREE_BYTES
    return is_out_of_blocks or (usage.f_files > 0 and usage.f_favail == 0)


def can_preallocate(directory: Path) -> bool:
    """Return whether the file system of `directory` supports `preallocate_headroom` and has enough free space
    for the preallocation.
    """
    try:
        if _count_free_bytes(os.statvfs(directory)) < MIN_FREE_BYTES_FOR_PREALLOCATION:
            return False
        if (device := directory.stat().st_dev) not in _supported_by_device:
            with tempfile.TemporaryFile(dir=directory) as file:
                is_allocated = _allocate_blocks(file.fileno(), 0, 2**16)
                # ZFS reports success and allocates nothing.
                _supported_by_device[device] = (
                    is_allocated and _count_spare_bytes(os.fstat(file.fileno())) >= 2**16
                )
    except OSError:
        return False
    return _supported_by_device[device]


def preallocate_headroom(path: Path) -> None:
    """Allocate blocks past the end of `path`, if possible, without changing its size."""
    with suppress(OSError):
        if _count_spare_bytes(status := path.stat()) < HEADROOM_BYTES and can_preallocate(path.parent):
            descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                _allocate_blocks(descriptor, status.st_size, HEADROOM_BYTES + HEADROOM_BYTES // 4)
                if os.fstat(descriptor).st_size == status.st_size:  # The idle timeout reads this timestamp.
                    os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
            finally:
                os.close(descriptor)


def release_headroom(path: Path) -> None:
    """Free the blocks past the end of `path`, and keep its modification time."""
    with suppress(OSError):
        if _count_spare_bytes(status := path.lstat()) > _MIN_FREE_BYTES:
            os.truncate(path, status.st_size)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _count_free_bytes(usage: os.statvfs_result) -> int:
    return (usage.f_bfree if os.geteuid() == 0 else usage.f_bavail) * usage.f_frsize


def _count_spare_bytes(status: os.stat_result) -> int:
    return status.st_blocks * _STAT_BLOCK_BYTES - status.st_size


def _allocate_blocks(descriptor: int, offset: int, length: int) -> bool:
    fallocate = _load_fallocate()
    return fallocate is not None and fallocate(descriptor, _FALLOC_FL_KEEP_SIZE, offset, length) == 0


@cache
def _load_fallocate() -> Callable[[int, int, int, int], int] | None:
    """Return libc's `fallocate`, or None except on Linux.

    `os.posix_fallocate` would extend the file, so appends would be written after the new blocks.
    """
    function = None
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        if function := getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None):
            function.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return function
