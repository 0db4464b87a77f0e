"""Tests that exactly a turn's processes are found when psutil behaves as on macOS."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until, wait_until_async
from watchbill import Engine
from watchbill.execution.process import process_turn, shim
from watchbill.execution.process.processes import ProcessScanner, ProcessSnapshot, is_alive
from watchbill.execution.process.turn_directory import TurnDirectory

pytestmark = pytest.mark.usefixtures("macos_psutil")

SCRIPT_0_1_0 = (
    'set -C; echo $$ >"$0/claim" && : >|"$0/reserved" || exit; '
    '{ (exec "$@") <"$0/stdin" 2>>"$0/stderr"; echo $? >"$0/status"; } | /bin/cat >>"$0/stdout" && '
    'read -r status <"$0/status" && echo "$status" >|"$0/exit"'
)
SHIM_SCRIPTS = {
    "direct": shim.SCRIPTS["result"],
    "buffered": shim.BUFFERED_SCRIPTS["result"],
    "0.1.0": SCRIPT_0_1_0,
}
UNMARKED_SLEEP = "sleep 600 >/dev/null 2>&1 7<&- 8<&-"


@pytest.fixture(params=SHIM_SCRIPTS)
def shim_script(request, monkeypatch):
    monkeypatch.setitem(shim.SCRIPTS, "result", SHIM_SCRIPTS[request.param])
    monkeypatch.setattr(shim, "can_preallocate", lambda _: True)


async def start_run_and_close_engine(cli_runner, tasks):
    async with Engine() as engine:
        run = await engine.submit(tasks)
        await wait_until_async(lambda: cli_runner.read_lines("effects"))
    return run


@pytest.mark.usefixtures("shim_script")
async def test_an_idempotent_command_is_adopted_and_runs_once(cli_runner):
    command = f"echo start >> effects; {build_barrier_command()}; echo end >> effects; echo result"
    run = await start_run_and_close_engine(cli_runner, [{"id": "a", "run": command, "idempotent": True}])
    async with Engine() as engine:
        await engine.run([{"id": "meanwhile", "run": "sleep 0.5"}])
        cli_runner.write_file("go", "")
        (ticket,) = (await engine.wait(run)).tickets
    assert (ticket.output, len(ticket.turns), cli_runner.read_lines("effects")) == (
        "result\n",
        1,
        ["start", "end"],
    )


@pytest.mark.usefixtures("shim_script")
async def test_stop_after_a_restart_kills_a_command_and_the_runs_background_processes(cli_runner):
    background = f"({UNMARKED_SLEEP} &); (setsid sleep 600 &)"
    tasks = [
        {"id": "finished", "run": background},
        {"id": "running", "run": f"{background}; echo x >> effects; sleep 600", "dependencies": "finished"},
    ]
    run = await start_run_and_close_engine(cli_runner, tasks)
    async with Engine() as engine:
        await engine.stop(run)
        assert get_ticket_states(await engine.status(run)) == {"finished": "done", "running": "uncertain"}
        assert cli_runner.list_processes(run) == []


async def test_a_daemon_with_redirected_output_ends_with_the_run(cli_runner, engine):
    command = (
        f"setsid sh -c 'touch ready; "
        f"exec sleep 600' </dev/null >/dev/null 2>&1 & {build_barrier_command('ready')}"
    )
    run = await engine.run([{"id": "a", "run": command}])
    assert (run.state, cli_runner.list_processes(run.id)) == ("done", [])


async def test_a_process_forked_during_a_stop_is_killed(cli_runner):
    cli_runner.write_file(
        "fork.sh", "trap 'sleep 600 & exit' TERM; echo x >> effects; while :; do sleep 0.05; done"
    )
    command = "setsid sh fork.sh >/dev/null 2>&1 7<&- 8<&- & wait"
    run = await start_run_and_close_engine(cli_runner, [{"id": "a", "run": command}])
    await ProcessScanner().kill_processes(cli_runner.home.runs_directory / run)
    assert cli_runner.list_processes(run) == []


def test_a_snapshot_includes_the_child_of_a_process_that_exits_during_the_scan(monkeypatch):
    list_pids = psutil.pids
    script = "read line; sleep 600 >/dev/null & echo $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], start_new_session=True, **pipes) as parent:
        children = []

        def list_pids_then_fork():
            pids = list_pids()
            if not children:
                children.append(psutil.Process(int(parent.communicate()[0])))
            return pids

        with monkeypatch.context() as patch:
            patch.setattr(psutil, "pids", list_pids_then_fork)
            members = ProcessSnapshot().list_session_members([parent.pid])
    children[0].kill()
    assert members == children


async def test_the_detached_shell_of_a_crashed_agent_is_killed(cli_runner, engine, monkeypatch):
    tracked_commands, track_processes = [], process_turn.ProcessTurn._track_processes

    async def record_tracked_commands(turn):
        await track_processes(turn)
        with suppress(psutil.Error):
            tracked_commands.extend(process.cmdline() for process in turn._known_processes)

    monkeypatch.setattr(process_turn, "_TRACKING_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(process_turn.ProcessTurn, "_track_processes", record_tracked_commands)
    cli_runner.set_agent_script(f"setsid {UNMARKED_SLEEP} & {build_barrier_command()}; exit 1")
    run = await engine.submit([{"id": "agent", "retries": 0}])
    await wait_until_async(lambda: ["sleep", "600"] in tracked_commands)
    cli_runner.write_file("go", "")
    assert ((await engine.wait(run)).state, cli_runner.list_processes(run)) == ("failed", [])


@pytest.mark.usefixtures("shim_script")
async def test_a_command_whose_background_process_inherits_stdout_completes_with_its_full_output(engine):
    run = await engine.run([{"id": "a", "run": "sleep 600 & seq 50000"}])
    assert run.tickets[0].output.split() == [str(number) for number in range(1, 50001)]


async def test_no_result_is_collected_while_the_shims_cat_is_suspended(cli_runner, engine, monkeypatch):
    monkeypatch.setattr(shim, "can_preallocate", lambda _: True)
    monkeypatch.setattr(process_turn, "_DRAIN_SECONDS", 0)
    run = await engine.submit([{"id": "a", "run": f"sleep 600 & {build_barrier_command()}; echo result"}])
    (cat,) = await wait_until_async(
        lambda: list(find_processes_by_name(cli_runner.list_processes(run), "cat"))
    )
    cat.suspend()
    cli_runner.write_file("go", "")
    await wait_until_async(TurnDirectory(cli_runner.list_turn_directories(run)[0]).has_status)
    await engine.run([{"id": "meanwhile", "run": "sleep 1"}])
    assert get_ticket_states(await engine.status(run)) == {"a": "running"}
    cat.resume()
    assert (await engine.wait(run)).tickets[0].output == "result\n"


@pytest.fixture
def old_turn(home):
    """A turn that ended an hour ago."""
    turn = TurnDirectory(home.get_turn_directory("run", "turn.1"))
    turn.reserve_turn()
    for name in ("stdout", "stderr", "marker"):
        turn.write_file(name, b"")
    return turn


def write_old_file(turn_directory, name, number):
    turn_directory.write_file(name, b"%d\n" % number)
    os.utime(turn_directory.path / name, (time.time() - 3600,) * 2)


@contextmanager
def start_unrelated_session(script):
    """Run `script` in a new session, and yield the session id and the process whose pid `script` prints."""
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as leader:
        process = psutil.Process(int(leader.stdout.readline()))
        try:
            if process.pid != leader.pid:
                leader.wait()
            yield leader.pid, process
        finally:
            process.send_signal(signal.SIGKILL)


@pytest.mark.parametrize("has_exit_status", [True, False])
@pytest.mark.parametrize(
    "script", ["echo $$; exec sleep 600", "sleep 600 & echo $!"], ids=["leader", "daemon"]
)
def test_a_session_that_reuses_a_shims_pid_is_not_killed(home, old_turn, script, has_exit_status):
    with start_unrelated_session(script) as (session, process):
        write_old_file(old_turn, "claim", session)
        if has_exit_status:
            write_old_file(old_turn, "exit", 0)
        old_turn.write_file("stderr", b"from a background process of the turn\n")
        assert ProcessSnapshot().find_processes(home.runs_directory / "run") == []
        asyncio.run(ProcessScanner().kill_processes(old_turn.path))
        assert is_alive(process)


def test_a_process_that_reads_a_turns_files_is_not_matched(old_turn):
    directory = shlex.quote(str(old_turn.path))
    script = f"cd {directory}; exec 3<stderr 7<marker 8<stdout; echo $$; exec tail -f {directory}/stdout"
    with start_unrelated_session(script):
        assert ProcessSnapshot().find_processes(old_turn.path) == []


def test_a_marker_in_a_readable_environment_is_matched(old_turn):
    program = shlex.join([sys.executable, "-c", "import os, time; print(os.getpid()); time.sleep(600)"])
    marker = shlex.quote(f"WATCHBILL_MARKER={old_turn.path}")
    with start_unrelated_session(f"exec env PYTHONUNBUFFERED=1 {marker} {program}") as (_, process):
        assert wait_until(lambda: ProcessSnapshot().find_processes(old_turn.path)) == [process]


def find_processes_by_name(processes, name):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() == name:
                yield process
