"""A second listener that serves the agents' tools to turns on workers. It serves no operator route."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from watchbill.cluster import settings
from watchbill.errors import RequestError, UnavailableError
from watchbill.web.responses import build_error_response
from watchbill.web.server import serve_app


@asynccontextmanager
async def serve_workers(app: ASGIApp) -> AsyncIterator[None]:
    """Serve the tool routes of `app` on the worker address, if the engine's environment configures one."""

    async def dispatch_tool_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_tool_path = scope["path"].strip("/").partition("/")[0] in ("tools", "mcp")
        remediation = "for other routes, connect to the engine on its own host"
        handler = (
            app
            if is_tool_path
            else build_error_response(
                RequestError("NOT_FOUND", f"the worker listener serves only agent tools; {remediation}")
            )
        )
        await handler(scope, receive, send)

    async with AsyncExitStack() as stack:
        if config := settings.read_listener_config():
            address = config.host, config.port
            family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
            try:
                listener = stack.enter_context(socket.create_server(address, family=family))
                server = serve_app(dispatch_tool_request, listener, config.certificate, config.key)
                await stack.enter_async_context(server)
            except OSError as error:
                remediation = (
                    f"check {settings.LISTEN_VARIABLE}, {settings.CERTIFICATE_VARIABLE} and "
                    f"{settings.KEY_VARIABLE}"
                )
                raise UnavailableError("CANNOT_LISTEN", f"{error}; {remediation}") from None
        yield
