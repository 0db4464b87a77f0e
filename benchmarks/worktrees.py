"""Measure the cost of an isolated task against the equivalent manual git commands.

`uv run benchmarks/worktrees.py [FILES [CONCURRENCY]]`

Watchbill fsyncs each commit and ref, and by default git does not, so git is timed both ways.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from watchbill import Engine

TASK_COUNT_BY_FILE_COUNT = {0: 60, 3000: 8}
"""The number of tasks to time, by the repository's initial number of files."""


def run_git(directory: Path, *arguments: str | Path) -> None:
    identity = ("-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost")
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def create_repository(directory: Path, file_count: int) -> None:
    """Create a repository in `directory` with `file_count` 2 KB files, 30 per subdirectory, packed like a
    clone.
    """
    run_git(directory.parent, "init", directory)
    for index in range(file_count):
        path = directory / f"package{index // 30}" / f"module{index}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"value_{index}_{line} = {line}\n" for line in range(100)))
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--allow-empty", "-m", "Start")
    run_git(directory, "gc")


def measure_plain_git(repository: Path, task_count: int, concurrency: int = 1) -> float:
    """Return the seconds that git takes to add a worktree, commit a file, merge and clean up for `task_count`
    tasks in `repository`.

    Commands run sequentially. Each batch of `concurrency` tasks shares a base commit, so the batch needs true
    merges.
    """
    with tempfile.TemporaryDirectory() as scratch:
        run_worktree, branch = Path(scratch, "run"), f"bare-{Path(scratch).name}"
        names = [f"{branch}-{index}" for index in range(task_count)]
        start_time = time.perf_counter()
        run_git(repository, "worktree", "add", "-b", branch, run_worktree)
        for first_index in range(0, task_count, concurrency):
            worktrees = {task: Path(scratch, task) for task in names[first_index : first_index + concurrency]}
            for task, worktree in worktrees.items():
                run_git(run_worktree, "worktree", "add", "-b", task, worktree)
            for task, worktree in worktrees.items():
                subprocess.run(["sh", "-c", f"echo > {task}"], cwd=worktree, check=True)
                run_git(worktree, "add", "--all")
                run_git(worktree, "commit", "-m", task)
                run_git(run_worktree, "merge", "--no-edit", task)
                run_git(run_worktree, "worktree", "remove", worktree)
                run_git(run_worktree, "branch", "-d", task)
        elapsed = time.perf_counter() - start_time
        run_git(repository, "worktree", "remove", run_worktree)
        run_git(repository, "branch", "-D", branch)
        return elapsed


async def measure_engine(directory: Path, task_count: int, concurrency: int) -> float:
    """Return the seconds that the engine takes to run `task_count` isolated tasks, `concurrency` at a time,
    in the repository `directory`.

    The agent of each task writes one file.
    """
    settings = """backend: sh\nbackends: {sh: {type: command, command: [sh, -c, 'echo > $WATCHBILL_TASK']}}"""
    (directory / "watchbill.yaml").write_text(settings + "\ndefaults: {maxCost: null}")
    # With a command task in the graph, the run's worktree is checked for uncommitted changes before each
    # merge.
    writers = [{"id": f"task{n}", "dependencies": "command"} for n in range(task_count)]
    graph = {"maxConcurrency": concurrency, "tasks": [{"id": "command", "run": "true"}, *writers]}
    async with Engine(directory.with_name("home")) as engine:
        await engine.run({"tasks": [{"id": "warm-up"}]}, project=directory)
        start_time = time.perf_counter()
        run = await engine.run(graph, project=directory)
        elapsed = time.perf_counter() - start_time
    # Fails unless every task was merged.
    run_git(directory, "rev-parse", *(f"{run.branch}:task{n}" for n in range(task_count)))
    return elapsed


def compare_with_git(file_count: int, concurrency: int) -> None:
    task_count, plain_times, fsync_times, engine_times = (
        TASK_COUNT_BY_FILE_COUNT.get(file_count, 8),
        [],
        [],
        [],
    )
    for _ in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            create_repository(directory := Path(scratch, "repository"), file_count)
            plain_times.append(measure_plain_git(directory, task_count, concurrency))
            run_git(directory, "config", "core.fsync", "committed,reference")
            fsync_times.append(measure_plain_git(directory, task_count, concurrency))
            engine_times.append(asyncio.run(measure_engine(directory, task_count, concurrency)))
    plain_ms, fsync_ms, engine_ms = (
        statistics.median(times) / task_count * 1000 for times in (plain_times, fsync_times, engine_times)
    )
    print(
        f"{file_count} files, {concurrency} at once: Watchbill {engine_ms:.1f} ms a task; "
        f"git {plain_ms:.1f} ms ({engine_ms / plain_ms:.2f}x); "
        f"synced git {fsync_ms:.1f} ms ({engine_ms / fsync_ms:.2f}x)"
    )


def main() -> None:
    arguments = [int(argument) for argument in sys.argv[1:]]
    for file_count in arguments[:1] or TASK_COUNT_BY_FILE_COUNT:
        for concurrency in arguments[1:] or (1, 8):
            compare_with_git(file_count, concurrency)


if __name__ == "__main__":
    main()
