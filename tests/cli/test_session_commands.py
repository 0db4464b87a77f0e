"""End-to-end tests of chats, groups and both MCP servers."""

import json
import os
import subprocess

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from tests.support.cli_runner import WATCHBILL


def test_a_chat_keeps_its_session_and_lead_mode_persists(cli_runner):
    cli_runner.set_agent_script("head -n 1 | tr a-z A-Z")
    chat = cli_runner.start_command("chat", "--agent", "explorer", stdin=subprocess.PIPE)
    assert chat.communicate("hello\n\nagain\n")[0] == "HELLO\nAGAIN\n"
    (session,) = cli_runner.run_json("sessions")
    cli_runner.run_command("lead", "on", session["id"][:8])
    cli_runner.kill_engine()
    assert cli_runner.run_json("lead", "status", session["id"])["on"]
    assert "CANNOT_ATTACH" in cli_runner.run_command("attach", session["id"], status=2).stderr
    cli_runner.run_command("sessions", "archive", session["id"])
    assert (
        cli_runner.run_json("sessions"),
        cli_runner.run_json("prune", "--older-than", "0")["removed"],
    ) == ([], 1)


def test_an_operator_dispatches_to_a_declared_group_and_its_lead_receives_the_result(cli_runner):
    cli_runner.set_agent_script("cat", groups={"crew": {"lead": "lead", "members": ["explorer"]}})
    response = cli_runner.run_json("group", "dispatch", "crew", "explorer", "Count the spoons")
    member_ticket, lead_ticket = cli_runner.run_json("wait", response["run"])["tickets"]
    assert (member_ticket["id"], response["ticket"] in lead_ticket["output"]) == (response["ticket"], True)
    assert cli_runner.run_json("group", "status", "crew")["counts"] == {"done": 1}


async def test_the_official_client_lists_and_calls_an_agents_tools(engine, scripted_agents):
    await engine.send(await engine.new_session(), "Begin")
    lead = await scripted_agents.wait_for_turn("lead")
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {lead.token}"}, trust_env=False) as http,
        Client(streamable_http_client(lead.url, http_client=http)) as client,
    ):
        assert {tool.name for tool in (await client.list_tools()).tools} == set(await lead.list_tools())
        accepted_result = await client.call_tool(
            "agent_explorer", {"prompt": "Look", "run_in_background": True}
        )
        rejected_result = await client.call_tool("agent_explorer", {"prompt": 7})
    assert (
        json.loads(accepted_result.content[0].text)["ticket"]
        == (await scripted_agents.wait_for_turn("explorer")).ticket
    )
    assert (rejected_result.is_error, rejected_result.content[0].text[:30]) == (
        True,
        "Watchbill refused: BAD_REQUEST",
    )


async def test_the_official_client_validates_submits_and_reads_through_watchbill_mcp(cli_runner):
    async def call_tool(name, **arguments):
        return json.loads((await client.call_tool(name, arguments)).content[0].text)

    server = StdioServerParameters(
        command=WATCHBILL[0], args=[*WATCHBILL[1:], "mcp"], env=dict(os.environ), cwd=cli_runner.directory
    )
    async with Client(server) as client:
        assert {"start_mission", "submit_graph"} <= {tool.name for tool in (await client.list_tools()).tools}
        assert (await call_tool("validate", graph=[{"id": "a", "rnu": "x"}]))["errors"][0][
            "code"
        ] == "UNKNOWN_KEY"
        run = await call_tool(
            "wait", **await call_tool("submit_graph", graph=[{"id": "a", "run": "echo hi"}])
        )
        assert (run["state"], (await call_tool("result", id=run["tickets"][0]["id"]))["output"]) == (
            "done",
            "hi\n",
        )
