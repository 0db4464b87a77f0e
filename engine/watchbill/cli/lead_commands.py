"""Commands for lead mode and its registered workspaces."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from watchbill.cli.connection import execute_request, run_with_client
from watchbill.cli.options import JsonOption, SessionId
from watchbill.cli.output import print_json, print_result, print_stdout

workspace_app = typer.Typer(
    help="The directories in which lead mode may start sessions.", no_args_is_help=True
)


class LeadAction(StrEnum):
    ON = "on"
    OFF = "off"
    STATUS = "status"
    RESET = "reset"
    WATCH = "watch"
    UNWATCH = "unwatch"


def manage_lead_mode(
    action: LeadAction,
    session: SessionId,
    target: Annotated[str | None, typer.Argument(help="For watch and unwatch: the other session.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Switch or show a session's lead mode, or change its watches."""
    from watchbill.queries.session_queries import GetLeadMode
    from watchbill.runtime import requests

    if action is not LeadAction.STATUS:
        run_with_client(
            lambda client: client.perform(
                requests.Lead.from_arguments(id=session, action=action.value, target=target)
            )
        )
    lead_view = execute_request(GetLeadMode(session))
    if as_json:
        print_json(lead_view)
    elif lead_view.damaged:
        print_stdout(
            f"The lead mode of {lead_view.session} is corrupt; "
            f"`watchbill lead reset {lead_view.session}` clears it."
        )
    else:
        print_stdout(
            f"Lead mode is {'on' if lead_view.on else 'off'} for {lead_view.session}: "
            f"{len(lead_view.watched)} watched, {lead_view.running} running"
        )
        for notification in lead_view.notifications[:5]:
            print_stdout(
                f"  {notification['session'] or notification['kind']}  {notification['outcome']}  "
                f"{notification['excerpt']}"
            )


@workspace_app.command("add")
def add_workspace(
    path: Path,
    title: Annotated[str | None, typer.Option(help="Its name in lists. Default: the directory name.")] = None,
    create: Annotated[bool, typer.Option("--create", help="Create the directory if it is missing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Register a directory as a workspace. This is idempotent."""
    from watchbill.runtime import requests

    workspace_path = run_with_client(
        lambda client: client.perform(
            requests.AddWorkspace.from_arguments(path=str(path.absolute()), title=title, create=create)
        )
    )
    print_result({"path": workspace_path}, workspace_path, as_json)


@workspace_app.command("list")
def list_workspaces(as_json: JsonOption = False) -> None:
    """List the registered directories."""
    from watchbill.commands.workspace_registry import ListWorkspaces

    workspaces = execute_request(ListWorkspaces())
    print_result(
        workspaces,
        "\n".join(f"{workspace.title}  {workspace.path}" for workspace in workspaces)
        or "No workspace is registered. `watchbill workspace add` registers one.",
        as_json,
    )
