"""The model loop's MCP toolsets: the engine's tools and those of the project's servers."""

import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack

from mcp import types
from pydantic_ai import Tool
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from watchbill.backends.adapter.engine_tools import build_auth_headers, call_tool, describe_root_cause
from watchbill.backends.credentials import list_secret_variables
from watchbill.backends.mcp_servers import get_tool_prefix
from watchbill.backends.protocol import TurnRequest


def build_engine_toolset(request: TurnRequest, tools: Sequence[types.Tool]) -> AbstractToolset[None]:
    """Return a toolset that calls the engine's `tools` for the turn of `request`.

    Tool names are unprefixed, because `agent_<id>` can reach the 64-character limit.
    """
    return FunctionToolset([_build_engine_tool(request, tool) for tool in tools])


async def connect_project_toolsets(
    request: TurnRequest, stack: AsyncExitStack
) -> list[AbstractToolset[None]]:
    """Return a toolset for each reachable MCP server in `request.spec`, connected until `stack` closes."""
    if not request.spec.mcp_servers:
        return []
    # Slow to import.
    from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
    from pydantic_ai.mcp import MCPToolset

    toolsets: list[AbstractToolset[None]] = []
    for name, server in request.spec.mcp_servers.items():
        transport: StdioTransport | StreamableHttpTransport
        if server.url:
            transport = StreamableHttpTransport(
                server.url, headers=build_auth_headers(server.token_variable, request.env)
            )
        else:
            withheld_variables = set(list_secret_variables(request.env)).difference(server.variables)
            env = {key: value for key, value in request.env.items() if key not in withheld_variables}
            transport = StdioTransport(server.command[0], list(server.command[1:]), env=env, keep_alive=False)
        timeout = request.spec.read_timeout
        toolset = MCPToolset[None](transport, id=name, tool_error_behavior="failed", init_timeout=timeout)
        try:
            await stack.enter_async_context(toolset)
        except Exception as error:
            print(f"continuing without the MCP server {name}: {describe_root_cause(error)}", file=sys.stderr)
        else:
            toolsets.append(toolset.prefixed(get_tool_prefix(name).removesuffix("_")))
    return toolsets


def _build_engine_tool(request: TurnRequest, tool: types.Tool) -> Tool[None]:
    async def invoke_tool(**arguments: object) -> str:
        response, is_error = await call_tool(request, tool.name, arguments)
        if is_error:
            raise ToolFailed(response)
        return response

    return Tool[None].from_schema(invoke_tool, tool.name, tool.description, tool.input_schema)
