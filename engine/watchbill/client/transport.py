"""The HTTP transport to the leader engine, which retries a request only when that is safe."""

import http.client
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from watchbill.client import leader_discovery
from watchbill.client.daemon_control import ensure_engine
from watchbill.client.daemon_thread import run_in_daemon_thread
from watchbill.errors import RequestError, UnavailableError, WatchbillError
from watchbill.home import Home
from watchbill.runtime import requests
from watchbill.runtime.engine_lock import EngineAddress
from watchbill.version import __version__

_RETRY_INTERVAL_SECONDS = 0.05
_REQUEST_TIMEOUT_SECONDS = 120.0
_UNKNOWN_OUTCOME_CODES = ("ANSWER_LOST", "COMMIT_UNKNOWN")
_OUTAGE_CODES = ("COMMIT_FAILED", "LEDGER_UNAVAILABLE")


def request_leader_recheck(url: str, run_id: str) -> None:
    """Request a recheck of `run_id` from the leader of the ledger at `url`.

    Errors are ignored, since a query can proceed without the recheck.
    """
    with suppress(WatchbillError):
        if address := leader_discovery.find_local_leader(url):
            _post_operation(address, requests.Recheck(id=run_id), url)


async def send_request(home: Home, request: requests.Request) -> requests.Accepted:
    """Send `request` to the engine for `home`, starting the engine if necessary, and return the response.

    Cancellation prevents further retries.
    """
    cancelled = threading.Event()
    try:
        return await run_in_daemon_thread(lambda: _send_request_with_retries(home, request, cancelled))
    finally:
        cancelled.set()


def _send_request_with_retries(
    home: Home, request: requests.Request, cancelled: threading.Event
) -> requests.Accepted:
    database_url, deadline = home.database_url, time.monotonic() + _REQUEST_TIMEOUT_SECONDS
    unknown_outcome_error: UnavailableError | None = None
    while True:
        try:
            return _post_operation(_find_leader(home), request, database_url)
        except WatchbillError as error:
            if isinstance(error, UnavailableError) and error.code in _UNKNOWN_OUTCOME_CODES:
                unknown_outcome_error = error
            should_retry = error.code == "ENGINE_LEAVING" or (
                request.is_idempotent
                and (
                    error.code in (*_UNKNOWN_OUTCOME_CODES, "NOT_LEADER")
                    or (database_url and error.code in _OUTAGE_CODES)
                )
            )
            if not should_retry or time.monotonic() > deadline or cancelled.wait(_RETRY_INTERVAL_SECONDS):
                # A failed retry does not determine the outcome of an earlier attempt that got no response.
                if unknown_outcome_error and unknown_outcome_error is not error:
                    raise UnavailableError(
                        unknown_outcome_error.code, f"{unknown_outcome_error.message}. Since then: {error}"
                    ) from error
                raise


def _post_operation(
    address: EngineAddress, request: requests.Request, database_url: str | None
) -> requests.Accepted:
    is_replaced = (
        partial(leader_discovery.is_leader_replaced, database_url, address) if database_url else None
    )
    response_body = _post_json(
        address, f"/operations/{request.get_operation_name()}", request.to_json_bytes(), is_replaced
    )
    response_type = requests.AcceptedWithResult if "result" in response_body else requests.Accepted
    return response_type(**response_body | {"notes": tuple(response_body["notes"])})


def request_sign_in_url(home: Home) -> str:
    return str(_post_json(_find_leader(home), "/api/links", b"")["url"])


def _find_leader(home: Home) -> EngineAddress:
    return leader_discovery.wait_for_leader(home.database_url) if home.database_url else ensure_engine(home)


def _post_json(
    address: EngineAddress, path: str, body: bytes, is_replaced: Callable[[], bool] | None = None
) -> Any:
    operation_name = path.rpartition("/")[2]
    if address.version != __version__:
        raise UnavailableError(
            "VERSION_MISMATCH",
            f"the engine is version {address.version} and the client is version {__version__}; "
            "run `watchbill engine restart`, which does not interrupt running turns",
        )
    # Unlike urllib, this never sends the token and the environment through a proxy.
    with closing(
        http.client.HTTPConnection("127.0.0.1", address.port, timeout=_REQUEST_TIMEOUT_SECONDS)
    ) as connection:
        try:
            connection.connect()
        except OSError as error:
            raise UnavailableError(
                "ENGINE_LEAVING", f"cannot reach the engine at {address.url}: {error}; try again"
            ) from error
        try:
            connection.request("POST", path, body, {"Authorization": f"Bearer {address.token}"})
            if is_replaced:
                _wait_for_response(connection.sock, is_replaced)
            response = connection.getresponse()
            response_body = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            remediation = "see `watchbill status` before you try again, and `watchbill engine logs`"
            raise UnavailableError(
                "ANSWER_LOST",
                f"the engine did not respond, so the outcome of `{operation_name}` is unknown; {remediation}",
            ) from error
    if response.status == http.HTTPStatus.OK:
        return response_body
    if response.status == http.HTTPStatus.UNAUTHORIZED:
        raise UnavailableError("ENGINE_LEAVING", "another engine has since locked the home; try again")
    raise (UnavailableError if response.status >= 500 else RequestError)(
        response_body["code"], response_body["message"]
    )


def _wait_for_response(connection: socket.socket, is_replaced: Callable[[], bool]) -> None:
    """Block until `connection` is readable. Raise `TimeoutError` on timeout or once `is_replaced` returns
    true.

    The kernel still accepts connections for a suspended leader, which never responds.
    """
    deadline = time.monotonic() + _REQUEST_TIMEOUT_SECONDS
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        while not selector.select(1):
            if is_replaced() or time.monotonic() > deadline:
                raise TimeoutError
