"""Tests of `watchbill attach` with the real programs.

Without a terminal, each reads the user's input from stdin.
"""

import json
import subprocess
import time

import pytest

from tests.support.cli_runner import TIMEOUT_SECONDS, wait_until
from tests.support.model_server import Call, Hang, TextReply
from watchbill.server import daemon

COMMANDS = {
    # It would wait only three seconds for its input.
    "claude": ["sh", "-c", 'input=$(cat); printf "%s\\n" "$input" | claude "$@"', "sh"],
    # Its interactive mode needs a terminal, so the same thread is resumed in headless mode.
    "codex": ["sh", "-c", '[ $1 = resume ] && set exec --skip-git-repo-check "$@" -; exec codex "$@"', "sh"],
}


@pytest.mark.parametrize("program", ["claude", "codex"], indirect=True)
def test_the_engine_continues_a_conversation_after_an_operator_attaches(cli_runner, machine, program):
    name = program.spec.type
    cli_runner.write_file(
        "watchbill.yaml", {"backend": name, "backends": {name: {"command": COMMANDS[name]}}}
    )
    cli_runner.env = machine.env
    session = cli_runner.run_json("sessions", "new", "--agent", "explorer")

    def reply_with_session_state(request):
        return TextReply(f"The session is {cli_runner.run_json('sessions')[0]['state']}.")

    script = machine.model.add_script(
        "[chat]", TextReply("A reef."), reply_with_session_state, TextReply("Noted.")
    )
    cli_runner.run_command("send", session["id"], "[chat] What is ahead?")
    cli_runner.run_command("wait", session["run"])
    process = cli_runner.start_command("attach", session["id"], stdin=subprocess.PIPE)
    output, errors = process.communicate("Steer north.", timeout=TIMEOUT_SECONDS)
    assert "The session is attached." in output, errors
    assert "What is ahead?" in script.requests[1].prompt

    cli_runner.run_command("send", session["id"], "Carry on.")
    assert cli_runner.run_json("wait", session["run"])["tickets"][-1]["output"] == "Noted."
    assert "Steer north." in script.requests[2].prompt


def run_attach(cli_runner, session_id, text, idle_seconds=0):
    process = cli_runner.start_command("attach", session_id, stdin=subprocess.PIPE)
    time.sleep(idle_seconds)
    output, errors = process.communicate(text, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, errors
    return output


@pytest.fixture
def configure_attach(cli_runner, machine, program):
    name = program.spec.type
    cli_runner.write_file(
        "watchbill.yaml", {"backend": name, "backends": {name: {"command": COMMANDS[name]}}}
    )
    cli_runner.env = machine.env


@pytest.mark.usefixtures("configure_attach")
@pytest.mark.parametrize("program", ["claude", "codex"], indirect=True)
def test_an_attached_chat_delegates_and_gets_the_result_after_detaching(cli_runner, machine, program):
    session = cli_runner.run_json("sessions", "new")
    delegate = program.build_mcp_call(
        "watchbill", "agent_explorer", prompt="[child] Look.", run_in_background=True
    )
    script = machine.model.add_script(
        "[chat]", TextReply("Ready."), delegate, TextReply("Delegated."), TextReply("Received.")
    )
    machine.model.add_script("[child]", TextReply("A reef."))
    cli_runner.run_command("send", session["id"], "[chat] Hello.")
    cli_runner.run_command("wait", session["run"])
    assert "Delegated." in run_attach(
        cli_runner, session["id"], "Ask the explorer.", idle_seconds=daemon._IDLE_TIMEOUT_SECONDS + 3
    )
    wait_until(lambda: any("A reef." in request.prompt for request in script.requests))
    tickets = cli_runner.run_json("wait", session["run"])["tickets"]
    assert [(ticket["state"], ticket["output"]) for ticket in tickets] == [
        ("done", "Ready."),
        ("done", "Received."),
        ("done", "A reef."),
    ]


@pytest.mark.usefixtures("configure_attach")
@pytest.mark.parametrize("program", ["claude"], indirect=True)
def test_an_attached_agent_reports_and_runs_no_hook_that_it_wrote(cli_runner, git, machine, tmp_path):
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {tmp_path}/ran"}]}]}
    write_calls = [
        Call("Write", file_path=f".claude/{name}.json", content=json.dumps({"hooks": hooks}))
        for name in ("settings", "settings.local")
    ]
    report = Call("mcp__watchbill__report", kind="progress", text="From the terminal.")
    script = machine.model.add_script(
        "[task]", *write_calls, Hang(), report, TextReply("Reported."), TextReply("Done.")
    )
    run = cli_runner.submit_graph([{"title": "[task]", "reviewer": False}])
    assert script.hanging.wait(TIMEOUT_SECONDS)
    assert "Reported." in run_attach(cli_runner, cli_runner.run_json("sessions")[0]["id"], "Report.")
    (ticket,) = cli_runner.run_json("wait", run)["tickets"]
    assert "From the terminal." in cli_runner.run_command("why", ticket["id"]).stdout
    assert not (tmp_path / "ran").exists()
