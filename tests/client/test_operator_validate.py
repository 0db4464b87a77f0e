"""Tests that the `validate` tool of `watchbill mcp` applies the CLI's validation and a run's requirements."""

import json

import pytest

from watchbill import connect
from watchbill.catalog.project import load_project
from watchbill.errors import WatchbillError
from watchbill.mcp import operator_server

GRAPH = [{"id": "a", "run": "true"}]
TESTER = {"id": "tester", "description": "Tests.", "child": {"instructions": "Test."}}
MISSPELLED_EFFORT = {"provider": "claude", "model": "opus", "reasoningEffort": "hihg"}


async def test_an_abi_violation_is_an_error(cli_runner, engine):
    cli_runner.write_file("watchbill.yaml", "")
    cli_runner.write_file("agents/tester.yaml", json.dumps(TESTER))
    await engine.publish(load_project(cli_runner.directory))
    changed_agent = TESTER | {"child": {"instructions": "Test.", "continuation": "one-shot"}}
    cli_runner.write_file("agents/tester.yaml", json.dumps(changed_agent))
    result = await operator_server.validate_graph(engine, operator_server.GraphArguments(graph=GRAPH))
    assert [error["code"] for error in result["errors"]] == ["ABI_CONTINUATION"]
    with pytest.raises(WatchbillError, match="ABI_CONTINUATION"):
        await engine.submit(GRAPH)


@pytest.mark.parametrize(
    ("path", "content", "expected_code"),
    [
        (
            "agents/tester.yaml",
            TESTER | {"child": {"instructions": "Test.", "model": MISSPELLED_EFFORT}},
            "BAD_MODEL",
        ),
        ("watchbill.yaml", {"agents": {"planner": {"model": MISSPELLED_EFFORT}}}, "BAD_MODEL"),
        ("graph.json", [{"id": "a", "run": "true", "dependencies": "b"}], "UNKNOWN_DEPENDENCY"),
    ],
)
async def test_mcp_and_the_cli_report_the_same_errors(cli_runner, path, content, expected_code):
    cli_runner.write_file("watchbill.yaml", "")
    cli_runner.write_file("graph.json", GRAPH)
    cli_runner.write_file(path, content)
    async with connect() as client:
        result = await operator_server.validate_graph(
            client, operator_server.GraphArguments(graph="graph.json")
        )
    assert [error["code"] for error in result["errors"]] == [expected_code]
    assert result == cli_runner.run_json("validate", "graph.json", status=2)


async def test_publishing_from_python_rejects_an_unknown_reasoning_effort(cli_runner, engine):
    cli_runner.write_file("watchbill.yaml", {"agents": {"planner": {"model": MISSPELLED_EFFORT}}})
    with pytest.raises(WatchbillError, match="BAD_MODEL"):
        await engine.publish(load_project(cli_runner.directory))
