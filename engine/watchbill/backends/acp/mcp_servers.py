"""The MCP server definitions that are sent to an ACP agent with its session."""

from collections.abc import Iterator

from acp import schema

from watchbill.backends.adapter.engine_tools import build_auth_headers
from watchbill.backends.adapter.runner import TurnFailedError
from watchbill.backends.executables import find_program
from watchbill.backends.mcp_servers import get_mcp_servers
from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.outcome import FailureCode

_Server = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio


def build_mcp_servers(request: TurnRequest, capabilities: schema.AgentCapabilities) -> Iterator[_Server]:
    env = request.env
    for name, server in get_mcp_servers(request).items():
        if not server.url:
            program, *arguments = server.command
            # ACP requires an absolute path.
            program_path = find_program(program, env) or program
            variables = [schema.EnvVariable(name=key, value=env[key]) for key in server.variables]
            yield schema.McpServerStdio(name=name, command=program_path, args=arguments, env=variables)
        elif capabilities.mcp_capabilities and capabilities.mcp_capabilities.http:
            header_values = build_auth_headers(server.token_variable, env)
            headers = [schema.HttpHeader(name=key, value=value) for key, value in header_values.items()]
            yield schema.HttpMcpServer(type="http", name=name, url=server.url, headers=headers)
        else:
            detail = f"the agent supports no MCP server over HTTP, which server {name} requires"
            raise TurnFailedError(
                FailureCode.LAUNCH_FAILED, f"{detail}; update the program, or choose another backend"
            )
