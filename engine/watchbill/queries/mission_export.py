"""Export of each mission to its directory: shortly after a commit, and immediately when the run is
quiescent.
"""

import asyncio
import logging
import threading
import time

from watchbill.queries.report import write_mission_directory
from watchbill.runtime.batch_processor import BatchResult
from watchbill.runtime.commit_loop import CommitLoop

log = logging.getLogger("watchbill")
_MIN_EXPORT_DELAY_SECONDS = 1.0
_MAX_CPU_FRACTION = 0.01
"""The maximum fraction of time spent exporting one mission, so that a large mission is exported less
often.
"""


class MissionExporter:
    def __init__(self, loop: CommitLoop) -> None:
        self._loop = loop
        self._export_timers: dict[str, asyncio.TimerHandle] = {}
        self._export_seconds: dict[str, float] = {}
        self._export_lock = threading.Lock()
        loop.listeners.append(self._handle_commit)

    def close(self) -> None:
        for run_id in list(self._export_timers):
            self._export_mission_now(run_id)
        with self._export_lock:  # The ledger is about to close.
            self._export_timers.clear()

    def _handle_commit(self, batch: BatchResult) -> None:
        changes = batch.changes
        for run in changes.runs:
            if run.mission and (run.is_killing_processes or run.quiesced_at is not None):
                self._export_mission_now(run.id)
            elif (
                run.mission
                and run.id not in self._export_timers
                and any(entry.run == run.id for entry in changes.journal)
            ):
                delay_seconds = max(
                    _MIN_EXPORT_DELAY_SECONDS, self._export_seconds.get(run.id, 0) / _MAX_CPU_FRACTION
                )
                self._export_timers[run.id] = asyncio.get_running_loop().call_later(
                    delay_seconds, self._export_mission_in_thread, run.id
                )

    def _export_mission_now(self, run_id: str) -> None:
        if timer := self._export_timers.pop(run_id, None):
            timer.cancel()
        self._export_mission(run_id)
        self._export_seconds.pop(run_id, None)

    def _export_mission_in_thread(self, run_id: str) -> None:
        del self._export_timers[run_id]
        asyncio.get_running_loop().run_in_executor(None, self._export_mission, run_id)

    def _export_mission(self, run_id: str) -> None:
        with self._export_lock:
            start_time = time.thread_time()
            try:
                with self._loop.ledger.open_snapshot() as records:
                    write_mission_directory(records, run_id, self._loop.home.get_mission_directory(run_id))
            except Exception:
                log.exception("Could not write the directory of mission %s", run_id)
            self._export_seconds[run_id] = time.thread_time() - start_time
