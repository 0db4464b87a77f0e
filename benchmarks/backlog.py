"""Measure the time to land a backlog, beside release 0.1.0, whose queue is serial.

`uv run benchmarks/backlog.py [CASE ...] [--tasks 8 14 32] [--work 2] [--check 6] [--seed 1]`

    green      Parallel tasks that finish together. The bound is the work plus two check durations.
    staggered  The same, but each task's work is longer by a random time of up to --spread seconds.
    cpu        The same as green, but the check uses --cpu-check seconds of CPU time. The bound is the work,
               one check of each task spread over the cores, and one more check.
    pair       Two tasks pass the check separately and fail it together. The bound is that of green.
    chain      Short commands are listed before a long chain. The bound is the longer of the critical path
               and the total work per slot.
    history    Short commands are listed before one long command, which only an earlier run can identify.
               The second run is timed. The bound is that of chain.

The wall time is that of the whole `watchbill run` command, with an engine already running. The check runs
are counted in the check's own log, and the landed tasks in git. The exit status is 1 if a result is wrong,
whatever the times are.
"""

import argparse
import json
import os
import random
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from releases import CURRENT_RELEASE, Release, extract_baseline
from scripted_repository import ScriptedRepository, ScriptedTask

CASES = ("green", "staggered", "cpu", "pair", "chain", "history")
START_OFFSET_SECONDS = 4
"""The delay between the starts of two concurrent releases, so that their checkouts do not compete for CPU."""
ROW_FORMAT = "{:<10} {:>5}  {:<8} {:>7} {:>8} {:>11} {:>8} {:>7} {:>7}  {}"


@dataclass(frozen=True)
class Measurement:
    wall_seconds: float
    finished_count: int
    """The number of tasks that landed, or of commands that are done."""
    check_count: int | None = None
    error: str = ""


def time_run(release: Release, directory: Path, workspace: Path, graph: object, run_count: int = 1) -> Any:
    """Run `graph` in `workspace` `run_count` times on `release`, with a home in `directory`. Return the wall
    time and the JSON view of the last run.
    """
    (graph_path := directory / "graph.yaml").write_text(json.dumps(graph))
    with release.start_engine(home := directory / "home"):
        for _ in range(run_count):
            start_time = time.perf_counter()
            run = release.run_cli(home, workspace, "run", str(graph_path), "--project", str(workspace))
            wall_seconds = time.perf_counter() - start_time
    return wall_seconds, run


@dataclass(frozen=True)
class LandingCase:
    tasks: list[ScriptedTask]
    delay_command: str
    bound_seconds: float
    is_cpu_bound: bool = False

    def measure_release(self, release: Release, directory: Path) -> Measurement:
        repository = ScriptedRepository(directory, self.delay_command)
        wall_seconds, run = time_run(release, directory, repository.path, repository.build_graph(self.tasks))
        landed_count, error = len(repository.list_landed_tasks(run["branch"])), ""
        expected_count = len({task.shared_resource or task.id for task in self.tasks})
        if landed_count != expected_count:
            error = f"expected {expected_count} tasks to land; the run is {run['state']}: {run['counts']}"
        elif repository.read_entries(run["branch"]) not in repository.list_checked_entries("passed"):
            error = "no check passed on the branch's tip"
        return Measurement(wall_seconds, landed_count, repository.count_check_runs(), error)


@dataclass(frozen=True)
class SchedulingCase:
    tasks: list[dict[str, Any]]
    slot_count: int
    bound_seconds: float
    run_count: int
    is_cpu_bound = False

    def measure_release(self, release: Release, directory: Path) -> Measurement:
        (workspace := directory / "workspace").mkdir()
        (workspace / "watchbill.yaml").write_text("{}")
        graph = {"maxConcurrency": self.slot_count, "tasks": self.tasks}
        wall_seconds, run = time_run(release, directory, workspace, graph, self.run_count)
        error = "" if run["state"] == "done" else f"the run is {run['state']}"
        return Measurement(wall_seconds, run["counts"].get("done", 0), error=error)


def build_landing_case(name: str, task_count: int, options: argparse.Namespace) -> LandingCase:
    rng, spread_seconds = random.Random(options.seed), options.spread if name == "staggered" else 0
    tasks = [
        ScriptedTask(f"task{index}", options.work + rng.uniform(0, spread_seconds))
        for index in range(task_count)
    ]
    for index in rng.sample(range(task_count), 2) if name == "pair" else ():
        tasks[index] = replace(tasks[index], shared_resource="shared")
    work_seconds = max(task.work_seconds for task in tasks)
    if name != "cpu":
        return LandingCase(tasks, f"sleep {options.check}", work_seconds + 2 * options.check)
    program = f"import time\nwhile time.process_time() < {options.cpu_check}: pass"
    bound_seconds = work_seconds + (max(task_count / (os.cpu_count() or 1), 1) + 1) * options.cpu_check
    return LandingCase(tasks, shlex.join([sys.executable, "-Sc", program]), bound_seconds, is_cpu_bound=True)


