"""Schedules that are due at the same time."""

import asyncio
import threading
import time

from tests.support.cli_runner import build_barrier_command, wait_until_async
from watchbill.runtime import batch_executor
from watchbill.schedules.recurrence import Recurrence
from watchbill.schedules.schedule import ScheduleTarget


async def test_each_schedule_fires_once_with_its_own_inputs_and_the_current_graph_file(engine, cli_runner):
    def write_graph(prefix):
        task = {"id": "a", "run": f"echo {prefix}$WATCHBILL_INPUT_N >> fired"}
        return str(cli_runner.write_file("graph.json", {"inputs": {"n": None}, "tasks": [task]}))

    for index in range(20):
        job = ScheduleTarget(graph=write_graph("old"), inputs={"n": str(index)})
        await engine.add_schedule(
            f"s{index}", job, Recurrence(zone="UTC", at=time.time()), when=build_barrier_command()
        )
    write_graph("new")
    cli_runner.write_file("go", "")
    await wait_until_async(lambda: len(cli_runner.read_lines("fired")) == 20)
    assert sorted(cli_runner.read_lines("fired")) == sorted(f"new{index}" for index in range(20))


async def test_a_hanging_or_failing_function_does_not_block_others(monkeypatch):
    monkeypatch.setattr(batch_executor, "_MAX_BLOCKING_SECONDS", 0.01)
    executor, release = batch_executor.BatchExecutor(), threading.Event()
    hanging_task = asyncio.create_task(executor.run_in_batch(release.wait))
    error, result = await asyncio.gather(
        executor.run_in_batch(lambda: 1 / 0), executor.run_in_batch(int), return_exceptions=True
    )
    assert (type(error), result, hanging_task.done()) == (ZeroDivisionError, 0, False)
    release.set()
    assert await hanging_task
