"""The engine's side of the lifecycle of a turn on a worker. Launch and adoption use the same code path."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from temporalio.service import RPCError

from watchbill.cluster import messages as m
from watchbill.cluster import payload_builder
from watchbill.cluster.payloads import RemoteTurnResult
from watchbill.cluster.temporal_client import TemporalClient, WorkerTimeoutError, WorkflowOutcome
from watchbill.core.model.events import (
    OutputLimitExceeded,
    ProgressSampled,
    TurnEnded,
    TurnEvent,
    UsageReported,
    WorkerAssigned,
)
from watchbill.core.model.outcome import SOURCE_OTHER_HOME, Outcome, TurnResult, Usage
from watchbill.core.model.ticket import PipelineStep
from watchbill.core.model.turn import Turn, TurnProgress
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.process.process_turn import build_launch_failure
from watchbill.execution.turn_finalization import finalize_turn
from watchbill.execution.turn_io import TurnIO
from watchbill.execution.turn_spec import RemoteWork, TurnSpec
from watchbill.git.cancellation import REMOTE_GRACE_SECONDS, CancelScope
from watchbill.version import __version__

T = TypeVar("T")
_WITHDRAWN_RESULT = TurnResult(Outcome.UNSTARTED, "claim", detail="no worker had accepted the turn")


class RemoteTurn:
    def __init__(
        self,
        turn_io: TurnIO,
        spec: TurnSpec[RemoteWork],
        post_event: Callable[[TurnEvent], None],
        get_poll_interval: Callable[[], float],
    ) -> None:
        self._turn_io = turn_io
        self._spec = spec
        self.git_scope = CancelScope()
        self._post_event = post_event
        self._get_poll_interval = get_poll_interval
        """A function that returns the interval between heartbeat polls, in seconds."""
        self._turn_ref = m.TurnRef(spec.turn.run, spec.turn.id)
        self._turn_directory = spec.work.process.turn_directory
        self._worker_assigned = asyncio.Event()
        """An event that is set once the worker assignment is committed."""
        self._kill_requested = asyncio.Event()
        self._sample_requested = asyncio.Event()
        self._has_logs = asyncio.Event()
        self._grace_seconds: float | None = None
        self._usage: Usage | None = None
        self.progress = spec.turn.progress or TurnProgress()

    @property
    def turn(self) -> Turn:
        return self._spec.turn

    def update_spec(self, spec: TurnSpec[RemoteWork]) -> None:
        """Replace the turn's spec with the latest committed `spec`.

        The turn proceeds once a spec has a `worker_id`.
        """
        self._spec = spec
        if spec.turn.worker_id:
            self._worker_assigned.set()

    def request_kill(self, grace_seconds: float | None) -> None:
        self._grace_seconds = grace_seconds
        self._kill_requested.set()
        self.git_scope.set_cancellation(True, REMOTE_GRACE_SECONDS)

    def request_progress_sample(self) -> None:
        self._sample_requested.set()

    async def run_turn(self, client: TemporalClient) -> TurnEnded:
        """Run or adopt the turn through `client`, and return its end event.

        Any engine may call this method again after a cancellation.
        """
        self._turn_directory.path.mkdir(parents=True, exist_ok=True)
        try:
            event = await self._supervise_turn(client)
        except WorkerTimeoutError:
            event = await self._abandon_turn(client)
        process = self._spec.work.process
        event = self._turn_io.prepend_earlier_answer(TurnSpec(self.turn, process), event)
        return await finalize_turn(event, process.finalizers)

    async def _supervise_turn(self, client: TemporalClient) -> TurnEnded:
        """Assign a worker through `client`, send the payload and return the turn's end event.

        Raise `WorkerTimeoutError` if the worker is lost.
        """
        placement = await self._run_unless_killed(lambda: self._assign_worker(client))
        if not self._worker_assigned.is_set():
            if placement and placement.worker is None:
                raise WorkerTimeoutError
            await client.terminate_workflow(self.turn.id)
            return self._build_end_event(_WITHDRAWN_RESULT)
        worker_id = self.turn.worker_id
        assert worker_id
        # If Temporal loses its latest history, it offers the turn again, and another worker may accept it.
        if placement and placement.worker and placement.worker.id != worker_id:
            return await self._stop_turn(client, worker_id)
        waiting_worker = placement.worker if placement and not placement.has_payload else None
        if waiting_worker and (launch_failure := await self._send_payload(client, waiting_worker)):
            event = await self._stop_turn(client, worker_id)
            # Another engine may have sent the payload that this one could not build.
            return (
                replace(event, result=launch_failure) if event.result.outcome is Outcome.UNSTARTED else event
            )
        match await self._run_unless_killed(lambda: self._wait_for_outcome(client)):
            case WorkflowOutcome.HAS_RESULT:
                return await self._collect_result(client, worker_id)
            case WorkflowOutcome.WORKER_LOST:
                raise WorkerTimeoutError
        return await self._stop_turn(client, worker_id)

    async def _assign_worker(self, client: TemporalClient) -> m.Placement | None:
        """Offer the turn through `client`, and wait until a worker accepts and the assignment is committed.

        Return None if the workflow has ended.
        """
        turn = self.turn
        # After an assignment, a workflow unknown to Temporal may already have run.
        if not self._worker_assigned.is_set():
            assert turn.runs_on
            await client.start_turn_workflow(
                m.Route(self._turn_ref, turn.runs_on, self._spec.work.pinned_worker, client.timeouts)
            )
        placement = await client.wait_for_placement(turn.id)
        if self._worker_assigned.is_set():
            return placement
        if placement is None:
            return (
                m.Placement(None, False)
                if await client.wait_for_outcome(turn.id) is WorkflowOutcome.WORKER_LOST
                else None
            )
        if placement.worker:
            self._post_event(WorkerAssigned(turn.run, turn.id, placement.worker.id))
            await self._worker_assigned.wait()
        return placement

    async def _send_payload(self, client: TemporalClient, worker: m.WorkerInfo) -> TurnResult | None:
        """Send the turn's payload to `worker` through `client`.

        Return the turn's result if the payload cannot be built, else None.
        """
        try:
            if worker.version != __version__:
                remediation = f"install {__version__} on that worker"
                raise RequestError(
                    "LAUNCH_FAILED", f"the worker {worker.id} runs Watchbill {worker.version}; {remediation}"
                )
            payload = await payload_builder.build_payload(self._turn_io, self._spec)
        except (OSError, ValueError, RequestError, UnavailableError) as error:
            return build_launch_failure(error)
        if not self._kill_requested.is_set():
            await client.send_payload(self._turn_ref, worker, payload)
        return None

    async def _wait_for_outcome(self, client: TemporalClient) -> WorkflowOutcome:
        heartbeat_task = asyncio.create_task(self._poll_heartbeats(client))
        log_copy_task = asyncio.create_task(self._copy_logs(client))
        try:
            return await client.wait_for_outcome(self.turn.id)
        finally:
            heartbeat_task.cancel()
            log_copy_task.cancel()

    async def _poll_heartbeats(self, client: TemporalClient) -> None:
        """Poll the turn's heartbeats through `client`.

        Only new samples are posted to the watchdog, so an unresponsive worker does not count as a stalled
        turn.
        """
        while True:
            if self._sample_requested.is_set():
                await asyncio.sleep(client.timeouts.heartbeat_seconds / 8)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._sample_requested.wait(), self._get_poll_interval())
            with suppress(RPCError):
                if heartbeat := await client.fetch_last_heartbeat(self.turn.id):
                    self._handle_heartbeat(heartbeat)

    def _handle_heartbeat(self, heartbeat: m.Heartbeat) -> None:
        if heartbeat.usage and heartbeat.usage != self._usage:
            self._usage = heartbeat.usage
            self._post_event(UsageReported(self.turn.run, self.turn.id, heartbeat.usage))
        if heartbeat.progress != self.progress and self._sample_requested.is_set():
            self._sample_requested.clear()
            self._post_event(ProgressSampled(self.turn.run, self.turn.id, heartbeat.progress))
        self.progress = heartbeat.progress
        if any(
            size != self._turn_directory.get_file_size(name) for name, size in heartbeat.log_sizes.items()
        ):
            self._has_logs.set()

    async def _copy_logs(self, client: TemporalClient) -> None:
        assert self.turn.worker_id
        while await self._has_logs.wait():
            with suppress(RPCError, WorkerTimeoutError, OSError):
                await client.sync_files(
                    self._turn_ref, self.turn.worker_id, self._turn_directory, m.LOG_FILES
                )
            self._has_logs.clear()

    async def _stop_turn(self, client: TemporalClient, worker_id: str) -> TurnEnded:
        """Stop the turn on `worker_id` through `client` and collect its result, which exists whether or not
        the turn has started.
        """
        await self._turn_io.ledger.wait_for_leadership()
        await client.call_worker(worker_id, "stop", m.StopRequest(self._turn_ref, self._grace_seconds))
        await client.terminate_workflow(self.turn.id)
        return await self._collect_result(client, worker_id)

    async def _collect_result(self, client: TemporalClient, worker_id: str) -> TurnEnded:
        result_path = self._turn_directory.path / m.RESULT_FILE
        result_path.unlink(missing_ok=True)
        await client.sync_files(
            self._turn_ref, worker_id, self._turn_directory, (m.RESULT_FILE, *m.LOG_FILES)
        )
        if not result_path.exists():
            raise WorkerTimeoutError
        try:
            result = RemoteTurnResult.from_bytes(result_path.read_bytes())
        except ValueError as error:
            detail = (
                f"its result file from the worker {worker_id} cannot be decoded ({error}); "
                "inspect that worker's home for its files"
            )
            return self._build_end_event(TurnResult(Outcome.LOST, SOURCE_OTHER_HOME, detail=detail))
        result_path.unlink()
        if result.exceeded_output_limit:
            self._post_event(OutputLimitExceeded(self.turn.run, self.turn.id, result.exceeded_output_limit))
        return await payload_builder.fetch_changes(self._turn_io, self._spec, result)

    async def _abandon_turn(self, client: TemporalClient) -> TurnEnded:
        await self._turn_io.ledger.wait_for_leadership()
        if worker_id := self.turn.worker_id:
            await client.send_deferred_request(worker_id, "stop", m.StopRequest(self._turn_ref, None))
            await client.terminate_workflow(self.turn.id)
        return self._build_end_event(
            TurnResult(Outcome.LOST, SOURCE_OTHER_HOME, detail=self._describe_lost_worker())
        )

    def _describe_lost_worker(self) -> str:
        turn, transfer = self.turn, self._spec.work.transfer
        if not turn.worker_id:
            description = "did not start, and the ticket's earlier changes are on that worker"
        else:
            description = "may still be running there. If the worker returns, it kills the turn"
            if turn.step is PipelineStep.WORK and transfer and transfer.return_branch:
                description += f" and pushes its changes to the remote's branch {transfer.return_branch}"
        remediation = "`resume` once that worker is online, or with `retry` to restart on any worker"
        worker_id = turn.worker_id or self._spec.work.pinned_worker
        return f"the worker {worker_id} is lost; the turn {description}. Resolve with {remediation}"

    async def _run_unless_killed(self, coroutine_function: Callable[[], Awaitable[T]]) -> T | None:
        """Await `coroutine_function` and return its result, or None if the turn is killed first."""
        if self._kill_requested.is_set():
            return None
        work_task, kill_task = (
            asyncio.ensure_future(coroutine_function()),
            asyncio.ensure_future(self._kill_requested.wait()),
        )
        try:
            await asyncio.wait([work_task, kill_task], return_when=asyncio.FIRST_COMPLETED)
            return work_task.result() if work_task.done() else None
        finally:
            work_task.cancel()
            kill_task.cancel()

    def _build_end_event(self, result: TurnResult) -> TurnEnded:
        return TurnEnded(
            self.turn.run, self.turn.id, result, self._usage, runtime_seconds=self.progress.runtime_seconds
        )
