"""Selection of a home's ledger implementation. The PostgreSQL driver is imported only if the home uses it."""

import sqlite3
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from watchbill.errors import UnavailableError
from watchbill.home import Home
from watchbill.ledger import schema
from watchbill.ledger.database import Ledger

if TYPE_CHECKING:
    from watchbill.ledger.postgres.ledger import PostgresLedger


def open_ledger_for_reading(home: Home) -> Ledger:
    """Open the ledger of `home` for queries in the current format, without modifying it."""
    ledger = (
        open_postgres_ledger(home.database_url).resolve_for_reading()
        if home.database_url
        else Ledger.open_for_reading(home.ledger_path)
    )
    if ledger.read_format_version() in (None, schema.FORMAT_VERSION):
        return ledger
    from watchbill.ledger.migrated_view import MigratedView

    return MigratedView(ledger)


def open_ledger_for_writing(home: Home) -> Ledger:
    """Open the SQLite ledger of `home`, recording a restore if its files are a copy.

    The caller must hold the home's lock.
    """
    from watchbill.ledger import file_origin, restore

    with ExitStack() as on_error:
        ledger = on_error.enter_context(closing(Ledger.open_for_writing(home.ledger_path)))
        if is_copied := file_origin.is_copied(ledger, home.ledger_path):
            restore.record_restore(ledger)
        try:
            file_origin.renew_origin(ledger, home.ledger_path)
        except (OSError, sqlite3.OperationalError):
            # Otherwise the previous marker is still valid, so a full disk is tolerated.
            if is_copied:
                raise
        on_error.pop_all()
    return ledger


def mark_ledger_closed(ledger: Ledger, home: Home) -> None:
    """Renew the origin marker of the ledger file in `home`, so that any copy taken while `ledger` was open is
    detected when the copy is restored.
    """
    from watchbill.ledger import file_origin

    with suppress(OSError, sqlite3.OperationalError):  # The previous marker is still valid.
        # Otherwise the path now belongs to another home.
        if not file_origin.is_copied(ledger, home.ledger_path):
            file_origin.renew_origin(ledger, home.ledger_path)


def open_postgres_ledger(url: str) -> "PostgresLedger":
    if not find_spec("psycopg"):
        raise UnavailableError(
            "EXTRA_MISSING", "a ledger in PostgreSQL needs a driver; install watchbill[cluster]"
        )
    from watchbill.ledger.postgres.ledger import PostgresLedger

    return PostgresLedger(url)
