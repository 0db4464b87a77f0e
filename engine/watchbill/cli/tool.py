"""`watchbill tool`: access to an agent's tools for programs without an MCP client.

The command must start quickly.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import typer

from watchbill.cli.options import JsonOption
from watchbill.cli.output import print_json, print_stderr, print_stdout
from watchbill.errors import RequestError, UnavailableError
from watchbill.home import MARKER_VARIABLE

_CONNECT_TIMEOUT_SECONDS = 3.0
"""The maximum time to wait for an engine that is restarting."""


def call_tool(
    name: Annotated[str | None, typer.Argument(help="The tool. Omit it to list the tools.")] = None,
    arguments: Annotated[str, typer.Argument(metavar="[JSON]", help="- reads it from stdin.")] = "{}",
    as_json: JsonOption = False,
) -> None:
    """Call one of an agent's tools from inside its turn.

    It prints the response, or exits 1 if the call is rejected.
    """
    url, token = os.environ.get("WATCHBILL_MCP_URL"), os.environ.get("WATCHBILL_TOKEN")
    if not (url and token):
        raise RequestError(
            "NOT_IN_TURN",
            "WATCHBILL_MCP_URL and WATCHBILL_TOKEN are not set; run `watchbill tool` from an agent's program",
        )
    body = None if name is None else sys.stdin.buffer.read() if arguments == "-" else os.fsencode(arguments)
    is_rejected, response_body = _send_tool_request(
        url, token, "/tools" if name is None else f"/tools/{quote(name, safe='', errors='replace')}", body
    )
    if is_rejected:
        print_json({"ok": False, **response_body})
        print_stderr(f"{response_body['code']}: {response_body['message']}")
        raise typer.Exit(1)
    if name or as_json:
        print_json(response_body)
    else:
        print_stdout(
            "\n".join(
                f"{definition['name']}({', '.join(definition['schema']['properties'])})  "
                f"{definition['description']}"
                for definition in response_body
            )
        )


def _send_tool_request(url: str, token: str, path: str, body: bytes | None) -> tuple[bool, Any]:
    import http.client

    connection_class = http.client.HTTPSConnection if url.startswith("https:") else http.client.HTTPConnection
    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    while True:
        connection = connection_class(urlsplit(url).netloc, timeout=60)
        try:
            connection.request(
                "GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {token}"}
            )
            response = connection.getresponse()
            if response.status < http.HTTPStatus.INTERNAL_SERVER_ERROR:
                return response.status != http.HTTPStatus.OK, json.load(response)
        except ConnectionRefusedError:
            if time.monotonic() < deadline:  # Nothing was sent, so a retry is safe.
                time.sleep(0.1)
                continue
        except (OSError, ValueError, http.client.HTTPException):
            pass
        finally:
            connection.close()
        if directory := os.environ.get(MARKER_VARIABLE):
            Path(directory, "unreached").touch()
        raise UnavailableError(
            "ENGINE_DOWN", "the engine gave no answer; end your turn, and it will be resumed"
        )
