"""An HTTP server that runs inside the caller's event loop."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp


@asynccontextmanager
async def serve_app(
    app: ASGIApp, listener: socket.socket, certificate: str | None = None, key: str | None = None
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
        ssl_certfile=certificate,
        ssl_keyfile=key,
    )
    config.load()
    # asyncio does not set TCP_NODELAY on this socket, so each keep-alive response would be delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # `Server.serve` would replace the process's signal handlers, and poll ten times a second.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield
    finally:
        if server.server_state.connections or server.server_state.tasks:
            await server.shutdown([listener])
        else:  # `shutdown` would sleep for 0.1 s even with no connections.
            for socket_server in server.servers:
                socket_server.close()


def open_listener(port_file: Path) -> socket.socket:
    """Return a loopback socket on the port stored in `port_file`, or on a new port that is then stored there.

    The stored port is preferred because turns that outlived the previous engine still connect to it.
    """
    with suppress(OSError, ValueError, OverflowError):
        return socket.create_server(("127.0.0.1", int(port_file.read_text())))
    listener = socket.create_server(("127.0.0.1", 0))
    port_file.write_text(str(listener.getsockname()[1]))
    return listener
