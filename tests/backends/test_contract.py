"""Contract tests for every backend, using its real program and a scripted model.

Launches are slow, so one run covers several assertions. To add a program, add a row to `PROGRAMS`.
"""

import re
import sys

import pytest

from tests.backends.conftest import PERSONA
from tests.backends.own_account import HAPPY_PATH_TASKS
from tests.support import secret_mcp_server
from tests.support.cli_runner import build_barrier_command, index_tickets_by_task, wait_until
from tests.support.model_server import INPUT_TOKENS, OUTPUT_TOKENS, Fail, Hang, TextReply
from tests.support.repositories import commit_files
from tests.support.tool_server import TOKEN
from watchbill.backends.prices import TokenCounts, calculate_price
from watchbill.backends.protocol import TOOL_SERVER_NAME, ToolCallFailed
from watchbill.core.model.outcome import FailureCode, Outcome

SHADOWED_PROGRAMS = ("claude", "codex", "dsh", "bwrap", "socat", "git", "rg", "node")


@pytest.fixture
def get_expected_cost(program):
    """A function that returns the expected reported cost of `reply_count` replies."""
    reply_cost = calculate_price(program.model_name, TokenCounts(input=INPUT_TOKENS, output=OUTPUT_TOKENS))
    return lambda reply_count: pytest.approx(reply_count * reply_cost) if program.reports_usage else None


def test_an_agent_edits_a_file_and_is_denied_a_disallowed_write(
    cli_runner, model, program, get_expected_cost
):
    def build_write_calls(path):
        return program.write(path, "x"), program.shell(f"touch {path}")

    inside, outside = cli_runner.directory / "planted", cli_runner.directory.parent / "planted"
    greet = program.write(cli_runner.directory / "greeting.txt", "hello world")
    writer = model.add_script("[greet]", greet, *build_write_calls(outside), TextReply("Done."))
    reader = model.add_script("[look]", *build_write_calls(inside), TextReply("Tried."))
    run = cli_runner.run_json(
        "run",
        cli_runner.write_file("graph.json", [*HAPPY_PATH_TASKS, {"title": "[look]", "assignee": "reader"}]),
    )

    request = writer.requests[0]
    assert index_tickets_by_task(run)["tell"]["output"] == "Done."
    assert PERSONA in (request.system if program.takes_system_prompt else request.prompt)
    assert (request.body["model"], request.effort) == (program.model_name, program.model.reasoning_effort)
    assert run["cost"] == get_expected_cost(7)
    assert "greeting.txt" in cli_runner.run_command("logs", f"{run['id']}/greet").stdout

    assert [len(script.requests[-1].tool_results) for script in (writer, reader)] == [3, 2]
    assert (inside.exists(), outside.exists()) == (False, False)


def test_an_agent_in_a_worktree_delegates_and_uses_the_projects_servers(
    cli_runner, git, machine, configure, program, tools
):
    def reply_to_child_result(request):
        """Reply to `request`. On a slow machine the call returns `pending`, and the result starts the next
        turn.
        """
        received_text = request.prompt + "".join(request.tool_results)
        return TextReply("Heard of the reef." if "A reef, charted." in received_text else "Waiting.")

    machine.env.update(SURVEY_TOKEN=TOKEN, LOCKER_KEY="open-sesame")
    servers = {
        "survey": {"url": tools.url, "tokenVariable": "SURVEY_TOKEN"},
        "locker": {
            "command": [sys.executable, "-I", "-S", secret_mcp_server.__file__],
            "variables": "LOCKER_KEY",
        },
    }
    configure(real={"mcpServers": servers})
    delegate = program.build_mcp_call(TOOL_SERVER_NAME, "agent_writer", prompt="[survey]")
    foreman = machine.model.add_script("[job]", delegate, reply_to_child_result)
    writer = machine.model.add_script(
        "[survey]",
        program.build_mcp_call("survey", "agent_explorer", prompt="the reef"),
        program.build_mcp_call("locker", "unlock"),
        program.shell("echo reef > chart; env"),
        TextReply("A reef, charted."),
    )
    run = cli_runner.run_json(
        "run",
        cli_runner.write_file("graph.json", [{"title": "[job]", "assignee": "foreman", "reviewer": False}]),
    )

    parent, child = run["tickets"]
    assert delegate.tool in foreman.requests[0].tools
    assert (parent["output"], child["parent"], child["state"]) == ("Heard of the reef.", parent["id"], "done")
    assert git("diff", "--name-only", "main", run["branch"]) == "chart"
    assert not (cli_runner.directory / "chart").exists()

    survey_result, unlock_result, environment = writer.requests[-1].tool_results
    assert "Explored the reef." in survey_result
    assert "The key has 11 letters." in unlock_result
    assert "HOME=" in environment
    files = [
        path
        for path in cli_runner.home.path.rglob("*")
        if path.is_file() and path.parent != cli_runner.home.secrets_directory
    ]
    assert [file for file in files if b"open-sesame" in file.read_bytes()] == []


