"""The MCP server, loaded on first use because importing its library takes over half a second."""

import asyncio
from importlib import import_module
from typing import Self

from starlette.types import ASGIApp, Receive, Scope, Send

from watchbill.agent_tools.dispatcher import ToolDispatcher


class ToolServer:
    def __init__(self, dispatcher: ToolDispatcher) -> None:
        self._dispatcher = dispatcher
        self._app_future: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()
        self._server_task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._server_task:
            self._server_task.cancel()
            await asyncio.wait([self._server_task])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._server_task = self._server_task or asyncio.create_task(self._run_server())
        await (await asyncio.shield(self._app_future))(scope, receive, send)

    async def _run_server(self) -> None:
        await asyncio.to_thread(import_module, "watchbill.mcp.agent_server")
        from watchbill.mcp.agent_server import build_session_manager

        manager = build_session_manager(self._dispatcher)
        async with manager.run():
            self._app_future.set_result(manager.handle_request)
            await asyncio.Event().wait()
