"""Commands that manage groups."""

from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import run_with_client
from watchbill.cli.options import JsonOption, ProjectOption
from watchbill.cli.output import print_result
from watchbill.errors import RequestError

if TYPE_CHECKING:
    from watchbill.client.daemon_client import DaemonClient
    from watchbill.queries.team_views import GroupView

app = typer.Typer(help="Groups: a lead session and up to eight members.", no_args_is_help=True)
MembersArgument = Annotated[list[str], typer.Argument(metavar="SESSION...")]


@app.command("create")
def create_group(
    name: str,
    members: MembersArgument,
    lead: Annotated[str, typer.Option(help="The session that leads it.", metavar="SESSION")],
    as_json: JsonOption = False,
) -> None:
    """Create a group of existing sessions."""
    _update_group(as_json, action="create", group=name, lead=lead, members=members)


@app.command("rename")
def rename_group(name: str, new_name: str, as_json: JsonOption = False) -> None:
    """Rename a group."""
    _update_group(as_json, action="rename", group=name, new_name=new_name)


@app.command("members")
def replace_members(name: str, members: MembersArgument, as_json: JsonOption = False) -> None:
    """Replace a group's members."""
    _update_group(as_json, action="members", group=name, members=members)


@app.command("dissolve")
def dissolve_group(name: str, as_json: JsonOption = False) -> None:
    """Dissolve a group. Its sessions remain open."""
    from watchbill.runtime import requests

    group_id = run_with_client(
        lambda client: client.perform(requests.Group.from_arguments(action="dissolve", group=name))
    )
    print_result({"id": group_id}, f"Group {name} is dissolved.", as_json)


@app.command("list")
def list_groups(as_json: JsonOption = False) -> None:
    """List the groups, with their ticket counts."""

    groups = run_with_client(lambda client: client.groups())
    print_result(
        groups,
        "\n".join(map(_format_group, groups)) or "There is no group. `watchbill group create` makes one.",
        as_json,
    )


@app.command("status")
def show_group(name: str, as_json: JsonOption = False) -> None:
    """Show a group and its open tickets."""
    _show_group(name, as_json)


@app.command("dispatch")
def dispatch_ticket(
    name: str,
    member: Annotated[str, typer.Argument(help="A member's session, or its agent.")],
    text: str,
    request_id: Annotated[
        str | None,
        typer.Option(help="An idempotency key: the same id returns the same ticket.", metavar="ID"),
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Dispatch a ticket to a member.

    The sessions of a group declared in watchbill.yaml are created on first use.
    """
    from watchbill.catalog.project import load_project
    from watchbill.cli.submission import prepare_request
    from watchbill.commands.submission import LeadRunSource, SubmitOptions
    from watchbill.execution.environment_store import capture_shell_environment
    from watchbill.queries.run_queries import ResolveId
    from watchbill.runtime import requests

    async def send_dispatch_request(client: "DaemonClient") -> None:
        if all(name != group.name for group in await client.groups()) and (
            declared_group := load_project(project).live_settings.groups.get(name)
        ):
            chat_request = prepare_request(
                client,
                LeadRunSource("chat", declared_group.lead),
                SubmitOptions(env=capture_shell_environment(), project=project),
            )
            await client.perform(requests.Seat(group=name, chat=chat_request))
        ticket_id = await client.perform(
            requests.Dispatch.from_arguments(group=name, member=member, text=text, request_id=request_id)
        )
        print_result(
            {"ticket": ticket_id, "run": client.execute(ResolveId(ticket_id)).run}, ticket_id, as_json
        )

    run_with_client(send_dispatch_request)


def _update_group(as_json: bool, **arguments: object) -> None:
    from watchbill.runtime import requests

    _show_group(
        run_with_client(lambda client: client.perform(requests.Group.from_arguments(**arguments))), as_json
    )


def _show_group(name: str, as_json: bool) -> None:

    group = next(
        (
            entry
            for entry in run_with_client(lambda client: client.groups())
            if name in (entry.name, entry.id)
        ),
        None,
    )
    if group is None:
        raise RequestError("NOT_FOUND", f"there is no group {name!r}; see `watchbill group list`")
    lines = [
        _format_group(group),
        *(f"  {entry['ticket']}  {entry['state']}  with {entry['session']}" for entry in group.open),
    ]
    print_result(group, "\n".join(lines), as_json)


def _format_group(group: "GroupView") -> str:
    from watchbill.cli import formatting

    counts = formatting.format_counts(group.counts)
    return f"{group.name}: lead {group.lead}; members {', '.join(group.members)}; {counts}"
