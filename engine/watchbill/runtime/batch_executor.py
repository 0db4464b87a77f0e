"""Batched execution of blocking work for schedules that fire at the same time."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_MAX_BLOCKING_SECONDS = 0.25
"""The time after which a running call no longer blocks the next one."""


class BatchExecutor:
    """An executor that runs calls sequentially, and returns to all concurrent callers together.

    Threads that contend for the GIL take several times as long as sequential calls, and firings that resume
    together share commits. The number of callers must be bounded, or a batch might never end.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._pending_count = 0
        self._batch_done = asyncio.Event()

    async def run_in_batch(self, function: Callable[[], T]) -> T:
        batch_done = self._batch_done
        self._pending_count += 1
        try:
            async with self._lock:
                future = asyncio.get_running_loop().run_in_executor(None, function)
                await asyncio.wait([future], timeout=_MAX_BLOCKING_SECONDS)
        finally:
            self._pending_count -= 1
            if not self._pending_count:
                batch_done.set()
                self._batch_done = asyncio.Event()
        await batch_done.wait()
        return await future
