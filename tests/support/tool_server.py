"""A fake of the engine's MCP server, for a backend that is launched without an engine."""

import socket
import threading

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent
from starlette.responses import Response

from tests.support.cli_runner import wait_until
from watchbill.backends.protocol import TOOL_ERROR_PREFIX

TOKEN = "token-of-this-turn"


class ToolServer:
    """An MCP server that runs for the duration of a `with` block, and can be restarted on the same port."""

    def __init__(self):
        self.prompts = []
        """The prompts passed to `agent_explorer`, oldest first."""
        self._port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}/mcp"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        config = uvicorn.Config(self._build_app(), log_level="critical", timeout_graceful_shutdown=0)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def _build_app(self):
        server = MCPServer("watchbill", log_level="CRITICAL")

        @server.tool()
        def agent_explorer(prompt: str) -> CallToolResult:
            """Delegate to the explorer."""
            self.prompts.append(prompt)
            is_rejected = prompt == "too deep"
            text = f"{TOOL_ERROR_PREFIX}: DEPTH_EXCEEDED" if is_rejected else f"Explored {prompt}."
            return CallToolResult(content=[TextContent(type="text", text=text)], is_error=is_rejected)

        mcp_app = server.streamable_http_app(stateless_http=True, json_response=True)

        async def authorize_request(scope, receive, send):
            is_authorized = (b"authorization", f"Bearer {TOKEN}".encode()) in scope.get("headers", ())
            handler = mcp_app if is_authorized or scope["type"] == "lifespan" else Response(status_code=401)
            await handler(scope, receive, send)

        return authorize_request
