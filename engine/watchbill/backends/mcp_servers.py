"""The MCP servers of a turn. Their definitions contain the names of secret variables, never the values."""

from collections.abc import Mapping

from watchbill.backends.protocol import TOKEN_VARIABLE, TOOL_SERVER_NAME, TurnRequest
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec, McpServer


def get_mcp_servers(request: TurnRequest) -> dict[str, McpServer]:
    if request.tools_url is None:
        return dict(request.spec.mcp_servers)
    engine_server = McpServer(url=request.tools_url, token_variable=TOKEN_VARIABLE)
    return {**request.spec.mcp_servers, TOOL_SERVER_NAME: engine_server}


def list_server_variables(request: TurnRequest) -> list[str]:
    """Return the variables that the MCP servers of `request` use, which are removed from the agent's
    shell.
    """
    return [variable for server in get_mcp_servers(request).values() for variable in _get_variables(server)]


def list_backend_secret_variables(spec: BackendSpec) -> list[str]:
    """Return the variables that `spec` names for its API key and for its MCP servers."""
    server_variable_names = [
        variable for server in spec.mcp_servers.values() for variable in _get_variables(server)
    ]
    return [*filter(None, [spec.key_variable]), *server_variable_names]


def get_tool_prefix(server: str) -> str:
    """Return the prefix that Claude Code and dsh add to the tool names of `server`."""
    return f"mcp__{server}__"


def require_server_variables(backend: str, spec: BackendSpec, env: Mapping[str, str]) -> None:
    for name, server in spec.mcp_servers.items():
        if missing_variables := [variable for variable in _get_variables(server) if variable not in env]:
            raise RequestError(
                FailureCode.LAUNCH_FAILED,
                f"the MCP server {name} of backend {backend} needs {' and '.join(missing_variables)}; "
                "export the missing variables in the shell that starts the run",
            )


def _get_variables(server: McpServer) -> tuple[str, ...]:
    return (server.token_variable,) if server.token_variable else server.variables
