"""Lead mode, groups and authorization."""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from tests.runtime.test_delegation import wait_until_settled
from tests.support.scripted_agents import ToolCallError, send_request
from watchbill import Engine
from watchbill.catalog.tool_grants import (
    CONTROL_TOOLS,
    DELEGATION_TOOLS,
    LEAD_MODE_TOOLS,
    ROOT_ONLY_TOOLS,
    WATCHBILL_TOOLS,
)
from watchbill.commands.dispatcher import ENGINE_COMMANDS
from watchbill.errors import RequestError
from watchbill.runtime import requests
from watchbill.runtime.engine_lock import find_engine


async def start_lead_mode_session(engine, scripted_agents):
    session = await engine.new_session()
    await engine.perform(requests.Lead(id=session, action="on"))
    await engine.send(session, "Begin")
    return await scripted_agents.wait_for_turn(session)


async def test_a_lead_starts_sessions_in_other_directories_and_is_woken_once_for_their_results(
    engine, scripted_agents, tmp_path
):
    lead = await start_lead_mode_session(engine, scripted_agents)
    assert "You are a dispatcher" in Path(lead.persona).read_text()
    for call in (
        partial(lead.call_tool, "use_workspace", path=str(tmp_path / "web")),
        partial(lead.call_tool, "create_session", workspace="web"),
    ):
        with pytest.raises(ToolCallError, match="NO_WORKSPACE"):
            await call()
    for name in ("web", "api", "web"):
        await lead.call_tool("use_workspace", path=str(tmp_path / name), create=True)
    assert [entry["title"] for entry in (await lead.call_tool("list_workspaces"))["workspaces"]] == [
        "api",
        "web",
    ]
    created = [
        await lead.call_tool("create_session", workspace=name, prompt="Work", isolation="worktree")
        for name in ("web", "api")
    ]
    assert created[0]["isolation"]["mode"] == "unavailable"
    with pytest.raises(ToolCallError, match="NOT_ALLOWED"):
        await lead.call_tool("watch_session", session=lead.session, watching=True)
    assert len((await lead.call_tool("list_agents", workspace="web", watchedOnly=True))["sessions"]) == 1
    lead.end_turn()
    assert await wait_until_settled(engine, lead.ticket) == "done"
    workers = [await scripted_agents.wait_for_turn(entry["session"]) for entry in created]
    assert [Path(worker.directory).name for worker in workers] == ["web", "api"]
    for worker in workers:
        worker.end_turn("x" * 500)
    wake_up_turn = await scripted_agents.wait_for_turn(lead.session)
    assert wake_up_turn.message.count("## Notification") == 2
    assert [
        len(entry["excerpt"]) for entry in (await wake_up_turn.call_tool("notifications"))["notifications"]
    ] == [
        240,
        240,
    ]


async def test_create_session_creates_a_worktree_from_head_with_no_merge_target(git, engine, scripted_agents):
    lead = await start_lead_mode_session(engine, scripted_agents)
    created = await lead.call_tool("create_session", prompt="Work", isolation="worktree", watch=False)
    worker = await scripted_agents.wait_for_turn(created["session"])
    assert (created["isolation"]["base"], created["isolation"]["path"]) == (
        git("rev-parse", "HEAD"),
        worker.directory,
    )
    worker.end_turn(final_command="echo new > shared.txt")
    await wait_until_settled(engine, created["ticket"])
    assert (git("diff", "--stat"), git("rev-parse", created["isolation"]["branch"])) == (
        "",
        git("rev-parse", "HEAD"),
    )


@pytest.mark.parametrize(
    ("quieten", "restore"),
    [
        (partial(requests.Lead, action="off"), partial(requests.Lead, action="on")),
        (requests.Archive, partial(requests.Archive, undo=True)),
    ],
)
async def test_disabling_or_archiving_suppresses_wake_ups_and_retains_messages_across_a_restart(
    cli_runner, scripted_agents, quieten, restore
):
    async with Engine() as engine:
        lead, other_session = await engine.new_session(), await engine.new_session("explorer")
        await engine.perform(requests.Lead(id=lead, action="on"))
        await engine.perform(requests.Lead(id=lead, action="watch", target=other_session))
        await engine.perform(quieten(id=lead))
        await engine.send(other_session, "Work")
        worker = await scripted_agents.wait_for_turn(other_session)
    worker.end_turn("Finished meanwhile")
    async with Engine() as engine:
        await engine.wait(other_session)
        assert (await engine.wait(lead)).tickets == []
        await engine.perform(restore(id=lead))
        assert "Finished meanwhile" in (await scripted_agents.wait_for_turn(lead)).message


