import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from watchbill.core.model.turn import Turn
from watchbill.execution.process import monitor as watch_module
from watchbill.execution.process.change_detection import ChangeDetector
from watchbill.execution.process.monitor import TurnMonitor
from watchbill.execution.process.process_spec import build_shell_spec
from watchbill.execution.process.turn_directory import TurnDirectory


@pytest.mark.parametrize(("write_age_seconds", "expected_idle_seconds"), [(40, 40), (3600, 60), (-3600, 0)])
def test_idle_time_starts_at_the_write_but_not_before_the_previous_poll(
    tmp_path, monkeypatch, write_age_seconds, expected_idle_seconds
):
    turn_directory, real_monotonic = TurnDirectory(tmp_path), time.monotonic
    spec = build_shell_spec(
        Turn("run", 0, 1, "turn", "run", time.time()),
        turn_directory,
        tmp_path,
        None,
        can_stall=True,
        is_last_check=False,
    )
    monitor = TurnMonitor(spec, ChangeDetector(tmp_path))
    monkeypatch.setattr(time, "monotonic", lambda: real_monotonic() + 60)
    turn_directory.stdout_path.write_text("started\n")
    os.utime(turn_directory.stdout_path, (0, time.time() - write_age_seconds))
    asyncio.run(monitor.read_output())
    assert monitor.idle_seconds == pytest.approx(expected_idle_seconds, abs=5)


def test_time_on_a_full_disk_counts_towards_no_timeout(disk, tmp_path, monkeypatch):
    turn, clock = Turn("run", 0, 1, "turn", "run", time.time()), SimpleNamespace(now=0)
    monkeypatch.setattr(watch_module, "time", SimpleNamespace(monotonic=lambda: clock.now, time=time.time))
    spec = build_shell_spec(
        turn, TurnDirectory(disk.path), tmp_path, None, can_stall=True, is_last_check=False
    )
    monitor = TurnMonitor(spec, ChangeDetector(tmp_path))

    def read_after_delay(seconds):
        clock.now += seconds
        asyncio.run(monitor.read_output())
        return monitor.idle_seconds, monitor.runtime_seconds

    assert read_after_delay(10) == (10, 10)
    disk.fill()
    assert read_after_delay(3600) == (10, 10)
    disk.free_space()
    assert [read_after_delay(1), read_after_delay(5)] == [(10, 10), (15, 15)]
