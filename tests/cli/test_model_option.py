"""Tests of the model and isolation options for a lead or a single task."""

import asyncio
import os
import subprocess

import pytest

from tests.support.cli_runner import TIMEOUT_SECONDS, wait_until
from tests.support.model_server import Call, TextReply
from tests.web.conftest import http  # noqa: F401 (a fixture)
from watchbill.commands.submission import prepare_scheduled_submission
from watchbill.errors import RequestError, WatchbillError
from watchbill.mcp import operator_server
from watchbill.schedules.schedule import Schedule

OTHER_BACKENDS = {"other": {"type": "command", "command": ["sh", "worker.sh"]}}


def get_lead_model(engine, run_id):
    with engine.open_snapshot() as records:
        session = records.list_sessions(run_id, include_closed=True)[-1]
    return session.backend, session.model.model


def test_claude_code_requests_the_model_of_a_task_a_chat_and_a_mission(cli_runner, real_claude):
    cli_runner.env, server = real_claude.env, real_claude.model
    task, chat = (
        server.add_script("[task]", TextReply("Done.")),
        server.add_script("[chat]", TextReply("Hello.")),
    )
    cli_runner.run_command("run", "--task", "[task]", "--check", "true", "--model", "claude/claude-task-1")
    process = cli_runner.start_command("chat", "--model", "claude-chat-1", stdin=subprocess.PIPE)
    process.communicate("[chat]\n", timeout=TIMEOUT_SECONDS)
    mission = server.add_script("[mission]", Call("mcp__watchbill__get_goal"), TextReply("Read."))
    run_id = cli_runner.run_json("mission", "[mission]", "--model", "claude-mission-1", "--detach")["id"]
    wait_until(lambda: mission.requests)
    cli_runner.run_command("stop", run_id)
    assert [script.requests[0].body["model"] for script in (task, chat, mission)] == [
        "claude-task-1",
        "claude-chat-1",
        "claude-mission-1",
    ]


@pytest.mark.parametrize(
    ("model_option", "expected"),
    [
        ("large", ("mine", "large")),
        ("other", ("other", None)),
        ("other/vendor/large:8b", ("other", "vendor/large:8b")),
    ],
)
async def test_the_model_option_selects_a_backend_or_keeps_the_agents_backend(
    engine, scripted_agents, model_option, expected
):
    scripted_agents.configure_project(backends=OTHER_BACKENDS)
    session = await engine.new_session(model=model_option)
    assert get_lead_model(engine, (await engine.status(session)).id) == expected
    run_id = await engine.submit([{"id": "work", "model": model_option}])
    await scripted_agents.wait_for_turn("work")
    assert get_lead_model(engine, run_id) == expected


async def test_http_mcp_and_schedules_pass_the_model_and_isolation(
    cli_runner,
    git,
    engine,
    scripted_agents,
    http,  # noqa: F811
):
    scripted_agents.configure_project(backends=OTHER_BACKENDS)
    options = {"model": "other/large", "isolation": "none"}
    response = await http.post(
        "/api/runs", json={"project": str(cli_runner.directory), "goal": "Goal", **options}
    )
    result = await operator_server.start_mission(
        engine, operator_server.StartMissionArguments(goal="Goal", **options)
    )
    for run_id in (response.json()["id"], result["id"]):
        assert get_lead_model(engine, run_id) == ("other", "large")
        assert (await engine.status(run_id)).branch is None
    arguments = ("--mission", "Goal", "--every", "1h", "--model", "other/large", "--isolation", "none")
    await asyncio.to_thread(cli_runner.run_command, "schedule", "add", "nightly", *arguments)
    with engine.open_snapshot() as records:
        job = records.get_shared_records(Schedule)["nightly"].job
    plan = prepare_scheduled_submission(engine.home, engine.ledger, job, {"PATH": os.defpath}).request.plan
    assert (plan.lead_model.provider, plan.lead_model.model, plan.isolation) == ("other", "large", "none")


async def test_an_invalid_model_is_rejected_before_the_run_starts(engine, scripted_agents):
    scripted_agents.configure_project(backends=OTHER_BACKENDS)
    for model_option in ("", "two words", "--flag", "/large", "other/", "ohter/large"):
        with pytest.raises(WatchbillError, match="BAD_MODEL"):
            await engine.start_mission("Goal", model=model_option)
    with pytest.raises(WatchbillError, match="CONFLICTING_KEYS"):
        await engine.submit([{"id": "work", "assignee": "mine", "model": "other/large"}])
    with pytest.raises(RequestError, match="PROGRAM_MISSING"):
        await engine.new_session(model="codex/large")
    assert await engine.runs() == []


def test_isolation_none_runs_in_a_checkout_with_uncommitted_changes(cli_runner, git):
    cli_runner.set_agent_script("echo added >> shared.txt")
    cli_runner.write_file("shared.txt", "uncommitted\n")
    for command in (("run", "--task", "Add a line"), ("mission", "Add a line")):
        assert "--isolation none" in cli_runner.run_command(*command, status=2).stderr
    assert cli_runner.run_json("run", "--task", "Add a line", "--isolation", "none")["branch"] is None
    assert cli_runner.read_lines("shared.txt") == ["uncommitted", "added"]
    assert cli_runner.run_json("mission", "Add a line", "--isolation", "none", "--detach")["branch"] is None
