"""A real PostgreSQL server on loopback, and engines with separate homes that share a database on it."""

import asyncio
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tests.support.cli_runner import CliRunner, wait_until
from tests.support.suite import get_shared_directory
from watchbill.execution.process.processes import ProcessScanner
from watchbill.home import DATABASE_URL_VARIABLE, Home
from watchbill.ledger import factory
from watchbill.runtime.engine_lock import find_engine

PASSWORD = "hunter2-of-the-ledger"


def find_bin_directory():
    """Return the directory of the PostgreSQL server binaries, or None.

    Debian does not put them on the PATH.
    """
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    initdb_paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in initdb_paths), key=lambda path: float(path.parent.name), default=None)


class PostgresServer:
    def __init__(self, bin_directory, directory):
        self._bin_directory, self._directory = bin_directory, directory
        self._urls_by_options = {}
        # PostgreSQL cannot run as root.
        self._user = "postgres" if os.getuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        (directory / "password").chmod(0o644)
        self._run_program(
            "initdb", "--username=watchbill", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8",
            "--locale=C", "--no-sync",
        )  # fmt: skip

    def start(self):
        options = (
            f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"  # Only the server crashes, not the machine.
        )
        self._run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self, mode="immediate"):
        """Stop the server with the shutdown `mode`. The default mode simulates a crash."""
        self._run_program("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    def get_url(self, database_name):
        return f"postgresql://watchbill:{PASSWORD}@127.0.0.1:{self.port}/{database_name}"

    def create_database(self, options=""):
        """Create a database with the SQL `options`, and return its URL."""
        name = f"ledger_{uuid.uuid4().hex}"
        execute_sql(self.get_url("postgres"), f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        return self.get_url(name)

    def reset_database(self, options=""):
        """Return the URL of an empty database.

        One database is reused per value of `options`, because creating one is slow.
        """
        url = self._urls_by_options[options] = self._urls_by_options.get(options) or self.create_database(
            options
        )
        other_connections = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        execute_sql(url, f"SELECT pg_terminate_backend(pid) FROM {other_connections}")
        execute_sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return url

    def _run_program(self, program, *arguments):
        command = [self._bin_directory / program, "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._directory, user=self._user, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def run_postgres(bin_directory, parent_directory=None):
    with tempfile.TemporaryDirectory(prefix="watchbill-postgres-", dir=parent_directory) as directory:
        server = PostgresServer(bin_directory, Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def open_ledger_as_leader(url, home="one"):
    """Open the ledger at `url` and acquire leadership for `home`, as an engine does."""
    ledger = factory.open_postgres_ledger(url)
    asyncio.run(ledger.acquire_leadership(home))
    return ledger


class LossyProxy:
    """A TCP proxy for the server that can drop one commit or its reply, to simulate a network failure."""

    def __init__(self, postgres, url):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._port = postgres.port
        self._pending_drop = None
        self.url = (
            url.replace(f":{postgres.port}/", f":{self._listener.getsockname()[1]}/") + "?sslmode=disable"
        )
        self.drop_count = 0
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_next_commit(self, direction, containing):
        """Drop the next commit that has the text `containing` in a row.

        `direction` is "request" or "reply".
        """
        self._pending_drop = direction, containing.encode().hex().encode()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._forward_connection, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _forward_connection(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            drop_direction = None
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**20):
                if source is client and self._pending_drop and self._pending_drop[1] in data:
                    drop_direction, self._pending_drop = self._pending_drop[0], None
                    self.drop_count += 1
                if drop_direction == ("request" if source is client else "reply"):
                    return
                (server if source is client else client).sendall(data)


class Node(CliRunner):
    """A CLI runner whose home has its own engine on the shared ledger."""

    engine = None

    def start_engine(self):
        """Start the engine, and return this node once it is the leader or a standby."""
        self.home.create_directories()
        with self.home.log_path.open("a") as log:
            self.engine = self.start_command("serve", stdout=log, stderr=log)
        wait_until(lambda: find_engine(self.home) or self.engine.poll() is not None)
        assert self.engine.poll() is None, self.home.log_path.read_text()
        return self

    def is_leader(self):
        """Return whether the engine's address file records the engine as the leader."""
        address = find_engine(self.home)
        return bool(address and address.port)

    def suspend_engine(self):
        self.engine.send_signal(signal.SIGSTOP)

    def resume_engine(self):
        self.engine.send_signal(signal.SIGCONT)

    def close(self):
        super().close()
        # An engine left by `engine start` would become leader of the next test's database.
        if find_engine(self.home):
            self.kill_engine()
        for run_directory in self.home.runs_directory.glob("*"):
            asyncio.run(ProcessScanner().kill_processes(run_directory))


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL server per test process, which a test may therefore restart."""
    if (bin_directory := find_bin_directory()) is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("PostgreSQL's server is not installed (on Debian: apt-get install postgresql)")
    with run_postgres(bin_directory, get_shared_directory()) as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.reset_database()


@pytest.fixture
def nodes(database, cli_runner, tmp_path_factory, monkeypatch):
    """Two nodes in the project directory, with no engine running yet."""
    monkeypatch.setenv(DATABASE_URL_VARIABLE, database)
    cluster_nodes = [
        Node(cli_runner.directory, Home.from_path(tmp_path_factory.mktemp("node") / "home")) for _ in range(2)
    ]
    yield cluster_nodes
    for node in cluster_nodes:
        node.close()
