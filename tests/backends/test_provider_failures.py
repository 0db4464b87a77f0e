"""Tests of outages, rejected keys, usage limits and context overflows with the real programs."""

import subprocess
import time

import pytest

from tests.support.cli_runner import get_ticket_states, wait_until
from tests.support.isolated_agent import DUMMY_KEY
from tests.support.model_server import Disconnect, Fail, TextReply
from watchbill.core.model.outcome import FailureCode

TASK = {"title": "[job]", "checks": "true"}
OVERFLOW = Fail(400, "invalid_request_error", "prompt is too long: 250000 tokens > 200000 maximum")
PER_MINUTE_QUOTA = Fail(
    429, "RESOURCE_EXHAUSTED", "Quota exceeded for input_tokens_per_minute_per_base_model"
)
claude_only = pytest.mark.parametrize("program", ["claude"], indirect=True)
codex_only = pytest.mark.parametrize("program", ["codex"], indirect=True)


def list_failure_codes(ticket):
    return [(turn["reason"] or "").partition(":")[0] for turn in ticket["turns"]]


def test_a_task_with_no_retries_survives_an_outage_and_shows_its_back_off(cli_runner, model, program):
    model.add_script("[job]", Disconnect())
    process = cli_runner.start_command("run", cli_runner.write_file("graph.json", [TASK]))
    output = iter(process.stdout)
    run_id = next(output).split()[-1]
    assert "TRANSPORT: backing off for 2s" in next(line for line in output if "backing off" in line)
    script = model.add_script("[job]", TextReply("Finished."))
    (ticket,) = cli_runner.run_json("wait", run_id)["tickets"]
    assert (ticket["output"], list_failure_codes(ticket)[0]) == ("Finished.", "TRANSPORT")
    assert "through no fault of its own" in "".join(script.requests[-1].prompts)
    assert script.requests[-1].body["model"] == program.model_name


def test_a_context_overflow_starts_a_new_session_with_a_handoff_summary(cli_runner, model, program):
    def build_reply(request):
        if any("## Hand-over" in prompt for prompt in request.prompts):
            return TextReply("Finished.")
        return OVERFLOW if request.tool_results else program.shell("echo first half > notes.txt")

    script = model.add_script("[job]", build_reply)
    (ticket,) = cli_runner.run_json("run", cli_runner.write_file("graph.json", [TASK]))["tickets"]
    assert list_failure_codes(ticket) == ["CONTEXT_OVERFLOW", ""]
    assert len({turn["session"] for turn in ticket["turns"]}) == 2
    last_request = script.requests[-1]
    assert (last_request.tool_results, "notes.txt" in "".join(last_request.prompts)) == ([], True)


@claude_only
def test_a_prompt_that_overflows_the_context_fails_with_a_remediation(cli_runner, model):
    model.add_script("[job]", OVERFLOW)
    (ticket,) = cli_runner.run_json("run", cli_runner.write_file("graph.json", [TASK]), status=1)["tickets"]
    assert list_failure_codes(ticket) == ["CONTEXT_OVERFLOW"] * 3
    assert "shorten the prompt" in ticket["reason"]


@claude_only
def test_a_chat_that_overflows_the_context_receives_its_earlier_answers(cli_runner, model):
    model.add_script("[first]", TextReply("The answer is 42."))
    script = model.add_script(
        "[second]", lambda request: TextReply("Noted.") if "## Hand-over" in request.prompts[-1] else OVERFLOW
    )
    process = cli_runner.start_command("chat", stdin=subprocess.PIPE)
    output, _ = process.communicate("[first]\n[second]\n")
    assert "Noted." in output
    assert "The answer is 42." in script.requests[-1].prompts[-1]


@claude_only
@pytest.mark.parametrize(
    "reply",
    [TextReply("Cut off", stop_reason="model_context_window_exceeded"), Fail(413, "request_too_large")],
)
def test_claude_codes_other_overflows_are_recognized(session, script, reply):
    script(reply)
    assert session.run_turn("[task]").result.failure is FailureCode.CONTEXT_OVERFLOW


@claude_only
@pytest.mark.parametrize("command", ["resume", "retry"])
def test_a_bad_key_pauses_only_its_run_until_the_environment_is_refreshed(cli_runner, model, command):
    rejection = Fail(401, "authentication_error", "invalid x-api-key")
    script = model.add_script(
        "[job]",
        lambda request: TextReply("Finished.") if request.headers["x-api-key"] == DUMMY_KEY else rejection,
    )
    graph = cli_runner.write_file("graph.json", [{"id": name, **TASK} for name in "abc"])
    run = cli_runner.run_json("run", graph, status=3, env={"ANTHROPIC_API_KEY": "expired"})
    assert (run["state"], get_ticket_states(run), len(script.requests)) == (
        "blocked",
        dict.fromkeys("abc", "ready"),
        1,
    )
    (item,) = cli_runner.run_json("inbox")
    assert "claude auth login" in item["reason"]
    assert item["alternative"] == f"watchbill resume {run['id']} --refresh-env"
    assert cli_runner.run_json("run", graph)["state"] == "done"

    cli_runner.run_command(command, run["id"], "--refresh-env")
    assert cli_runner.run_json("wait", run["id"])["state"] == "done"


@claude_only
def test_the_weekly_opus_limit_does_not_pause_a_run_on_sonnet(cli_runner, model, machine):
    headers = {
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-reset": str(int(time.time()) + 5 * 86400),
        "anthropic-ratelimit-unified-representative-claim": "seven_day_opus",
    }
    limit = Fail(429, "rate_limit_error", headers=headers)
    model.add_script(
        "[job]", lambda request: limit if "opus" in request.body["model"] else TextReply("Finished.")
    )
    machine.env["CLAUDE_CODE_OAUTH_TOKEN"] = machine.env.pop("ANTHROPIC_API_KEY")
    run_id = cli_runner.submit_graph([TASK])
    expected = "model claude-opus-5 of backend real is paused"
    wait_until(lambda: expected in (cli_runner.run_json("status", run_id)["tickets"][0]["reason"] or ""))
    graph = cli_runner.write_file("other.json", [{**TASK, "assignee": "explorer"}])
    assert cli_runner.run_json("run", graph, env={"ANTHROPIC_MODEL": "sonnet"})["state"] == "done"


@codex_only
@pytest.mark.parametrize(
    ("headers", "is_model_limit"),
    [
        ({"x-codex-active-limit": "codex_other", "x-codex-other-limit-name": "gpt-6-sol"}, True),
        ({"x-codex-rate-limit-reached-type": "workspace_member_usage_limit_reached"}, False),
        ({"x-codex-rate-limit-reached-type": "workspace_owner_credits_depleted"}, False),
    ],
)
def test_codexs_model_limit_spend_cap_and_credits_are_usage_limits(session, script, headers, is_model_limit):
    script(Fail(429, "usage_limit_reached", headers=headers, details={"plan_type": "business"}))
    result = session.run_turn("[task]").result
    assert (result.failure, result.is_model_limit) == (FailureCode.USAGE_LIMIT, is_model_limit)


@codex_only
def test_codexs_own_overflow_message_is_recognized(session, script):
    script(Fail(400, "invalid_request_error", details={"code": "context_length_exceeded"}))
    assert session.run_turn("[task]").result.failure is FailureCode.CONTEXT_OVERFLOW


def test_a_per_minute_quota_is_a_rate_limit(session, script):
    script(PER_MINUTE_QUOTA)
    assert session.run_turn("[task]").result.failure is FailureCode.RATE_LIMIT