async def test_wake_cold_session_false_defers_wake_ups_until_the_next_operator_message(
    engine, scripted_agents
):
    scripted_agents.configure_project(lead={"wakeColdSession": False, "maxWatchedSessions": 1})
    lead = await start_lead_mode_session(engine, scripted_agents)
    created = await lead.call_tool("create_session", prompt="Work", agent="explorer")
    with pytest.raises(ToolCallError, match="TOO_MANY_WATCHES"):
        await lead.call_tool("create_session")
    lead.end_turn()
    await wait_until_settled(engine, lead.ticket)
    (await scripted_agents.wait_for_turn(created["session"])).end_turn("Held back")
    assert (len((await engine.wait(lead.session)).tickets), scripted_agents.list_unclaimed_turns()) == (2, [])
    await engine.send(lead.session, "Well?")
    assert "Held back" in (await scripted_agents.wait_for_turn(lead.session)).message


async def test_reset_repairs_a_corrupt_lead_mode(cli_runner, scripted_agents):
    async with Engine() as engine:
        lead = await engine.new_session()
        await engine.perform(requests.Lead(id=lead, action="on"))
    with closing(sqlite3.connect(cli_runner.home.ledger_path)) as connection, connection:
        connection.execute("UPDATE shared SET body = 'x'")
    async with Engine() as engine:
        with pytest.raises(RequestError, match="watchbill lead reset"):
            await engine.perform(requests.Lead(id=lead, action="on"))
        for action in ("reset", "on"):
            await engine.perform(requests.Lead(id=lead, action=action))
        assert (await engine.sessions())[0].leads


@pytest.fixture
async def crew(engine, scripted_agents):
    lead, *members = [await engine.new_session(agent) for agent in ("lead", "review", "explorer")]
    for invalid_members in ([], [lead], members * 2):
        with pytest.raises(RequestError, match="BAD_MEMBERS"):
            await engine.perform(
                requests.Group(action="create", group="crew", lead=lead, members=invalid_members)
            )
    await engine.perform(requests.Group(action="create", group="crew", lead=lead, members=members))
    await engine.send(lead, "Begin")
    return await scripted_agents.wait_for_turn(lead), members


async def test_each_dispatch_is_a_ticket_whose_result_is_delivered_with_its_id(engine, scripted_agents, crew):
    lead, (member, other_session) = crew
    first, duplicate, second = [
        await lead.call_tool("dispatch", group="crew", member=member, text=text, requestId=text)
        for text in ("One", "One", "Two")
    ]
    assert first["ticket"] == duplicate["ticket"] != second["ticket"]
    for arguments in ({"action": "dissolve"}, {"action": "members", "members": [other_session]}):
        with pytest.raises(ToolCallError, match=f"TICKETS_OPEN.*{first['ticket']}.*{second['ticket']}"):
            await lead.call_tool("group", name="crew", **arguments)
    for text in ("One", "Two"):
        turn = await scripted_agents.wait_for_turn(member)
        assert turn.message.startswith(text)
        turn.end_turn(f"Answer to {text}")
    await wait_until_settled(engine, second["ticket"])
    assert (await lead.call_tool("group", action="rename", name="crew", newName="band"))["counts"] == {
        "done": 2
    }
    lead.end_turn()
    wake_up_turn = await scripted_agents.wait_for_turn(lead.session)
    for ticket, text in ((first, "One"), (second, "Two")):
        assert any(
            ticket["ticket"] in line and f"Answer to {text}" in line
            for line in wake_up_turn.message.splitlines()
        )
    await wake_up_turn.call_tool("group", action="dissolve", name="band")
    assert await engine.groups() == []


async def test_a_lost_dispatch_is_sent_again_only_by_its_lead(engine, scripted_agents, crew):
    lead, (member, _) = crew
    ticket = (await lead.call_tool("dispatch", group="crew", member=member, text="One"))["ticket"]
    (await scripted_agents.wait_for_turn(member)).end_turn(final_command="kill -9 $PPID; exit")
    assert await wait_until_settled(engine, ticket) == "uncertain"
    await lead.call_tool("resolve_ticket", ticket=ticket, action="retry")
    assert (await scripted_agents.wait_for_turn(member)).ticket == ticket


