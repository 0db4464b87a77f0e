"""Commands that create, message and attach to sessions."""

from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import run_with_client
from watchbill.cli.options import JsonOption, ModelName, ProjectOption, SessionId, WorkspaceOption
from watchbill.cli.output import print_result
from watchbill.errors import RequestError

if TYPE_CHECKING:
    from pathlib import Path

    from watchbill.client.daemon_client import DaemonClient

sessions_app = typer.Typer(help="List the open sessions; or start or archive one.")
AgentOption = Annotated[
    str | None, typer.Option("--agent", help="The agent to chat with. Default: lead.", metavar="AGENT")
]


def start_chat(
    agent: AgentOption = None,
    session: Annotated[
        str | None,
        typer.Option("--session", help="Continue this session instead of starting one.", metavar="SESSION"),
    ] = None,
    model: ModelName = None,
    lead_mode: Annotated[bool, typer.Option("--lead-mode", help="Switch lead mode on first.")] = False,
    workspace: WorkspaceOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Chat with an agent. Each line is a message, and the session remains open after you exit."""
    from watchbill.cli.chat import run_chat
    from watchbill.runtime import requests

    if session and model is not None:
        raise RequestError(
            "USAGE", "the model of an existing session cannot be changed; omit --model or --session"
        )

    async def open_chat(client: "DaemonClient") -> None:
        session_reference = session or await _create_chat(client, agent, model, workspace, project)
        if lead_mode:
            await client.perform(requests.Lead(id=session_reference, action="on"))
        await run_chat(client, session_reference, as_json=as_json)

    run_with_client(open_chat)


def send_message(
    session: SessionId,
    text: str,
    now: Annotated[bool, typer.Option("--now", help="Interrupt its turn, and resume it with this.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Send a message to a session. A busy session reads it in its next turn."""
    from watchbill.queries.run_queries import ResolveId

    async def deliver_message(client: "DaemonClient") -> None:
        ticket_id = await client.send(session, text, now=now)
        run_id = client.execute(ResolveId(ticket_id)).run
        print_result(
            {"ticket": ticket_id, "run": run_id},
            f"Sent. `watchbill logs -f {ticket_id}` shows what follows.",
            as_json,
        )

    run_with_client(deliver_message)


def attach_session(
    session: SessionId,
    release: Annotated[
        bool, typer.Option("--release", help="Release a session that was left attached.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Attach to a session in its backend's native interface.

    The engine starts no turn in it until you exit.
    """
    from watchbill.cli.attach import attach_to_session
    from watchbill.runtime import requests

    session_id = run_with_client(
        lambda client: (
            client.perform(requests.Attach(id=session, release=True))
            if release
            else attach_to_session(client, session)
        )
    )
    print_result({"id": session_id}, f"Session {session_id} is released to the engine.", as_json)


@sessions_app.callback(invoke_without_command=True)
def list_sessions(
    context: typer.Context,
    everything: Annotated[bool, typer.Option("--all", help="Closed and archived ones too.")] = False,
    run: Annotated[
        str | None, typer.Option("--run", help="Only this run's, closed ones included.", metavar="RUN")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    if context.invoked_subcommand:
        return
    from watchbill.cli import formatting

    session_views = run_with_client(lambda client: client.sessions(run, closed=everything or bool(run)))
    session_views = [
        session_view for session_view in session_views if everything or run or not session_view.archived
    ]
    rows = [
        (
            session_view.id,
            session_view.agent + " (lead)" * session_view.leads,
            "archived" if session_view.archived else "quiet" if session_view.quiet else session_view.state,
            session_view.run,
            formatting.truncate_line(session_view.title, 50),
        )
        for session_view in session_views
    ]
    empty_message = "No session is open. `watchbill chat` starts one."
    print_result(
        session_views,
        formatting.format_listing(("SESSION", "AGENT", "STATE", "RUN", "TITLE"), rows, empty_message),
        as_json,
    )


@sessions_app.command("new")
def create_session(
    agent: AgentOption = None,
    model: ModelName = None,
    workspace: WorkspaceOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a session that waits for messages, and print its id."""

    async def create_and_print_session(client: "DaemonClient") -> None:
        (session_view,) = await client.sessions(await _create_chat(client, agent, model, workspace, project))
        print_result(session_view, session_view.id, as_json)

    run_with_client(create_and_print_session)


@sessions_app.command("archive")
def archive_session(
    session: SessionId,
    undo: Annotated[bool, typer.Option("--undo", help="Unarchive it.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Archive a session. Its notifications are stored, but start no turn."""
    from watchbill.runtime import requests

    session_id = run_with_client(lambda client: client.perform(requests.Archive(id=session, undo=undo)))
    print_result(
        {"id": session_id, "archived": not undo},
        f"Session {session_id} is {'unarchived' if undo else 'archived'}.",
        as_json,
    )


async def _create_chat(
    client: "DaemonClient",
    agent: str | None,
    model: str | None,
    workspace: "Path | None",
    project: "Path | None",
) -> str:
    """Start a chat through `client` with `agent` of `project`, using `model` in `workspace`.

    Return the run id, which also identifies the chat's session.
    """
    from watchbill.cli.submission import prepare_request
    from watchbill.commands.submission import LeadRunSource, SubmitOptions
    from watchbill.execution.environment_store import capture_shell_environment

    return await client.perform(
        prepare_request(
            client,
            LeadRunSource("chat", agent, model=model),
            SubmitOptions(env=capture_shell_environment(), project=project, workspace=workspace),
        )
    )
