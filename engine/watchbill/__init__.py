"""Watchbill runs teams of AI agents unattended."""

from importlib import import_module
from typing import TYPE_CHECKING

from watchbill.errors import require_supported_platform
from watchbill.version import __version__ as __version__

__all__ = ["Call", "Engine", "Graph", "WatchbillError", "connect"]

if TYPE_CHECKING:
    from watchbill.client.daemon_client import connect
    from watchbill.errors import WatchbillError
    from watchbill.execution.function_turn import Call
    from watchbill.graphs.schema import Graph
    from watchbill.server.engine import Engine

_MODULE_BY_EXPORT = {
    "Call": "execution.function_turn",
    "Engine": "server.engine",
    "Graph": "graphs.schema",
    "WatchbillError": "errors",
    "connect": "client.daemon_client",
}
_PORTABLE_NAMES = ("Graph", "WatchbillError")


def __getattr__(name: str) -> object:
    """Import the export `name` on first use, since the CLI imports this package and needs few of its
    exports.
    """
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'watchbill' has no attribute {name!r}")
    if name not in _PORTABLE_NAMES:
        require_supported_platform()
    return getattr(import_module(f"watchbill.{_MODULE_BY_EXPORT[name]}"), name)
