"""The registry of commands and queries: one handler and one response type for each request type.

| Base class         | Runs in              | The handler's context | Response          |
|--------------------|----------------------|-----------------------|-------------------|
| `requests.Request` | the engine           | `CommandContext`      | `Accepted`        |
| `Query[R]`         | the caller's process | `LocalContext`        | `R`               |
| `LocalCommand[R]`  | the caller's process | `LocalContext`        | `R`               |

A local request type is defined beside its handler, so importing the type registers the handler and a CLI
command loads only what it uses. For the same reason, this module imports the ledger on first use.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from msgspec import Struct

from watchbill.home import Home

if TYPE_CHECKING:
    from watchbill.ledger.database import Ledger
    from watchbill.ledger.reader import LedgerReader
    from watchbill.runtime.requests import Accepted, Request

ResponseT = TypeVar("ResponseT")
RequestT = TypeVar("RequestT", bound="Request")


class LocalRequest(Struct, Generic[ResponseT], frozen=True):
    """A request that needs no engine, and whose handler returns `ResponseT`."""


class Query(LocalRequest[ResponseT], frozen=True):
    """A local request that changes nothing."""


class LocalCommand(LocalRequest[ResponseT], frozen=True):
    """A local request that changes the caller's files or repository, and never the ledger."""


class LocalContext:
    """The home and ledger of one local request. `exit_stack` closes whatever its properties open."""

    def __init__(self, home: Home, get_ledger: "Callable[[], Ledger] | None", exit_stack: ExitStack) -> None:
        self.home = home
        self._get_ledger = get_ledger
        self._exit_stack = exit_stack

    @cached_property
    def ledger(self) -> "Ledger":
        """The ledger, for a handler that runs git between its reads and so should not hold a snapshot."""
        if self._get_ledger:
            return self._get_ledger()
        from watchbill.ledger import factory

        return self._exit_stack.enter_context(closing(factory.open_ledger_for_reading(self.home)))

    @cached_property
    def records(self) -> "LedgerReader":
        """The reader of one ledger snapshot, which is open from the first access until the handler
        returns.
        """
        return self._exit_stack.enter_context(self.ledger.open_snapshot())


LocalHandler = Callable[[LocalContext, Any], ResponseT]
EngineHandler = Callable[[Any, RequestT], Awaitable["Accepted"]]
HANDLERS: dict[type, Callable[[Any, Any], Any]] = {}
"""The handler of each request type whose module has been imported."""


@overload
def register_handler(
    request_type: type[LocalRequest[ResponseT]],
) -> Callable[[LocalHandler[ResponseT]], LocalHandler[ResponseT]]: ...
@overload
def register_handler(
    request_type: type[RequestT],
) -> Callable[[EngineHandler[RequestT]], EngineHandler[RequestT]]: ...
def register_handler(request_type: type) -> Callable[[Any], Any]:
    """Register the decorated function, which takes a context and a request, for `request_type`."""

    def register_function(handler: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        HANDLERS[request_type] = handler
        return handler

    return register_function


def execute_local_request(
    request: LocalRequest[ResponseT], home: Home, get_ledger: "Callable[[], Ledger] | None" = None
) -> ResponseT:
    """Run the handler of `request` in this thread. Without `get_ledger`, open the ledger of `home`."""
    handler: LocalHandler[ResponseT] = HANDLERS[type(request)]
    with ExitStack() as exit_stack:
        return handler(LocalContext(home, get_ledger, exit_stack), request)
