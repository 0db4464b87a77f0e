"""The two Temporal workflows. Engines run them, so that a turn's outcome is reported even if every worker is
down.

A turn's workflow, whose id is the turn's id, has three steps:

1. The `offer` activity goes to the label's queue. A worker with a free slot returns its identity. That starts
nothing, so Temporal may retry it on any worker.
2. The engine commits the worker's id, and then sends the payload, encrypted for that worker.
3. The `keep` activity goes only to that worker's own queue. The first attempt launches the turn, and any
later one adopts it. If no attempt starts in time, the worker is lost: Temporal does not retry a
schedule-to-start timeout.

A worker request runs any other single activity on a worker's own queue.
"""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError
from temporalio.exceptions import TimeoutError as TimedOut

from watchbill.cluster.messages import (
    PLACEMENT_UPDATE,
    PayloadChunk,
    Placement,
    Route,
    WorkerInfo,
    WorkerTimeouts,
    define_message,
    get_label_queue,
    get_worker_queue,
)

_UNLIMITED_TIMEOUT = timedelta(days=3650)
"""An effectively infinite timeout, since Temporal requires one for every attempt.

The watchdog enforces a turn's limits.
"""


def _build_activity_options(
    queue: str, timeouts: WorkerTimeouts, queue_timeout_seconds: float | None, max_attempts: int = 0
) -> dict[str, Any]:
    """Return the options for an activity on `queue`, with the heartbeat timeout from `timeouts`.

    `queue_timeout_seconds` is the schedule-to-start timeout of each attempt. A `max_attempts` of 0 means no
    limit.
    """
    return {
        "task_queue": queue,
        "schedule_to_start_timeout": None
        if queue_timeout_seconds is None
        else timedelta(seconds=queue_timeout_seconds),
        "start_to_close_timeout": _UNLIMITED_TIMEOUT,
        "heartbeat_timeout": timedelta(seconds=timeouts.heartbeat_seconds),
        "retry_policy": RetryPolicy(backoff_coefficient=1, maximum_attempts=max_attempts),
    }


@workflow.defn(name="watchbill.turn")
class TurnWorkflow:
    def __init__(self) -> None:
        self._is_offer_complete = False
        self._worker: WorkerInfo | None = None
        self._last_chunk: PayloadChunk | None = None

    @workflow.run
    async def run(self, route: Route) -> bool:
        """Run the turn on a worker selected by `route`.

        Return True once the result is stored on the worker, or False if the worker is lost.
        """
        try:
            await self._run_activities(route)
        except ActivityError as error:
            if isinstance(error.cause, TimedOut):
                return False
            raise
        finally:
            self._is_offer_complete = True
            await workflow.wait_condition(workflow.all_handlers_finished)
        return True

    async def _run_activities(self, route: Route) -> None:
        timeouts = route.timeouts
        if route.pinned_worker_id:
            options = _build_activity_options(
                get_worker_queue(route.pinned_worker_id), timeouts, timeouts.response_seconds
            )
        else:
            options = _build_activity_options(get_label_queue(route.label), timeouts, None)
        worker: WorkerInfo = await workflow.execute_activity(
            "offer", route, result_type=WorkerInfo, **options
        )
        self._worker, self._is_offer_complete = worker, True
        await workflow.wait_condition(lambda: self._last_chunk is not None)
        options = _build_activity_options(get_worker_queue(worker.id), timeouts, timeouts.response_seconds)
        await workflow.execute_activity("keep", self._last_chunk, **options)

    @workflow.update(name=PLACEMENT_UPDATE)
    async def wait_for_placement(self) -> Placement:
        await workflow.wait_condition(lambda: self._is_offer_complete)
        return Placement(self._worker, self._last_chunk is not None)

    @workflow.signal(name="order")
    def receive_payload(self, chunk: PayloadChunk) -> None:
        """Store `chunk` unless a chunk is already stored, since a previously suspended engine may send a
        duplicate.
        """
        self._last_chunk = self._last_chunk or chunk


@define_message(worker_id="host", timeouts="patience", queue_timeout_seconds="wait")
class WorkerRequest:
    worker_id: str
    activity: str
    argument: Any
    timeouts: WorkerTimeouts
    queue_timeout_seconds: float


@workflow.defn(name="watchbill.errand")
class WorkerRequestWorkflow:
    @workflow.run
    async def run(self, request: WorkerRequest) -> Any:
        options = _build_activity_options(
            get_worker_queue(request.worker_id),
            request.timeouts,
            request.queue_timeout_seconds,
            max_attempts=10,
        )
        return await workflow.execute_activity(request.activity, request.argument, **options)