async def test_an_operator_message_to_a_busy_member_escalates_its_ticket(engine, scripted_agents, crew):
    lead, (member, _) = crew
    ticket = (await lead.call_tool("dispatch", group="crew", member=member, text="One"))["ticket"]
    member_turn = await scripted_agents.wait_for_turn(member)
    await engine.send(member, "Do this instead")
    member_turn.end_turn("An answer to whom?")
    assert await wait_until_settled(engine, ticket) == "needs_human"
    assert (await scripted_agents.wait_for_turn(member)).message.startswith("Do this instead")


async def test_a_declared_group_gets_its_sessions_on_first_use(engine, scripted_agents):
    scripted_agents.configure_project(groups={"crew": {"lead": "lead", "members": ["explorer", "research"]}})
    for _ in range(2):
        await engine.send(await engine.new_session(), "Begin")
        lead = await scripted_agents.wait_for_turn("lead")
        await lead.call_tool("dispatch", group="crew", member="research", text="Look")
        (members,) = [group.members for group in await engine.groups() if group.lead == lead.session]
        assert (await scripted_agents.wait_for_turn("research")).session in members
        lead.end_turn()


async def test_authorization_of_every_tool_and_operation_for_every_caller_kind(
    cli_runner, engine, scripted_agents, crew
):
    group_lead, (member, _) = crew
    await group_lead.call_tool("dispatch", group="crew", member=member, text="One")
    await group_lead.call_tool("agent_review", prompt="x", run_in_background=True)
    member_turn, child = (
        await scripted_agents.wait_for_turn(member),
        await scripted_agents.wait_for_turn("review"),
    )
    await child.call_tool("agent_explorer", prompt="x", run_in_background=True)
    grandchild = await scripted_agents.wait_for_turn("explorer")
    await engine.start_mission("Elsewhere")
    mission = await scripted_agents.wait_for_turn("supervisor")
    await engine.submit([{"id": "ended", "assignee": "explorer", "acceptanceCriteria": "Good"}])
    ended = await scripted_agents.wait_for_turn("ended")
    ended.end_turn()
    reviewer = await scripted_agents.wait_for_turn("review")
    session = await engine.new_session("explorer")
    await engine.perform(requests.Lead(id=session, action="on"))
    await engine.send(session, "Begin")
    dispatcher = await scripted_agents.wait_for_turn(session)

    agents = {
        f"agent_{name}" for name in ("planner", "executor", "implement", "review", "research", "explorer")
    }
    child_tools = {"agent_research", "agent_explorer", *DELEGATION_TOOLS, *CONTROL_TOOLS, "report"}
    root_tools = {*agents, *DELEGATION_TOOLS, *CONTROL_TOOLS}
    operator = find_engine(cli_runner.home).token
    allowed = {
        group_lead.token: {*root_tools, "group", "dispatch"},
        mission.token: {*root_tools, *ROOT_ONLY_TOOLS["goal"], "ask_user"},
        dispatcher.token: {*CONTROL_TOOLS, *LEAD_MODE_TOOLS},
        child.token: child_tools,
        reviewer.token: {*child_tools, "verdict"},
        grandchild.token: {"report"},
        member_turn.token: {"report"},
        ended.token: set(),
        child.token[:-1] + "x": set(),
        operator: set(),
        None: set(),
    }

    def is_authorized(token, path):
        """Return whether `token` is authorized for `path`.

        The arguments are invalid, so that nothing is executed.
        """
        with pytest.raises(ToolCallError) as error_info:
            send_request(child.url, token, path, [{"nonsense": 1}])
        return str(error_info.value).startswith("BAD_REQUEST")

    def list_authorized_calls(token):
        tools = {
            tool
            for tool in (*WATCHBILL_TOOLS, *agents, "agent_lead")
            if is_authorized(token, f"/tools/{tool}")
        }
        return tools, {name for name in ENGINE_COMMANDS if is_authorized(token, f"/operations/{name}")}

    for token, tools in allowed.items():
        assert await asyncio.to_thread(list_authorized_calls, token) == (
            tools,
            set(ENGINE_COMMANDS) if token == operator else set(),
        )
    assert set(await child.list_tools()) == child_tools

    # A granted tool does not apply to the caller's parent or to another run's sessions.
    for caller, target in ((child, group_lead), (mission, child), (reviewer, grandchild)):
        for tool, arguments in (
            ("get_session", {}),
            ("send_message", {"message": "x"}),
            ("interrupt_agent", {}),
        ):
            with pytest.raises(ToolCallError, match="NOT_ALLOWED"):
                await caller.call_tool(tool, session=target.session, **arguments)
    with pytest.raises(ToolCallError, match="NOT_ALLOWED"):
        await dispatcher.call_tool("dispatch", group="crew", member=member, text="x")
    with pytest.raises(ToolCallError, match="DEPTH_EXCEEDED"):
        await grandchild.call_tool("agent_research", prompt="x")
    assert {entry["id"] for entry in (await group_lead.call_tool("list_agents"))["sessions"]} == {
        child.session,
        grandchild.session,
    }


