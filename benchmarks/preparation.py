"""Measure the preparation of a task's worktree against `git worktree add` plus the install.

`uv run benchmarks/preparation.py REPOSITORY [--tasks 20] [--concurrency 4] [--check COMMAND]`

The repository needs a lock file from which `setup` is inferred, and its package manager must be on PATH. It
is cloned. Each side has its own package cache, which a first task fills before the others are timed. The
manual side uses the package manager's defaults, which may hard-link files from that cache. Watchbill's time
runs from the start of a ticket's first step to the start of its agent.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from watchbill import Engine
from watchbill.core.model.ticket import PipelineStep
from watchbill.provisioning.inference import infer_setup

_worktree_list_lock = Lock()


def run_git(directory: Path, *arguments: str | Path) -> None:
    subprocess.run(["git", *arguments], cwd=directory, check=True, capture_output=True)


def measure_manual_task(repository: Path, name: str, command: str) -> float:
    """Return the seconds to add the worktree `name` to `repository` and run the install `command` in it."""
    worktree = repository.with_name(name)
    with _worktree_list_lock:  # `git worktree` fails on the incomplete entry of a concurrent command.
        start_time = time.perf_counter()
        run_git(repository, "worktree", "add", "--detach", worktree)
    subprocess.run(
        ["sh", "-ec", command], cwd=worktree, env=os.environ | {"HUSKY": "0"}, check=True, capture_output=True
    )
    elapsed = time.perf_counter() - start_time
    subprocess.run(["rm", "-rf", worktree], check=True)
    return elapsed


async def measure_engine(
    repository: Path, task_count: int, concurrency: int, check: str
) -> tuple[list[float], list[float]]:
    """Run `task_count` tasks with `check` in `repository`, `concurrency` at a time, and return the
    preparation seconds of the tasks that ran `setup` and of those that did not.
    """
    backend = {"type": "command", "command": ["sh", "-c", "echo > $WATCHBILL_TASK.txt"]}
    settings = {"backend": "sh", "backends": {"sh": backend}, "defaults": {"maxCost": None}, "hooks": False}
    (repository / "watchbill.yaml").write_text(json.dumps(settings))
    tasks = [{"id": f"task{index}", "checks": [check]} for index in range(task_count)]
    async with Engine(repository.with_name("home")) as engine:
        run = await engine.run({"maxConcurrency": concurrency, "tasks": tasks}, project=repository)
        with engine.open_snapshot() as records:
            turns = records.list_turns(run.id)
    if run.warnings:
        raise SystemExit(f"the run has warnings: {run.warnings}")
    # Fails unless every task landed.
    run_git(repository, "rev-parse", *(f"{run.branch}:{task['id']}.txt" for task in tasks))
    start_times: dict[int, dict[PipelineStep, float]] = defaultdict(dict)
    for turn in sorted(turns, key=lambda turn: turn.started_at):
        start_times[turn.ticket].setdefault(turn.step, turn.started_at)
    cold_seconds: list[float] = []
    warm_seconds: list[float] = []
    for times in start_times.values():
        if PipelineStep.WORK in times:
            samples = cold_seconds if PipelineStep.SETUP in times else warm_seconds
            samples.append(times[PipelineStep.WORK] - times[PipelineStep.WORKTREE])
    return cold_seconds, warm_seconds


def format_samples(seconds: list[float]) -> str:
    if not seconds:
        return "0 tasks"
    median, mean = statistics.median(seconds), statistics.mean(seconds)
    return f"{len(seconds)} tasks, median {median:.2f} s, mean {mean:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the preparation of a task's worktree.")
    parser.add_argument("repository", type=Path)
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--check", default="true", help="a command that must pass in every worktree")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        repository = Path(directory, "repository")
        run_git(Path(directory), "clone", arguments.repository.resolve(), repository)
        setup = infer_setup(
            "", lambda path: (repository / path).read_bytes() if (repository / path).is_file() else None
        )
        if setup is None:
            raise SystemExit(f"{arguments.repository} has no lock file from which to infer `setup`")
        measure_manual_task(repository, "warm-up", setup.command)
        with ThreadPoolExecutor(arguments.concurrency) as executor:
            names = [f"manual{index}" for index in range(arguments.tasks)]
            manual_seconds = list(
                executor.map(lambda name: measure_manual_task(repository, name, setup.command), names)
            )
        print(f"git worktree add && {setup.command}: {format_samples(manual_seconds)}", flush=True)
        first_seconds, _ = asyncio.run(measure_engine(repository, 1, 1, arguments.check))
        print(f"Watchbill with an empty package cache: {format_samples(first_seconds)}", flush=True)
        cold_seconds, warm_seconds = asyncio.run(
            measure_engine(repository, arguments.tasks, arguments.concurrency, arguments.check)
        )
    engine_seconds = cold_seconds + warm_seconds
    print(f"Watchbill: {format_samples(engine_seconds)}")
    print(f"  with setup: {format_samples(cold_seconds)}")
    print(f"  from the pool: {format_samples(warm_seconds)}")
    for statistic in (statistics.median, statistics.mean):
        speedup = statistic(manual_seconds) / statistic(engine_seconds)
        print(f"Speedup of the {statistic.__name__}: {speedup:.1f}x")


if __name__ == "__main__":
    main()
