"""Imported graphs complete a dry run with all of their tasks."""

import json
from textwrap import dedent

import pytest

from tests.importers.test_crewai import AGENTS
from tests.importers.test_speckit import FEATURE_TASKS
from tests.importers.test_subagents import build_subagent_markdown
from tests.importers.test_taskmaster import build_done_task, build_task
from tests.support.cli_runner import index_tickets_by_task

CREW_FILES = {
    "agents.yaml": AGENTS,
    "tasks.yaml": """
        dig: {description: 'Study {topic}.', expected_output: Ten facts, agent: field_researcher}
        outline: {description: Outline it., context: [dig], output_file: plan.md}
    """,
}
TASKMASTER_TASKS = [
    build_done_task(1, 2),
    build_done_task("2", 1, 99),
    build_task(2.5, "2", details="fathom " * 20_000, testStrategy="It floats.", subtasks=[{"id": 1}]),
    build_task(3, 2.5, status="deferred", priority="critical"),
]


def execute_dry_run(cli_runner, *arguments):
    """Execute a dry run with `arguments`, and return whether each top-level task ran a turn."""
    run = cli_runner.run_json("run", *arguments, "--rehearse")
    assert run["state"] == "done"
    return {
        name: bool(ticket["turns"])
        for name, ticket in index_tickets_by_task(run).items()
        if not ticket["parent"]
    }


@pytest.mark.parametrize(
    ("files", "options", "finished", "to_do"),
    [
        (CREW_FILES, ["--assign", "outline=planner"], "", "dig outline"),
        ({"tasks.json": json.dumps({"master": {"tasks": TASKMASTER_TASKS}})}, [], "1 2", "2.5 3"),
        ({"tasks.md": FEATURE_TASKS}, [], "T001 T005", "T002 T003 T003a T004 T006"),
        ({"tasks.md": FEATURE_TASKS}, ["--group", "phase"], "phase-1", "phase-2 phase-3"),
    ],
    ids=["crewai", "taskmaster", "speckit", "phases"],
)
def test_an_imported_graph_completes_a_dry_run_and_finished_tasks_run_no_turn(
    cli_runner, files, options, finished, to_do
):
    for name, text in files.items():
        cli_runner.write_file(f"theirs/{name}", dedent(text).lstrip())
    report = cli_runner.run_json("import", "theirs", "--out", "ours", *options)
    ran_turn_by_task = execute_dry_run(
        cli_runner, report["graph"], *(f"--input={name}=Ice" for name in report["inputs"])
    )
    assert ran_turn_by_task == dict.fromkeys(finished.split(), False) | dict.fromkeys(to_do.split(), True)


def test_an_imported_sub_agent_runs_a_task(cli_runner):
    cli_runner.write_file(
        "theirs/scout.md", build_subagent_markdown("tools: Read, Grep\nmodel: some-new-model")
    )
    (agent,) = cli_runner.run_json("import", "theirs", "--out", ".")["agents"]
    assert execute_dry_run(
        cli_runner, cli_runner.write_file("graph.json", [{"id": "look", "assignee": agent}])
    ) == {"look": True}