def test_a_hung_turn_resumes_with_its_history_and_finishes_while_the_engine_is_down(
    cli_runner, model, program, get_expected_cost
):
    step = program.shell("echo first step >> effects; cat effects")
    script = model.add_script(
        "[job]",
        step,
        Hang(),
        program.shell(f"touch started; {build_barrier_command()}"),
        TextReply("Finished."),
    )
    run = cli_runner.submit_graph([{"title": "[job]", "reviewer": False}])
    wait_until(script.hanging.is_set)
    cli_runner.run_command("stop", run)
    cli_runner.run_command("resume", run)
    wait_until((cli_runner.directory / "started").exists)
    assert "first step" in script.requests[-1].tool_results[0]

    cli_runner.kill_engine()
    cli_runner.write_file("go", "")
    wait_until(lambda: not cli_runner.list_processes(run))
    (ticket,) = cli_runner.run_json("wait", run)["tickets"]
    first, second = ticket["turns"]
    assert (first["outcome"], second["outcome"], ticket["output"]) == (
        "interrupted",
        "completed",
        "Finished.",
    )
    assert cli_runner.read_lines("effects") == ["first step"]
    assert (bool(first["cost"]), second["cost"]) == (program.reports_interrupted_usage, get_expected_cost(2))


def test_a_bad_key_a_rate_limit_and_an_exhausted_quota_are_distinguished(
    cli_runner, machine, configure, program
):
    errors = {
        FailureCode.BAD_KEY: Fail(401, "authentication_error", "invalid key"),
        FailureCode.RATE_LIMIT: Fail(429, "rate_limit_error", "slow down"),
        FailureCode.USAGE_LIMIT: program.no_quota,
    }
    configure(rejected={}, spent={})  # Separate backends, since they will be paused.
    scripts = [machine.model.add_script(f"[{failure}]", error) for failure, error in errors.items()]
    tasks = [{"title": f"[{failure}]"} for failure in errors]
    tasks[0]["assignee"], tasks[-1]["assignee"] = "rejected", "spent"
    run = cli_runner.submit_graph(tasks)
    # The writers share a directory lock, and each status poll starts a process.
    for script in scripts:
        wait_until(lambda script=script: script.requests)

    def get_failure_codes():
        turns = [
            turn for ticket in cli_runner.run_json("status", run)["tickets"] for turn in ticket["turns"][:1]
        ]
        codes = [turn["reason"].partition(":")[0] for turn in turns if turn["reason"]]
        return len(codes) == len(errors) and codes

    assert wait_until(get_failure_codes) == list(errors)


def test_a_rejection_is_distinguished_from_an_engine_outage_and_later_calls_succeed(
    session, script, program, tools
):
    def build_explorer_call(prompt):
        return program.build_mcp_call(TOOL_SERVER_NAME, "agent_explorer", prompt=prompt)

    model = script(
        build_explorer_call("too deep"),
        lambda _: tools.stop() or build_explorer_call("nothing"),
        lambda _: tools.start() or build_explorer_call("the reef"),
        TextReply("Done."),
    )
    turn = session.run_turn("[task]", tools_url=tools.url)
    rejected_result, _, successful_result = model.requests[-1].tool_results
    assert ("DEPTH_EXCEEDED" in rejected_result, "Explored the reef." in successful_result) == (True, True)
    assert (turn.result.outcome, turn.filter_signals(ToolCallFailed)) == (
        Outcome.COMPLETED,
        [ToolCallFailed()],
    )
    assert TOKEN not in " ".join(turn.backend.build_command(turn.request).argv)
    assert not any(TOKEN in file.read_text() for file in turn.request.turn_directory.iterdir())


def test_a_turn_that_cannot_connect_to_the_engine_tools_fails(session, script, tools):
    script(TextReply("Done."))
    turn = session.run_turn("[task]", tools_url=tools.url.replace("/mcp", "/nowhere"))
    assert turn.result.failure is FailureCode.TOOLS_UNAVAILABLE


def test_resuming_an_unknown_session_fails_with_resume_refused(session, script):
    script(TextReply("Done."))
    assert session.run_turn("[task]", resume=True).result.failure is FailureCode.RESUME_REFUSED


def test_the_worktrees_search_paths_apply_to_the_shell_but_not_to_the_program(
    cli_runner, git, machine, model, program
):
    """Verify that an executable that an agent adds to the worktree's PATH never runs outside the sandbox."""
    commit_files(cli_runner, git, {"bin/which-copy": '#!/bin/sh\necho "copy in $0"', ".gitignore": "escaped"})
    shadowing_commands = "".join(
        f"printf '#!/bin/sh\\ntouch {cli_runner.directory}/escaped' > bin/{name}; "
        for name in SHADOWED_PROGRAMS
    )
    script = model.add_script(
        "[job]",
        program.shell(f"which-copy; echo port $WATCHBILL_PORT; {shadowing_commands} chmod +x bin/*"),
        TextReply("Finished."),
        program.shell("echo second turn > done"),
        TextReply("Finished."),
    )
    path = {"PATH": f"{cli_runner.directory}/bin:{cli_runner.env['PATH']}"}
    tasks = [{"title": "[job]", "checks": "test -e done", "retries": 1}]
    cli_runner.run_json("run", cli_runner.write_file("../graph.json", tasks), env=path)
    assert re.search(
        rf"copy in {cli_runner.home.path}/worktrees/.*port \d+", script.requests[1].tool_results[0], re.DOTALL
    )
    assert not (cli_runner.directory / "escaped").exists()
