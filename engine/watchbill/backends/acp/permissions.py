"""Permission decisions for an agent's tool calls.

Requests are optional, so only the sandbox enforces access.
"""

import re
from collections.abc import Collection, Mapping

from acp.schema import ToolCallUpdate
from pydantic import AliasPath, BaseModel, Field, ValidationError

from watchbill.backends.acp.gemini import list_hidden_paths
from watchbill.backends.paths import create_write_root
from watchbill.backends.protocol import TOOL_SERVER_NAME, TurnRequest
from watchbill.catalog.generation import Capability

_REQUIRED_CAPABILITIES: Mapping[str | None, Capability] = {
    "read": "read",
    "search": "search",
    "execute": "exec",
    "fetch": "web",
}
_WRITE_KINDS = ("edit", "delete", "move")


class _McpOrigin(BaseModel):
    server_name: str = Field(validation_alias=AliasPath("gemini-cli", "mcp", "server_name"))
    tool_name: str = Field(validation_alias=AliasPath("gemini-cli", "mcp", "tool_name"))


def is_engine_tool_call(call: ToolCallUpdate, tools: Collection[str]) -> bool:
    if origin := _parse_origin(call):
        return origin.server_name == TOOL_SERVER_NAME and origin.tool_name in tools
    return _is_server_call(call, TOOL_SERVER_NAME) and any(_has_name_token(call, tool) for tool in tools)


def is_call_allowed(request: TurnRequest, call: ToolCallUpdate, engine_tool_names: Collection[str]) -> bool:
    capabilities = request.role_config.tools
    if origin := _parse_origin(call):
        is_granted = origin.server_name in request.spec.mcp_servers or is_engine_tool_call(
            call, engine_tool_names
        )
        return is_granted or origin.tool_name in request.role_config.extra_tools
    if call.kind in _REQUIRED_CAPABILITIES:
        return _REQUIRED_CAPABILITIES[call.kind] in capabilities
    if call.kind in _WRITE_KINDS:
        write_root = create_write_root(request)
        paths = [(request.working_directory / location.path).resolve() for location in call.locations or ()]
        # A write below a hidden directory would succeed, and then vanish with the sandbox.
        is_hidden = any(
            path.is_relative_to(hidden_path) for hidden_path in list_hidden_paths(request) for path in paths
        )
        return (
            write_root is not None
            and not is_hidden
            and all(path.is_relative_to(write_root) for path in paths)
        )
    return (
        is_engine_tool_call(call, engine_tool_names)
        or any(_is_server_call(call, server) for server in request.spec.mcp_servers)
        or (call.name or call.title) in request.role_config.extra_tools
    )


def _parse_origin(call: ToolCallUpdate) -> _McpOrigin | None:
    """Return the MCP server and tool from the `_meta` of `call`, or None if they are absent.

    Gemini CLI sets both in `_meta`, and may use the call's arguments as the title.
    """
    try:
        return _McpOrigin.model_validate(call.field_meta)
    except ValidationError:
        return None


def _is_server_call(call: ToolCallUpdate, server: str) -> bool:
    """Return whether `call` targets `server`, judged by its name since ACP has no field for the server.

    Calls whose name may be a command or a path never match.
    """
    return call.kind in (None, "other") and _has_name_token(call, server)


def _has_name_token(call: ToolCallUpdate, token: str) -> bool:
    """Return whether the name of `call` contains `token`.

    Agents format the name as `mcp__server__tool`, `server_tool`, `server/tool` or `tool (server MCP Server)`.
    """
    return (
        re.search(rf"(?<![a-z0-9]){re.escape(token)}(?![a-z0-9])", call.name or call.title or "") is not None
    )
