"""Measure a remote turn's latency, its CPU time in the engine, Temporal and the worker, and its cost while it
stays open.

`uv run python -m benchmarks.remote`, with `temporal` on PATH
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.temporal import run_temporal_server
from watchbill import Engine

CHAIN_LENGTH, GIT_CHAIN_LENGTH, OPEN_TURN_COUNT, SAMPLE_SECONDS = 40, 10, 100, 20


def get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


@contextmanager
def report_cpu_usage(processes, label, unit_count, unit):
    start_time, initial_cpu = (
        time.perf_counter(),
        {name: get_cpu_seconds(process) for name, process in processes.items()},
    )
    yield
    usage = (
        f"{name} {(get_cpu_seconds(process) - initial_cpu[name]) / unit_count * 1000:.2f}"
        for name, process in processes.items()
    )
    print(f"{label}: {time.perf_counter() - start_time:.2f} s; CPU ms {unit}: {', '.join(usage)}", flush=True)


async def measure_chain(engine, processes, project, label, length, command):
    tasks = [
        {"id": str(n), "dependencies": [str(n - 1)][:n], "run": command, "runsOn": "far"}
        for n in range(length)
    ]
    with report_cpu_usage(processes, f"{label}, {length} in a chain", length, "a turn"):
        run = await engine.run(tasks, project=project)
    assert run.state == "done"


async def measure_open_turns(engine, processes, project):
    """Print the CPU time and memory that `processes` use per open turn while `engine` runs remote tasks in
    `project`.

    Each turn prints a line every two seconds, so there is always log output to copy.
    """
    started_directory, barrier_file = project / "began", project / "go"
    started_directory.mkdir()
    command = (
        f"touch {started_directory}/$WATCHBILL_TASK; until test -e {barrier_file}; do date; sleep 2; done"
    )
    tasks = [
        {"id": str(n), "run": command, "runsOn": "far", "idleTimeout": "10m"} for n in range(OPEN_TURN_COUNT)
    ]
    memory = {name: process.memory_info().rss for name, process in processes.items()}
    run_task = asyncio.create_task(
        engine.run({"maxConcurrency": OPEN_TURN_COUNT, "tasks": tasks}, project=project)
    )
    while len(list(started_directory.iterdir())) < OPEN_TURN_COUNT:
        await asyncio.sleep(0.1)
    with report_cpu_usage(
        processes, f"{OPEN_TURN_COUNT} held open", OPEN_TURN_COUNT * SAMPLE_SECONDS, "a turn a second"
    ):
        await asyncio.sleep(SAMPLE_SECONDS)
    memory_growth = (
        f"{name} {(process.memory_info().rss - memory[name]) / OPEN_TURN_COUNT / 1024:.0f}"
        for name, process in processes.items()
    )
    print(f"KiB an open turn: {', '.join(memory_growth)}")
    barrier_file.touch()
    assert (await run_task).state == "done"


def create_repository(directory):
    script = "git init -q --bare origin; git init -q work; cd work; git remote add origin ../origin; "
    script += "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m Start"
    subprocess.run(script, shell=True, cwd=directory, check=True)
    return directory / "work"


async def main(directory, processes):
    (plain_project := directory / "plain").mkdir()
    async with Engine(directory / "home") as engine:
        await engine.run([{"id": "warm", "run": "true", "runsOn": "far"}], project=plain_project)
        await measure_chain(engine, processes, plain_project, 'run: "true"', CHAIN_LENGTH, "true")
        await measure_chain(
            engine,
            processes,
            create_repository(directory),
            "one file changed, through git",
            GIT_CHAIN_LENGTH,
            "date +%N >> file",
        )
        await measure_open_turns(engine, processes, plain_project)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        run_temporal_server(f"--db-filename={scratch}/temporal.db", "--sqlite-pragma=journal_mode=wal") as (
            address,
            server,
        ),
    ):
        os.environ["TEMPORAL_ADDRESS"] = address
        command = [sys.executable, "-m", "watchbill", "worker", "--labels=far", f"--slots={OPEN_TURN_COUNT}"]
        with subprocess.Popen(command, env={**os.environ, "WATCHBILL_HOME": f"{scratch}/worker"}) as worker:
            pids = {"engine": os.getpid(), "Temporal": server.pid, "worker": worker.pid}
            try:
                asyncio.run(main(Path(scratch), {name: psutil.Process(pid) for name, pid in pids.items()}))
            finally:
                worker.terminate()
