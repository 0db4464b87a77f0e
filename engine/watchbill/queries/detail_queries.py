"""Queries for the details of one ticket, mission, task graph or team. An `offset` is a character index."""

from collections.abc import Mapping
from pathlib import Path

from watchbill.execution import tool_results
from watchbill.queries import graph_layout, missions, projects, ticket_detail
from watchbill.queries.id_resolution import find_named_run, find_run_or_ticket, find_ticket
from watchbill.queries.ticket_detail import Text, TicketDetail
from watchbill.runtime.registry import LocalContext, Query, register_handler


class GetTicket(Query[TicketDetail], frozen=True):
    id: str


@register_handler(GetTicket)
def get_ticket(context: LocalContext, request: GetTicket) -> TicketDetail:
    return ticket_detail.get_ticket_detail(context.records, find_ticket(context.records, request.id))


class GetTicketOutput(Query[Text], frozen=True):
    id: str
    offset: int


@register_handler(GetTicketOutput)
def get_ticket_output(context: LocalContext, request: GetTicketOutput) -> Text:
    return ticket_detail.get_output_page(
        context.records, find_ticket(context.records, request.id), request.offset
    )


class GetTicketResult(Query[tool_results.Reply], frozen=True):
    """A query for the outcome and output of the ticket `id`, in the format that is sent to models."""

    id: str
    offset: int


@register_handler(GetTicketResult)
def get_ticket_result(context: LocalContext, request: GetTicketResult) -> tool_results.Reply:
    match = find_ticket(context.records, request.id)
    return tool_results.build_ticket_result(
        context.records, match.run, match.ticket or 0, offset=request.offset
    )


class GetDiffText(Query[Text], frozen=True):
    """A query for the page at `offset` of the diff of the run or ticket that `id` names."""

    id: str
    offset: int


@register_handler(GetDiffText)
def get_diff_text(context: LocalContext, request: GetDiffText) -> Text:
    return ticket_detail.get_diff_page(
        context.records, find_run_or_ticket(context.records, request.id), request.offset
    )


class GetTaskGraph(Query[list[graph_layout.Node]], frozen=True):
    id: str


@register_handler(GetTaskGraph)
def get_task_graph(context: LocalContext, request: GetTaskGraph) -> list[graph_layout.Node]:
    return graph_layout.list_nodes(context.records, find_named_run(context.records, request.id))


class GetMission(Query[missions.MissionView], frozen=True):
    id: str
    idle_seconds: Mapping[str, float]
    """The seconds since each open turn last made progress, by turn ID. Only the engine has this data."""


@register_handler(GetMission)
def get_mission(context: LocalContext, request: GetMission) -> missions.MissionView:
    return missions.get_mission_view(
        context.records, find_named_run(context.records, request.id), request.idle_seconds
    )


class GetTeam(Query[projects.TeamView], frozen=True):
    """A query for the team of the project at `project_root`, or for the built-in team if it is None."""

    project_root: Path | None


@register_handler(GetTeam)
def get_team(context: LocalContext, request: GetTeam) -> projects.TeamView:
    return projects.get_team_view(context.records, request.project_root)
