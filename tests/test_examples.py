"""The examples with real agent programs instead of their scripts, and the built-in graphs."""

import os
import re

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.doc_examples import ROOT, list_code_blocks, list_shell_commands, run_shell_commands
from tests.support.isolated_agent import DUMMY_KEY
from tests.support.model_server import TextReply
from tests.support.programs import PROGRAMS
from tests.support.sandbox import require_sandbox_support
from watchbill.backends.protocol import TOOL_SERVER_NAME

ACCEPT_COMMAND = """watchbill tool verdict '{"action": "accept", "reason": "Fine."}'"""
REVISE_COMMAND = ACCEPT_COMMAND.replace("accept", "revise")


@pytest.fixture
def example_runner(cli_runner, tmp_path):
    """A function that runs the first commands of an example's README, and points `cli_runner` at the new
    directory.
    """

    def run_example(example, command_count):
        cli_runner.directory = tmp_path.resolve() / example
        run_shell_commands(
            list_shell_commands(f"examples/{example}/README.md")[:command_count],
            ROOT,
            {**os.environ, "HOME": str(cli_runner.directory.parent)},
        )

    return run_example


def run_last_block(page, cli_runner):
    """Run the last code block of `page` in the directory and home of `cli_runner`.

    The block replaces the scripts with real agents.
    """
    env = {**cli_runner.env, "WATCHBILL_HOME": str(cli_runner.home.path)}
    run_shell_commands(list_code_blocks(page)[-1].text.splitlines(), cli_runner.directory, env)


@pytest.mark.slow
def test_feature_is_built_by_claude_code_reviewed_by_codex_and_checked_in_a_sandbox(
    cli_runner, example_runner, machine
):
    require_sandbox_support()
    claude, codex, model = PROGRAMS["claude"], PROGRAMS["codex"], machine.model
    claude.install(machine)
    codex.install(machine)
    example_runner("feature", command_count=1)
    cli_runner.env = {**machine.env, "WATCHBILL_HOME": str(cli_runner.home.path), "HARBOUR": DUMMY_KEY}
    probe = f"""
        test -r {cli_runner.home.ledger_path} && echo got ledger
        env | sed -n 's/\\(.*\\)={DUMMY_KEY}$/got \\1/p'
        test -r {cli_runner.home.address_path} && echo got secrets
        touch {machine.home}/outside
    """
    cli_runner.write_file("probe.sh", probe)
    cli_runner.run_command("config", "set", "checks.tests", "sh probe.sh; grep farewell greeting.py")
    run_shell_commands(["git add probe.sh"], cli_runner.directory, cli_runner.env)
    run_last_block("examples/feature/README.md", cli_runner)
    cli_runner.run_command(
        "config", "set", "backends.own", f"{{type: model, url: '{model.url}', keyVariable: HARBOUR}}"
    )
    run_shell_commands(["git commit -qam 'Add a backend'"], cli_runner.directory, cli_runner.env)
    model.add_script("# Plan a farewell", TextReply("Add it beside greet."))
    build = model.add_script(
        "# Build the", claude.shell("echo 'farewell = greet' >> greeting.py"), TextReply("Built.")
    )
    accept = codex.build_mcp_call(TOOL_SERVER_NAME, "verdict", action="accept", reason="Fine.")
    review = model.add_script("# Review:", accept, TextReply("Accepted."))

    run = cli_runner.run_json("run", "graph.yaml", status=3)["id"]
    assert not build.requests
    cli_runner.run_command("approve", run)
    cli_runner.run_command("wait", run)
    cli_runner.run_command("merge", run)

    assert cli_runner.read_lines("greeting.py")[-1] == "farewell = greet"
    assert "Add it beside greet." in build.requests[0].prompt
    assert build.requests[0].headers["x-api-key"] == DUMMY_KEY
    assert "codex" in review.requests[0].headers["user-agent"]
    assert not (machine.home / "outside").exists()
    sandboxed, unsandboxed = (
        set(re.findall(r"(?m)^got (\w+)$", output))
        for output in (
            cli_runner.run_command("logs", f"{run}/build").stdout,
            run_shell_commands(["sh probe.sh"], cli_runner.directory, cli_runner.env),
        )
    )
    assert unsandboxed - sandboxed >= {"ANTHROPIC_API_KEY", "SCRIPTED_KEY", "HARBOUR", "secrets", "ledger"}
    assert (sandboxed, (machine.home / "outside").exists()) == (set(), True)


def test_backlog_example_pauses_at_its_cost_limit_with_a_real_agent(cli_runner, example_runner, real_claude):
    example_runner("backlog", command_count=2)
    cli_runner.env = real_claude.env
    cli_runner.run_command("config", "set", "defaults.maxCost", "0.0001")
    run_last_block("examples/README.md", cli_runner)
    real_claude.model.add_script("# Write", TextReply("Written."))
    run = cli_runner.run_json("run", "graphs/taskmaster-master.yaml", status=3)
    assert (run["state"], run["cost"] > 0, index_tickets_by_task(run)["4"]["turns"]) == ("paused", True, [])


def test_the_builtin_feature_graph_waits_for_approval_and_follows_its_plan(cli_runner, git):
    cli_runner.set_agent_script(f"""case $WATCHBILL_AGENT in
        planner) echo The plan.;;
        implement) cp "$WATCHBILL_OUTPUTS/plan" built;;
        review) {ACCEPT_COMMAND};;
    esac""")
    run = cli_runner.run_json(
        "run", "feature", "--input", "feature=Export", "--input", "check=test -s built", status=3
    )
    assert get_ticket_states(run) == {"plan": "done", "build": "needs_human"}
    cli_runner.run_command("approve", run["id"])
    assert git("show", f"{cli_runner.run_json('wait', run['id'])['branch']}:built") == "The plan."


def test_the_builtin_fix_graph_retries_until_the_check_passes_and_is_then_skipped(cli_runner, git):
    cli_runner.set_agent_script(f"""case $WATCHBILL_AGENT in
        implement) echo more >> shared.txt;;
        review) if grep -q "The attempt failed"; then {REVISE_COMMAND}; else {ACCEPT_COMMAND}; fi;;
    esac""")
    command = ("run", "fix", "--input", "check=test $(grep -c more shared.txt) = 2")
    cli_runner.run_command("merge", cli_runner.run_json(*command)["id"])
    assert cli_runner.read_lines("shared.txt")[3:] == ["more", "more"]
    assert get_ticket_states(cli_runner.run_json(*command)) == {"fix": "skipped"}


def test_the_builtin_migrate_graph_changes_each_package(cli_runner, git):
    cli_runner.set_agent_script('echo new > "$WATCHBILL_ITEM/file"')
    for name in ("a", "b c"):
        cli_runner.write_file(f"packages/{name}/file", "old\n")
    git("add", "packages")
    git("commit", "-qm", "Add packages")
    run = cli_runner.run_json(
        "run", "migrate", "--input", "change=Renew", "--input", 'check=grep new "$WATCHBILL_ITEM/file"'
    )
    assert git("grep", "-h", ".", run["branch"], "--", "packages").split() == ["new", "new"]
