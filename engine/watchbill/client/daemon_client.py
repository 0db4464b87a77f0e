"""The client of the background engine. Mutations start the engine if it is not running; queries never do.

Most commands only read, so the modules that send requests or finalize tickets are imported lazily.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Self

from watchbill.client.client import Client, OptionalPath
from watchbill.client.daemon_thread import run_in_daemon_thread
from watchbill.home import Home
from watchbill.ledger import factory
from watchbill.ledger.database import Ledger
from watchbill.ledger.errors import DatabaseUnreachableError
from watchbill.queries.run_queries import IsRunQuiescent, ResolveId
from watchbill.runtime import requests
from watchbill.runtime.engine_lock import EngineLock, find_engine, is_home_locked

_MAX_POLL_INTERVAL_SECONDS = 0.05
_MIN_POLL_INTERVAL_SECONDS = 0.005
"""The initial poll interval after a request, whose effects often complete within milliseconds."""


class DaemonClient(Client):
    def __init__(self, home: OptionalPath = None) -> None:
        self.home = Home.from_path(home)
        self._ledger: Ledger | None = None
        self._last_request_time = -inf
        self._last_stopped_run: str | None = None
        """The ID of the run that the last request stopped, if any.

        A stop is complete only when the run is quiescent.
        """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._ledger:
            self._ledger.close()
            self._ledger = None

    def _get_ledger(self) -> Ledger:
        if self._ledger is None or self._ledger.is_placeholder:
            self._ledger = factory.open_ledger_for_reading(self.home)
        return self._ledger

    async def send_request(self, request: requests.Request) -> requests.Accepted:
        from watchbill.client.transport import send_request
        from watchbill.client.unresponsive import await_engine

        self.home.require_outside_turn()
        # Reject an unknown id or a newer ledger format before starting an engine. The transport handles an
        # outage.
        self._get_ledger()
        run_to_stop = None
        with suppress(DatabaseUnreachableError):
            if isinstance(request, requests.OnId):
                match = self.execute(ResolveId(request.id))
                if isinstance(request, requests.Stop) and match.ticket is None:
                    run_to_stop = match.run
        accepted = await await_engine(
            self.home, send_request(self.home, request), self.warn, run_to_stop=run_to_stop
        )
        self._last_request_time, self._last_stopped_run = time.monotonic(), run_to_stop
        return accepted

    async def wait_until_quiescent(self, run: str, on_poll: Callable[[str], None] | None = None) -> str:
        from watchbill.client.unresponsive import await_engine

        run_to_stop = run if run == self._last_stopped_run else None
        self._last_stopped_run = None
        return await await_engine(
            self.home, super().wait_until_quiescent(run, on_poll), self.warn, run_to_stop=run_to_stop
        )

    async def ensure_engine_for_run(self, run: str) -> None:
        """Start the engine if it is not running and `run` is not quiescent."""
        if not (self.home.database_url or is_home_locked(self.home) or self.execute(IsRunQuiescent(run))):
            from watchbill.client.daemon_control import ensure_engine

            self.home.require_outside_turn()
            await run_in_daemon_thread(lambda: ensure_engine(self.home))

    async def _wait_for_change(self, run: str) -> None:
        await self.ensure_engine_for_run(run)
        await asyncio.sleep(
            min(
                _MAX_POLL_INTERVAL_SECONDS,
                max(_MIN_POLL_INTERVAL_SECONDS, (time.monotonic() - self._last_request_time) / 4),
            )
        )

    async def _recheck_run(self, run: str) -> None:
        from watchbill.client import transport
        from watchbill.runtime.reconciliation import apply_evidence_without_engine, find_evidence

        if url := self.home.database_url:  # The authoritative evidence is in the leader's home.
            await run_in_daemon_thread(lambda: transport.request_leader_recheck(url, run))
            return
        if not (reports := await find_evidence(self.home, self._get_ledger(), run)):
            return
        if lock := EngineLock.try_acquire(self.home):
            try:
                apply_evidence_without_engine(self.home, reports)
            finally:
                lock.release()
        elif find_engine(self.home):
            await transport.send_request(self.home, requests.Recheck(id=run))


def connect(home: OptionalPath = None) -> DaemonClient:
    """Return a client with the methods of `Engine` for the background engine of `home`.

    Use the client with `async with`.
    """
    return DaemonClient(home)


def create_sign_in_url(home: Home) -> str:
    """Return a one-time dashboard sign-in URL, starting the engine for `home` if it is not running."""
    from watchbill.client.transport import request_sign_in_url

    home.require_outside_turn()
    return request_sign_in_url(home)
