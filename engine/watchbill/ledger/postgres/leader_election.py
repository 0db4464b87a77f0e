"""Leader election: the leader's connection holds an advisory lock, and its term is the latest.

PostgreSQL releases the lock when that connection ends. A suspended leader, or one whose machine is down, does
not close it, so a standby terminates it after `LEADER_TIMEOUT_SECONDS` of inactivity.

Every write uses the connection that holds the lock. The lock owner therefore knows that no earlier commit is
in flight, and that what it reads is final.

A free lock is reserved for `TAKEOVER_DELAY_SECONDS` for the previous leader's home, which alone can adopt its
turns. This also provides a lease: an engine that got a reply within `_LEASE_SECONDS` has no successor yet.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psycopg

from watchbill.ledger.errors import DatabaseUnreachableError, LeadershipLostError
from watchbill.ledger.postgres.connection import PostgresConnection, PostgresConnector

LEADER_TIMEOUT_SECONDS = 4.0
TAKEOVER_DELAY_SECONDS = 3.0
HEARTBEAT_INTERVAL_SECONDS = 0.25
_LEASE_SECONDS = 1.0

_LOCK_CLASS_ID, _LOCK_OBJECT_ID = (
    0x57415443,
    0x4842494C,
)  # "WATC", "HBIL". Advisory locks belong to one database.
_TRY_LOCK = f"SELECT pg_try_advisory_lock({_LOCK_CLASS_ID}, {_LOCK_OBJECT_ID})"
SELECT_LOCK_OWNER = f"""
    SELECT pid, wait_event_type = 'Client'
        AND state_change < now() - interval '{LEADER_TIMEOUT_SECONDS} s' AS silent
    FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted
        AND (classid, objid, objsubid) = ({_LOCK_CLASS_ID}, {_LOCK_OBJECT_ID}, 2)
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_TERMINATE_UNRESPONSIVE_OWNER = (
    f"SELECT CASE WHEN silent THEN pg_terminate_backend(pid) END FROM ({SELECT_LOCK_OWNER}) AS holder"
)
# A commit's query plan does not depend on its rows, and planning costs more than executing.
_CONFIGURE_WRITER = """
    SET plan_cache_mode = force_generic_plan;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_BEGIN_TERM = """
    INSERT INTO leader (id, term, home, turn_key) VALUES (1, 1, %(home)s, %(key)s)
    ON CONFLICT (id) DO UPDATE SET term = leader.term + 1, home = excluded.home, address = NULL
    RETURNING term, turn_key
