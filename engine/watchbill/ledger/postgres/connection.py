"""PostgreSQL connections. The URL never leaves this module, so no error message can contain its password."""

import re
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine

from watchbill.errors import RequestError, UnavailableError

PostgresConnection = psycopg.Connection[tuple[Any, ...]]

# With default settings, TCP takes many minutes to detect that the server's machine is down.
_DEFAULT_OPTIONS = {
    "application_name": "watchbill",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "tcp_user_timeout": 10_000,
}
_ESCAPE_SEQUENCE = re.compile("\x01([\x01\x02])")


class PostgresConnector:
    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = {**_DEFAULT_OPTIONS, **_parse_url(url), "client_encoding": "UTF8"}
        host, port, database_name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"PostgreSQL at {host}{f':{port}' if port else ''}/{database_name}"

    def open_connection(self) -> PostgresConnection:
        """Open an autocommit connection. Raise `UnavailableError` unless the database's encoding is UTF8."""
        connection = psycopg.connect(**self._options, autocommit=True)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            remediation = "create a database with `createdb --encoding=UTF8 --template=template0`"
            raise UnavailableError(
                "BAD_DATABASE", f"{self.location} has the encoding {encoding}, expected UTF8; {remediation}"
            )
        return connection

    def create_pool(self) -> Engine:
        """Create the pool for queries and migrations.

        With REPEATABLE READ, each transaction reads one snapshot.
        """
        return create_engine(
            "postgresql+psycopg://",
            creator=self._open_query_connection,
            isolation_level="REPEATABLE READ",
            pool_pre_ping=True,
            max_overflow=15,
        )

    def _open_query_connection(self) -> PostgresConnection:
        connection = self.open_connection()
        connection.autocommit = False
        connection.adapters.register_dumper(str, _EscapingDumper)
        connection.adapters.register_loader("text", _UnescapingLoader)
        return connection


def escape_text(text: str) -> str:
    """Escape NUL in `text`, since PostgreSQL cannot store it.

    The encoding is injective and preserves order.
    """
    return text.replace("\x01", "\x01\x02").replace("\x00", "\x01\x01").encode(errors="replace").decode()


class _EscapingDumper(Dumper):
    def dump(self, text: str) -> bytes:
        return escape_text(text).encode()


class _UnescapingLoader(Loader):
    def load(self, data: Buffer) -> str:
        return _ESCAPE_SEQUENCE.sub(lambda match: chr(ord(match[1]) - 1), str(data, "utf-8"))


def _parse_url(url: str) -> dict[str, Any]:
    """Return the connection options in `url`, or raise a `RequestError` that does not quote it.

    libpq's own errors quote the URL, and it parses a password with an unescaped @ or / as a host or database
    name.
    """
    try:
        options = conninfo_to_dict(url) if url.startswith(("postgresql://", "postgres://")) else None
    except (psycopg.Error, UnicodeError):
        options = None
    if options is None or any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
        raise RequestError(
            "BAD_DATABASE_URL",
            "WATCHBILL_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:PORT/NAME; "
            "percent-encode any punctuation in the password",
        )
    return options
