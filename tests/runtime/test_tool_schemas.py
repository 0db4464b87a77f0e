"""Every advertised tool schema is portable, and arguments are still validated in full."""

import asyncio
import os

import pytest
from mcp import Client, StdioServerParameters

from tests.runtime.test_lead_mode import start_lead_mode_session
from tests.support.cli_runner import WATCHBILL
from tests.support.scripted_agents import ToolCallError
from tests.support.tool_schemas import assert_schema_portable
from watchbill.catalog.tool_grants import CONTROL_TOOLS, WATCHBILL_TOOLS
from watchbill.parsing.tool_schema import simplify_schema


async def test_every_agent_tool_has_a_portable_schema(git, engine, scripted_agents):
    scripted_agents.configure_project(checks={"tests": "true"})
    dispatcher = await start_lead_mode_session(engine, scripted_agents)
    await engine.start_mission("Goal")
    await engine.submit([{"id": "work", "acceptanceCriteria": ["Correct"], "output": {"enum": ["done"]}}])
    worker = await scripted_agents.wait_for_turn("work")
    tools = await worker.list_tools()
    worker.end_turn('"done"')
    for agent in (
        dispatcher,
        await scripted_agents.wait_for_turn("supervisor"),
        await scripted_agents.wait_for_turn("review"),
    ):
        tools |= await agent.list_tools()
    assert tools.keys() >= {*WATCHBILL_TOOLS, "agent_explorer"}
    for tool in tools.values():
        assert_schema_portable(tool["schema"])


async def test_every_operator_tool_has_a_portable_schema(cli_runner):
    server = StdioServerParameters(
        command=WATCHBILL[0], args=[*WATCHBILL[1:], "mcp"], env=dict(os.environ), cwd=cli_runner.directory
    )
    async with Client(server) as client:
        tools = (await client.list_tools()).tools
    assert len(tools) == 10
    for tool in tools:
        assert_schema_portable(tool.input_schema)


async def test_constraints_that_are_not_advertised_are_enforced(engine, scripted_agents):
    await engine.submit([{"id": "work"}])
    worker = await scripted_agents.wait_for_turn("work")
    for tool, arguments in [
        ("report", {"kind": "progress", "text": " "}),
        ("report", {"kind": "progress", "text": "Step", "unknown": 1}),
        ("get_session", {"session": "a\0b"}),
        ("notifications", {"limit": 0}),
        ("delegate_batch", {"tasks": []}),
    ]:
        with pytest.raises(ToolCallError, match="BAD_REQUEST"):
            await worker.call_tool(tool, **arguments)


async def test_control_tools_are_deferred_only_until_there_is_a_session_to_control(
    git, engine, scripted_agents
):
    async def list_deferred(agent):
        return {name for name, tool in (await agent.list_tools()).items() if tool["is_deferred"]}

    assert await list_deferred(await start_lead_mode_session(engine, scripted_agents)) == set()
    await engine.submit([{"id": "work"}])
    worker = await scripted_agents.wait_for_turn("work")
    assert await list_deferred(worker) == set(CONTROL_TOOLS)
    call = worker.start_tool_call("agent_explorer", prompt="Find it")
    (await scripted_agents.wait_for_turn("explorer")).end_turn("Found")
    await asyncio.wait([call])
    assert await list_deferred(worker) == set()


def test_a_third_partys_constraints_move_into_descriptions():
    node = {
        "type": "object",
        "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
    }
    schema = {
        "title": "Arguments",
        "type": "object",
        "properties": {
            "pattern": {"type": ["string", "null"], "pattern": r"\S", "description": "A name."},
            "level": {"type": "integer", "enum": [1, 2]},
            "target": {"oneOf": [{"const": "all"}, {"type": "integer"}]},
            "labels": {"type": "object", "additionalProperties": {"type": "string"}},
            "tree": {"allOf": [{"$ref": "#/$defs/Node"}]},
        },
        "required": ["pattern"],
        "$defs": {"Node": node},
    }
    open_object = {"type": "object", "additionalProperties": True}
    assert simplify_schema(schema, describes_constraints=True) == {
        "type": "object",
        "properties": {
            "pattern": {"type": "string", "description": r'A name. {"pattern": "\\S"}'},
            "level": {"type": "integer", "description": '{"enum": [1, 2]}'},
            "target": {"anyOf": [{"type": "string", "enum": ["all"]}, {"type": "integer"}]},
            "labels": open_object | {"description": '{"additionalProperties": {"type": "string"}}'},
            "tree": {"type": "object", "properties": {"children": {"type": "array", "items": open_object}}},
        },
        "required": ["pattern"],
    }
