"""Measure how time scales with iterations and nested tasks, and whether finished iterations use memory.

`uv run benchmarks/control_flow.py [--iterations N] [--tasks N] [--repeats N]`

Each size is compared with a tenth of it. Every measurement uses a new process and home, and follows a small
run that loads the code. The exit status is 1 if a limit is exceeded.
"""

import argparse
import asyncio
import gc
import multiprocessing
import statistics
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from watchbill import Engine

MAX_TIME_RATIO = 12
MAX_BYTES_PER_ITERATION = 100
"""A ticket with its task takes over 1,000 bytes, and an iteration has two."""
TASKS_PER_GRAPH = 10
FLAG_SCHEMA = {"type": "object", "required": ["clean"], "properties": {"clean": {"type": "boolean"}}}


def build_loop(iteration_count):
    audit = {"id": "audit", "call": "audit", "dependencies": "edit", "output": FLAG_SCHEMA}
    until = {"task": "audit", "field": "clean", "equals": True}
    tasks = [{"id": "edit", "call": "work"}, audit]
    return [{"id": "polish", "tasks": tasks, "until": until, "maxIterations": iteration_count}]


def build_nested_graph(task_count):
    """Return a `forEach` of sub-graphs, each of which has a `forEach` of chains, with `task_count` calls."""
    chain = [
        {"id": f"step{index}", "call": "work", "dependencies": [f"step{index - 1}"] if index else []}
        for index in range(TASKS_PER_GRAPH)
    ]
    modules = {"id": "module", "forEach": list(range(TASKS_PER_GRAPH)), "tasks": chain}
    package_count = max(1, task_count // TASKS_PER_GRAPH**2)
    return [{"id": "package", "forEach": list(range(package_count)), "tasks": [modules]}]


async def run_graph(tasks, iteration_count=0, on_iteration=lambda number: None):
    """Run `tasks`, whose loop ends after `iteration_count`, and return the seconds, CPU seconds and calls."""
    call_count = audit_count = 0

    async def do_work(_task):
        nonlocal call_count
        call_count += 1

    async def run_audit(_task):
        nonlocal audit_count
        audit_count += 1
        on_iteration(audit_count)
        return {"clean": audit_count == iteration_count}

    with tempfile.TemporaryDirectory() as directory:
        async with Engine(Path(directory, "home"), {"work": do_work, "audit": run_audit}) as engine:
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            run = await engine.run({"maxConcurrency": 100, "tasks": tasks}, project=Path(directory))
            durations = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    assert run.state == "done", run.reason
    return *durations, call_count


def measure_time(shape, size):
    """Return the seconds and CPU seconds of `size` iterations or nested tasks, as `shape` selects."""
    build_graph = build_loop if shape == "iterations" else build_nested_graph
    asyncio.run(run_graph(build_graph(3), 3))
    *durations, call_count = asyncio.run(run_graph(build_graph(size), size))
    assert call_count == size, f"{call_count} calls for {size} {shape}"
    return durations


def measure_memory(iteration_count):
    """Return the bytes that Python has allocated after a tenth of `iteration_count`, and after all."""
    samples = []

    def sample_memory(number):
        if number in (iteration_count // 10, iteration_count):
            gc.collect()
            samples.append(tracemalloc.get_traced_memory()[0])

    asyncio.run(run_graph(build_loop(3), 3))
    tracemalloc.start()
    asyncio.run(run_graph(build_loop(iteration_count), iteration_count, sample_memory))
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=10_000, help="a multiple of 1,000")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    is_within_limits = True
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape, size in (("iterations", options.iterations), ("nested tasks", options.tasks)):
            samples = {size // 10: [], size: []}
            for _ in range(options.repeats):  # Interleave the sizes, so that a load spike affects both.
                for sample_size, durations in samples.items():
                    durations.append(pool.submit(measure_time, shape, sample_size).result())
            (small, small_cpu), (large, large_cpu) = (
                map(statistics.median, zip(*durations, strict=True)) for durations in samples.values()
            )
            is_within_limits &= large / small <= MAX_TIME_RATIO
            print(
                f"{size // 10:,} and {size:,} {shape}: {small:.2f} s and {large:.2f} s, "
                f"{large / small:.1f}x ({large_cpu / small_cpu:.1f}x in CPU time; limit {MAX_TIME_RATIO}x)"
            )
        early_bytes, late_bytes = pool.submit(measure_memory, options.iterations).result()
    growth = (late_bytes - early_bytes) / (options.iterations - options.iterations // 10)
    print(
        f"Python heap at iterations {options.iterations // 10:,} and {options.iterations:,}: "
        f"{early_bytes / 1024:,.0f} KiB and {late_bytes / 1024:,.0f} KiB, "
        f"{growth:.0f} bytes per iteration (limit {MAX_BYTES_PER_ITERATION})"
    )
    sys.exit(not (is_within_limits and growth <= MAX_BYTES_PER_ITERATION))


if __name__ == "__main__":
    main()
