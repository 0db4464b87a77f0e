"""`--macos` applies to every kind of engine process, and is disabled by default."""

import asyncio
import subprocess

import psutil
import pytest

from tests.support.cli_runner import build_barrier_command
from watchbill.home import MARKER_VARIABLE


@pytest.fixture
def is_emulated(request):
    return request.config.getoption("macos") or psutil.MACOS


def is_marked_program_alive_after_stop(cli_runner, run, stop_run):
    """Return whether a `sleep` process survives `stop_run` when only its environment links it to `run` in the
    home of `cli_runner`.
    """
    env = {MARKER_VARIABLE: str(cli_runner.home.get_turn_directory(run, "other.1"))}
    with subprocess.Popen(["/bin/sleep", "600"], env=env, cwd="/", start_new_session=True) as process:
        stop_run()
        is_alive = process.poll() is None
        process.kill()
    return is_alive


@pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.cold)])
def test_a_daemon_has_the_emulation(cli_runner, is_emulated, start):
    run = cli_runner.submit_graph([{"id": "a", "run": build_barrier_command()}])
    assert (
        is_marked_program_alive_after_stop(cli_runner, run, lambda: cli_runner.run_command("stop", run))
        == is_emulated
    )


async def test_an_embedded_engine_has_the_emulation(cli_runner, engine, is_emulated):
    run, loop = await engine.submit([{"id": "a", "run": build_barrier_command()}]), asyncio.get_running_loop()

    def stop_run():
        asyncio.run_coroutine_threadsafe(engine.stop(run), loop).result()

    assert (
        await asyncio.to_thread(is_marked_program_alive_after_stop, cli_runner, run, stop_run) == is_emulated
    )


def test_the_emulation_hides_a_blocked_status_and_io_counters(macos_psutil):
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        cat.stdin.write(b"x")
        cat.stdout.read(1)
        process = psutil.Process(cat.pid)
        assert (process.status(), hasattr(process, "io_counters")) == (psutil.STATUS_RUNNING, False)
