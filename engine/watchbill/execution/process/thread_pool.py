"""A thread pool that passes functions to threads, and their results to the event loop, in batches.

Waking a thread or the event loop costs about as much as the rest of a task. So each direction has a queue,
and the producer wakes the consumer only if no wake-up is pending. The consumer clears that flag before it
reads the queue, so no item is missed.

This requires that no wake-up is lost. Since Python 3.12, a thread of `ThreadPoolExecutor` counts itself as
idle after it finds the queue empty, by which time work may have arrived. The count then stays too high, and a
later function waits for a busy thread.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger("watchbill")
_IDLE_TIMEOUT_SECONDS = 2.0

Callback = Callable[[], None]
WorkItem = Callable[[], Callback]
"""A function that runs in a thread and must not raise.

The callback that it returns runs on the event loop.
"""


class ThreadPool:
    """An unbounded pool. A thread that dequeues an item first requests another thread if more items are
    queued.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._work_queue: deque[WorkItem] = deque()
        self._callback_queue: deque[Callback] = deque()
        self._idle_locks: deque[threading.Lock] = deque()
        """The lock on which each idle thread blocks. The caller that removes a lock must release it."""
        self._is_thread_wakeup_pending = self._is_loop_wakeup_pending = self._is_closed = False

    def submit_work(self, work_item: WorkItem) -> None:
        self._work_queue.append(work_item)
        self._request_thread()

    def close(self) -> None:
        """Discard the work items that have not started, and stop the idle threads."""
        self._is_closed = True
        self._work_queue.clear()
        while self._wake_idle_thread():
            pass

    def _request_thread(self) -> None:
        if self._is_thread_wakeup_pending:
            return
        self._is_thread_wakeup_pending = True
        try:
            if not self._wake_idle_thread():
                threading.Thread(target=self._run_thread, name="watchbill").start()
        # A thread that finishes in the meantime also dequeues the item.
        except RuntimeError as error:
            log.warning("Could not start a thread for a function; retrying: %s", error)
            self._loop.call_soon_threadsafe(
                self._loop.call_later, _IDLE_TIMEOUT_SECONDS, self._retry_thread_request
            )

    def _retry_thread_request(self) -> None:
        self._is_thread_wakeup_pending = False
        if self._work_queue:
            self._request_thread()

    def _wake_idle_thread(self) -> bool:
        try:
            self._idle_locks.pop().release()
        except IndexError:
            return False
        return True

    def _run_thread(self) -> None:
        wakeup_lock = threading.Lock()
        wakeup_lock.acquire()
        while True:
            self._is_thread_wakeup_pending = False
            while work_item := self._dequeue_work():
                self._enqueue_callback(work_item())
            if not self._wait_for_wakeup(wakeup_lock):
                return

    def _wait_for_wakeup(self, wakeup_lock: threading.Lock) -> bool:
        self._idle_locks.append(wakeup_lock)
        if wakeup_lock.acquire(timeout=0 if self._is_closed else _IDLE_TIMEOUT_SECONDS):
            return True
        try:
            self._idle_locks.remove(wakeup_lock)
        # Another thread has just removed the lock, and expects this one to wake.
        except ValueError:
            return wakeup_lock.acquire()
        return False

    def _dequeue_work(self) -> WorkItem | None:
        try:
            work_item = self._work_queue.popleft()
        except IndexError:
            return None
        if self._work_queue:
            self._request_thread()
        return work_item

    def _enqueue_callback(self, callback: Callback) -> None:
        self._callback_queue.append(callback)
        if not self._is_loop_wakeup_pending:
            self._is_loop_wakeup_pending = True
            with suppress(RuntimeError):  # A function can outlive the event loop.
                self._loop.call_soon_threadsafe(self._run_callbacks)

    def _run_callbacks(self) -> None:
        self._is_loop_wakeup_pending = False
        while self._callback_queue:
            self._callback_queue.popleft()()
