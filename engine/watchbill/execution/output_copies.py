"""Writing dependencies' outputs for turns, with the files of large outputs reused from turn to turn.

Every item of a `forEach` receives the whole list, so a new copy for each turn would be quadratic. A large
output is therefore written to a pool, and each turn gets a hard link to a pooled file. A file is linked to
one turn at a time, and is reused only if it is unmodified, so no turn sees another's changes.
"""

import os
import shutil
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from watchbill.execution.process.turn_directory import write_file
from watchbill.home import Home
from watchbill.ledger.database import Ledger

MIN_POOLED_BYTES = 8 * 2**10
_MAX_POOLED_OUTPUTS = 256
_MAX_FILES_PER_OUTPUT = 1024
_BACKDATE_SECONDS = 10
"""The age given to a new file, so that a write changes its mtime even if timestamps are coarse."""

_Fingerprint = tuple[int, int, int, int]
"""The inode, size, mtime and mode of a file."""


@dataclass(slots=True)
class _Pool:
    """The files that hold one output."""

    version: tuple[int, int]
    files: deque[tuple[Path, _Fingerprint]] = field(default_factory=deque)

    def find_unused_file(self) -> Path | None:
        """Return an unmodified file that no turn has a link to, or None. Modified files are deleted."""
        for _ in range(len(self.files)):
            path, fingerprint = self.files.popleft()
            with suppress(FileNotFoundError):
                if _get_fingerprint(status := path.stat()) != fingerprint:
                    path.unlink()
                    continue
                self.files.append((path, fingerprint))
                if status.st_nlink == 1:
                    return path
        return None

    def delete_files(self, retained_count: int = 0) -> None:
        """Delete all but the last `retained_count` files. A turn that has a link to one keeps its data."""
        while len(self.files) > retained_count:
            self.files.popleft()[0].unlink(missing_ok=True)


class OutputCopier:
    """The writer of the files in `$WATCHBILL_OUTPUTS`, which reads `ledger` and keeps its pools in `home`."""

    def __init__(self, home: Home, ledger: Ledger) -> None:
        self._home = home
        self._ledger = ledger
        self._pools: dict[tuple[str, int], _Pool] = {}
        """The pools by run id and ticket sequence number, least recently used first."""

    def write_output(self, run_id: str, seq: int, path: str) -> None:
        """Create the file `path` with the output of the ticket with sequence number `seq` in run `run_id`."""
        pool = self._pools.pop((run_id, seq), None)
        if pool is None:
            content = self._ledger.read_output(run_id, seq).content
            if len(content) < MIN_POOLED_BYTES:
                write_file(path, content)
                return
        # The version is read first, so a file is never older than the version that it is stored under.
        version = self._read_version(run_id, seq)
        if pool and pool.version != version:
            pool.delete_files()
            pool = None
        pool = self._pools[run_id, seq] = pool or _Pool(version)
        if len(self._pools) > _MAX_POOLED_OUTPUTS:
            self._pools.pop(next(iter(self._pools))).delete_files()
        Path(path).unlink(missing_ok=True)
        pooled_path = pool.find_unused_file() or self._add_file(pool, run_id, seq)
        try:
            os.link(pooled_path, path)
        except OSError:  # The file system has no hard links.
            shutil.copyfile(pooled_path, path)

    def delete_pools(self, run_id: str) -> None:
        """Delete the pooled files of the run `run_id`, including any that an earlier engine wrote."""
        self._pools = {key: pool for key, pool in self._pools.items() if key[0] != run_id}
        shutil.rmtree(self._get_pool_directory(run_id), ignore_errors=True)

    def _read_version(self, run_id: str, seq: int) -> tuple[int, int]:
        """Return a value that changes whenever the output of ticket `seq` of run `run_id` may have."""
        with self._ledger.open_snapshot() as records:
            (ticket,) = records.list_tickets(run_id, seq)
        return ticket.turn_count, ticket.revision

    def _add_file(self, pool: _Pool, run_id: str, seq: int) -> Path:
        """Add a file with the output of ticket `seq` of run `run_id` to `pool`, and return its path."""
        (directory := self._get_pool_directory(run_id)).mkdir(exist_ok=True)
        path = directory / f"{seq}-{uuid.uuid4().hex}"
        path.write_bytes(self._ledger.read_output(run_id, seq).content)
        os.utime(path, (time.time() - _BACKDATE_SECONDS,) * 2)
        pool.files.append((path, _get_fingerprint(path.stat())))
        pool.delete_files(_MAX_FILES_PER_OUTPUT)
        return path

    def _get_pool_directory(self, run_id: str) -> Path:
        return self._home.runs_directory / run_id / "pooled-outputs"


def _get_fingerprint(status: os.stat_result) -> _Fingerprint:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode
