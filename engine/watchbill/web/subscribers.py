"""HTTP subscribers to the engine's commits. Their presence keeps an on-demand engine running."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from math import inf

from watchbill.runtime.commit_loop import CommitLoop
from watchbill.web.browser_sessions import BrowserSessions

_MIN_NOTIFY_INTERVAL_SECONDS = 0.03
"""The minimum interval between two notifications of one subscriber, regardless of the commit rate."""


class Subscribers:
    def __init__(self, loop: CommitLoop, browser_sessions: BrowserSessions) -> None:
        self._browser_sessions = browser_sessions
        self._connection_count = 0
        self._last_disconnect_time = -inf
        self._commit_event = asyncio.Event()
        self._is_closed = False
        loop.listeners.append(
            lambda batch: self._notify_subscribers() if self._connection_count and batch.changes else None
        )

    @property
    def idle_seconds(self) -> float:
        """The seconds since the last request ended, or 0 while a request is open or a sign-in is pending."""
        return (
            0
            if self._connection_count or self._browser_sessions.has_pending_sign_in
            else time.monotonic() - self._last_disconnect_time
        )

    @contextmanager
    def track_connection(self) -> Iterator[None]:
        self._connection_count += 1
        try:
            yield
        finally:
            self._connection_count -= 1
            self._last_disconnect_time = time.monotonic()

    async def watch_commits(self) -> AsyncIterator[None]:
        """Yield immediately, and again whenever a commit has occurred since the previous yield began."""
        while not self._is_closed:
            commit_event = self._commit_event
            yield
            await asyncio.sleep(_MIN_NOTIFY_INTERVAL_SECONDS)
            await commit_event.wait()

    def close_streams(self) -> None:
        """End every stream, so that server shutdown does not wait for them."""
        self._is_closed = True
        self._notify_subscribers()

    def _notify_subscribers(self) -> None:
        self._commit_event.set()
        self._commit_event = asyncio.Event()
