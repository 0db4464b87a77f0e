"""Tests that a short turn skips the process scan only if it provably left no process running."""

import os

import pytest

from tests.support.cli_runner import wait_until_async
from watchbill.execution.process import pid_range_check
from watchbill.execution.process.shim import Shim
from watchbill.execution.process.turn_directory import TurnDirectory

pytestmark = pytest.mark.skipif(
    pid_range_check.read_fork_count() is None, reason="the system does not count its processes"
)


@pytest.mark.parametrize(
    "script", ["sleep 600 &", "env -i sleep 600 &", "setsid sleep 600 &", "(sh -c 'setsid sleep 600 &' &)"]
)
async def test_a_background_process_of_a_short_turn_is_detected(home, tmp_path, script):
    turn_directory = TurnDirectory(home.get_turn_directory("run", "turn.1"))
    turn_directory.reserve_turn()
    turn_directory.write_file("stdin", b"")
    initial_fork_count = pid_range_check.read_fork_count()
    shim = Shim(
        turn_directory, ["sh", "-c", script], os.environ, tmp_path, output_mode="log", on_exit=lambda: None
    )
    await wait_until_async(lambda: shim.has_exited)
    assert not shim.has_process_tree_exited(initial_fork_count)
    shim.release_process()


@pytest.mark.parametrize(
    ("pid_offset", "fork_count", "expected"),
    [(3, 4, True), (3, 2**15 + 4, False), (-50, 4, False), (5000, 4, False), (3, 0, False)],
    ids=["few", "full cycle", "wrapped", "many", "constant counter"],
)
def test_the_scan_is_skipped_only_for_a_short_contiguous_pid_range(
    monkeypatch, pid_offset, fork_count, expected
):
    shim_pid = 2**23  # Above the maximum pid, so no later pid exists.
    monkeypatch.setattr(pid_range_check, "read_small_file", lambda path: str(shim_pid + pid_offset).encode())
    monkeypatch.setattr(pid_range_check, "read_fork_count", lambda: 100 + fork_count)
    assert pid_range_check.is_pid_range_clear(shim_pid, 100, ()) is expected
