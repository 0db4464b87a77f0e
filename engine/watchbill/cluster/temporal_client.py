"""The engine's Temporal client, which starts and monitors turn workflows, and sends requests to workers."""

import asyncio
import secrets
import uuid
from contextlib import suppress
from datetime import timedelta
from enum import Enum, auto
from typing import Any

from pydantic import TypeAdapter
from temporalio.client import (
    Client,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from watchbill.cluster import messages as m
from watchbill.cluster.encryption import KEY_BYTES, KeyPair, encrypt_bytes
from watchbill.cluster.payloads import compute_digest
from watchbill.cluster.workflows import TurnWorkflow, WorkerRequest, WorkerRequestWorkflow
from watchbill.execution.process.turn_directory import TurnDirectory
from watchbill.version import __version__

_CHUNKS_ADAPTER = TypeAdapter(list[m.FileChunk])
_TASK_TIMEOUT = timedelta(seconds=4)
"""The maximum time for which a dead or suspended engine can block a workflow task."""
_DEFERRED_REQUEST_TIMEOUT_SECONDS = timedelta(days=30).total_seconds()
"""The time for which a deferred request waits for an offline worker."""


class WorkerTimeoutError(Exception):
    """The error raised when a worker does not respond in time, or Temporal no longer has the turn's
    workflow.
    """


class WorkflowOutcome(Enum):
    """The outcome of a turn's workflow."""

    HAS_RESULT = auto()
    WORKER_LOST = auto()
    UNKNOWN = auto()
    """The outcome of a terminated, cancelled or deleted workflow. Only the worker has the turn's state."""


class TemporalClient:
    def __init__(self, client: Client, timeouts: m.WorkerTimeouts) -> None:
        self._client = client
        self.timeouts = timeouts
        self._key_pair = KeyPair(secrets.token_bytes(KEY_BYTES))
        self._worker = Worker(
            client,
            task_queue=m.ENGINE_TASK_QUEUE,
            # Otherwise the SDK hashes every loaded module to compute one.
            build_id=__version__,
            workflows=[TurnWorkflow, WorkerRequestWorkflow],
            workflow_runner=UnsandboxedWorkflowRunner(),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        self._worker_task = asyncio.create_task(self._worker.run())

    @property
    def address(self) -> str:
        return self._client.service_client.config.target_host

    @property
    def has_stopped_polling(self) -> bool:
        """Whether the SDK has stopped polling, as it does after a fatal error such as a rejected API key."""
        return self._worker_task.done()

    async def close(self) -> None:
        if not self._worker_task.done():
            with suppress(TimeoutError):  # Temporal may be unreachable.
                await asyncio.wait_for(self._worker.shutdown(), _TASK_TIMEOUT.total_seconds())

    async def start_turn_workflow(self, route: m.Route) -> None:
        with suppress(WorkflowAlreadyStartedError):
            await self._client.start_workflow(
                TurnWorkflow.run,
                route,
                id=route.turn_ref.turn_id,
                task_queue=m.ENGINE_TASK_QUEUE,
                task_timeout=_TASK_TIMEOUT,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )

    async def wait_for_placement(self, turn_id: str) -> m.Placement | None:
        """Wait until a worker reserves a slot for `turn_id`. Return None if the workflow has closed."""
        try:
            placement: m.Placement = await self._get_turn_handle(turn_id).execute_update(
                m.PLACEMENT_UPDATE, result_type=m.Placement
            )
            return placement
        except WorkflowUpdateFailedError:
            return None
        except WorkflowUpdateRPCTimeoutOrCancelledError as error:
            raise error.__cause__ or error from None  # The SDK wraps even this task's own cancellation.
        except RPCError as error:
            _reraise_unexpected_error(error)
            return None

    async def send_payload(self, turn_ref: m.TurnRef, worker: m.WorkerInfo, payload: bytes) -> None:
        ciphertext = await asyncio.to_thread(encrypt_bytes, payload, worker.public_key)
        *previous_chunks, last_chunk = (
            ciphertext[offset : offset + m.MAX_CHUNK_LENGTH]
            for offset in range(0, len(ciphertext), m.MAX_CHUNK_LENGTH)
        )
        for chunk in previous_chunks:
            await self.call_worker(worker.id, "store", m.PayloadChunk(turn_ref, chunk))
        try:
            await self._get_turn_handle(turn_ref.turn_id).signal(
                TurnWorkflow.receive_payload,
                m.PayloadChunk(turn_ref, last_chunk, [*map(compute_digest, previous_chunks)]),
            )
        except RPCError as error:
            _reraise_unexpected_error(error)

    async def wait_for_outcome(self, turn_id: str) -> WorkflowOutcome:
        """Wait for the workflow of `turn_id` to close, and return its outcome."""
        try:
            return (
                WorkflowOutcome.HAS_RESULT
                if await self._get_turn_handle(turn_id).result()
                else WorkflowOutcome.WORKER_LOST
            )
        except WorkflowFailureError:
            return WorkflowOutcome.UNKNOWN
        except RPCError as error:
            _reraise_unexpected_error(error)
            return WorkflowOutcome.UNKNOWN

    async def fetch_last_heartbeat(self, turn_id: str) -> m.Heartbeat | None:
        for pending_activity in (
            await self._get_turn_handle(turn_id).describe()
        ).raw_description.pending_activities:
            if pending_activity.activity_type.name == "keep" and (
                payloads := pending_activity.heartbeat_details.payloads
            ):
                heartbeat: m.Heartbeat = (await self._client.data_converter.decode(payloads, [m.Heartbeat]))[
                    0
                ]
                return heartbeat
        return None

    async def terminate_workflow(self, turn_id: str) -> None:
        try:
            await self._get_turn_handle(turn_id).terminate(reason="The engine ended the turn")
        except RPCError as error:
            _reraise_unexpected_error(error)

    async def sync_files(
        self, turn_ref: m.TurnRef, worker_id: str, turn_directory: TurnDirectory, names: tuple[str, ...]
    ) -> None:
        """Update the files `names` in `turn_directory` from the originals of the turn `turn_ref` on
        `worker_id`.
        """
        has_more = True
        while has_more:
            read_request = m.ReadRequest(
                turn_ref,
                {name: turn_directory.get_file_size(name) for name in names},
                self._key_pair.public_key,
            )
            chunks = _CHUNKS_ADAPTER.validate_python(await self.call_worker(worker_id, "read", read_request))
            for chunk in chunks:
                if chunk.name in names:
                    with (turn_directory.path / chunk.name).open("ab") as file:
                        file.truncate(chunk.offset)
                        file.write(self._key_pair.decrypt_bytes(chunk.content))
            has_more = any(chunk.has_more for chunk in chunks)

    async def call_worker(self, worker_id: str, activity_name: str, argument: object) -> Any:
        """Run the activity `activity_name` with `argument` on `worker_id`, and return its JSON-decoded
        result.

        Raise `WorkerTimeoutError` on failure.
        """
        handle = await self._start_request_workflow(
            WorkerRequest(worker_id, activity_name, argument, self.timeouts, self.timeouts.response_seconds)
        )
        try:
            return await handle.result()
        except WorkflowFailureError as error:
            raise WorkerTimeoutError from error

    async def send_deferred_request(self, worker_id: str, activity_name: str, argument: object) -> None:
        """Queue the activity `activity_name` with `argument` for `worker_id`, which may be offline, and wait
        up to one heartbeat timeout for the activity to finish.
        """
        handle = await self._start_request_workflow(
            WorkerRequest(
                worker_id, activity_name, argument, self.timeouts, _DEFERRED_REQUEST_TIMEOUT_SECONDS
            )
        )
        with suppress(TimeoutError, WorkflowFailureError):
            await asyncio.wait_for(handle.result(), self.timeouts.heartbeat_seconds)

    async def _start_request_workflow(
        self, request: WorkerRequest
    ) -> WorkflowHandle[WorkerRequestWorkflow, Any]:
        workflow_id = f"{request.activity}-{uuid.uuid4().hex}"
        return await self._client.start_workflow(
            WorkerRequestWorkflow.run,
            request,
            id=workflow_id,
            task_queue=m.ENGINE_TASK_QUEUE,
            task_timeout=_TASK_TIMEOUT,
        )

    def _get_turn_handle(self, turn_id: str) -> WorkflowHandle[TurnWorkflow, bool]:
        return self._client.get_workflow_handle_for(TurnWorkflow.run, turn_id)


def _reraise_unexpected_error(error: RPCError) -> None:
    """Raise `error` unless it is NOT_FOUND, which Temporal returns for both unknown and closed workflows."""
    if error.status != RPCStatusCode.NOT_FOUND:
        raise error
