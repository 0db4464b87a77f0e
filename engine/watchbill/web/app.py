"""The top-level routes and the credentials that each requires.

POST /operations/NAME      the operator's token   that operation's request as JSON
/api/…, /                  the operator's token   see `operator_app.py`; or a signed-in browser
GET /metrics               the same, or the home's persistent token for scrapers
/metrics, part of /api/…   a token from `token create`   see `token_routes.py`
GET /tools, POST /tools/NAME, /mcp   a turn's token
"""

import json
from collections.abc import Callable
from dataclasses import asdict

import msgspec
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from watchbill.agent_tools.dispatcher import ToolDispatcher
from watchbill.commands.dispatcher import ENGINE_COMMANDS, CommandDispatcher
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution.environment_store import load_or_create_key
from watchbill.runtime.requests import build_bad_request_error
from watchbill.web.authentication import (
    get_bearer_token,
    require_body_within_limit,
    require_metrics_access,
    require_operator,
    require_token_scope,
)
from watchbill.web.lazy_app import OperatorApp
from watchbill.web.responses import add_security_headers, build_error_response, convert_routing_error
from watchbill.web.sign_in_page import build_sign_in_page, is_browser_navigation

_MAX_TOOL_CALL_BYTES = 4 * 2**20


def load_operator_app(operator_app: OperatorApp) -> ASGIApp:
    """Import FastAPI, which is slow, and return the ASGI app with the routes of `operator_app`."""
    from watchbill.web.operator_app import build_asgi_app

    return build_asgi_app(operator_app)


def build_app(
    commands: CommandDispatcher,
    dispatcher: ToolDispatcher,
    mcp_app: ASGIApp,
    operator_app: OperatorApp,
    token: str,
) -> ASGIApp:
    async def handle_operation(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in ENGINE_COMMANDS:
            raise RequestError(
                "NOT_FOUND", f"there is no operation {name!r}; use one of {', '.join(ENGINE_COMMANDS)}"
            )
        try:
            operation_request = ENGINE_COMMANDS[name].model_validate_json(await request.body())
        except ValidationError as error:
            raise build_bad_request_error(error) from None
        return Response(
            msgspec.json.encode(await commands.execute(operation_request)), media_type="application/json"
        )

    async def list_tools(request: Request) -> Response:
        return JSONResponse(
            [asdict(definition) for definition in dispatcher.list_tools(get_bearer_token(request.scope))]
        )

    async def call_tool(request: Request) -> Response:
        require_body_within_limit(request.scope, _MAX_TOOL_CALL_BYTES, "BAD_REQUEST")
        try:
            arguments = json.loads(await request.body())
        except (ValueError, RecursionError) as error:
            raise RequestError(
                "BAD_REQUEST", f"the arguments are not JSON ({error}); send one object"
            ) from None
        return JSONResponse(
            await dispatcher.call_tool(
                get_bearer_token(request.scope), request.path_params["name"], arguments
            )
        )

    def authenticate_operator(scope: Scope) -> None:
        require_operator(scope, token, operator_app.browser_sessions)

    metrics_token = load_or_create_key(commands.loop.home.secrets_directory / "metrics.token").strip()

    def authenticate_scraper(scope: Scope) -> None:
        require_metrics_access(scope, metrics_token, token, operator_app.browser_sessions)

    def authenticate_turn(scope: Scope) -> None:
        dispatcher.identify_caller(get_bearer_token(scope))

    handlers = {WatchbillError: lambda _, error: build_error_response(error)}
    operations_app = Starlette(
        routes=[Route("/operations/{name}", handle_operation, methods=["POST"])],
        exception_handlers={
            **handlers,
            HTTPException: lambda _, error: build_error_response(convert_routing_error(error)),
        },
    )
    tool_routes = [Route("/tools", list_tools), Route("/tools/{name}", call_tool, methods=["POST"])]
    tools_app = Starlette(routes=tool_routes, exception_handlers=handlers)
    guarded_apps: dict[str, tuple[Callable[[Scope], None], ASGIApp]] = {
        "tools": (authenticate_turn, tools_app),
        "mcp": (authenticate_turn, mcp_app),
        "operations": (authenticate_operator, operations_app),
        "metrics": (authenticate_scraper, operator_app),
    }

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        """Authenticate the request in `scope`, then call its handler with the ASGI channels `receive` and
        `send`.

        Authentication precedes routing and reading the request body.
        """
        authenticate, handler = guarded_apps.get(
            scope["path"].strip("/").partition("/")[0], (authenticate_operator, operator_app)
        )
        try:
            if access_token := operator_app.tokens.find_token(get_bearer_token(scope)):
                require_token_scope(scope, access_token)
            else:
                authenticate(scope)
        except WatchbillError as error:
            needs_sign_in = error.code == "UNAUTHORIZED" and is_browser_navigation(scope)
            handler = (
                build_sign_in_page(is_link_spent=False) if needs_sign_in else build_error_response(error)
            )
        await handler(scope, receive, add_security_headers(send))

    return dispatch_request
