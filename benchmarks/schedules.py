"""Measure an idle engine's CPU usage with 10,000 schedules, and check that each fires exactly once.

`uv run benchmarks/schedules.py [--count 10000] [--idle 20]`

All schedules fire at the same time, and each starts a run of one command.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from watchbill import connect
from watchbill.client.daemon_control import ensure_engine, stop_engine
from watchbill.runtime import requests
from watchbill.schedules.recurrence import Recurrence
from watchbill.schedules.schedule import Schedule, ScheduleTarget


async def main(directory, count, idle):
    project, fired_file = directory / "project", directory / "project/fired"
    project.mkdir()
    fired_file.touch()
    (project / "graph.yaml").write_text(
        "inputs: {n: null}\ntasks: [{id: a, run: 'echo $WATCHBILL_INPUT_N >> fired'}]"
    )
    async with connect(directory / "home") as client:
        engine = psutil.Process(ensure_engine(client.home, "standing").pid)
        fire_time = time.time() + count * 0.008 + idle + 1
        try:
            for n in range(count):
                job = ScheduleTarget(
                    graph=str(project / "graph.yaml"), inputs={"n": str(n)}, project=str(project)
                )
                schedule = Schedule(
                    name=f"s{n}",
                    job=job,
                    calendar=Recurrence(zone="UTC", at=fire_time),
                    directory=".",
                    due=fire_time,
                )
                await client.perform(requests.AddSchedule(schedule=schedule, env={}))
            assert time.time() + idle < fire_time, "adding them took too long to measure an idle engine"
            initial_cpu = sum(engine.cpu_times()[:2])
            await asyncio.sleep(idle)
            print(
                f"idle with {count} schedules: "
                f"{(sum(engine.cpu_times()[:2]) - initial_cpu) / idle:.2%} of a core"
            )
            while len(fired_file.read_text().split()) < count and time.time() < fire_time + 600:
                await asyncio.sleep(0.5)
            delay_seconds = time.time() - fire_time
            await asyncio.sleep(2)
        finally:
            stop_engine(client.home)
    firings = Counter(fired_file.read_text().split())
    missed_count, duplicate_count = count - len(firings), sum(firings.values()) - len(firings)
    print(
        f"{missed_count} missed and {duplicate_count} fired twice; "
        f"the last ran {delay_seconds:.1f} s after they all fell due"
    )
    return missed_count + duplicate_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument(
        "--idle", type=float, default=20, help="for how many seconds the idle engine is watched"
    )
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(asyncio.run(main(Path(scratch), **vars(parser.parse_args())))))
