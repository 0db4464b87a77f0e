"""Tests of an engine whose home is deleted or replaced while it runs."""

import asyncio
import shutil

import psutil
import pytest

from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until, wait_until_async
from watchbill import Engine
from watchbill.errors import UnavailableError
from watchbill.execution.process.processes import is_alive
from watchbill.runtime.engine_lock import find_engine

TASKS = [{"id": "a", "run": f"echo x >> started; {build_barrier_command()}"}]


@pytest.fixture
def engine_process(cli_runner):
    process = psutil.Process(cli_runner.run_json("engine", "start")["pid"])
    yield process
    if is_alive(process):
        process.kill()


def test_the_engine_kills_its_turns_and_exits_without_recreating_the_home(cli_runner, engine_process):
    run_id = cli_runner.submit_graph(TASKS)
    cli_runner.run_command(
        "schedule",
        "add",
        "tick",
        "--graph",
        cli_runner.write_file("tick.json", [{"id": "t", "run": "true"}]),
        "--every",
        "5s",
    )
    wait_until(lambda: cli_runner.read_lines("started"))
    shutil.rmtree(cli_runner.home.path)
    wait_until(lambda: not is_alive(engine_process))
    assert (cli_runner.list_processes(run_id), cli_runner.home.path.exists()) == ([], False)


def test_the_engine_does_not_modify_a_new_home_at_the_same_path(cli_runner, engine_process):
    engine_process.suspend()
    shutil.rmtree(cli_runner.home.path)
    run_id = cli_runner.submit_graph(TASKS)
    successor = find_engine(cli_runner.home)
    engine_process.resume()
    wait_until(lambda: not is_alive(engine_process))
    assert find_engine(cli_runner.home) == successor
    cli_runner.write_file("go", "")
    assert get_ticket_states(cli_runner.run_json("wait", run_id)) == {"a": "done"}


@pytest.mark.parametrize("name", ["lock_path", "address_path"])
def test_turns_outlive_an_engine_that_lost_only_one_file(cli_runner, engine_process, name):
    run_id = cli_runner.submit_graph(TASKS)
    wait_until(lambda: cli_runner.read_lines("started"))
    getattr(cli_runner.home, name).unlink()
    wait_until(lambda: not is_alive(engine_process))
    cli_runner.write_file("go", "")
    assert (get_ticket_states(cli_runner.run_json("wait", run_id)), cli_runner.read_lines("started")) == (
        {"a": "done"},
        ["x"],
    )


async def test_an_embedded_engine_fails_its_waits_and_rejects_requests(cli_runner):
    async with Engine() as engine:
        run_id = await engine.submit(TASKS)
        wait_task = asyncio.create_task(engine.wait(run_id))
        await wait_until_async(lambda: cli_runner.read_lines("started"))
        shutil.rmtree(cli_runner.home.path)
        for awaitable in (engine.pause(run_id), wait_task):
            with pytest.raises(UnavailableError, match="HOME_DELETED"):
                await awaitable
        await wait_until_async(lambda: not cli_runner.list_processes(run_id))
