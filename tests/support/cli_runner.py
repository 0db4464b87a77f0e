"""A runner for Watchbill's CLI with its own project directory and home, and polling helpers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.macos.emulation import read_environment
from watchbill.execution.process.processes import send_signal
from watchbill.runtime.engine_lock import find_engine, is_home_locked

FRESH_INTERPRETER_COMMAND = (sys.executable, "-m", "watchbill")
WATCHBILL = list(FRESH_INTERPRETER_COMMAND)
"""The CLI command. Where supported, `tests.support.suite` replaces it with a client of the fork server."""
ENFORCE_PERMISSIONS_PREFIX = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)
"""A command prefix that makes file permissions apply to root too."""
TIMEOUT_SECONDS = 110
"""The timeout of one test step. Only a failing test reaches it, so it allows for a slow, loaded host.

It is below `questionWait` and the longer default timers, which could otherwise hide a missed wake-up.
"""


class CliRunner:
    def __init__(self, directory, home):
        self.directory = directory
        self.home = home
        self.env = None
        """If set, the environment that commands get instead of `os.environ`."""
        self._started_processes = []

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def read_lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def set_agent_script(self, script, *, backend=None, **settings):
        """Make the shell `script` the project's backend, and write `settings` to `watchbill.yaml`."""
        self.write_file("worker.sh", script)
        entry = {"type": "command", "command": ["sh", "worker.sh"], **(backend or {})}
        other_backends = settings.pop("backends", {})
        self.write_file(
            "watchbill.yaml", {"backend": "mine", "backends": {"mine": entry, **other_backends}, **settings}
        )

    def start_command(self, *arguments, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environment = {**(self.env or os.environ), "WATCHBILL_HOME": str(self.home.path), **(env or {})}
        process = subprocess.Popen(
            [*WATCHBILL, *map(str, arguments)],
            cwd=self.directory,
            env=environment,
            text=True,
            **pipes | options,
        )
        self._started_processes.append(process)
        return process

    def run_command(self, *arguments, status=0, env=None):
        """Run `watchbill` with `arguments`, assert that it exits with `status`, and return the completed
        process.
        """
        process = self.start_command(*arguments, env=env)
        stdout, stderr = process.communicate(timeout=2 * TIMEOUT_SECONDS)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def run_json(self, *arguments, status=0, env=None):
        return json.loads(self.run_command(*arguments, "--json", status=status, env=env).stdout)

    def submit_graph(self, graph, *arguments, env=None):
        return self.run_json("run", self.write_file("graph.json", graph), "--detach", *arguments, env=env)[
            "id"
        ]

    def kill_engine(self):
        os.kill(find_engine(self.home).pid, signal.SIGKILL)
        wait_until(lambda: not is_home_locked(self.home))

    def list_processes(self, run_id):
        """Return the live processes of `run_id`.

        They are matched by cwd, independently of the product's scanner, so that a process which the scanner
        misses is detected.
        """
        processes = []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getsid(pid) in (0, os.getsid(0)):
                    continue
                process = psutil.Process(pid)
                cwd = Path(process.cwd() or "/")
                if (
                    (cwd.is_relative_to(self.directory) or cwd.is_relative_to(self.home.path))
                    and process.status() != psutil.STATUS_ZOMBIE
                    and process.cmdline()[1:3] != list(FRESH_INTERPRETER_COMMAND[1:])
                    and read_environment(process).get("WATCHBILL_RUN", run_id) == run_id
                ):
                    processes.append(process)
        return processes

    def simulate_power_loss(self, run_id):
        """Kill the processes of `run_id` after stopping them all, so that none observes another's exit."""
        stopped = set()
        while running := set(self.list_processes(run_id)) - stopped:
            stopped |= running
            for process in running:
                send_signal(process, signal.SIGSTOP)
        for process in stopped:
            send_signal(process, signal.SIGKILL)
        wait_until(lambda: not self.list_processes(run_id))

    def list_turn_directories(self, run_id):
        return sorted(
            path for path in (self.home.runs_directory / run_id).iterdir() if path.suffix[1:].isdigit()
        )

    def close(self):
        for process in self._started_processes:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()


def wait_until(condition):
    start_time = time.monotonic()
    while not (result := condition()):
        assert time.monotonic() < start_time + TIMEOUT_SECONDS, (
            f"`condition` was still false after {TIMEOUT_SECONDS} s"
        )
        time.sleep(_get_poll_interval(start_time))
    return result


def _get_poll_interval(start_time):
    """Return a poll interval in seconds that grows with the time since `start_time`, because a poll can spawn
    a process and competes for CPU with the awaited work.
    """
    return min(0.005 + (time.monotonic() - start_time) / 5, 0.25)


async def wait_until_async(condition):
    """Poll `condition` without blocking the event loop, and return its first truthy result.

    `condition` may be a coroutine function.
    """
    start_time = time.monotonic()
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(_get_poll_interval(start_time))


def build_barrier_command(name="go"):
    """Return a shell command that blocks until the file `name` exists."""
    return f"until test -e {name}; do sleep 0.05; done"


def index_tickets_by_task(run):
    """Return the tickets of `run`, a `RunView` or its JSON, keyed by task id."""
    if isinstance(run, dict):
        return {ticket["task"]: ticket for ticket in run["tickets"]}
    return {ticket.task: ticket for ticket in run.tickets}


def get_ticket_states(run):
    return {
        task: ticket["state"] if isinstance(ticket, dict) else ticket.state
        for task, ticket in index_tickets_by_task(run).items()
    }
