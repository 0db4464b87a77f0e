"""Measure how time and memory scale with graph size, history, running turns and waiting sessions.

`uv run benchmarks/scale.py [size] [history] [live] [waiting] [commands]`
"""

import asyncio
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from shapes import build_layers

from watchbill import Engine, connect
from watchbill.client.daemon_control import ensure_engine, stop_engine
from watchbill.home import Home
from watchbill.runtime import requests
from watchbill.runtime.engine_lock import find_engine, is_home_locked

SETTINGS = """
backend: sh
backends: {sh: {type: command, command: [%s, worker.py]}}
defaults: {maxCost: null, assignee: explorer}
"""
SAMPLE_SECONDS = 15


def run_layers(directory, size):
    async def run_task(task):
        return task.id.rjust(200, ".")

    async def main():
        workload = build_layers(size)
        async with Engine(directory / "home", {"work": run_task}) as engine:
            start_time = time.perf_counter()
            tasks = [
                {
                    "id": str(n),
                    "call": "work",
                    "dependencies": [str(dependency) for dependency in workload.get_dependencies(n)],
                }
                for n in range(size)
            ]
            run = await engine.run({"maxConcurrency": 1000, "tasks": tasks}, project=directory)
            assert run.state == "done"
            return time.perf_counter() - start_time

    return asyncio.run(main()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_size(directory):
    (small_seconds, _), (large_seconds, memory) = (
        call_in_new_process(run_layers, _create_directory(directory / str(n)), n) for n in (10_000, 100_000)
    )
    print(
        f"100,000 tasks: {large_seconds:.1f} s, {large_seconds / small_seconds:.1f}x the time of "
        f"10,000; {memory:.0f} MB at the peak"
    )


def time_command(directory, *arguments, setup=None):
    times = []
    for _ in range(7):
        if setup:
            setup()
        start_time = time.perf_counter()
        env = os.environ | {"WATCHBILL_HOME": str(directory / "home")}
        subprocess.run(
            [sys.executable, "-m", "watchbill", *arguments],
            cwd=directory,
            env=env,
            check=True,
            capture_output=True,
        )
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def measure_history(directory):
    timings = []
    for run_count in (0, 34):  # Each run of 10,000 tasks leaves 30,000 events.
        case_directory = _create_directory(directory / str(run_count))
        for _ in range(run_count):
            call_in_new_process(run_layers, case_directory, 10_000)
        home = Home(case_directory / "home")
        run = asyncio.run(_create_finished_run(home, case_directory))
        start = time_command(case_directory, "engine", "start", setup=lambda home=home: stop_engine(home))
        recovery = asyncio.run(_measure_recovery(home, case_directory))
        stop_engine(home)
        timings.append(
            (
                time_command(case_directory, "status"),
                time_command(case_directory, "why", run),
                start,
                recovery,
            )
        )
    for name, empty, full in zip(("status", "why", "engine start", "recovery"), *timings, strict=True):
        print(f"{name} with 1,000,000 events: {full:.2f} s, {full / empty:.2f}x an empty ledger")


async def _measure_recovery(home, directory):
    """Return the start-up time in seconds of the engine of `home`, after its predecessor was killed with 20
    open turns in the project `directory`.
    """

    def kill_engine():
        psutil.Process(find_engine(home).pid).kill()
        while is_home_locked(home):
            time.sleep(0.01)

    graph = {"maxConcurrency": 20, "tasks": [{"id": str(n), "run": "sleep 600"} for n in range(20)]}
    async with connect(home.path) as client:
        run = await client.submit(graph, project=directory)
        try:
            while len(list(home.runs_directory.glob(f"{run}/*/claim"))) < 20:
                await asyncio.sleep(0.01)
            seconds = time_command(directory, "engine", "start", setup=kill_engine)
            assert {(ticket.state, len(ticket.turns)) for ticket in (await client.status(run)).tickets} == {
                ("running", 1)
            }
        finally:
            await client.stop(run)
    return seconds


async def _create_finished_run(home, directory):
    async with Engine(home.path) as engine:
        return (await engine.run([{"id": "a", "run": "true"}], project=directory)).id


async def measure_live(directory):
    project = _create_directory(directory / "project")
    (project / "watchbill.yaml").write_text(SETTINGS.replace("%s, worker.py", "perl, worker.pl"))
    (project / "worker.pl").write_text(
        '$| = 1; while (1) { print "line ", $n++, "\\n"; select undef, undef, undef, 0.1 }'
    )
    async with connect(directory / "home") as client:
        run = await client.submit(
            {"maxConcurrency": 500, "tasks": [{"id": str(n)} for n in range(500)]}, project=project
        )
        engine = psutil.Process(ensure_engine(client.home).pid)
        try:
            await asyncio.sleep(10)
            cpu_fraction = await _measure_cpu_fraction(engine)
            latencies_ms = []
            for _ in range(300):
                start_time = time.perf_counter()
                await client.perform(requests.Resume(id=run))
                latencies_ms.append((time.perf_counter() - start_time) * 1000)
                await asyncio.sleep(0.02)
            memory = engine.memory_info().rss / 2**20
            print(
                f"500 live turns: {cpu_fraction:.0%} of a core, {memory:.0f} MB; an "
                f"operation {sorted(latencies_ms)[296]:.0f} ms at p99"
            )
        finally:
            await client.stop(run)
            stop_engine(client.home)


async def measure_waiting(directory):
    project = _create_directory(directory / "project")
    (project / "watchbill.yaml").write_text(SETTINGS % "python3")
    async with Engine(directory / "home") as engine:
        for _ in range(10_000):
            await engine.new_session("explorer", project=project)
    home = Home(directory / "home")
    process = psutil.Process(ensure_engine(home, "standing").pid)
    cpu_fraction = await _measure_cpu_fraction(process)
    print(f"10,000 waiting sessions: {len(process.children())} processes, {cpu_fraction:.2%} of a core")
    stop_engine(home)


def measure_commands(directory):
    (directory / "graph.yaml").write_text("- {id: a, run: 'true'}")
    home = Home(directory / "home")
    run_seconds = time_command(directory, "run", "graph.yaml", setup=lambda: stop_engine(home))
    stop_engine(home)
    print(
        f"--help {time_command(directory, '--help'):.2f} s; status {time_command(directory, 'status'):.2f} "
        f"s; one command, engine down, {run_seconds:.2f} s"
    )


async def _measure_cpu_fraction(process):
    initial_cpu = sum(process.cpu_times()[:2])
    await asyncio.sleep(SAMPLE_SECONDS)
    return (sum(process.cpu_times()[:2]) - initial_cpu) / SAMPLE_SECONDS


def _create_directory(directory):
    directory.mkdir()
    return directory


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed program has its bytecode.
    for part in sys.argv[1:] or ("size", "history", "live", "waiting", "commands"):
        with tempfile.TemporaryDirectory() as scratch:
            if coroutine := globals()[f"measure_{part}"](Path(scratch).resolve()):
                asyncio.run(coroutine)
