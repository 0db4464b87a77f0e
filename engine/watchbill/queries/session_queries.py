"""Queries about sessions, groups and lead mode."""

from watchbill.core.model.session import Session
from watchbill.errors import RequestError
from watchbill.queries import team_views
from watchbill.queries.id_resolution import find_named_run, find_session
from watchbill.queries.team_views import GroupView, LeadView, SessionView
from watchbill.runtime.registry import LocalContext, Query, register_handler


class FindSession(Query[Session], frozen=True):
    """A query for the session that `id` names, which may be a session, ticket or mission ID."""

    id: str


@register_handler(FindSession)
def resolve_session(context: LocalContext, request: FindSession) -> Session:
    return find_session(context.records, request.id)


class GetSession(Query[SessionView], frozen=True):
    id: str


@register_handler(GetSession)
def get_session(context: LocalContext, request: GetSession) -> SessionView:
    session = find_session(context.records, request.id)
    for session_view in team_views.list_session_views(context.records, context.home, [session]):
        return session_view
    raise RequestError(
        "DAMAGED_RECORD",
        f"run {session.run} of session {session.id} has a corrupt record; see `watchbill why {session.run}`",
    )


class ListSessions(Query[list[SessionView]], frozen=True):
    """A query for up to `limit` sessions of `run`, or of all runs if it is None, newest first."""

    run: str | None
    includes_closed: bool
    limit: int


@register_handler(ListSessions)
def list_sessions(context: LocalContext, request: ListSessions) -> list[SessionView]:
    records = context.records
    run_id = request.run and find_named_run(records, request.run)
    sessions = records.list_sessions(run_id, include_closed=request.includes_closed, limit=request.limit)
    return team_views.list_session_views(records, context.home, sessions)


class GetLeadMode(Query[LeadView], frozen=True):
    id: str


@register_handler(GetLeadMode)
def get_lead_mode(context: LocalContext, request: GetLeadMode) -> LeadView:
    return team_views.build_lead_view(context.records, find_session(context.records, request.id))


class ListGroups(Query[list[GroupView]], frozen=True):
    """A query for all groups, ordered by name."""


@register_handler(ListGroups)
def list_groups(context: LocalContext, request: ListGroups) -> list[GroupView]:
    return [
        team_views.build_group_view(context.records, group)
        for group in team_views.list_groups_by_name(context.records)
    ]
