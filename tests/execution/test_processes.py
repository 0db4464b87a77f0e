"""The order in which a turn's processes are signalled."""

import os
import signal
import time
from types import SimpleNamespace

from tests.support.cli_runner import wait_until_async
from watchbill.execution.process import processes
from watchbill.execution.process.shim import Shim
from watchbill.execution.process.turn_directory import TurnDirectory

DEPTH = 8
# Each shell starts the next and ignores SIGTERM. The last leaves an orphan, as a tool's `&` does.
NESTED_SCRIPT = """
trap '' TERM
echo $$ >> pids
if test $1 -gt 1; then sh nested.sh $(($1 - 1)); exit; fi
(sleep 600 & echo $! >> pids)
touch ready
exec sleep 600
"""


async def test_no_process_is_signalled_before_its_ancestors(home, tmp_path, monkeypatch):
    sent_signals, send_signal = [], processes.send_signal

    def record_signal(process, signal_number):
        sent_signals.append((process.pid, signal_number))
        send_signal(process, signal_number)

    def get_fake_time():
        """Return a monotonic time at which the grace period has expired exactly if SIGTERM has been sent."""
        return time.monotonic() + processes.KILL_GRACE_SECONDS * any(
            sent_number == signal.SIGTERM for _, sent_number in sent_signals
        )

    monkeypatch.setattr(processes, "send_signal", record_signal)
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=get_fake_time))
    monkeypatch.setattr(processes, "KILL_GRACE_SECONDS", 3600)
    turn_directory = TurnDirectory(home.get_turn_directory("run", "turn.1"))
    turn_directory.reserve_turn()
    turn_directory.write_file("stdin", b"")
    (tmp_path / "nested.sh").write_text(NESTED_SCRIPT)
    argv = ["sh", "nested.sh", str(DEPTH)]
    shim = Shim(turn_directory, argv, os.environ, tmp_path, output_mode="log", on_exit=lambda: None)
    await wait_until_async((tmp_path / "ready").exists)
    await processes.ProcessScanner().kill_processes(turn_directory.path, shim.pid)
    await wait_until_async(lambda: shim.has_exited)
    shim.release_process()

    started_pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
    assert sent_signals[0] == (shim.pid, signal.SIGKILL)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        assert [
            pid
            for pid, sent_number in dict.fromkeys(sent_signals)
            if sent_number == signal_number and pid in started_pids
        ] == started_pids


async def test_a_single_turn_scan_skips_other_turns_and_is_not_reused_for_a_full_scan(home, tmp_path):
    scanner, shims = processes.ProcessScanner(), {}
    for name in ("first.1", "second.1"):
        directory = TurnDirectory(home.get_turn_directory("run", name))
        directory.reserve_turn()
        directory.write_file("stdin", b"")
        argv = ["sh", "-c", f"touch {name}; exec sleep 600"]
        shims[directory.path] = Shim(
            directory, argv, os.environ, tmp_path, output_mode="log", on_exit=lambda: None
        )
        await wait_until_async((tmp_path / name).exists)
    first, second = shims

    async def list_visible_turns(shim_pid):
        snapshot = await scanner.take_snapshot(max_age_seconds=3600, shim_pid=shim_pid)
        return [directory for directory in shims if snapshot.find_processes(directory)]

    try:
        assert await list_visible_turns(shims[first].pid) == [first]
        assert await list_visible_turns(shims[second].pid) == [second]
        assert await list_visible_turns(None) == [first, second]
        await scanner.kill_processes(first, shims[first].pid)
        assert (await scanner.find_processes(first), bool(await scanner.find_processes(second))) == ([], True)
    finally:
        await scanner.kill_processes(first.parent)
        await wait_until_async(lambda: all(shim.has_exited for shim in shims.values()))
        for shim in shims.values():
            shim.release_process()
