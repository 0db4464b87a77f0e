"""End-to-end tests with the real Claude Code against a scripted model."""

import os
import signal

import pytest

from tests.support.cli_runner import TIMEOUT_SECONDS, index_tickets_by_task, wait_until
from tests.support.model_server import Call, Hang, TextReply
from watchbill.execution.process.turn_directory import TurnDirectory


@pytest.fixture
def model(cli_runner, real_claude):
    cli_runner.env = real_claude.env
    return real_claude.model


def test_claude_edits_a_file_its_check_passes_and_a_dependant_gets_its_output(cli_runner, model):
    path = str(cli_runner.write_file("greeting.txt", "hello wrold\n"))
    edit = Call("Edit", file_path=path, old_string="wrold", new_string="world")
    model.add_script("[typo]", Call("Read", file_path=path), edit, TextReply("Mended the typo."))
    tasks = [
        {"id": "mend", "title": "[typo]", "checks": "grep -x 'hello world' greeting.txt"},
        {"id": "tell", "run": 'cat "$WATCHBILL_OUTPUTS/mend"', "dependencies": "mend"},
    ]
    run = cli_runner.run_json("run", cli_runner.write_file("graph.json", tasks))
    assert index_tickets_by_task(run)["tell"]["output"] == "Mended the typo."
    assert run["cost"] > 0
    assert "Edit" in cli_runner.run_command("logs", f"{run['id']}/mend").stdout


def test_claude_stalled_by_its_model_is_killed_and_resumed_with_its_history(cli_runner, model):
    script = model.add_script(
        "[job]",
        Call("Bash", command="echo first step >> effects; cat effects"),
        Hang(),
        TextReply("Finished."),
    )
    run = cli_runner.run_json(
        "run",
        cli_runner.write_file("graph.json", [{"title": "[job]", "idleTimeout": "5s", "reviewer": False}]),
    )
    first_turn, second_turn = run["tickets"][0]["turns"]
    assert (first_turn["reason"][:12], second_turn["outcome"], first_turn["session"]) == (
        "IDLE_TIMEOUT",
        "completed",
        second_turn["session"],
    )
    assert "first step" in script.requests[-1].tool_results[0]
    assert "no progress" in script.requests[-1].prompt
    assert (cli_runner.read_lines("effects"), run["costIsPartial"]) == (["first step"], True)


def test_a_session_that_claude_has_lost_is_respawned_with_the_prompt_and_a_handoff_summary(
    cli_runner, model, real_claude
):
    script = model.add_script(
        "[job]", Call("Bash", command="echo half > work.txt"), Hang(), TextReply("Finished.")
    )
    run_id = cli_runner.submit_graph([{"title": "[job]", "retries": 0, "reviewer": False}])
    assert script.hanging.wait(TIMEOUT_SECONDS)
    cli_runner.run_command("stop", run_id)
    for transcript in real_claude.home.glob(".claude/projects/*/*.jsonl"):
        transcript.unlink()
    cli_runner.run_command("resume", run_id)
    turns = cli_runner.run_json("wait", run_id)["tickets"][0]["turns"]
    assert [turn["outcome"] for turn in turns] == ["interrupted", "failed", "completed"]
    assert "work.txt" in script.requests[-1].prompt.partition("Hand-over")[2]


def test_claude_finishes_after_the_engine_and_shim_are_killed_and_its_cost_is_recorded(cli_runner, model):
    model.add_script("[one]", TextReply("One."))
    model.add_script(
        "[two]",
        Call("Bash", command="touch started; until test -e go; do sleep 0.05; done"),
        TextReply("Two."),
    )
    run_id = cli_runner.submit_graph(
        [
            {"id": "one", "title": "[one]", "reviewer": False},
            {"id": "two", "title": "[two]", "dependencies": "one", "reviewer": False},
        ]
    )
    wait_until((cli_runner.directory / "started").exists)
    cli_runner.kill_engine()
    tickets_before = index_tickets_by_task(cli_runner.run_json("status", run_id))
    os.kill(
        TurnDirectory(
            cli_runner.home.get_turn_directory(run_id, tickets_before["two"]["turns"][0]["id"])
        ).read_shim_pid(),
        signal.SIGKILL,
    )
    cli_runner.write_file("go", "")
    wait_until(lambda: not cli_runner.list_processes(run_id))
    view = cli_runner.run_json("wait", run_id)
    (turn,) = index_tickets_by_task(view)["two"]["turns"]
    assert (turn["evidence"], index_tickets_by_task(view)["two"]["output"]) == ("end event", "Two.")
    assert view["cost"] == pytest.approx(3 * tickets_before["one"]["turns"][0]["cost"])


def test_the_cost_limit_interrupts_a_long_turn_and_a_higher_limit_lets_it_finish(cli_runner, model):
    model.add_script("[job]", Call("Bash", command="echo one"), Hang(), TextReply("Finished."))
    run = cli_runner.run_json(
        "run",
        cli_runner.write_file(
            "graph.json", {"maxCost": 0.001, "tasks": [{"title": "[job]", "reviewer": False}]}
        ),
        status=3,
    )
    assert (run["state"], run["tickets"][0]["turns"][0]["outcome"]) == ("paused", "interrupted")
    assert cli_runner.run_json("inbox")[0]["command"] == f"watchbill resume {run['id']} --max-cost N"
    model.add_script("[job]", TextReply("Finished."))
    cli_runner.run_command("resume", run["id"], "--max-cost", 5)
    assert "cost at least $" in cli_runner.run_command("wait", run["id"]).stdout


def test_a_result_is_accepted_even_if_the_process_never_exits(cli_runner, model, real_claude):
    model.add_script("[job]", TextReply("Finished."))
    command = ["sh", "-c", 'claude "$@"; sleep 600', "sh"]
    cli_runner.write_file(
        "watchbill.yaml",
        {"backend": "lingering", "backends": {"lingering": {"type": "claude", "command": command}}},
    )
    run = cli_runner.run_json("run", "--task", "[job]", "--check", "true")
    assert (
        run["tickets"][0]["output"],
        len(run["tickets"][0]["turns"]),
        cli_runner.list_processes(run["id"]),
    ) == (
        "Finished.",
        1,
        [],
    )
