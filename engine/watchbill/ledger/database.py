"""Opening the ledger: durability settings, the format check, and migrations."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from sqlalchemy import (
    Connection,
    Engine,
    QueuePool,
    StaticPool,
    bindparam,
    create_engine,
    event,
    inspect,
    select,
)
from sqlalchemy.exc import DBAPIError

from watchbill.errors import UnavailableError
from watchbill.ledger import schema
from watchbill.ledger.reader import LedgerReader, Output
from watchbill.ledger.store import SqliteStore, Store


class Ledger:
    """A ledger in a SQLite file. The home's lock restricts writing to one engine."""

    home_name: str | None = None
    """In a shared ledger, the name of this engine's home."""
    turn_key: bytes | None = None
    """In a shared ledger, the key with which every engine signs turn tokens."""

    def __init__(self, engine: Engine, location: Path | str) -> None:
        self.engine = engine
        self.location = location

    @staticmethod
    def open_for_reading(path: Path) -> "Ledger":
        """Open `path` read-only. If it holds no ledger yet, return an empty in-memory placeholder."""
        if path.exists():
            ledger = Ledger(_create_sqlite_engine(path, "ro"), path)
            if ledger.read_format_version():
                return ledger
            ledger.close()
        return Ledger.create_placeholder(path)

    @classmethod
    def create_placeholder(cls, location: Path | str) -> Self:
        engine = create_engine("sqlite://", poolclass=StaticPool)
        schema.metadata.create_all(engine)
        return cls(engine, location)

    @classmethod
    def open_for_writing(cls, path: Path) -> Self:
        """Open or create the ledger at `path`, and migrate it. The caller holds the home's lock."""
        if path.exists():
            # Opening read-only rejects a newer format before anything modifies the file.
            with closing(cls.open_for_reading(path)) as existing:
                is_backup = existing._is_backup()
            if is_backup:
                cls._record_restore(path)
        else:
            path.touch(mode=0o600)
        ledger = cls(_create_sqlite_engine(path, "rw"), path)
        ledger._run_migrations()
        return ledger

    @staticmethod
    def open_backup(path: Path, format_version: str = schema.FORMAT_VERSION) -> "Ledger":
        """Open `path` for writing with a rollback journal, and migrate it to `format_version`."""
        ledger = Ledger(_create_sqlite_engine(path, "rw", uses_wal=False), path)
        with ExitStack() as on_error:
            on_error.callback(ledger.close)
            ledger._run_migrations(format_version)
            on_error.pop_all()
        return ledger

    @property
    def is_placeholder(self) -> bool:
        """Whether this ledger is an in-memory substitute for a ledger file that did not exist when it was
        opened.
        """
        return isinstance(self.engine.pool, StaticPool)

    @property
    def has_lost_leadership(self) -> bool:
        """Whether another engine has become the leader."""
        return False

    async def wait_for_leadership(self) -> None:
        """Wait until this engine is the leader. Never return after the engine has lost leadership.

        Must be called immediately before launching or killing a process.
        """

    def open_store(self) -> Store:
        return SqliteStore(self.engine)

    def copy_to_file(self, path: Path) -> None:
        """Copy this ledger into the empty file at `path`, as a SQLite ledger."""
        with closing(self.engine.raw_connection()) as source, closing(sqlite3.connect(path)) as copy:
            cast(sqlite3.Connection, source.driver_connection).backup(copy)
            # Makes the copy a single file, which `_is_backup` recognizes.
            copy.execute("PRAGMA journal_mode=DELETE")

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def open_snapshot(self) -> Iterator[LedgerReader]:
        """Yield a reader whose queries all see the same commit."""
        with self.begin_transaction() as connection:
            yield LedgerReader(connection)

    def read_output(self, run_id: str, seq: int) -> Output:
        """Return the output of the ticket with sequence number `seq` in the run `run_id`, or an empty output
        if the ticket has none.

        Every task transition calls this method, so it uses a raw connection instead of a snapshot.
        """
        connection = self.engine.raw_connection()
        try:
            cursor = connection.cursor()
            cursor.execute(self._output_query, (run_id, seq))
            row = cursor.fetchone()
            cursor.close()
        finally:
            connection.close()
        return Output(bool(row[0]), row[1]) if row else Output(False, b"")

    @cached_property
    def _output_query(self) -> str:
        columns = schema.outputs.c
        query = select(columns.is_json, columns.content).where(
            columns.run == bindparam("run"), columns.ticket == bindparam("ticket")
        )
        return str(query.compile(self.engine))

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            remediation = "check that the disk has free space and that the file is a Watchbill ledger"
            raise UnavailableError(
                "LEDGER_UNAVAILABLE", f"cannot use {self.location}: {error.orig}; {remediation}"
            ) from error

    def _is_backup(self) -> bool:
        """Return whether the file is a backup, which has a rollback journal instead of a write-ahead log."""
        with self.begin_transaction() as connection:
            journal_mode = connection.exec_driver_sql("PRAGMA journal_mode").scalar()
        return not self.is_placeholder and journal_mode != "wal"

    @classmethod
    def _record_restore(cls, path: Path) -> None:
        """Record that `path` was restored, keeping its rollback journal so that it is still a backup after a
        crash.
        """
        from watchbill.ledger.restore import record_restore

        with closing(cls.open_backup(path)) as ledger:
            record_restore(ledger)

    def read_format_version(self) -> str | None:
        with self.begin_transaction() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return None
            version = str(connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar())
        if version not in {f"{number:04}" for number in range(1, int(schema.FORMAT_VERSION) + 1)}:
            self.close()
            raise UnavailableError(
                "LEDGER_TOO_NEW",
                f"{self.location} has format {version}, from a newer Watchbill (the installed "
                f"version reads up to "
                f"{schema.FORMAT_VERSION}); upgrade Watchbill, or point WATCHBILL_HOME at another directory",
            )
        return version

    def _run_migrations(self, format_version: str = schema.FORMAT_VERSION) -> None:
        """Migrate to `format_version` in one transaction, so that a crash leaves the previous format."""
        if self.read_format_version() == format_version:
            return
        from alembic import command, config  # Slow to import, and needed once per format.

        with self.begin_transaction() as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", "watchbill.ledger:migrations")
            command.upgrade(settings, format_version)


def _create_sqlite_engine(path: Path, mode: str, *, uses_wal: bool = True) -> Engine:
    def open_connection() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}", uri=True, isolation_level=None, check_same_thread=False
        )
        if mode == "rw":
            # Applies to a new file. A small commit rewrites and syncs one whole page of each table.
            connection.execute("PRAGMA page_size=2048")
            if uses_wal:
                connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=FULL")
            connection.execute("PRAGMA fullfsync=ON")  # On macOS a plain fsync does not survive power loss.
            # A commit must not need free space in /tmp.
            connection.execute("PRAGMA temp_store=MEMORY")
            # A short WAL is reused sooner, and syncing a file that does not grow is cheaper.
            connection.execute("PRAGMA wal_autocheckpoint=512")
        return connection

    engine = create_engine("sqlite://", creator=open_connection, poolclass=QueuePool, max_overflow=-1)
    # The driver would begin a transaction only for writes, leaving reads and DDL outside one.
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine
