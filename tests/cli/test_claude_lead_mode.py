"""Tests of the real Claude Code as a lead, against a scripted model."""

import threading

import pytest

from tests.support.cli_runner import TIMEOUT_SECONDS, wait_until
from tests.support.model_server import Call, Hang, TextReply


@pytest.fixture
def model(cli_runner, real_claude):
    cli_runner.env = real_claude.env
    return real_claude.model


def build_watchbill_call(tool, **arguments):
    return Call(f"mcp__watchbill__{tool}", **arguments)


def test_a_lead_a_child_and_a_grandchild_survive_an_engine_kill(cli_runner, model):
    request_received, engine_killed = threading.Event(), threading.Event()

    def respond_after_engine_kill(request):
        request_received.set()
        assert engine_killed.wait(TIMEOUT_SECONDS)
        return TextReply("GRANDCHILD-RESULT")

    lead = model.add_script(
        "[top]",
        build_watchbill_call("agent_review", prompt="[middle]", run_in_background=True),
        TextReply("Waiting."),
        TextReply("All in."),
    )
    child = model.add_script(
        "[middle]",
        build_watchbill_call("agent_explorer", prompt="[bottom]", run_in_background=True),
        TextReply("Waiting."),
        TextReply("CHILD-RESULT"),
    )
    grandchild = model.add_script(
        "[bottom]", build_watchbill_call("agent_research", prompt="deeper"), respond_after_engine_kill
    )
    session = cli_runner.run_json("sessions", "new")
    cli_runner.run_command("send", session["id"], "[top]")
    assert request_received.wait(TIMEOUT_SECONDS)
    wait_until(lambda: len(lead.requests) == len(child.requests) == 2)
    cli_runner.kill_engine()
    engine_killed.set()
    run = cli_runner.run_json("wait", session["run"])

    assert [(ticket["agent"], ticket["state"]) for ticket in run["tickets"]] == [
        ("lead", "done"),
        ("review", "done"),
        ("explorer", "done"),
    ]
    assert not any(tool.startswith("mcp__watchbill__agent_") for tool in grandchild.requests[0].tools)
    assert "No such tool" in grandchild.requests[-1].tool_results[0]
    assert (
        child.requests[-1].prompt.count("GRANDCHILD-RESULT"),
        lead.requests[-1].prompt.count('"CHILD-RESULT"'),
    ) == (1, 1)
    assert "`agent_review`" in lead.requests[0].system


def test_a_scheduled_mission_survives_a_stall_a_question_a_message_and_an_engine_kill(cli_runner, git, model):
    cli_runner.write_file("README.md", "Greetings go in hello.txt.")
    cli_runner.write_file(
        "watchbill.yaml", {"defaults": {"idleTimeout": "8s", "maxStalledRestarts": 0, "questionWait": "1s"}}
    )
    git("add", ".")
    git("commit", "--quiet", "-m", "Set up")

    def respond_as_lead(request):
        """Complete the goal once `request` contains the child's result and the operator's message."""
        if '"status": "complete"' in request.tool_results[-1]:
            return TextReply("Greeted, in English.")
        return (
            build_watchbill_call("update_goal", action="complete", revision=1)
            if "WORKER-RESULT" in request.prompt and "Be brief." in request.prompt
            else TextReply("Waiting.")
        )

    lead = model.add_script(
        "[mission]",
        build_watchbill_call("get_goal"),
        build_watchbill_call("start_goal", objective="Greet", grounding=["README.md"]),
        Call("Read", file_path="README.md"),
        build_watchbill_call("start_goal", objective="Greet"),
        build_watchbill_call("ask_user", question="In which language?", assumption="English"),
        build_watchbill_call("agent_implement", prompt="[work]", run_in_background=True),
        respond_as_lead,
    )
    implementer = model.add_script(
        "[work]", Hang(), Call("Write", file_path="hello.txt", content="Hello"), TextReply("WORKER-RESULT")
    )
    cli_runner.run_command(
        "schedule",
        "add",
        "once",
        "--mission",
        "[mission]",
        "--check",
        "grep Hello hello.txt",
        "--every",
        "1s",
    )
    (run,) = wait_until(lambda: cli_runner.run_json("status"))
    cli_runner.run_command("schedule", "pause", "once")
    assert implementer.hanging.wait(TIMEOUT_SECONDS)
    cli_runner.run_command("send", run["id"], "Be brief.")
    cli_runner.kill_engine()
    run = cli_runner.run_json("wait", run["id"])

    assert (run["state"], git("show", f"{run['branch']}:hello.txt")) == ("done", "Hello")
    last_request = lead.requests[-1]
    assert "NOT_GROUNDED" in last_request.tool_results[1]
    assert ("Bash" in lead.requests[0].tools, "Bash" in last_request.tools) == (False, True)
    assert ("Be brief." in last_request.prompt, "go on with your assumption" in last_request.prompt) == (
        True,
        True,
    )
    assert "Hand-over" in implementer.requests[-1].prompt
    report = cli_runner.run_command("report", run["id"]).stdout
    for expected in (
        "Objective (complete",
        "Greeted, in English.",
        "WORKER-RESULT [after IDLE_TIMEOUT]",
        "## Assumed\n\n- English",
        "$",
    ):
        assert expected in report
