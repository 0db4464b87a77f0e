"""Execution of a turn on a worker, from its specification to its result.

Execution continues while Temporal is unreachable.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial

from msgspec import json

from watchbill.cluster.git_retry import run_with_retries
from watchbill.cluster.messages import LOG_FILES, RESULT_FILE, Heartbeat
from watchbill.cluster.payloads import RemoteTurnResult, WorkerTurnSpec, decode_progress, mark_lost_on_worker
from watchbill.cluster.worker_workspace import WorkerWorkspace
from watchbill.core.model.events import (
    OutputLimitExceeded,
    ProgressSampled,
    TurnEnded,
    TurnEvent,
    UsageReported,
)
from watchbill.core.model.outcome import Usage
from watchbill.core.model.turn import TurnProgress
from watchbill.errors import WatchbillError
from watchbill.execution.process.change_detection import ChangeDetector
from watchbill.execution.process.processes import ProcessScanner
from watchbill.execution.supervision import TurnSupervisor
from watchbill.execution.turn_finalization import finalize_turn
from watchbill.git import filesystem
from watchbill.git.cancellation import REMOTE_GRACE_SECONDS, CancelScope, current_scope
from watchbill.home import Home

_PROGRESS_FILE = "vitals"
_SAMPLES_PER_IDLE_TIMEOUT = 16
_MAX_SAMPLE_INTERVAL_SECONDS = 5.0


class WorkerTurn:
    def __init__(
        self, home: Home, turn_spec: WorkerTurnSpec, scanner: ProcessScanner, change_detector: ChangeDetector
    ) -> None:
        self._turn_spec, self.turn = turn_spec, turn_spec.turn
        self._workspace = WorkerWorkspace(home, turn_spec)
        self._turn_directory = self._workspace.turn_directory
        turn_spec.turn.progress = self._progress = self._load_progress()
        self._supervisor = TurnSupervisor(
            self._workspace.build_process_spec, scanner, change_detector, self._handle_event
        )
        self._git_scope = CancelScope()
        self._usage: Usage | None = None
        self._exceeded_output_limit: int | None = None
        self._last_sampled_at = time.monotonic()

    def _load_progress(self) -> TurnProgress:
        """Return the last saved progress sample, or zero progress if its file is missing or invalid."""
        try:
            return decode_progress((self._turn_directory.path / _PROGRESS_FILE).read_bytes())
        except (OSError, ValueError):
            return TurnProgress()

    def build_heartbeat(self) -> Heartbeat:
        """Return the turn's heartbeat.

        Sampling progress traverses the turn's working directory, so most heartbeats repeat the last sample.
        """
        sample_interval = min(
            (self._turn_spec.idle_timeout or _MAX_SAMPLE_INTERVAL_SECONDS) / _SAMPLES_PER_IDLE_TIMEOUT,
            _MAX_SAMPLE_INTERVAL_SECONDS,
        )
        if time.monotonic() - self._last_sampled_at >= sample_interval:
            self._last_sampled_at = time.monotonic()
            self._supervisor.process.request_progress_sample()
        return Heartbeat(
            self._progress,
            self._usage,
            {name: self._turn_directory.get_file_size(name) for name in LOG_FILES},
        )

    def request_kill(self, grace_seconds: float | None) -> None:
        self._supervisor.process.request_kill(grace_seconds)
        self._git_scope.set_cancellation(True, REMOTE_GRACE_SECONDS)

    async def run_turn(self, *, should_launch: bool) -> None:
        """Launch the turn if `should_launch`, otherwise adopt it, and return once its result is on disk."""
        current_scope.set(self._git_scope)
        await self._supervisor.supervise_turn(self._save_result, should_launch=should_launch)

    async def _save_result(self, event: TurnEnded) -> None:
        content = replace(
            await self._finalize_turn(event), exceeded_output_limit=self._exceeded_output_limit
        ).to_bytes()
        await asyncio.to_thread(
            filesystem.write_atomically, self._turn_directory.path / RESULT_FILE, content, durable=True
        )

    async def _finalize_turn(self, event: TurnEnded) -> RemoteTurnResult:
        source = self._turn_spec.source
        if source is None or self._turn_directory.is_unstarted():
            return RemoteTurnResult(event, source)
        event = await finalize_turn(event, self._workspace.list_finalizers(source))
        try:
            commit = await run_with_retries(partial(self._workspace.push_changes, event.result))
        except WatchbillError as error:
            worktree_path = self._workspace.get_worktree(source).path
            detail = (
                f"the turn's changes could not be pushed, and are in {worktree_path} "
                f"on its worker: {error.message}"
            )
            return RemoteTurnResult(mark_lost_on_worker(event, detail), source)
        event = await asyncio.to_thread(self._workspace.check_stashes, event, commit)
        return RemoteTurnResult(event, source, commit)

    def _handle_event(self, event: TurnEvent) -> None:
        match event:
            case ProgressSampled():
                self._progress = event.progress
                filesystem.write_atomically(
                    self._turn_directory.path / _PROGRESS_FILE, json.encode(event.progress)
                )
            case UsageReported():
                self._usage = event.usage
            # Kill locally: the disk could fill before the engine responds.
            case OutputLimitExceeded():
                self._exceeded_output_limit = event.limit_bytes
                self._supervisor.process.request_kill()