def build_scheduling_case(name: str, options: argparse.Namespace) -> SchedulingCase:
    """Return the case `name`, in which the short commands keep all slots but one busy for as long as the
    critical path takes.
    """
    rng, path_seconds = random.Random(options.seed), options.chain_length * options.step
    short_durations = [
        options.step * rng.uniform(0.25, 0.75) for _ in range(2 * options.chain_length * (options.slots - 1))
    ]
    tasks: list[dict[str, Any]] = [
        {"id": f"short{index}", "run": f"sleep {seconds:.3f}"}
        for index, seconds in enumerate(short_durations)
    ]
    if name == "history":
        tasks.append({"id": "long", "run": f"sleep {path_seconds}"})
    else:
        tasks += [
            {
                "id": f"link{index}",
                "run": f"sleep {options.step}",
                "dependencies": [f"link{index - 1}"][:index],
            }
            for index in range(options.chain_length)
        ]
    bound_seconds = max(path_seconds, (path_seconds + sum(short_durations)) / options.slots)
    return SchedulingCase(tasks, options.slots, bound_seconds, run_count=2 if name == "history" else 1)


def compare_releases(
    name: str, case: LandingCase | SchedulingCase, releases: list[Release], *, is_sequential: bool
) -> bool:
    """Print a row for the case `name` on each of `releases`, of which a first of two is the baseline, and
    return whether every result is correct. The releases run concurrently unless `is_sequential` is set or
    `case` is CPU-bound.
    """

    def measure_release(index: int) -> Measurement:
        time.sleep(0 if worker_count == 1 else index * START_OFFSET_SECONDS)
        with tempfile.TemporaryDirectory() as directory:
            return case.measure_release(releases[index], Path(directory).resolve())

    worker_count = 1 if is_sequential or case.is_cpu_bound else len(releases)
    with ThreadPoolExecutor(worker_count) as executor:
        measurements = list(executor.map(measure_release, range(len(releases))))
    for index, (release, measurement) in enumerate(zip(releases, measurements, strict=True)):
        row = ROW_FORMAT.format(
            name,
            len(case.tasks),
            release.name,
            f"{measurement.wall_seconds:.1f}",
            f"{case.bound_seconds:.1f}",
            f"{measurement.wall_seconds / case.bound_seconds:.2f}x",
            f"{measurements[0].wall_seconds / measurement.wall_seconds:.2f}x" if index else "",
            "" if measurement.check_count is None else measurement.check_count,
            measurement.finished_count,
            measurement.error,
        )
        print(row.rstrip(), flush=True)
    return not any(measurement.error for measurement in measurements)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument(
        "--tasks", type=int, nargs="+", default=[14], help="sizes of green, staggered and cpu"
    )
    parser.add_argument("--pair-tasks", type=int, default=16, help="size of pair")
    parser.add_argument("--work", type=float, default=2, help="seconds of each task's work")
    parser.add_argument("--check", type=float, default=2, help="seconds of a check that sleeps")
    parser.add_argument("--cpu-check", type=float, default=0.5, help="CPU seconds of a CPU-bound check")
    parser.add_argument("--spread", type=float, default=8, help="seconds over which finishes are staggered")
    parser.add_argument("--slots", type=int, default=4, help="maxConcurrency of chain and history")
    parser.add_argument("--chain-length", type=int, default=6, help="steps on the critical path")
    parser.add_argument("--step", type=float, default=1.5, help="seconds of each step on the critical path")
    parser.add_argument("--seed", type=int, default=1, help="seed of the durations and the incompatible pair")
    parser.add_argument("--sequential", action="store_true", help="never run the releases concurrently")
    parser.add_argument("--no-baseline", action="store_true", help="measure only this checkout")
    options = parser.parse_args()
    if unknown_cases := set(options.cases).difference(CASES):
        parser.error(f"there is no case {unknown_cases.pop()!r}; choose from {', '.join(CASES)}")
    return options


def main() -> None:
    options, is_correct = parse_arguments(), True
    with tempfile.TemporaryDirectory() as directory:
        baselines = [] if options.no_baseline else [extract_baseline(Path(directory, "baseline"))]
        header = "case,tasks,release,wall s,bound s,wall/bound,speedup,checks,landed,"
        print(ROW_FORMAT.format(*header.split(",")).rstrip())
        for name in options.cases or CASES:
            task_counts = [options.pair_tasks] if name == "pair" else options.tasks
            for case in (
                [build_scheduling_case(name, options)]
                if name in ("chain", "history")
                else [build_landing_case(name, task_count, options) for task_count in task_counts]
            ):
                is_correct &= compare_releases(
                    name, case, [*baselines, CURRENT_RELEASE], is_sequential=options.sequential
                )
    sys.exit(not is_correct)


if __name__ == "__main__":
    main()
