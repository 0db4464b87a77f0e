"""`watchbill mcp`: operator tools over MCP on stdio, for the user's own agent program.

The tools start runs and read results. Approvals, budgets, settings and lead mode are not exposed.
"""

import asyncio
import tomllib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic

import mcp_types as types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import Field, ValidationError

from watchbill import resources
from watchbill.agent_tools.registry import MAX_WAIT_SECONDS, Arguments, ArgumentsT
from watchbill.client.client import Client
from watchbill.commands.validation import Validate
from watchbill.errors import RequestError
from watchbill.graphs.schema import Isolation
from watchbill.mcp.agent_server import Context, to_tool_result
from watchbill.parsing.tool_schema import simplify_schema
from watchbill.queries.detail_queries import GetTicketResult
from watchbill.queries.views import RunView, to_document
from watchbill.runtime.requests import build_bad_request_error
from watchbill.version import __version__

_MAX_OUTPUT_CHARACTERS = 2000
_MAX_LISTED_TICKETS = 200


class LocationArguments(Arguments):
    project: Path | None = None
    workspace: Path | None = None


class GraphArguments(LocationArguments):
    graph: str | dict[str, Any] | list[dict[str, Any]]
    inputs: dict[str, str] = Field(default_factory=dict)


class SubmitGraphArguments(GraphArguments):
    key: str | None = None
    base: str | None = None


class StartMissionArguments(LocationArguments):
    goal: str
    lead: str | None = None
    checks: tuple[str, ...] = ()
    model: str | None = None
    isolation: Isolation | None = None
    base: str | None = None


class IdArguments(Arguments):
    id: str


class ResultArguments(IdArguments):
    offset: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True, slots=True)
class OperatorTool(Generic[ArgumentsT]):
    arguments_type: type[ArgumentsT]
    handler: Callable[[Client, ArgumentsT], Awaitable[object]]


async def validate_graph(client: Client, arguments: GraphArguments) -> object:
    request = Validate(arguments.graph, arguments.project, arguments.inputs, arguments.workspace)
    return client.execute(request).to_document()


async def submit_graph(client: Client, arguments: SubmitGraphArguments) -> object:
    run_id = await client.submit(
        arguments.graph,
        inputs=arguments.inputs,
        key=arguments.key,
        base=arguments.base,
        project=arguments.project,
        workspace=arguments.workspace,
    )
    return {"id": run_id}


async def start_mission(client: Client, arguments: StartMissionArguments) -> object:
    run_id = await client.start_mission(
        arguments.goal,
        lead=arguments.lead,
        checks=arguments.checks,
        model=arguments.model,
        isolation=arguments.isolation,
        base=arguments.base,
        project=arguments.project,
        workspace=arguments.workspace,
    )
    return {"id": run_id}


async def list_runs(client: Client, arguments: Arguments) -> object:
    return to_document(await client.runs())


async def get_status(client: Client, arguments: IdArguments) -> object:
    return _summarize_run(await client.status(arguments.id))


async def wait_for_run(client: Client, arguments: IdArguments) -> object:
    with suppress(TimeoutError):
        await asyncio.wait_for(client.wait_until_quiescent(arguments.id), MAX_WAIT_SECONDS)
    return await get_status(client, arguments)


async def get_result(client: Client, arguments: ResultArguments) -> object:
    return client.execute(GetTicketResult(arguments.id, arguments.offset))


async def get_report(client: Client, arguments: IdArguments) -> object:
    return {"report": (await client.report(arguments.id)).text}


async def list_inbox(client: Client, arguments: Arguments) -> object:
    return to_document(await client.inbox())


async def stop_run(client: Client, arguments: IdArguments) -> object:
    return _summarize_run(await client.status(await client.stop(arguments.id)))


OPERATOR_TOOLS: dict[str, OperatorTool[Any]] = {
    "validate": OperatorTool(GraphArguments, validate_graph),
    "submit_graph": OperatorTool(SubmitGraphArguments, submit_graph),
    "start_mission": OperatorTool(StartMissionArguments, start_mission),
    "list_runs": OperatorTool(Arguments, list_runs),
    "status": OperatorTool(IdArguments, get_status),
    "wait": OperatorTool(IdArguments, wait_for_run),
    "result": OperatorTool(ResultArguments, get_result),
    "report": OperatorTool(IdArguments, get_report),
    "inbox": OperatorTool(Arguments, list_inbox),
    "stop": OperatorTool(IdArguments, stop_run),
}


async def serve_operator_tools(client: Client) -> None:
    descriptions = tomllib.loads(
        (resources.get_resource_directory("prompts") / "operator-tools.toml").read_text(encoding="utf-8")
    )

    async def list_tools(context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=name,
                description=descriptions[name],
                input_schema=simplify_schema(tool.arguments_type.model_json_schema()),
            )
            for name, tool in OPERATOR_TOOLS.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(call: types.CallToolRequestParams) -> object:
        if (tool := OPERATOR_TOOLS.get(call.name)) is None:
            raise RequestError(
                "UNKNOWN_TOOL", f"there is no tool {call.name!r}; call one of {', '.join(OPERATOR_TOOLS)}"
            )
        try:
            arguments = tool.arguments_type.model_validate(call.arguments or {})
        except ValidationError as error:
            raise build_bad_request_error(error) from None
        return await tool.handler(client, arguments)

    server = Server(
        "watchbill",
        version=__version__,
        on_list_tools=list_tools,
        on_call_tool=lambda _, call: to_tool_result(call_tool(call)),
    )
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


def _summarize_run(run: RunView) -> object:
    """Return a summary of `run` that fits in a model's context. The `result` tool returns full outputs."""
    tickets = sorted(run.tickets, key=lambda ticket: ticket.state == "done")[:_MAX_LISTED_TICKETS]
    run.tickets = []
    ticket_summaries = [
        {
            "id": ticket.id,
            "task": ticket.task,
            "state": ticket.state,
            "reason": ticket.reason,
            "output": str(ticket.output or "")[:_MAX_OUTPUT_CHARACTERS],
        }
        for ticket in tickets
    ]
    return to_document(run) | {"tickets": ticket_summaries}
