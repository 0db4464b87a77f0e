"""The agents' tools over MCP. The server is stateless, so a turn can keep calling after an engine restart."""

import json
from collections.abc import Awaitable
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from watchbill.agent_tools.dispatcher import ToolDispatcher
from watchbill.backends.protocol import TOOL_ERROR_PREFIX, TOOL_SERVER_NAME
from watchbill.catalog.tool_grants import DEFERRED_META_KEY
from watchbill.errors import WatchbillError
from watchbill.execution.tokens import parse_bearer_token
from watchbill.version import __version__

Context = ServerRequestContext[Any, Any]


def build_session_manager(dispatcher: ToolDispatcher) -> StreamableHTTPSessionManager:
    async def list_tools(context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=definition.name,
                description=definition.description,
                input_schema=definition.schema,
                _meta={DEFERRED_META_KEY: True} if definition.is_deferred else None,
            )
            for definition in dispatcher.list_tools(_get_bearer_token(context))
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Context, call: types.CallToolRequestParams) -> types.CallToolResult:
        return await to_tool_result(
            dispatcher.call_tool(_get_bearer_token(context), call.name, call.arguments or {})
        )

    server = Server(
        TOOL_SERVER_NAME,
        version=__version__,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: None,
    )
    return StreamableHTTPSessionManager(server, json_response=True, stateless=True)


async def to_tool_result(awaitable: Awaitable[object]) -> types.CallToolResult:
    """Convert the value or `WatchbillError` of `awaitable` to an MCP tool result.

    Only a rejected request gets the rejection prefix: an engine that is shutting down or cannot commit has
    not processed the call.
    """
    try:
        text, is_error = json.dumps(await awaitable, ensure_ascii=False), False
    except WatchbillError as error:
        text, is_error = f"{TOOL_ERROR_PREFIX}: {error}" if error.exit_status == 2 else str(error), True
    return types.CallToolResult(
        content=[types.TextContent(text=text.encode(errors="replace").decode())], is_error=is_error
    )


def _get_bearer_token(context: Context) -> str:
    assert context.request
    return parse_bearer_token(context.request.headers)
