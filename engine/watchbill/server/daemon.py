"""The main loop of an engine that runs as a separate process."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from watchbill.home import Home
from watchbill.ledger.errors import DatabaseUnreachableError, LeadershipLostError
from watchbill.runtime.engine_lock import EXIT_IF_IDLE_SIGNAL, EngineMode
from watchbill.telemetry.logs import configure_json_logging

log = logging.getLogger("watchbill")
_POLL_INTERVAL_SECONDS = 0.5
_IDLE_TIMEOUT_SECONDS = 10.0
"""The idle time after which an on-demand engine exits. The delay lets a later command reuse the engine."""


async def run_daemon(home: Home, mode: EngineMode, on_ready: Callable[[], None]) -> None:
    configure_json_logging()
    log.setLevel(logging.INFO)
    # Imports create no garbage, but their objects would dominate this and every later collection.
    gc.disable()
    from watchbill.server.engine import Engine

    gc.freeze()
    gc.enable()
    # Lower than the CLI's threshold, since each collection delays responses.
    gc.set_threshold(50_000)
    engine, shutdown_requested, loop = Engine(home.path), asyncio.Event(), asyncio.get_running_loop()
    engine.mode = mode
    idle_timeout = _IDLE_TIMEOUT_SECONDS

    def exit_if_idle() -> None:
        nonlocal idle_timeout
        idle_timeout = 0

    async def run_leadership_term() -> None:
        nonlocal idle_timeout
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(None) as standby_timeout:
                # Only this timeout can interrupt an engine that is waiting in standby.
                expiry_task = asyncio.create_task(
                    _expire_timeout_on_shutdown(standby_timeout, shutdown_requested)
                )
                try:
                    await stack.enter_async_context(engine)
                finally:
                    expiry_task.cancel()
            log.info("Engine up for %s", home.path)
            on_ready()
            while not (
                shutdown_requested.is_set()
                or engine.home_deleted.is_set()
                or engine.ledger.has_lost_leadership
            ):
                if mode == "on-demand" and engine.idle_seconds > idle_timeout:
                    shutdown_requested.set()
                idle_timeout = _IDLE_TIMEOUT_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(shutdown_requested.wait(), _POLL_INTERVAL_SECONDS)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, shutdown_requested.set)
    loop.add_signal_handler(EXIT_IF_IDLE_SIGNAL, exit_if_idle)
    home_deleted_task = asyncio.create_task(engine.home_deleted.wait())
    home_deleted_task.add_done_callback(lambda _: shutdown_requested.set())
    while not (shutdown_requested.is_set() or engine.home_deleted.is_set()):
        try:
            await run_leadership_term()
        except TimeoutError:
            if not shutdown_requested.is_set():
                raise
        except (DatabaseUnreachableError, LeadershipLostError) as error:
            if not engine.has_joined:
                raise
            log.warning("Cannot acquire leadership, retrying: %s", error)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    log.info("Engine down")


async def _expire_timeout_on_shutdown(timeout: asyncio.Timeout, shutdown_requested: asyncio.Event) -> None:
    await shutdown_requested.wait()
    timeout.reschedule(0)
