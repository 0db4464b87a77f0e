"""Limits on the output of background processes, which keep writing to the directory of the turn that started
them.
"""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from watchbill.backends.command import MAX_STDOUT_BYTES
from watchbill.execution.process.processes import ProcessScanner, is_alive
from watchbill.execution.process.turn_directory import TurnDirectory

POLL_INTERVAL_SECONDS = 1.0


class BackgroundProcessMonitor:
    """A monitor that limits the output files of background processes.

    The monitor scans only after a turn or a tracked process has ended, and has no timer while no process is
    tracked.
    """

    def __init__(self, scanner: ProcessScanner, runs_directory: Path) -> None:
        self._scanner = scanner
        self._runs_directory = runs_directory
        self._ended_turn_directories: set[Path] = set()
        self._task: asyncio.Task[None] | None = None
        self.last_seen_at = 0.0
        """The monotonic time at which a background process was last observed."""

    def start_monitoring(self, turn_directory: Path | None = None) -> None:
        """Monitor the background processes of the ended turn in `turn_directory`, and those started before
        the current process.
        """
        if turn_directory:
            self._ended_turn_directories.add(turn_directory)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_trim_loop())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run_trim_loop(self) -> None:
        processes_by_turn: dict[Path, list[psutil.Process]] | None = None
        while processes_by_turn is None or processes_by_turn or self._ended_turn_directories:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if (
                processes_by_turn is None
                or self._ended_turn_directories
                or not all(any(map(is_alive, processes)) for processes in processes_by_turn.values())
            ):
                processes_by_turn = await self._find_processes(processes_by_turn or ())
            for turn_directory in map(TurnDirectory, processes_by_turn):
                self.last_seen_at = time.monotonic()
                # The run may have been pruned, or the disk may be temporarily full.
                with suppress(OSError):
                    turn_directory.trim_stderr()
                    # Otherwise stdout holds an agent's unread events.
                    if turn_directory.has_status():
                        turn_directory.truncate_stdout(MAX_STDOUT_BYTES)

    async def _find_processes(self, known_directories: Collection[Path]) -> dict[Path, list[psutil.Process]]:
        """Return the background processes by turn directory.

        `known_directories` are queried explicitly, since a process that cleared its environment is found no
        other way.
        """
        candidates, self._ended_turn_directories = {*known_directories, *self._ended_turn_directories}, set()
        snapshot = await self._scanner.take_snapshot()
        candidates.update(snapshot.find_turns_with_background_processes(self._runs_directory))
        return {
            directory: processes
            for directory in candidates
            if (processes := snapshot.find_processes(directory))
        }