async def test_only_its_lead_controls_a_dispatch_and_duplicates_are_not_repeated(
    engine, scripted_agents, crew
):
    lead, (member, other_session) = crew
    first, duplicate = [
        await lead.call_tool("dispatch", group="crew", member=member, text="Deploy") for _ in range(2)
    ]
    assert first["ticket"] == duplicate["ticket"]
    await lead.call_tool("dispatch", group="crew", member=other_session, text="One", requestId="1")
    with pytest.raises(ToolCallError, match="REQUEST_ID_REUSED"):
        await lead.call_tool("dispatch", group="crew", member=member, text="Two", requestId="1")
    member_turn = await scripted_agents.wait_for_turn(member)
    assert (await member_turn.call_tool("report", kind="question", text="Where to?"))["to"] == "parent"
    assert (await lead.call_tool("send_message", session=member, message="Staging"))["ticket"] == first[
        "ticket"
    ]
    other_lead = await engine.new_session("explorer")
    await engine.perform(requests.Lead(id=other_lead, action="on"))
    await engine.send(other_lead, "Begin")
    other_lead = await scripted_agents.wait_for_turn(other_lead)
    assert (await other_lead.call_tool("send_message", session=member, message="Me too"))["ticket"] != first[
        "ticket"
    ]
    for tool, arguments in (
        ("interrupt_agent", {"session": member}),
        ("create_session", {"agent": "executor"}),
    ):
        with pytest.raises(ToolCallError, match="NOT_ALLOWED"):
            await other_lead.call_tool(tool, **arguments)


async def test_a_lead_receives_the_result_of_a_message_to_an_unwatched_session(engine, scripted_agents):
    lead = await start_lead_mode_session(engine, scripted_agents)
    created = await lead.call_tool("create_session", agent="explorer", watch=False)
    await lead.call_tool("send_message", session=created["session"], message="Look")
    lead.end_turn()
    (await scripted_agents.wait_for_turn(created["session"])).end_turn("Seen")
    assert "Seen" in (await scripted_agents.wait_for_turn(lead.session)).message


async def test_watches_cannot_form_a_cycle_and_a_missions_lead_cannot_be_a_member(engine, scripted_agents):
    first, second = await engine.new_session(), await engine.new_session()
    await engine.perform(requests.Lead(id=first, action="watch", target=second))
    with pytest.raises(RequestError, match="NOT_ALLOWED"):
        await engine.perform(requests.Lead(id=second, action="watch", target=first))
    with pytest.raises(RequestError, match="BAD_MEMBERS"):
        await engine.perform(
            requests.Group(action="create", group="g", lead=first, members=[await engine.start_mission("x")])
        )


async def test_a_mission_waits_for_its_dispatch_in_another_run(engine, scripted_agents):
    run, member = await engine.start_mission("x"), await engine.new_session("explorer")
    await engine.perform(requests.Group(action="create", group="g", lead=run, members=[member]))
    lead = await scripted_agents.wait_for_turn("supervisor")
    await lead.call_tool("get_goal")
    await lead.call_tool("start_goal", objective="x", grounding=["worker.sh"])
    await lead.call_tool("dispatch", group="g", member=member, text="Work")
    with pytest.raises(ToolCallError, match="TICKETS_OPEN"):
        await lead.call_tool("update_goal", action="complete", revision=1)
    lead.end_turn()
    assert (await wait_until_settled(engine, lead.ticket), (await engine.status(run)).state) == (
        "waiting",
        "running",
    )
    (await scripted_agents.wait_for_turn(member)).end_turn("Worked")
    assert "Worked" in (await scripted_agents.wait_for_turn("supervisor")).message
