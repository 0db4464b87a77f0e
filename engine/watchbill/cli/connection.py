"""Synchronous wrappers through which commands call the asynchronous client."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from watchbill.cli.output import print_stderr

if TYPE_CHECKING:
    from watchbill.client.daemon_client import DaemonClient
    from watchbill.runtime.registry import LocalRequest

ResultT = TypeVar("ResultT")


def run_with_client(operation: "Callable[[DaemonClient], Awaitable[ResultT]]") -> ResultT:
    import asyncio

    from watchbill.client.daemon_client import connect

    async def run_operation() -> ResultT:
        async with connect() as client:
            client.warn = print_stderr
            return await operation(client)

    return asyncio.run(run_operation())


def execute_request(request: "LocalRequest[ResultT]") -> ResultT:
    """Execute the query or local command `request` and return its response, avoiding the slow import of the
    client.
    """
    from watchbill.home import Home
    from watchbill.runtime.registry import execute_local_request

    return execute_local_request(request, Home.from_path())
