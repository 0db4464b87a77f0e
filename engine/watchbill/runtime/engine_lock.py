"""The lock that allows one engine per home, and the address at which clients find that engine."""

import errno
import fcntl
import json
import os
import secrets
import signal
import socket
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Literal, Self

from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.environment_store import write_secret
from watchbill.home import Home

EngineMode = Literal["embedded", "standing", "on-demand"]
"""`embedded` runs in another program and is never stopped by Watchbill; `standing` runs until it is stopped;
`on-demand` exits when idle.
"""
EXIT_IF_IDLE_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True, slots=True)
class EngineAddress:
    pid: int
    port: int
    """The listening port, or 0 for a standby engine, which does not listen."""
    token: str
    version: str
    mode: EngineMode

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


class EngineLock:
    """The file lock on a home. The kernel releases it when its owner exits, so it is never stale."""

    def __init__(self, home: Home, descriptor: int) -> None:
        self._home = home
        self._descriptor = descriptor
        self._address_lock = ExitStack()
        self._pinned_files = {str(home.lock_path): os.fstat(descriptor)}
        """The status of each file, by path. Every commit verifies them, and a `Path` is slower to use."""

    @classmethod
    def try_acquire(cls, home: Home) -> Self | None:
        home.create_directories()
        descriptor = os.open(home.lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return cls(home, descriptor)

    def publish_address(self, address: EngineAddress) -> None:
        """Write `address` to the home's address file and lock the file.

        The address is valid only while the file is locked, since ports and process IDs are reused.
        """
        write_secret(self._home.address_path, json.dumps(asdict(address)), durable=False)
        file = self._address_lock.enter_context(self._home.address_path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_EX)
        self._pinned_files[str(self._home.address_path)] = os.fstat(file.fileno())

    def pin_file(self, path: Path) -> None:
        """Add `path` to the files that `is_current` verifies.

        The caller must keep the file open, so that its inode is not reused.
        """
        self._pinned_files[str(path)] = path.stat()

    def is_current(self) -> bool:
        """Return False once the lock file, the address or a pinned file is deleted, moved or replaced."""
        return all(map(self._is_unchanged, self._pinned_files))

    def release(self) -> None:
        if self._is_unchanged(str(self._home.lock_path)):  # Otherwise the address may be another engine's.
            self._home.address_path.unlink(missing_ok=True)
        self._address_lock.close()
        os.close(self._descriptor)

    def _is_unchanged(self, path: str) -> bool:
        try:
            return os.path.samestat(os.stat(path), self._pinned_files[path])
        except OSError as error:  # Any other error, such as EIO, is no proof that the file is gone.
            return error.errno not in (errno.ENOENT, errno.ENOTDIR)


class HomeDeletedError(UnavailableError):
    def __init__(self, home: Home) -> None:
        super().__init__(
            "HOME_DELETED",
            f"{home.path} or one of the engine's files in it was deleted or replaced; start a new engine",
        )


def get_home_name(home: Home) -> str:
    """Return the name that identifies `home` in a shared ledger, creating the name if necessary.

    The caller must hold the home's lock.
    """
    path = home.path / "name"
    if not path.exists():
        write_secret(path, f"{socket.gethostname()}-{secrets.token_hex(4)}")
    return path.read_text()


def save_database_url(home: Home) -> None:
    """Store the database URL in `home`, so that a process without WATCHBILL_DATABASE_URL does not create a
    second ledger.
    """
    if home.database_url:
        if home.ledger_path.exists():
            remediation = "point WATCHBILL_HOME at a new directory, or unset WATCHBILL_DATABASE_URL"
            raise RequestError("HOME_HAS_LEDGER", f"{home.path} already has a SQLite ledger; {remediation}")
        write_secret(home.database_url_path, home.database_url)


def is_home_locked(home: Home) -> bool:
    with suppress(FileNotFoundError), home.lock_path.open("rb") as file:
        return _is_locked(file)
    return False


def find_engine(home: Home) -> EngineAddress | None:
    """Return the address of the engine of `home`, or None if none is running or it is not listening yet."""
    with suppress(FileNotFoundError), home.address_path.open("rb") as file:
        if _is_locked(file):
            return EngineAddress(**json.load(file))
    return None


def _is_locked(file: IO[bytes]) -> bool:
    try:
        # A shared lock, so that concurrent probes never conflict.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