"""


class LeaderElection:
    """One engine's candidacy, followed by at most one term as leader."""

    def __init__(self, connector: PostgresConnector, home_name: str) -> None:
        self._connector = connector
        self._home_name = home_name
        self._mutex = threading.RLock()
        self._candidate_connection: PostgresConnection | None = None
        self._lock_connection: PostgresConnection | None = None
        self._vacancy: tuple[int, float] | None = None
        """The latest term when the lock was first seen free, and the monotonic time of that observation."""
        self._lease_started_at = (0.0, 0.0)
        self._closed = threading.Event()
        self.term = 0
        self.turn_key = b""
        self.has_lost_leadership = False

    def try_acquire_leadership(self, migrate: Callable[[], None]) -> bool:
        """Try once to take the lock, call `migrate` and begin a term. Return whether the term has begun.

        The caller retries every `HEARTBEAT_INTERVAL_SECONDS`.
        """
        with self._mutex:
            if self._closed.is_set() or not self._try_acquire_lock(self._can_begin_term):
                return False
        # Heartbeats run in a thread, so that a long batch or migration does not time the leader out.
        threading.Thread(target=self._run_heartbeat_loop, name="watchbill-leadership", daemon=True).start()
        migrate()
        with self.use_connection() as connection:
            arguments = {"home": self._home_name, "key": secrets.token_bytes(32)}
            ((self.term, self.turn_key),) = connection.execute(_BEGIN_TERM, arguments)
        return True

    def publish_address(self, address: bytes) -> None:
        with self.use_connection() as connection:
            connection.execute("UPDATE leader SET address = %s WHERE term = %s", (address, self.term))

    def require_leadership(self) -> None:
        """Raise `LeadershipLostError` or `DatabaseUnreachableError` unless this engine is the leader.

        The lease is checked against both clocks: the monotonic one stops during suspend, and the wall clock
        can be set.
        """
        monotonic_time, wall_time = self._lease_started_at
        if not (
            self._lock_connection
            and max(time.monotonic() - monotonic_time, time.time() - wall_time) < _LEASE_SECONDS
        ):
            with self.use_connection() as connection:
                connection.execute("SELECT 1")

    @contextmanager
    def use_connection(self) -> Iterator[PostgresConnection]:
        """Yield the connection that holds the lock.

        The caller must execute a statement, since success renews the lease.
        """
        with self._mutex:
            if self.has_lost_leadership:
                raise LeadershipLostError
            if (connection := self._lock_connection) is None:
                raise DatabaseUnreachableError(self._connector.location, "the connection was lost")
            requested_at = time.monotonic(), time.time()
            try:
                yield connection
            except psycopg.Error as error:
                raise DatabaseUnreachableError(self._connector.location, error) from error
            except LeadershipLostError:
                self.has_lost_leadership = True
                connection.close()
                raise
            finally:
                if connection.closed:
                    self._lock_connection = None
            self._lease_started_at = requested_at

    def close(self) -> None:
        self._closed.set()
        with self._mutex:
            for connection in filter(None, (self._candidate_connection, self._lock_connection)):
                connection.close()
            self._candidate_connection = self._lock_connection = None

    def _run_heartbeat_loop(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL_SECONDS) and not self.has_lost_leadership:
            with suppress(DatabaseUnreachableError, LeadershipLostError):
                if self._lock_connection:
                    self.require_leadership()
                else:
                    self._try_acquire_lock(self._can_resume_term)

    def _try_acquire_lock(self, can_acquire: Callable[[int, str | None, bool], bool]) -> bool:
        """Acquire the advisory lock if `can_acquire(term, home_name, is_free)` is true for the latest term.

        Return whether the lock was acquired.
        """
        connection = self._candidate_connection
        try:
            connection = self._candidate_connection = connection or self._connector.open_connection()
            is_free, latest_term = (
                not connection.execute(_TERMINATE_UNRESPONSIVE_OWNER).fetchall(),
                _fetch_latest_term(connection),
            )
            if not (can_acquire(*latest_term, is_free) and connection.execute(_TRY_LOCK).fetchall()[0][0]):
                return False
            connection.execute(_CONFIGURE_WRITER)
            # Another term may have begun and ended before the lock was acquired.
            is_same_term = _fetch_latest_term(connection) == latest_term
        except psycopg.Error as error:
            if connection:
                connection.close()
            self._candidate_connection = self._vacancy = None
            raise DatabaseUnreachableError(self._connector.location, error) from error
        with self._mutex:
            self._candidate_connection = None
            if is_same_term and not self._closed.is_set():
                self._lock_connection = connection
            else:
                connection.close()
            return self._lock_connection is not None

    def _can_begin_term(self, term: int, home_name: str | None, is_free: bool) -> bool:
        if not is_free:
            self._vacancy = None
            return False
        if self._vacancy is None or self._vacancy[0] != term:
            self._vacancy = term, time.monotonic()
        return (
            home_name in (None, self._home_name)
            or time.monotonic() - self._vacancy[1] >= TAKEOVER_DELAY_SECONDS
        )

    def _can_resume_term(self, term: int, _home_name: str | None, is_free: bool) -> bool:
        self.has_lost_leadership = term != self.term
        return is_free and not self.has_lost_leadership


def _fetch_latest_term(connection: PostgresConnection) -> tuple[int, str | None]:
    if connection.execute("SELECT to_regclass('leader')").fetchall()[0][0]:
        for term, home_name in connection.execute("SELECT term, home FROM leader"):
            return term, home_name
    return 0, None
