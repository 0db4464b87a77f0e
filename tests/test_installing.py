"""Installation and first use: from the README, from a wheel and from a git URL."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cli_runner as cli_runner_module
from tests.support.cli_runner import index_tickets_by_task
from tests.support.model_server import TextReply

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def run_checked_command(*command, **options):
    subprocess.run(command, check=True, **options)


@pytest.mark.cold
def test_the_readmes_first_command_runs_the_example(cli_runner):
    shutil.copytree(ROOT / "examples", cli_runner.directory / "examples")
    command = re.search(r"^uv run watchbill (.*)$", README, re.MULTILINE)[1].split()
    output = cli_runner.run_command(*command).stdout
    assert output.endswith(
        "- Tidewater Charts: 2489.99\n- Northwind Rope: 1590.50\n- Harbour Freight Co: 1375.15\n"
    )
    tickets = index_tickets_by_task(cli_runner.run_json("status", cli_runner.run_json("status")[0]["id"]))
    assert [check["outcome"] for check in tickets["boston"]["checks"]] == ["failed", "completed"]
    stalled_turn, resumed_turn = tickets["berlin"]["turns"]
    assert (stalled_turn["reason"][:12], stalled_turn["session"]) == ("IDLE_TIMEOUT", resumed_turn["session"])
    assert tickets["london"]["turns"][0]["ended"] < stalled_turn["ended"]


def test_the_readmes_config_commands_replace_the_script_with_claude_code(cli_runner, real_claude):
    shutil.copytree(ROOT / "examples", cli_runner.directory / "examples")
    cli_runner.env = real_claude.env
    real_claude.model.add_script("Convert", TextReply("Claude here."))
    for command in re.findall(r"uv run watchbill (config [\w ]*)", README):
        cli_runner.run_command(*command.split(), "--project", "examples/invoices")
    assert (
        cli_runner.run_json("config", "get", "defaults.idleTimeout", "--project", "examples/invoices")[
            "value"
        ]
        == "10m"
    )
    graph = cli_runner.write_file("examples/invoices/one.yaml", "- {title: Convert, assignee: bookkeeper}")
    assert cli_runner.run_json("run", graph)["tickets"][0]["output"] == "Claude here."


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_install_runs_the_built_in_agent_outside_the_checkout(cli_runner, tmp_path, monkeypatch, source):
    if not shutil.which("uv"):
        pytest.skip("`uv` is not on PATH")
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    if source == "wheel":
        run_checked_command("uv", "build", "--quiet", cwd=copy)
        (package,) = (shutil.move(wheel, tmp_path) for wheel in copy.glob("dist/*.whl"))
    else:
        run_checked_command("git", "init", "--quiet", cwd=copy)
        run_checked_command("git", "add", ".", cwd=copy)
        run_checked_command(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-qm",
            "Copy",
            cwd=copy,
        )
        package = f"git+{copy.as_uri()}"
    run_checked_command("uv", "venv", "--quiet", "--python", sys.executable, venv)
    run_checked_command("uv", "pip", "install", "--quiet", "--python", venv, package)
    shutil.rmtree(copy)
    monkeypatch.setattr(cli_runner_module, "WATCHBILL", [venv / "bin/watchbill"])
    cli_runner.set_agent_script('head -n 1; head -n 1 "$WATCHBILL_PERSONA"')
    (ticket,) = cli_runner.run_json("run", "--task", "Hello")["tickets"]
    assert (ticket["agent"], ticket["output"]) == ("implement", "# Hello\n# Role\n")


@pytest.mark.slow
def test_the_mission_example_runs_as_its_readme_says(cli_runner):
    shutil.copytree(ROOT / "examples/mission", cli_runner.directory, dirs_exist_ok=True)
    (add_command,) = re.findall(
        r"(?m)^watchbill (schedule add .*)$", (cli_runner.directory / "README.md").read_text()
    )
    cli_runner.run_command(*shlex.split(add_command))
    (mission,) = cli_runner_module.wait_until(lambda: cli_runner.run_json("status"))
    cli_runner.run_command("schedule", "remove", "count")
    cli_runner.run_command("send", mission["id"], "Mention the weather.")
    cli_runner.kill_engine()
    cli_runner.run_command("wait", mission["id"])
    report = cli_runner.run_command("report", mission["id"]).stdout
    for expected_text in ("log.txt has 15 words.", "- They do."):
        assert expected_text in report
    assert re.search(r"\[after .*IDLE_TIMEOUT", report)  # The kill may also have kept a turn from starting.
    assert (
        "Mention the weather."
        in (cli_runner.home.get_mission_directory(mission["id"]) / "NOTES.md").read_text()
    )
