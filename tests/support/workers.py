"""Workers that are real processes, each with its own home directory."""

import asyncio
import json
import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.cli_runner import FRESH_INTERPRETER_COMMAND, WATCHBILL
from tests.support.temporal import create_namespace, run_temporal_server
from watchbill.execution.process.processes import ProcessScanner

TOOL_COMMAND = shlex.join([*FRESH_INTERPRETER_COMMAND, "tool"])
_SERVER_EXIT_STACK = ExitStack()


def write_agent_file(cli_runner, name, tools=("read",), **fields):
    child = {"instructions": "Work.", "tools": tools}
    cli_runner.write_file(f"agents/{name}.yaml", {"id": name, "description": name, "child": child, **fields})


class WorkerProcess:
    """A `watchbill worker` process. Its turns can read its name from `$WHERE`."""

    def __init__(self, home, labels, slots, env):
        self.home = home
        self._command = [*WATCHBILL, "worker", "--json", f"--labels={labels}", f"--slots={slots}"]
        self._env = {**os.environ, "WATCHBILL_HOME": str(home), "WHERE": home.name, **env}
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, cwd="/", env=self._env, stdout=subprocess.PIPE)
        self._worker_id = None

    @property
    def host(self):
        """The worker's id. Reading it blocks until the worker has started."""
        self._worker_id = self._worker_id or json.loads(self.process.stdout.readline())["host"]
        return self._worker_id

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0
        self.process.stdout.close()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def list_processes(self, run_id):
        return asyncio.run(ProcessScanner().find_processes(self.home / "worker/runs" / run_id))


@cache
def _ensure_temporal_server():
    # Temporal's system workers, for features that Watchbill does not use, would poll in every test's
    # namespace.
    disable_system_workers = "--dynamic-config-value=worker.perNamespaceWorkerCount=0"
    _SERVER_EXIT_STACK.callback(_ensure_temporal_server.cache_clear)
    return _SERVER_EXIT_STACK.enter_context(run_temporal_server(disable_system_workers))[0]


@pytest.fixture
def temporal():
    """The address of a Temporal server.

    It is shared only by consecutive tests, because it uses CPU even when idle.
    """
    if not shutil.which("temporal"):
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("`temporal` is not on PATH; conda-forge's temporalio-cli has it")
    return _ensure_temporal_server()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    if not nextitem or "temporal" not in nextitem.fixturenames:
        _SERVER_EXIT_STACK.close()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish():
    """Stop the Temporal server if the session was interrupted."""
    _SERVER_EXIT_STACK.close()


@pytest.fixture
def worker_factory(temporal, home, tmp_path, monkeypatch):
    """A function that starts a worker. All workers are killed at teardown."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    monkeypatch.setenv("TEMPORAL_NAMESPACE", create_namespace(temporal))
    monkeypatch.setenv("WATCHBILL_WORKER_PATIENCE", "18s")
    started_workers = []

    def start_worker(name, labels="far", slots=4, **env):
        started_workers.append(WorkerProcess(tmp_path.resolve() / name, labels, slots, env))
        return started_workers[-1]

    yield start_worker
    for worker in started_workers:
        worker.kill()
        for run_directory in worker.home.glob("worker/runs/*"):
            asyncio.run(ProcessScanner().kill_processes(run_directory))


@pytest.fixture
def origin(git, tmp_path):
    """A function that runs git in a bare repository, which is added as the project's `origin` remote."""
    remote = tmp_path / "origin.git"
    git("init", "--quiet", "--bare", str(remote))
    git("remote", "add", "origin", str(remote))
    return lambda *arguments: git("--git-dir", str(remote), *arguments)
