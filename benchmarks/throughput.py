"""Measure durable no-op tasks per second against LangGraph and DBOS, all on SQLite at synchronous=FULL.

`uv run --group benchmarks benchmarks/throughput.py [--tasks N] [--repeats N] [--cold] [--postgres URL]`

With --postgres, Watchbill and DBOS create and drop databases on that server.

Each measurement uses a new process and a new database. It includes building and running the graph, and for
Watchbill reading every result; it excludes imports and schema creation. Unless --cold is given, every engine
first runs a small graph on another database, so that lazy loading is excluded too.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import peers
from shapes import SHAPES, Workload, start_clock


def measure_watchbill(
    workload: Workload, directory: Path, url: str | None = None, *, threaded: bool
) -> float:
    import watchbill.commands.submission  # Loaded on first use, and imports are not timed for any engine.

    os.environ["WATCHBILL_DATABASE_URL"] = url or ""

    def run_blocking_task(task):
        return workload.run_task(int(task.id))

    async def run_async_task(task):
        return workload.run_task(int(task.id))

    async def main() -> float:
        async with watchbill.Engine(
            directory / "home", {"work": run_blocking_task if threaded else run_async_task}
        ) as engine:
            peers.require_durable_settings(engine.ledger.engine)
            start_time = start_clock()
            tasks = [
                {
                    "id": str(n),
                    "call": "work",
                    "dependencies": [str(dependency) for dependency in workload.get_dependencies(n)],
                }
                for n in range(workload.size)
            ]
            run = await engine.run({"maxConcurrency": 1000, "tasks": tasks}, project=directory)
            seconds = time.perf_counter() - start_time
        assert run.state == "done"
        return seconds

    return asyncio.run(main())


ENGINES = {
    "langgraph": peers.measure_langgraph,
    "dbos": peers.measure_dbos,
    "watchbill": partial(measure_watchbill, threaded=False),
    "watchbill, plain def": partial(measure_watchbill, threaded=True),
}


@contextmanager
def create_temporary_database(server_url: str) -> Iterator[str]:
    import psycopg

    name = f"throughput_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def measure_throughput(engine: str, shape: str, size: int, server_url: str | None) -> float:
    workload = SHAPES[shape](size)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        database_options = (
            {"url": stack.enter_context(create_temporary_database(server_url))} if server_url else {}
        )
        seconds = ENGINES[engine](workload, Path(directory), **database_options)
    workload.verify_execution()
    return workload.size / seconds


def measure_warm_throughput(engine: str, shape: str, size: int, server_url: str | None) -> float:
    measure_throughput(engine, shape, 100, server_url)
    return measure_throughput(engine, shape, size, server_url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--postgres", metavar="URL")
    options = parser.parse_args()
    measure = measure_throughput if options.cold else measure_warm_throughput
    engines = [engine for engine in ENGINES if not (options.postgres and engine == "langgraph")]
    os.environ.update(LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape in SHAPES:
            rates = {engine: [] for engine in engines}
            # Interleave the engines, so that a load spike affects all equally.
            for _ in range(options.repeats):
                for engine in engines:
                    rate = pool.submit(measure, engine, shape, options.tasks, options.postgres)
                    rates[engine].append(rate.result())
            medians = {engine: statistics.median(samples) for engine, samples in rates.items()}
            best_peer = max(medians.get("langgraph", 0), medians["dbos"])
            for engine, rate in medians.items():
                print(f"{shape:8} {engine:21} {rate:7.0f} tasks/s  {rate / best_peer:4.1f}x the best peer")


if __name__ == "__main__":
    main()
