"""Measure process turns: the transition time between tasks, and the delay in killing a stalled turn.

`uv run benchmarks/turns.py [transitions] [stalls] [--bernstein PATH] [--rounds 3]`

With the path of an installed `bernstein`, both CLIs also run the same graphs of shell commands, each with an
empty environment and its own home. Use `unshare -n` to block their network access.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from watchbill import Engine
from watchbill.execution.process.shim import SCRIPTS

TASK_COUNT, STALLED_TURN_COUNT, IDLE_TIMEOUT_SECONDS = 500, 200, 5
CONCURRENCY_BY_SHAPE = {"chain": 1, "wide": 8}
"""The concurrency of each graph shape. Bernstein's CLI always runs eight tasks at once."""
TIMESTAMP_COMMAND = "test -e first || : > first; : > last"
SETTINGS = f"""
backend: quick
backends:
  quick: {{type: command, command: [/bin/sh, -c, "true"]}}
  stamping: {{type: command, command: [/bin/sh, -c, "{TIMESTAMP_COMMAND}"]}}
  hanging: {{type: command, command: [sh, hang.sh]}}
defaults: {{maxCost: null, assignee: explorer}}
"""
# The script records the times of its last progress and of its SIGTERM, by its own clock.
HANG_SCRIPT = """
grep -q IDLE_TIMEOUT && exec cat "../$WATCHBILL_TASK"
trap 'echo $since $(date +%s.%N) > "../$WATCHBILL_TASK"; exit' TERM
since=$(date +%s.%N); echo started; while :; do sleep 600 & wait; done
"""


def list_dependencies(n, concurrency):
    return [f"t{n - 1}"] if n and concurrency == 1 else []


def build_graph(concurrency, size=TASK_COUNT, **fields):
    tasks = [
        {"id": f"t{n}", "dependencies": list_dependencies(n, concurrency), **fields} for n in range(size)
    ]
    return {"maxConcurrency": concurrency, "tasks": tasks}


def run_shim_baseline(project, concurrency):
    """Run the tasks through the shim alone, `concurrency` at a time, with no engine and no ledger.

    The turn directories are created in a sibling directory of `project`.
    """
    directory = Path(tempfile.mkdtemp(dir=project.parent))

    def run_turn(n):
        (turn_directory := directory / str(n)).mkdir()
        (turn_directory / "stdin").touch()
        subprocess.run(
            ["/bin/sh", "-c", SCRIPTS["result"], turn_directory, "/bin/sh", "-c", "true"], check=True
        )

    with ThreadPoolExecutor(concurrency) as pool:
        list((pool.map if concurrency > 1 else map)(run_turn, range(TASK_COUNT)))


async def measure_transitions(engine, project, rounds):
    async def run_graph(concurrency, **fields):
        assert (await engine.run(build_graph(concurrency, **fields), project=project)).state == "done"

    variants = {
        "bare shim": partial(asyncio.to_thread, run_shim_baseline, project),
        'run: "true"': partial(run_graph, run="true"),
        "command agent": run_graph,
    }
    for shape, concurrency in CONCURRENCY_BY_SHAPE.items():
        times = {name: [] for name in variants}
        for _, (name, variant) in itertools.product(range(rounds), variants.items()):
            start_time = time.perf_counter()
            await variant(concurrency)
            times[name].append((time.perf_counter() - start_time) / TASK_COUNT * 1000)
        for name, samples in times.items():
            ratio = statistics.median(samples) / statistics.median(times["bare shim"])
            print(f"{shape}, {name}: {statistics.median(samples):.2f} ms a task, {ratio:.2f}x the shim")


async def measure_stalls(engine, project):
    tasks = [{"id": str(n), "assignee": "hanging"} for n in range(STALLED_TURN_COUNT)]
    run = await engine.run(
        {"maxConcurrency": STALLED_TURN_COUNT, "idleTimeout": f"{IDLE_TIMEOUT_SECONDS}s", "tasks": tasks},
        project=project,
    )
    assert run.state == "done"
    delays = [
        float(kill_time) - float(progress_time) - IDLE_TIMEOUT_SECONDS
        for progress_time, kill_time in (ticket.output.split() for ticket in run.tickets)
    ]
    print(
        f"stall: signalled {statistics.median(delays):.2f} s late, at worst {max(delays):.2f} s, "
        f"with {STALLED_TURN_COUNT} live"
    )


def compare_with_bernstein(project, bernstein, rounds):
    """Compare Watchbill's CLI with the executable `bernstein` by running the same graphs `rounds` times in
    `project`.

    Transitions are timed from the first task to the last, which excludes start-up.
    """
    (empty_directory := project.parent / "bin").mkdir()
    env = {
        "HOME": str(project.parent),
        "PATH": str(empty_directory),
        "DO_NOT_TRACK": "1",
        "BERNSTEIN_TELEMETRY": "0",
    }
    call = partial(subprocess.run, cwd=project, env=env, check=True, capture_output=True)
    watchbill = [sys.executable, "-m", "watchbill"]

    def build_workflow(concurrency):
        nodes = [
            {"id": f"t{n}", "depends_on": list_dependencies(n, concurrency), "command": TIMESTAMP_COMMAND}
            for n in range(TASK_COUNT)
        ]
        return {"name": "timed", "description": "Timed.", "nodes": nodes}

    def time_command(command, document):
        (project / "timed.yaml").write_text(json.dumps(document))
        (project / "first").unlink(missing_ok=True)
        start_time = time.perf_counter()
        call([*command, "./timed.yaml"])
        first, last = ((project / name).stat().st_mtime for name in ("first", "last"))
        return (last - first) / (TASK_COUNT - 1) * 1000, time.perf_counter() - start_time

    programs = {
        "Bernstein": ([bernstein, "workflow", "run"], build_workflow),
        "run:": ([*watchbill, "run"], partial(build_graph, run=TIMESTAMP_COMMAND)),
        "command agent": ([*watchbill, "run"], partial(build_graph, assignee="stamping")),
    }
    for command in ([bernstein, "init"], [bernstein, "trust"], [*watchbill, "engine", "start"]):
        call(command)
    try:
        for (shape, concurrency), (name, (command, document)) in itertools.product(
            CONCURRENCY_BY_SHAPE.items(), programs.items()
        ):
            times = [time_command(command, document(concurrency)) for _ in range(rounds)]
            transition_ms, total_seconds = map(statistics.median, zip(*times, strict=True))
            print(
                f"{shape}, {name}: {transition_ms:.2f} ms a hand-over; "
                f"{total_seconds:.2f} s for the whole command"
            )
    finally:
        call([*watchbill, "engine", "stop"])


async def main(directory, parts, bernstein, rounds):
    project = directory / "project"
    project.mkdir()
    (project / "watchbill.yaml").write_text(SETTINGS)
    (project / "hang.sh").write_text(HANG_SCRIPT)
    if bernstein:
        compare_with_bernstein(project, os.path.abspath(bernstein), rounds)
    benchmarks = {"transitions": partial(measure_transitions, rounds=rounds), "stalls": measure_stalls}
    async with Engine(directory / "home") as engine:
        for part in parts or (() if bernstein else benchmarks):
            await benchmarks[part](engine, project)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--bernstein", metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), **vars(parser.parse_args())))
