"""Detection of a full disk under a home, from the engine or from another process."""

import errno
import fcntl
import os
import tempfile
from contextlib import suppress

from watchbill.execution.process.disk_space import is_disk_full
from watchbill.home import Home

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_SQLITE_FULL_MESSAGE = "database or disk is full"


class CommitBlockedFlag:
    """A flag that is set while a commit exceeds the free space.

    It is a lock on `home.runs`, which needs no space.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._descriptor: int | None = None

    def record_error(self, error: Exception) -> None:
        if getattr(error, "errno", None) not in _NO_SPACE_ERRNOS and _SQLITE_FULL_MESSAGE not in str(error):
            return
        # If a reader holds the lock, the commit's next attempt acquires it.
        with suppress(OSError):
            if self._descriptor is None:
                self._descriptor = os.open(self._home.runs_directory, os.O_RDONLY)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def clear(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_home_full(home: Home) -> bool:
    return is_disk_full(home.path) or _is_commit_blocked(home) or _is_write_rejected(home)


def _is_commit_blocked(home: Home) -> bool:
    with suppress(OSError):
        descriptor = os.open(home.runs_directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
    return False


def _is_write_rejected(home: Home) -> bool:
    """Return whether a test write in `home` fails for lack of space.

    Free space does not reflect an exhausted quota.
    """
    try:
        with tempfile.TemporaryFile(dir=home.path, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return error.errno in _NO_SPACE_ERRNOS
    return False
