"""The tools of a group's lead."""

from typing import Literal

from pydantic import Field

from watchbill.agent_tools.registry import Arguments, Name, NonBlankText, ToolContext, register_tool
from watchbill.core.collaboration import authorization, group_commands
from watchbill.core.collaboration.authorization import Caller
from watchbill.core.model.group import Group
from watchbill.errors import RequestError
from watchbill.execution import tool_results
from watchbill.execution.tool_results import Reply
from watchbill.execution.tool_texts import get_advice
from watchbill.queries import team_views
from watchbill.queries.id_resolution import find_repeated_request
from watchbill.queries.views import to_document


class GroupArguments(Arguments):
    action: Literal["create", "status", "rename", "members", "dissolve"]
    name: Name
    new_name: Name | None = None
    members: list[Name] = Field(default_factory=list)


class DispatchArguments(Arguments):
    group: Name
    member: Name
    text: NonBlankText
    request_id: Name | None = None


@register_tool("group", GroupArguments)
async def manage_group(context: ToolContext, arguments: GroupArguments) -> Reply:
    members = [context.find_session(name).address for name in arguments.members]

    def apply_action(caller: Caller) -> Group:
        engine_state = caller.run_context.engine_state
        match arguments.action:
            case "create" if caller.is_in_lead_mode:
                return group_commands.create_group(
                    engine_state, arguments.name, caller.session.address, members
                )
            case "create":
                raise RequestError(
                    "NOT_ALLOWED", "only a person, or a session in lead mode, may create a group; ask for one"
                )
            case "rename":
                return group_commands.rename_group(
                    engine_state, arguments.name, arguments.new_name or "", caller
                )
            case "members":
                return group_commands.replace_members(engine_state, arguments.name, members, caller)
            case "dissolve":
                return group_commands.dissolve_group(engine_state, arguments.name, caller)
        return group_commands.find_group(engine_state, arguments.name, caller)

    await _create_if_declared(context, arguments.name)
    updated_group = await context.execute_action(apply_action)
    with context.open_snapshot() as records:
        return dict(to_document(team_views.build_group_view(records, updated_group)))


@register_tool("dispatch", DispatchArguments)
async def dispatch_ticket(context: ToolContext, arguments: DispatchArguments) -> Reply:
    request_hash = context.hash_request_id(arguments.request_id)
    with context.open_snapshot() as records:
        if (
            request_hash
            and (match := find_repeated_request(records, request_hash, arguments.text))
            and match.ticket is not None
        ):
            return tool_results.build_ticket_result(records, match.run, match.ticket)
    await _create_if_declared(context, arguments.group)
    ticket = await context.execute_action(
        lambda caller: group_commands.dispatch_to_member(
            caller.run_context.engine_state,
            arguments.group,
            arguments.member,
            arguments.text,
            request_hash,
            caller,
        )
    )
    return {
        "status": "pending",
        "ticket": ticket.id,
        "session": ticket.conversation.session_id,
        "next": get_advice("result_comes"),
    }


async def _create_if_declared(context: ToolContext, name: str) -> None:
    """Create the sessions of the group `name` on first use, if watchbill.yaml declares it for the caller."""
    if name in authorization.list_declared_groups(context.caller):
        await context.execute_action(
            lambda caller: group_commands.create_declared_group(
                caller.run_context, name, caller.session.address
            )
        )
