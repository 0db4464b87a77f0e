"""An adapter's client for the engine's MCP server.

Each call opens its own connection, so an engine restart fails only the calls made while it is down.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent, Tool

from watchbill.backends.adapter.runner import TurnFailedError
from watchbill.backends.error_classification import TOOLS_UNAVAILABLE_MESSAGE
from watchbill.backends.protocol import TOKEN_VARIABLE, TOOL_TIMEOUT_SECONDS, TurnRequest
from watchbill.core.model.outcome import FailureCode


def build_auth_headers(token_variable: str | None, env: Mapping[str, str]) -> dict[str, str]:
    return {"Authorization": f"Bearer {env[token_variable]}"} if token_variable else {}


async def list_tools(request: TurnRequest) -> list[Tool]:
    if not request.tools_url:
        return []
    try:
        async with _connect_client(request) as client:
            return (await client.list_tools()).tools
    except Exception as error:
        detail = f"{TOOLS_UNAVAILABLE_MESSAGE}: {describe_root_cause(error)}"
        raise TurnFailedError(FailureCode.TOOLS_UNAVAILABLE, detail, quoted=True) from error


async def call_tool(request: TurnRequest, name: str, arguments: Mapping[str, object]) -> tuple[str, bool]:
    """Call the engine tool `name` with `arguments` for the turn of `request`, and return the response text
    and whether the response is an error.
    """
    try:
        async with _connect_client(request) as client:
            result = await client.call_tool(name, dict(arguments))
    except Exception as error:
        return describe_root_cause(error), True
    return "\n".join(part.text for part in result.content if isinstance(part, TextContent)), result.is_error


def describe_root_cause(error: BaseException) -> str:
    """Return the message of the first leaf exception of `error`.

    MCP clients raise uninformative exception groups.
    """
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


@asynccontextmanager
async def _connect_client(request: TurnRequest) -> AsyncIterator[Client]:
    assert request.tools_url
    headers = build_auth_headers(TOKEN_VARIABLE, request.env)
    async with (
        # A proxy in the environment must not get the turn's token.
        httpx2.AsyncClient(headers=headers, timeout=TOOL_TIMEOUT_SECONDS, trust_env=False) as http_client,
        Client(
            streamable_http_client(request.tools_url, http_client=http_client),
            read_timeout_seconds=TOOL_TIMEOUT_SECONDS,
        ) as client,
    ):
        yield client
