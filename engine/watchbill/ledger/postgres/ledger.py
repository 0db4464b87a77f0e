"""The PostgreSQL implementation of `Ledger`, which several engines share."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, MetaData, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from watchbill.errors import UnavailableError
from watchbill.ledger import schema
from watchbill.ledger.database import Ledger
from watchbill.ledger.errors import DatabaseUnreachableError
from watchbill.ledger.postgres.connection import PostgresConnector
from watchbill.ledger.postgres.leader_election import (
    HEARTBEAT_INTERVAL_SECONDS,
    SELECT_LOCK_OWNER,
    LeaderElection,
)
from watchbill.ledger.postgres.store import PostgresStore
from watchbill.ledger.reader import LedgerReader, Output
from watchbill.ledger.restore import record_restore
from watchbill.ledger.store import Store

log = logging.getLogger("watchbill")
_OUTPUT_TIMEOUT_SECONDS = 60.0
_COPY_BATCH_ROWS = 16
# This row stores its own table OID and transaction id. Replication and pg_upgrade preserve both, and a dump
# does not.
_WRITE_ORIGIN_ROW = """
    INSERT INTO shared (kind, key, body)
    SELECT 'Origin', '', convert_to(concat('shared'::regclass::oid, ' ', txid_current() % 4294967296), 'UTF8')
    ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body
"""
_IS_ORIGINAL_ROW = """
    SELECT body = convert_to(concat(tableoid, ' ', xmin), 'UTF8') FROM shared WHERE kind = 'Origin'
"""


class PostgresLedger(Ledger):
    """A ledger that any process can read. Writing requires `acquire_leadership` first."""

    def __init__(self, url: str) -> None:
        self._connector = PostgresConnector(url)
        self._election: LeaderElection | None = None
        super().__init__(self._connector.create_pool(), self._connector.location)

    def resolve_for_reading(self) -> Ledger:
        """Return this ledger if its schema exists.

        Otherwise close it and return an empty in-memory placeholder.
        """
        if self.read_format_version():
            return self
        self.close()
        return Ledger.create_placeholder(self.location)

    async def acquire_leadership(self, home_name: str, on_standby: Callable[[], None] = lambda: None) -> None:
        """Wait until this engine's term begins as the leader for the home `home_name`, calling `on_standby`
        once if the first attempt fails to acquire the lock.

        Raise `DatabaseUnreachableError` only on the first attempt; a standby retries through any outage.
        """
        self.read_format_version()
        self._election, is_standby = LeaderElection(self._connector, home_name), False
        while True:
            try:
                if await asyncio.to_thread(self._election.try_acquire_leadership, self._run_migrations):
                    break
            except DatabaseUnreachableError:
                if not is_standby:
                    raise
                self._election.close()
                self._election = LeaderElection(self._connector, home_name)
            if not is_standby:
                is_standby = True
                on_standby()
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
        self.home_name, self.turn_key = home_name, self._election.turn_key
        await asyncio.to_thread(self._detect_restore, self._election)
        log.info("Leading %s in term %d", self.location, self._election.term)

    def _detect_restore(self, election: LeaderElection) -> None:
        """Call `record_restore` if the rows were loaded from a dump since the previous leader's term,
        checking through the connection of `election`.
        """
        with election.use_connection() as connection:
            rows = connection.execute(_IS_ORIGINAL_ROW).fetchall()
        if rows == [(True,)]:
            return
        if rows:
            record_restore(self)
        with election.use_connection() as connection:
            connection.execute(_WRITE_ORIGIN_ROW)

    def publish_address(self, address: bytes) -> None:
        assert self._election
        self._election.publish_address(address)

    def get_leader_address(self) -> bytes | None:
        """Return the address that the leader published, or None if there is no responsive leader."""
        query = (
            f"SELECT address FROM leader WHERE EXISTS (SELECT FROM ({SELECT_LOCK_OWNER}) h WHERE silent "
            f"IS NOT TRUE)"
        )
        with self.begin_transaction() as connection:
            address: bytes | None = connection.scalar(text(query))
        return address

    @property
    def has_lost_leadership(self) -> bool:
        return bool(self._election and self._election.has_lost_leadership)

    async def wait_for_leadership(self) -> None:
        assert self._election
        while True:
            with suppress(UnavailableError):
                return self._election.require_leadership()
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)

    def open_store(self) -> Store:
        assert self._election
        return PostgresStore(self._election, self._connector.location)

    def close(self) -> None:
        if self._election:
            self._election.close()
        super().close()

    @contextmanager
    def open_snapshot(self) -> Iterator[LedgerReader]:
        """Yield a reader of one snapshot.

        A leader must hold the advisory lock, since otherwise its last commit may still be in flight.
        """
        if self._election:
            self._election.require_leadership()
        with super().open_snapshot() as reader:
            yield reader

    def read_output(self, run_id: str, seq: int) -> Output:
        """Return the output of the ticket with sequence number `seq` in the run `run_id`, retrying through a
        database restart.

        The caller may be a partly completed function, which an error would cause to be retried.
        """
        deadline = time.monotonic() + _OUTPUT_TIMEOUT_SECONDS
        while True:
            try:
                with self.begin_transaction() as connection:
                    return LedgerReader(connection).get_outputs(run_id, seq).get(seq, Output(False, b""))
            except DatabaseUnreachableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except (DBAPIError, PoolTimeout) as error:
            raise DatabaseUnreachableError(self.location, getattr(error, "orig", error)) from error

    def copy_to_file(self, path: Path) -> None:
        """Copy the ledger to a SQLite file at `path`, omitting the `leader` row, which holds secrets and is
        valid only in the source database.
        """
        with (
            closing(Ledger.open_backup(path, self.read_format_version() or schema.FORMAT_VERSION)) as copy,
            self.begin_transaction() as source,
            copy.begin_transaction() as target,
        ):
            # Reflected, because `schema` does not describe a ledger that is not yet migrated.
            metadata = MetaData()
            metadata.reflect(target, only=lambda name, _: name not in ("alembic_version", "leader"))
            for table in metadata.tables.values():
                result = source.execute(select(table), execution_options={"yield_per": _COPY_BATCH_ROWS})
                for rows in result.mappings().partitions():
                    target.execute(table.insert(), [dict(row) for row in rows])
