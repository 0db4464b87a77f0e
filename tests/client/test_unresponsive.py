"""Tests of commands sent to an unresponsive engine."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until
from watchbill import connect
from watchbill.client import daemon_control, unresponsive
from watchbill.errors import UnavailableError
from watchbill.runtime.engine_lock import find_engine

TASKS = [{"id": "a", "run": f"echo x >> started; {build_barrier_command()}; echo result", "retries": 3}]
HOST_PROGRAM = """
import asyncio, watchbill
async def main():
    async with watchbill.Engine():
        await asyncio.Event().wait()
asyncio.run(main())
"""


def start_run_and_suspend_engine(cli_runner):
    run_id = cli_runner.submit_graph(TASKS)
    wait_until(lambda: cli_runner.read_lines("started"))
    engine = psutil.Process(find_engine(cli_runner.home).pid)
    engine.suspend()
    wait_until(lambda: engine.status() == psutil.STATUS_STOPPED)
    return run_id, engine


def test_stop_resumes_a_suspended_engine_and_stops_the_run(cli_runner):
    run_id, engine = start_run_and_suspend_engine(cli_runner)
    assert f"(pid {engine.pid}) was suspended" in cli_runner.run_command("stop", run_id).stderr
    assert (cli_runner.run_json("status", run_id)["state"], cli_runner.list_processes(run_id)) == (
        "stopped",
        [],
    )


@pytest.mark.parametrize("command", ["pause", "wait"])
def test_other_commands_warn_and_complete_once_the_engine_resumes(cli_runner, command):
    run_id, engine = start_run_and_suspend_engine(cli_runner)
    process = cli_runner.start_command(command, run_id)
    assert f"(pid {engine.pid}) is not responding" in process.stderr.readline()
    assert engine.status() == psutil.STATUS_STOPPED
    if command == "wait":  # `pause` is rejected once the run has finished, so its task must keep running.
        cli_runner.write_file("go", "")
    engine.resume()
    assert process.wait() == 0


def test_engine_stop_ends_a_suspended_engine_and_its_turn_is_adopted(cli_runner):
    run_id, engine = start_run_and_suspend_engine(cli_runner)
    assert f"(pid {engine.pid}) was suspended" in cli_runner.run_command("engine", "stop").stderr
    assert find_engine(cli_runner.home) is None
    cli_runner.write_file("go", "")
    assert (get_ticket_states(cli_runner.run_json("wait", run_id)), cli_runner.read_lines("started")) == (
        {"a": "done"},
        ["x"],
    )


def test_engine_stop_kills_an_engine_that_is_unresponsive_after_sigcont(cli_runner, monkeypatch):
    run_id, _ = start_run_and_suspend_engine(cli_runner)
    send_signal, warnings = os.kill, []
    with monkeypatch.context() as patch:
        patch.setattr(
            os,
            "kill",
            lambda pid, signal_number: signal_number == signal.SIGCONT or send_signal(pid, signal_number),
        )
        patch.setattr(daemon_control, "_WARN_AFTER_SECONDS", 0)
        patch.setattr(daemon_control, "_KILL_AFTER_SECONDS", 0)
        daemon_control.stop_engine(cli_runner.home, warnings.append)
    assert ("SIGKILL" in warnings[-1], find_engine(cli_runner.home)) == (True, None)
    cli_runner.write_file("go", "")
    assert (get_ticket_states(cli_runner.run_json("wait", run_id)), cli_runner.read_lines("started")) == (
        {"a": "done"},
        ["x"],
    )


async def test_stop_kills_only_its_run_and_leaves_a_host_program_suspended(cli_runner, monkeypatch):
    monkeypatch.setattr(unresponsive, "STOP_TIMEOUT_SECONDS", 0)
    with subprocess.Popen([sys.executable, "-c", HOST_PROGRAM], cwd="/") as host_process:
        try:
            wait_until(lambda: find_engine(cli_runner.home))
            other_run_id = cli_runner.submit_graph(
                [{"id": "b", "run": f"touch other; {build_barrier_command()}"}]
            )
            wait_until((cli_runner.directory / "other").exists)
            run_id, engine = start_run_and_suspend_engine(cli_runner)
            async with connect() as client:
                with pytest.raises(UnavailableError, match="ENGINE_UNRESPONSIVE"):
                    await client.stop(run_id)
            assert (cli_runner.list_processes(run_id), engine.status()) == ([], psutil.STATUS_STOPPED)
            assert cli_runner.list_processes(other_run_id)
            engine.resume()
            cli_runner.run_command("stop", run_id)
            assert (
                get_ticket_states(cli_runner.run_json("status", run_id)),
                cli_runner.read_lines("started"),
            ) == ({"a": "uncertain"}, ["x"])
        finally:
            host_process.kill()
