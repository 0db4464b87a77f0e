"""The time to preview and to apply an amendment of a finished run of 10,000 tasks.

    uv run python -m benchmarks.amend [--tasks N] [--shape SHAPE]

Each figure covers the whole call: parsing and compiling the YAML file, loading the run, the comparison and,
unless it is a dry run, the commit. The CLI's figures also include starting its process, and its request to
the engine in this process. The default shape has layers of 50 tasks with three dependencies each.
"""

import argparse
import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.shapes import SHAPES, Workload
from watchbill import Engine
from watchbill.catalog.project import load_project
from watchbill.graphs.planner import plan_graph


@contextmanager
def print_duration(label: str) -> Iterator[None]:
    """Print `label` with the wall-clock time of the block, and the CPU time of this process."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    yield
    cpu_seconds = time.process_time() - start_cpu_time
    print(f"{label}: {time.perf_counter() - start_time:.2f} s (CPU {cpu_seconds:.2f} s)")


def write_graph(path: Path, workload: Workload, get_function: Callable[[int], str]) -> None:
    """Write the tasks of `workload` to `path`. `get_function` returns the function of a task's index."""
    lines = (
        f"  - {{id: t{index}, call: {get_function(index)}, idempotent: true, "
        f"dependencies: [{', '.join(f't{source}' for source in workload.get_dependencies(index))}]}}"
        for index in range(workload.size)
    )
    path.write_text("\n".join(["maxConcurrency: 50", "tasks:", *lines]))


async def amend_from_python(engine: Engine, run_id: str, *, is_dry_run: bool) -> None:
    await engine.amend(run_id, dry_run=is_dry_run)


async def amend_from_cli(engine: Engine, run_id: str, *, is_dry_run: bool) -> None:
    program = Path(sys.executable).with_name("watchbill")
    process = await asyncio.create_subprocess_exec(
        *(program, "amend", run_id, "--dry-run" if is_dry_run else "--yes"),
        stdout=asyncio.subprocess.DEVNULL,
        env=os.environ | {"WATCHBILL_HOME": str(engine.home.path)},
    )
    assert await process.wait() == 0


async def measure_amendments(directory: Path, workload: Workload) -> None:
    """Print the time of each kind of amendment of a run of `workload` in `directory`."""
    (project := directory / "project").mkdir()
    (project / "watchbill.yaml").touch()
    graph_path, last_index, call_count = project / "graph.yaml", workload.size - 1, 0
    scenarios: dict[str, Callable[[int], str]] = {
        "the last task": lambda index: "second" if index == last_index else "first",
        "the first task": lambda index: "second" if index in (0, last_index) else "first",
        "every task": lambda _: "third",
    }

    async def count_call(_call: object) -> None:
        nonlocal call_count
        call_count += 1

    async with Engine(directory / "home", dict.fromkeys(("first", "second", "third"), count_call)) as engine:
        write_graph(graph_path, workload, lambda _: "first")
        with print_duration("Parsing and compiling the file, as `run` also does"):
            plan_graph(graph_path, load_project(project), inputs={}, workspace=None, env={})
        for interface, amend_run in {"Python": amend_from_python, "CLI": amend_from_cli}.items():
            write_graph(graph_path, workload, lambda _: "first")
            run = await engine.run(graph_path)
            for name, get_function in scenarios.items():
                write_graph(graph_path, workload, get_function)
                rerun_count, call_count = (await engine.amend(run.id, dry_run=True)).counts["run again"], 0
                with print_duration(f"{interface}, editing {name}, dry run"):
                    await amend_run(engine, run.id, is_dry_run=True)
                with print_duration(f"{interface}, editing {name}, {rerun_count:,} run again"):
                    await amend_run(engine, run.id, is_dry_run=False)
                assert (await engine.wait(run.id)).counts == {"done": workload.size}
                assert call_count == rerun_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--shape", choices=SHAPES, default="layers")
    arguments = parser.parse_args()
    logging.getLogger("watchbill").setLevel(logging.ERROR)
    with TemporaryDirectory() as directory:
        asyncio.run(measure_amendments(Path(directory).resolve(), SHAPES[arguments.shape](arguments.tasks)))


if __name__ == "__main__":
    main()
