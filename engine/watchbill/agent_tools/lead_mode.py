"""The tools of a session in lead mode, which delegates work to sessions in any workspace."""

import asyncio
import secrets
from pathlib import Path
from typing import Literal

from watchbill.agent_tools.registry import Arguments, Name, NonBlankText, ToolContext, register_tool
from watchbill.commands import workspace_registry
from watchbill.core.collaboration import lead_mode
from watchbill.core.model.ticket import WorkLocation
from watchbill.execution.tool_results import Reply
from watchbill.queries.views import to_document


class UseWorkspaceArguments(Arguments):
    path: Name
    title: Name | None = None
    create: bool = False


class CreateSessionArguments(Arguments):
    workspace: Name | None = None
    prompt: NonBlankText | None = None
    title: Name | None = None
    agent: Name | None = None
    watch: bool = True
    isolation: Literal["none", "worktree"] = "none"


class WatchSessionArguments(Arguments):
    session: Name
    watching: bool


@register_tool("list_workspaces", Arguments)
async def list_workspaces(context: ToolContext, arguments: Arguments) -> Reply:
    with context.open_snapshot() as records:
        return {"workspaces": to_document(records.list_readable_records(workspace_registry.Workspace))}


@register_tool("use_workspace", UseWorkspaceArguments)
async def use_workspace(context: ToolContext, arguments: UseWorkspaceArguments) -> Reply:
    path = Path(context.caller.run_context.plan.workspace, Path(arguments.path).expanduser())
    workspace = workspace_registry.validate_workspace(
        context.loop.home, path, arguments.title, create=arguments.create
    )
    registered_workspace = await context.execute_action(
        lambda caller: workspace_registry.register_workspace(
            caller.run_context.engine_state, context.loop.ledger, workspace
        )
    )
    return dict(to_document(registered_workspace))


@register_tool("create_session", CreateSessionArguments)
async def create_session(context: ToolContext, arguments: CreateSessionArguments) -> Reply:
    lead_mode.validate_new_session(
        context.caller, arguments.agent, watched=arguments.watch, prompted=bool(arguments.prompt)
    )
    directory = context.caller.run_context.plan.workspace
    if arguments.workspace:
        with context.open_snapshot() as records:
            directory = workspace_registry.find_workspace(records, arguments.workspace).path
    isolation: Reply = {"mode": "none"}
    work_location = WorkLocation(directory)
    if arguments.isolation == "worktree":
        work_location, isolation = await asyncio.to_thread(
            workspace_registry.create_session_worktree,
            context.loop.home,
            context.run_id,
            context.caller.run_context.plan,
            secrets.token_hex(4),
            directory,
        )
    session, ticket = await context.execute_action(
        lambda caller: lead_mode.create_session(
            caller, arguments.agent, work_location, arguments.title, arguments.prompt, watched=arguments.watch
        )
    )
    return {
        "session": session.id,
        "agent": session.agent,
        "directory": work_location.directory,
        "ticket": ticket and ticket.id,
        "isolation": isolation,
    }


@register_tool("watch_session", WatchSessionArguments)
async def watch_session(context: ToolContext, arguments: WatchSessionArguments) -> Reply:
    session = context.find_session(arguments.session)
    await context.execute_action(
        lambda caller: lead_mode.set_watch(
            caller.run_context, caller.session.id, session.address, watching=arguments.watching
        )
    )
    return {"session": session.id, "watching": arguments.watching}
