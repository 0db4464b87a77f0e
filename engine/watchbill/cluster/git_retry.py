"""Retries of git's network operations after transient failures."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from watchbill.errors import UnavailableError
from watchbill.execution.background_tasks import run_in_own_thread
from watchbill.git.cancellation import GitDeadlineError

T = TypeVar("T")
_RETRY_DELAYS_SECONDS = (1, 4)


async def run_with_retries(operation: Callable[[], T]) -> T:
    """Run `operation` in a thread, retrying on `UnavailableError` after each of `_RETRY_DELAYS_SECONDS`."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            return await run_in_own_thread(operation)
        except GitDeadlineError:
            raise
        except UnavailableError:
            await asyncio.sleep(delay_seconds)
    return await run_in_own_thread(operation)
