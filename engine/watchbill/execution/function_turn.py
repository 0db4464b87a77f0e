"""Execution of a turn that is a Python function.

Such a turn has no directory or shim, and ends when the engine exits.
"""

import asyncio
import inspect
import json
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from watchbill.backends.command import MAX_STDOUT_BYTES
from watchbill.core.model.events import ProgressSampled, TurnEnded, TurnEvent
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.model.turn import Turn, TurnProgress
from watchbill.execution.process.processes import KILL_GRACE_SECONDS
from watchbill.execution.process.thread_pool import Callback, ThreadPool

_MAX_DETAIL_CHARS = 4000
LOST_CALL_RESULT = TurnResult(
    Outcome.LOST, "none", detail="the engine process exited before the `call` function returned"
)


@dataclass(slots=True)
class Call:
    """The argument of a `call:` function."""

    id: str
    """The task's id."""
    inputs: Mapping[str, str]
    outputs: Mapping[str, Any]
    """Each dependency's output, by task id: the value of a typed task, the return value of a `call` task,
    or the text output of any other task.
    """
    item: Any = None
    """The task's `forEach` item: a string, or the data of any other JSON value."""
    stopping: bool = False
    """Whether the engine has requested the function to return.

    A thread cannot be cancelled, so a synchronous function should poll this flag.
    """
    worktree: Path | None = None
    """The root of the run's worktree, which has the merged work of finished tasks, or None."""
    branch: str | None = None
    """The name of the run's branch, which is checked out in `worktree`."""


Function = Callable[[Call], Any]


class FunctionTurn:
    """One function call. An `async def` runs on the event loop and can be cancelled; a plain function runs in
    a thread and cannot.
    """

    def __init__(self, turn: Turn, call: Call, post_event: Callable[[TurnEvent], None]) -> None:
        self._turn = turn
        self._call = call
        self._post_event = post_event
        self._loop = asyncio.get_running_loop()
        self._started_at = time.monotonic()
        self._has_ended = False
        self.task: asyncio.Task[None] | None = None

    def start_function(self, function: Function, thread_pool: ThreadPool) -> None:
        if inspect.iscoroutinefunction(function):
            self._start_task(function)
        else:
            thread_pool.submit_work(partial(self._call_function_in_thread, function))

    def request_kill(self, grace_seconds: float | None = None) -> None:
        self._call.stopping = True
        if self.task:
            self.task.cancel()
        self._loop.call_later(grace_seconds or KILL_GRACE_SECONDS, self.report_lost_call)

    def report_lost_call(self) -> None:
        self._report_result(LOST_CALL_RESULT)

    def request_progress_sample(self) -> None:
        self._post_event(
            ProgressSampled(
                self._turn.run,
                self._turn.id,
                TurnProgress(runtime_seconds=time.monotonic() - self._started_at),
            )
        )

    def _start_task(self, function: Function) -> None:
        self.task = self._loop.create_task(self._run_coroutine(function))

    async def _run_coroutine(self, function: Function) -> None:
        try:
            self._report_result(_build_return_result(await function(self._call)))
        except asyncio.CancelledError:
            self.report_lost_call()
        except (Exception, SystemExit) as error:
            self._report_result(_build_exception_result(error))

    def _call_function_in_thread(self, function: Function) -> Callback:
        try:
            value = function(self._call)
            if inspect.isawaitable(value):  # As from a lambda, or an object with an async __call__.
                return partial(self._start_task, lambda _: value)
            return partial(self._report_result, _build_return_result(value))
        except BaseException as error:
            return partial(self._report_result, _build_exception_result(error))

    def _report_result(self, result: TurnResult) -> None:
        if not self._has_ended:
            self._has_ended = True
            # A function that was asked to stop may have returned before completing its work.
            self._post_event(
                TurnEnded(self._turn.run, self._turn.id, LOST_CALL_RESULT if self._call.stopping else result)
            )


def _build_return_result(value: object) -> TurnResult:
    try:
        if isinstance(value, (str, bytes)):
            serialized = value
        else:
            serialized = json.dumps(value, allow_nan=False, ensure_ascii=False)
        output = serialized.encode() if isinstance(serialized, str) else serialized
    except (TypeError, ValueError, RecursionError) as error:
        # The function's side effects have happened, so this failure must not be retried.
        detail = f"the function's return value cannot be stored ({error}); return text, bytes or JSON data"
        return TurnResult(Outcome.FAILED, "return value", FailureCode.BAD_RESULT, detail)
    if len(output) > MAX_STDOUT_BYTES:
        detail = f"the function returned over {MAX_STDOUT_BYTES >> 20} MiB; write large results to a file"
        return TurnResult(Outcome.FAILED, "return value", FailureCode.OUTPUT_LIMIT, detail)
    return TurnResult(Outcome.COMPLETED, "return value", output=output, is_json=serialized is not value)


def _build_exception_result(error: BaseException) -> TurnResult:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = traceback.TracebackException.from_exception(
        error, limit=0
    )  # Safe from a `__str__` that raises.
    detail = (
        f"{type(error).__name__}: {message}"[:_MAX_DETAIL_CHARS] + f" (at {frame.filename}:{frame.lineno})"
    )
    return TurnResult(Outcome.FAILED, "exception", FailureCode.EXCEPTION, detail)
