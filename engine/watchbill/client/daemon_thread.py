"""Blocking calls to a possibly unresponsive engine that do not prevent interpreter exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

ResultT = TypeVar("ResultT")


async def run_in_daemon_thread(function: Callable[[], ResultT]) -> ResultT:
    """Call `function` in a daemon thread and return its result.

    With `asyncio.to_thread`, Python would join the thread at exit, even after Ctrl-C.
    """
    future = Future[ResultT]()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return await asyncio.wrap_future(future)
