"""Queries on a ledger of an older format.

Only an engine migrates a ledger: one of the previous release may still be writing it, and `backup` must
still be able to copy it in that release's format. Until then, queries read a migrated temporary copy.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection

from watchbill.errors import UnavailableError
from watchbill.ledger import schema
from watchbill.ledger.database import Ledger
from watchbill.ledger.reader import Output


class MigratedView(Ledger):
    """A read-only view of `source` in the current format. It reads `source` itself once that is migrated."""

    def __init__(self, source: Ledger) -> None:
        super().__init__(source.engine, source.location)
        self._source = source
        self._lock = threading.Lock()
        self._is_migrated = False
        self._directory: TemporaryDirectory[str] | None = None
        self._copy: Ledger | None = None
        self._copied_journal_seq = 0

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        with self._select_ledger().begin_transaction() as connection:
            yield connection

    def read_output(self, run_id: str, seq: int) -> Output:
        return self._source.read_output(run_id, seq)

    def copy_to_file(self, path: Path) -> None:
        self._source.copy_to_file(path)

    def close(self) -> None:
        self._delete_copy()
        self._source.close()

    def _select_ledger(self) -> Ledger:
        """Return the source ledger if it is migrated, and otherwise a migrated copy that has the source's
        latest journal entry.
        """
        with self._lock:
            if self._is_migrated or self._source.read_format_version() == schema.FORMAT_VERSION:
                self._is_migrated = True
                self._delete_copy()
                return self._source
            with self._source.open_snapshot() as reader:
                journal_seq = reader.get_last_journal_seq()
            if self._copy is None or journal_seq != self._copied_journal_seq:
                self._delete_copy()
                self._copy, self._copied_journal_seq = self._create_copy(), journal_seq
            return self._copy

    def _create_copy(self) -> Ledger:
        try:
            self._directory = TemporaryDirectory(prefix="watchbill-ledger-")
            (path := Path(self._directory.name, "ledger.db")).touch()
            self._source.copy_to_file(path)
        except (OSError, sqlite3.Error) as error:
            raise UnavailableError(
                "LEDGER_UNAVAILABLE",
                f"{self.location} has an older format, and cannot be copied to a temporary file: {error}; "
                "run `watchbill engine restart` to migrate it",
            ) from error
        return Ledger.open_backup(path)

    def _delete_copy(self) -> None:
        """Delete the migrated temporary copy.

        A transaction that is open on the copy keeps its file descriptor, and is unaffected.
        """
        if self._copy:
            self._copy.close()
        if self._directory:
            self._directory.cleanup()
        self._copy = self._directory = None
