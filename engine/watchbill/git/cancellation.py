"""Deadlines for git commands, so that a hung filter, lock or network call cannot block a run for ever.

Every command has a timeout. A command in a cancelled `CancelScope` has a much shorter grace period too.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

import psutil

from watchbill.errors import UnavailableError

TIMEOUT_SECONDS = 3600.0
"""The limit on one command or one wait for a lock. It allows for the first fetch of a large repository."""
GRACE_SECONDS = 5.0
"""The time that each command may still take once its scope is cancelled."""
REMOTE_GRACE_SECONDS = 60.0
"""The grace period for a killed remote turn, whose changes must still be pushed and fetched."""
_KILL_DELAY_SECONDS = 2.0
_POLL_SECONDS = 0.1


class GitDeadlineError(UnavailableError):
    """The error for a git operation that was killed at its deadline.

    An immediate retry would probably hang too.
    """


class GitCancelledError(GitDeadlineError):
    def __init__(self, operation: str) -> None:
        super().__init__(
            "GIT_FAILED", f"{operation} did not finish after the run was stopped; resume the run"
        )


class GitTimeoutError(GitDeadlineError):
    def __init__(self, operation: str) -> None:
        super().__init__(
            "GIT_FAILED",
            f"{operation} did not finish within {TIMEOUT_SECONDS:g} s; "
            "look for a git filter, merge driver or remote that hangs",
        )


class CancelScope:
    """A group of git commands that are cancelled together."""

    def __init__(self) -> None:
        self._cancellation: tuple[float, float] | None = None
        """The cancellation time and the grace period, stored as one tuple because other threads read both."""

    def set_cancellation(self, is_cancelled: bool, grace_seconds: float | None = None) -> None:
        """Cancel the scope if `is_cancelled`, otherwise clear its cancellation.

        A repeated cancellation can only shorten `grace_seconds`.
        """
        if not is_cancelled:
            self._cancellation = None
            return
        grace_seconds = grace_seconds or GRACE_SECONDS
        if self._cancellation is None or grace_seconds < self._cancellation[1]:
            self._cancellation = time.monotonic(), grace_seconds

    def is_overdue(self, start_time: float) -> bool:
        """Return whether an operation that began at `start_time` has exceeded the grace period."""
        if (cancellation := self._cancellation) is None:
            return False
        cancelled_at, grace_seconds = cancellation
        return time.monotonic() > max(start_time, cancelled_at) + grace_seconds


current_scope: ContextVar[CancelScope | None] = ContextVar("current_scope", default=None)


@dataclass(frozen=True)
class Deadline:
    """The deadline of an `operation` that starts now, in the current scope."""

    operation: str
    scope: CancelScope | None = field(default_factory=current_scope.get)
    start_time: float = field(default_factory=time.monotonic)

    def find_error(self) -> GitDeadlineError | None:
        """Return a `GitDeadlineError` if the deadline has passed, otherwise None."""
        if self.scope and self.scope.is_overdue(self.start_time):
            return GitCancelledError(self.operation)
        if time.monotonic() > self.start_time + TIMEOUT_SECONDS:
            return GitTimeoutError(self.operation)
        return None


@dataclass(eq=False)
class _RunningCommand:
    process: subprocess.Popen[bytes]
    deadline: Deadline
    error: GitDeadlineError | None = None
    sigkill_time: float = 0
    descendants: list[psutil.Process] = field(default_factory=list)

    def kill_process_if_overdue(self) -> None:
        """If the deadline has passed, send SIGTERM to the git process, and SIGKILL after
        `_KILL_DELAY_SECONDS`.

        Git removes its lock files on SIGTERM.
        """
        if self.process.returncode is not None:  # It has been reaped, so its pid may name another group.
            return
        if self.error is None and (error := self.deadline.find_error()):
            self.error, self.sigkill_time = error, time.monotonic() + _KILL_DELAY_SECONDS
            # A filter that has left git's process group would keep git's output pipes open.
            with suppress(psutil.Error):
                self.descendants = psutil.Process(self.process.pid).children(recursive=True)
        if self.error:
            signal_number = signal.SIGKILL if time.monotonic() > self.sigkill_time else signal.SIGTERM
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal_number)
            for descendant in self.descendants:
                with suppress(psutil.Error):
                    descendant.send_signal(signal_number)


class _DeadlineMonitor:
    """A monitor that checks the deadlines of all running commands in one thread, which exits when no command
    is running.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: set[_RunningCommand] = set()
        self._thread: threading.Thread | None = None

    @contextmanager
    def enforce_deadline(self, process: subprocess.Popen[bytes], operation: str) -> Iterator[None]:
        """Kill the process group of `process` and raise `GitDeadlineError` if `operation` exceeds its
        deadline.
        """
        command = _RunningCommand(process, Deadline(operation))
        try:
            with self._lock:
                self._commands.add(command)
                if not (self._thread and self._thread.is_alive()):  # No thread survives a fork.
                    self._thread = threading.Thread(
                        target=self._poll_commands, name="watchbill-git", daemon=True
                    )
                    self._thread.start()
            yield
        finally:
            with self._lock:
                self._commands.discard(command)
        if command.error:
            raise command.error

    def _poll_commands(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                if not self._commands:
                    self._thread = None
                    return
                for command in self._commands:
                    command.kill_process_if_overdue()


enforce_deadline = _DeadlineMonitor().enforce_deadline
