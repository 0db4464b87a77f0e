"""Detection of an unresponsive engine: the caller is warned, and a stop takes effect regardless."""

import asyncio
import http.client
import os
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import TypeVar

from watchbill.client.daemon_thread import run_in_daemon_thread
from watchbill.errors import UnavailableError
from watchbill.home import Home
from watchbill.runtime.engine_lock import EngineAddress, find_engine, is_home_locked

ResultT = TypeVar("ResultT")
WarningCallback = Callable[[str], None]

PROBE_INTERVAL_SECONDS = 2.0
PROBE_TIMEOUT_SECONDS = 2.0
STOP_TIMEOUT_SECONDS = 15.0
"""Seconds without a response after which a stop kills the run's processes without the engine."""


def resume_engine_if_suspended(address: EngineAddress, warn: WarningCallback) -> bool:
    """Send SIGCONT to the engine at `address` and call `warn` if the engine is suspended. Return whether the
    engine was resumed.

    A program that embeds the engine is never signalled.
    """
    import psutil

    with suppress(psutil.Error, OSError):
        if address.mode != "embedded" and psutil.Process(address.pid).status() == psutil.STATUS_STOPPED:
            os.kill(address.pid, signal.SIGCONT)
            warn(f"The engine (pid {address.pid}) was suspended by a stop signal; resumed it with SIGCONT.")
            return True
    return False


async def await_engine(
    home: Home, awaitable: Awaitable[ResultT], warn: WarningCallback, *, run_to_stop: str | None = None
) -> ResultT:
    """Return the result of `awaitable`, which needs the engine for `home`, and call `warn` if the engine
    stops responding.

    With `run_to_stop`, a suspended engine is resumed. If the engine cannot be resumed or stays unresponsive,
    the run's processes are killed and ENGINE_UNRESPONSIVE is raised.
    """
    task = asyncio.ensure_future(awaitable)
    monitor = asyncio.create_task(_monitor_engine(home, warn, run_to_stop))
    try:
        await asyncio.wait([task, monitor], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            monitor.result()
        return task.result()
    finally:
        task.cancel()
        monitor.cancel()


async def _monitor_engine(home: Home, warn: WarningCallback, run_to_stop: str | None) -> None:
    """Probe the engine for `home` until cancelled, and call `warn` when the engine stops responding.

    With `run_to_stop`, kill that run's processes and raise ENGINE_UNRESPONSIVE after a timeout.
    """
    last_response_time, has_warned = time.monotonic(), False
    while True:
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)
        if await run_in_daemon_thread(lambda: not _is_unresponsive(home)):
            last_response_time, has_warned = time.monotonic(), False
            continue
        address = find_engine(home)
        has_timed_out = time.monotonic() - last_response_time > STOP_TIMEOUT_SECONDS
        if run_to_stop and address and resume_engine_if_suspended(address, warn) and not has_timed_out:
            continue
        # An engine has no address while it starts, which can take several probes.
        if not has_warned and (address or has_timed_out):
            has_warned = True
            warn(
                f"The {_describe_engine(home, address)} is not responding and may be suspended; "
                f"still waiting."
            )
        if run_to_stop and has_timed_out:
            await _kill_run_processes(home, run_to_stop)
            raise UnavailableError(
                "ENGINE_UNRESPONSIVE",
                f"the {_describe_engine(home, address)} is not responding, so this home's processes of run "
                f"{run_to_stop} were killed without it and the stop may not be recorded; resume or end the "
                f"engine, as with `watchbill engine stop`, then run `watchbill stop {run_to_stop}` again",
            )


def _describe_engine(home: Home, address: EngineAddress | None) -> str:
    return f"engine (pid {address.pid})" if address else f"process that holds {home.lock_path}"


def _is_unresponsive(home: Home) -> bool:
    """Return whether the engine for `home` holds the lock but does not respond to an HTTP probe.

    The kernel still accepts connections for a suspended engine. Any response counts, so no token is sent.
    """
    if (address := find_engine(home)) is None:
        return is_home_locked(home)
    if not address.port:
        return False
    with closing(
        http.client.HTTPConnection("127.0.0.1", address.port, timeout=PROBE_TIMEOUT_SECONDS)
    ) as connection:
        try:
            connection.request("GET", "/operations/")
            connection.getresponse()
        except (OSError, http.client.HTTPException) as error:
            return isinstance(error, TimeoutError)
    return False


async def _kill_run_processes(home: Home, run_id: str) -> None:
    """Kill the processes of `run_id` in `home`.

    Shims are killed first, so the engine later records the turns as interrupted, never completed or failed.
    """
    from watchbill.execution.process.processes import ProcessScanner

    await ProcessScanner().kill_processes(home.runs_directory / run_id)
