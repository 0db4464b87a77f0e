"""The MCP servers of a turn in Claude Code's configuration format."""

import json
from collections.abc import Mapping
from pathlib import Path

from watchbill.backends.mcp_servers import get_mcp_servers
from watchbill.backends.protocol import TOOL_SERVER_NAME, TOOL_TIMEOUT_SECONDS, TurnRequest
from watchbill.graphs.plan import McpServer


def write_server_config(request: TurnRequest, project_servers: Mapping[str, Mapping[str, object]]) -> Path:
    # Without alwaysLoad, the first request may lack a server's tools, or hide them behind a search.
    configured_servers = {
        name: _build_server_entry(server) for name, server in get_mcp_servers(request).items()
    }
    entries = {
        name: {**entry, "alwaysLoad": True}
        for name, entry in {**project_servers, **configured_servers}.items()
    }
    if request.tools_url:
        entries[TOOL_SERVER_NAME]["timeout"] = TOOL_TIMEOUT_SECONDS * 1000
    path = request.turn_directory / "claude-servers.json"
    path.write_text(json.dumps({"mcpServers": entries}, indent=2))
    return path


def _build_server_entry(server: McpServer) -> dict[str, object]:
    """Return the configuration entry for `server`. Claude Code expands `${NAME}` from its environment."""
    if server.url:
        headers = {"Authorization": f"Bearer ${{{server.token_variable}}}"} if server.token_variable else {}
        return {"type": "http", "url": server.url, "headers": headers}
    program, *arguments = server.command
    return {"command": program, "args": arguments, "env": {name: f"${{{name}}}" for name in server.variables}}
