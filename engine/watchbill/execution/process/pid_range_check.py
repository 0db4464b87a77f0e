"""A fast proof that a short turn left no process running, without scanning every process.

Linux allocates pids sequentially, so every process of a turn lies between its shim's pid and the latest pid.
Whenever that is unreliable, the check returns False and the caller falls back to a full scan.
"""

import os
from collections.abc import Container
from contextlib import suppress

from watchbill.execution.process.turn_directory import read_small_file

_MAX_NEW_PIDS = 200
"""The maximum number of new pids to check, which is far below the number at which pids wrap around."""
_MAX_STAT_BYTES = 2**16


def read_fork_count() -> int | None:
    """Return the number of processes and threads created since boot, or None if it is unavailable."""
    with suppress(OSError, ValueError):
        return int(
            read_small_file("/proc/stat", _MAX_STAT_BYTES).partition(b"\nprocesses ")[2].partition(b"\n")[0]
        )
    return None


def is_pid_range_clear(shim_pid: int, initial_fork_count: int | None, shim_pids: Container[int]) -> bool:
    """Return whether no process of the exited shim `shim_pid` remains.

    `initial_fork_count` is the fork count before the shim started. A process cannot join an existing session,
    so a process in the session of the engine or of `shim_pids` belongs to no process tree of `shim_pid`.
    """
    if initial_fork_count is None:
        return False
    own_session, last_checked_pid = os.getsid(0), shim_pid
    with suppress(OSError, ValueError):
        # A process that exited before its check may have forked, so loop until no new pid appears.
        while (
            last_checked_pid
            < (latest_pid := int(read_small_file("/proc/sys/kernel/ns_last_pid")))
            <= shim_pid + _MAX_NEW_PIDS
        ):
            for pid in range(last_checked_pid + 1, latest_pid + 1):
                with suppress(ProcessLookupError):
                    session = os.getsid(pid)
                    if session == shim_pid or (session not in (0, own_session) and session not in shim_pids):
                        return False
            last_checked_pid = latest_pid
        return (
            latest_pid == last_checked_pid > shim_pid
            and 0 < (read_fork_count() or 0) - initial_fork_count <= _MAX_NEW_PIDS
        )
    return False
