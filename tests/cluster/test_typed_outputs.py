"""Typed outputs, `env` and `cwd` of turns on a worker."""

from tests.support.cli_runner import index_tickets_by_task
from tests.support.repositories import commit_files
from tests.support.workers import TOOL_COMMAND, write_agent_file


def test_remote_turns_give_typed_outputs_in_their_cwd_with_their_env(cli_runner, git, origin, worker_factory):
    worker_factory("one")
    commit_files(cli_runner, git, {"api/marker": ""})
    cli_runner.set_agent_script(
        f"""
        test -e marker || exit 1
        {TOOL_COMMAND} submit_output '{{"value": 1}}' && exit 1
        {TOOL_COMMAND} submit_output '{{"value": ["'$WHERE'", "'$LEVEL'"]}}'
        """,
        setup="test -e shared.txt",
        defaults={"maxRetriesPerTask": 0},
    )
    write_agent_file(cli_runner, "scout")
    settings = {"runsOn": "far", "cwd": "api", "env": {"LEVEL": "debug"}, "output": {"type": "array"}}
    command = 'test -e marker; printf \'[%s, "%s"]\' "$(cat "$WATCHBILL_OUTPUTS/agent")" "$LEVEL"'
    tasks = [
        {"id": "agent", "assignee": "scout", **settings},
        {"id": "command", "run": command, "dependencies": "agent", **settings},
    ]
    run = cli_runner.run_json("run", cli_runner.write_file("graph.json", tasks))
    assert index_tickets_by_task(run)["command"]["output"] == [["one", "debug"], "debug"]
