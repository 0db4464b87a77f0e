"""The `agent-control` tools, which inspect and control other sessions."""

from typing import Annotated

from pydantic import Field

from watchbill.agent_tools.registry import Arguments, Name, NonBlankText, ToolContext, register_tool
from watchbill.commands import workspace_registry
from watchbill.core import operator_commands
from watchbill.core.collaboration import messaging
from watchbill.core.collaboration.authorization import Caller
from watchbill.core.model.message import MailboxAddress
from watchbill.core.model.session import Session
from watchbill.core.operator_commands import Resolution
from watchbill.errors import RequestError
from watchbill.execution import tool_results
from watchbill.execution.tool_results import Reply
from watchbill.execution.tool_texts import get_advice
from watchbill.queries import team_views
from watchbill.queries.id_resolution import find_repeated_request, find_session, find_ticket
from watchbill.queries.views import to_document
from watchbill.runtime import reconciliation

_MAX_NOTIFICATIONS = 64


class ListAgentsArguments(Arguments):
    workspace: Name | None = None
    watched_only: bool = False
    limit: Annotated[int, Field(gt=0)] | None = None


class SessionArguments(Arguments):
    session: Name


class GetSessionArguments(SessionArguments):
    offset: Annotated[int, Field(ge=0)] = 0


class SendMessageArguments(SessionArguments):
    message: NonBlankText
    now: bool = False
    request_id: Name | None = None


class ResolveTicketArguments(Arguments):
    ticket: Name
    action: Resolution


class NotificationsArguments(Arguments):
    limit: Annotated[int, Field(gt=0)] = 20


@register_tool("list_agents", ListAgentsArguments)
async def list_agents(context: ToolContext, arguments: ListAgentsArguments) -> Reply:
    caller = context.caller
    max_sessions = caller.run_context.settings.lead.max_listed_sessions
    mode = context.loop.engine_state.lead_modes.get(caller.session.id)
    watched_addresses = mode.watching if mode else ()
    with context.open_snapshot() as records:
        sessions = (
            records.list_sessions(None)
            if caller.is_in_lead_mode
            else records.list_sessions(context.run_id, include_closed=True)
        )
        sessions = [
            session
            for session in sessions
            if _can_control(caller, session)
            and (session.address in watched_addresses or not arguments.watched_only)
        ]
        directory = (
            arguments.workspace and workspace_registry.find_workspace(records, arguments.workspace).path
        )
        session_views = team_views.list_session_views(
            records, context.loop.home, sessions if directory else sessions[:max_sessions]
        )
    selected_views = [
        session_view for session_view in session_views if directory in (None, session_view.directory)
    ][: min(arguments.limit or max_sessions, max_sessions)]
    return {
        "sessions": [
            to_document(session_view)
            | {"watched": MailboxAddress(session_view.run, session_view.id) in watched_addresses}
            for session_view in selected_views
        ]
    }


@register_tool("get_session", GetSessionArguments)
async def get_session(context: ToolContext, arguments: GetSessionArguments) -> Reply:
    with context.open_snapshot() as records:
        session = find_session(records, arguments.session)
        messaging.require_control(context.caller, session.run, session.owner, session.id)
        document: Reply = to_document(team_views.list_session_views(records, context.loop.home, [session])[0])
        if session.last_ticket is not None:
            document["result"] = tool_results.build_ticket_result(
                records, session.run, session.last_ticket, offset=arguments.offset
            )
    return document


@register_tool("send_message", SendMessageArguments)
async def send_message(context: ToolContext, arguments: SendMessageArguments) -> Reply:
    request_hash = context.hash_request_id(arguments.request_id)
    with context.open_snapshot() as records:
        session = find_session(records, arguments.session)
        match = find_repeated_request(records, request_hash, arguments.message) if request_hash else None
        if match or (request_hash and records.has_message(session.run, request_hash)):
            return {"status": "sent already", "session": session.id, "ticket": match.id if match else None}
    ticket = await context.execute_action(
        lambda actor: messaging.send_message(
            actor,
            actor.run_context.engine_state.activate_run(session.run),
            session.id,
            arguments.message,
            request_hash,
            interrupt=arguments.now,
        )
    )
    return {"status": "sent", "session": session.id, "ticket": ticket.id, "next": get_advice("result_comes")}


@register_tool("interrupt_agent", SessionArguments)
async def interrupt_agent(context: ToolContext, arguments: SessionArguments) -> Reply:
    session = context.find_session(arguments.session)
    ticket = await context.execute_action(
        lambda actor: messaging.interrupt_session(
            actor, actor.run_context.engine_state.activate_run(session.run), session.id
        )
    )
    return {"status": "cancel_requested", "ticket": ticket.id} if ticket else {"status": "idle"}


@register_tool("resolve_ticket", ResolveTicketArguments)
async def resolve_ticket(context: ToolContext, arguments: ResolveTicketArguments) -> Reply:
    with context.open_snapshot() as records:
        match = find_ticket(records, arguments.ticket)
    # Evidence of the turn's outcome may have appeared since, and takes precedence over the caller's action.
    events = await reconciliation.find_evidence(context.loop.home, context.loop.ledger, match.run)
    await context.execute_action(
        lambda actor: reconciliation.apply_evidence(events, actor.run_context.engine_state)
    )
    await context.execute_action(
        lambda actor: operator_commands.resolve_tickets(
            actor.run_context.engine_state.activate_run(match.run), match.ticket, arguments.action, actor
        )
    )
    return {"status": "resolved", "ticket": match.id}


@register_tool("notifications", NotificationsArguments)
async def list_notifications(context: ToolContext, arguments: NotificationsArguments) -> Reply:
    with context.open_snapshot() as records:
        messages = records.list_recent_messages(
            context.caller.address, min(arguments.limit, _MAX_NOTIFICATIONS)
        )
    return {"notifications": [tool_results.build_notification(message) for message in messages]}


def _can_control(caller: Caller, session: Session) -> bool:
    try:
        messaging.require_control(caller, session.run, session.owner, session.id)
    except RequestError:
        return False
    return True
