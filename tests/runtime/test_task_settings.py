"""Typed outputs and per-task settings, with real processes, functions and worktrees."""

import json

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.repositories import commit_files, configure_worker, run_graph
from tests.support.scripted_agents import ToolCallError
from watchbill import Engine
from watchbill.errors import RequestError

FILES_SCHEMA = {
    "type": "object",
    "required": ["files"],
    "properties": {"files": {"type": "array", "items": {"$ref": "#/$defs/file"}}},
    "$defs": {"file": {"type": "object", "required": ["size"], "properties": {"size": {"type": "integer"}}}},
}
FILES = {"files": [{"size": 1}, {"size": 2}]}


async def test_a_submitted_value_reaches_prompts_commands_items_and_functions(cli_runner, scripted_agents):
    tasks = [
        {"id": "scan", "output": FILES_SCHEMA, "checks": 'grep size "$WATCHBILL_OUTPUTS/scan"'},
        {"id": "reader", "dependencies": "scan", "reviewer": False},
        {"id": "command", "dependencies": "scan", "run": 'cat "$WATCHBILL_OUTPUTS/scan"'},
        {"id": "each", "forEach": {"task": "scan", "field": "files"}, "call": "add"},
    ]
    functions = {"add": lambda task: task.item["size"] + len(task.outputs["scan"]["files"])}
    async with Engine(functions=functions) as engine:
        run_id = await engine.submit(tasks)
        first_turn = await scripted_agents.wait_for_turn("scan")
        assert '"$defs"' in first_turn.message
        first_turn.end_turn("I found two files.")
        second_turn = await scripted_agents.wait_for_turn("scan")
        assert "the output is not JSON" in second_turn.message
        value_schema = (await second_turn.list_tools())["submit_output"]["schema"]["properties"]["value"]
        assert value_schema["properties"]["files"]["items"]["required"] == ["size"]
        with pytest.raises(ToolCallError, match=r"INVALID_OUTPUT: .*\$\.files\[0\]\.size"):
            await second_turn.call_tool("submit_output", value={"files": [{"size": "1"}]})
        await second_turn.call_tool("submit_output", value=FILES)
        second_turn.end_turn("Submitted.")
        reader = await scripted_agents.wait_for_turn("reader")
        assert f'source="task scan">\n{json.dumps(FILES)}\n</data-' in reader.message
        with pytest.raises(ToolCallError, match="NOT_ALLOWED"):
            await reader.call_tool("submit_output", value=FILES)
        reader.end_turn("Read.")
        tickets = index_tickets_by_task(await engine.wait(run_id))
    assert (tickets["scan"].output, json.loads(tickets["command"].output)) == (FILES, FILES)
    assert tickets["each"].output == [3, 4]


async def test_an_operator_supplies_the_output_of_a_lost_command(engine):
    run = await engine.run([{"id": "deploy", "run": "kill -9 $$", "output": {"type": ["integer", "null"]}}])
    for action, arguments, expected_code in [
        ("accept", {}, "OUTPUT_REQUIRED"),
        ("accept", {"output": "7"}, "INVALID_OUTPUT"),
        ("retry", {"output": 7}, "BAD_REQUEST"),
    ]:
        with pytest.raises(RequestError) as raised:
            await engine.resolve(run.id, action, **arguments)
        assert raised.value.code == expected_code
    await engine.resolve(run.id, "accept", output=7)
    assert (await engine.wait(run.id)).tickets[0].output == 7


async def test_a_function_receives_the_runs_worktree_and_branch_and_its_own_id(cli_runner, git):
    def describe_call(task):
        text = task.worktree and (task.worktree / "made").read_text()
        return [task.id, text, task.branch]

    configure_worker(cli_runner, "printf work > made")
    inspection = {"id": "inspect", "call": "describe"}
    tasks = [
        {"id": "write", "checks": "true"},
        {"id": "outer", "dependencies": "write", "tasks": [inspection]},
    ]
    async with Engine(functions={"describe": describe_call}) as engine:
        run = await engine.run(tasks)
        plain_run = await engine.run({"isolation": "none", "tasks": [inspection]})
    assert index_tickets_by_task(run)["outer"].output == ["inspect", "work", run.branch]
    assert plain_run.tickets[0].output == ["inspect", None, None]


def test_env_and_cwd_apply_to_work_checks_and_conditions_but_not_to_setup(cli_runner, git):
    commit_files(cli_runner, git, {"packages/api/marker": "", "packages/web/marker": ""})
    configure_worker(cli_runner, 'echo "$LEVEL" > level', setup='test -e shared.txt && test -z "$LEVEL"')
    has_settings = 'test -e marker && test "$LEVEL" = "debug $WATCHBILL_ITEM"'
    settings = {"forEach": ["api", "web"], "cwd": "packages/{{ item }}", "env": {"LEVEL": "debug {{ item }}"}}
    run = run_graph(
        cli_runner,
        [
            {"id": "agent", "when": has_settings, "checks": has_settings, **settings},
            {"id": "command", "dependencies": "agent", "run": f"{has_settings} && cat level", **settings},
        ],
    )
    assert index_tickets_by_task(run)["command"]["output"] == ["debug api\n", "debug web\n"]
    assert git("show", f"{run['branch']}:packages/web/level") == "debug web"


@pytest.mark.parametrize(
    "fields", [{"run": "touch escaped"}, {"retries": 0}, {"run": "true", "when": "false"}]
)
async def test_a_cwd_that_is_missing_or_outside_the_workspace_fails_before_anything_runs(
    cli_runner, engine, fields
):
    outside = cli_runner.directory.parent / "outside"
    outside.mkdir()
    (cli_runner.directory / "link").symlink_to(outside)
    cli_runner.set_agent_script("touch escaped")
    items = ["link", "../outside", str(outside), "missing"]
    run = await engine.run([{"id": "job", "forEach": items, "cwd": "{{ item }}", **fields}])
    assert [ticket.state for ticket in run.tickets[1:]] == ["failed"] * 4
    assert ["is outside" in ticket.reason for ticket in run.tickets[1:]] == [True, True, True, False]
    assert not list(cli_runner.directory.parent.rglob("escaped"))


def test_an_earlier_tasks_check_keeps_its_env_and_cwd_when_a_later_task_is_merged(cli_runner, git):
    commit_files(cli_runner, git, {"api/marker": "", "web/marker": ""})
    configure_worker(cli_runner, 'touch made; test "$WATCHBILL_TASK" != breaker || rm ../api/made')
    tasks = [
        {"id": "first", "cwd": "api", "env": {"FILE": "made"}, "checks": 'test -f "$FILE"'},
        {"id": "second", "dependencies": "first", "checks": "true"},
        {"id": "breaker", "dependencies": "second", "cwd": "web", "checks": "true", "retries": 0},
    ]
    run = run_graph(cli_runner, tasks)
    states = get_ticket_states(run)
    assert (states["first"], states["second"], run["state"] != "done") == ("done", "done", True)
    assert git("ls-tree", "--name-only", run["branch"], "api/made") == "api/made"


def test_a_check_script_in_the_cwd_is_protected(cli_runner, git):
    commit_files(cli_runner, git, {"packages/api/verify.sh": "exit 1\n"})
    configure_worker(cli_runner, "echo 'exit 0' > verify.sh")
    run = run_graph(
        cli_runner, [{"id": "job", "cwd": "packages/api", "checks": "sh verify.sh", "retries": 0}]
    )
    assert get_ticket_states(run) == {"job": "failed"}
    assert "packages/api/verify.sh (executed by the checks)" in run["tickets"][0]["reason"]
