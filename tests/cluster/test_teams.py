"""Cooperation between agents on workers and agents on the engine's machine."""

import json

from tests.support.cli_runner import index_tickets_by_task
from tests.support.model_server import Call, ModelServer, TextReply
from tests.support.sandbox import require_sandbox_support
from tests.support.workers import TOOL_COMMAND, write_agent_file


def test_a_remote_parent_receives_its_childs_changes_and_a_local_reviewer_receives_both(
    cli_runner, git, origin, worker_factory
):
    worker_factory("one")
    cli_runner.set_agent_script(
        f"""
        case $WATCHBILL_AGENT in
          review) test -z "$WHERE" && cat first child last &&
            {TOOL_COMMAND} verdict '{{"action": "accept", "reason": "ok"}}' ;;
          hand) echo $WHERE > child ;;
          *) if test -e first; then cp child last; else
               touch first; {TOOL_COMMAND} agent_hand '{{"prompt": "Help."}}'; fi ;;
        esac
    """,
        defaults={"maxRetriesPerTask": 0},
    )
    write_agent_file(cli_runner, "hand", tools=["write"], runsOn="far")
    write_agent_file(cli_runner, "boss", tools=["write"], runsOn="far", allowedChildren=["hand"])
    run = cli_runner.run_json(
        "run", cli_runner.write_file("graph.json", [{"id": "job", "assignee": "boss", "reviewer": "review"}])
    )
    assert git("show", f"{run['branch']}:last") == "one"


def test_a_sandboxed_backend_uses_the_workers_key_and_resumes_with_its_history(
    cli_runner, git, origin, worker_factory
):
    require_sandbox_support()
    worker_factory("one", HARBOUR="workers-own")
    write_agent_file(cli_runner, "smith", tools=["write"], runsOn="far")
    with ModelServer() as server:
        steps = Call("report", kind="progress", text="Begun"), TextReply("All done.")
        model = server.add_script(
            "[task]", *steps, Call("write_file", path="made", content="x"), TextReply("Now it is.")
        )
        backend = {"type": "model", "url": f"{server.url}/v1", "model": "gpt-4o", "keyVariable": "HARBOUR"}
        cli_runner.write_file("watchbill.yaml", {"backend": "mine", "backends": {"mine": backend}})
        tasks = [
            {"id": "job", "title": "[task]", "assignee": "smith", "checks": "test -e made", "retries": 1}
        ]
        run = cli_runner.run_json("run", cli_runner.write_file("graph.json", tasks))

    assert (index_tickets_by_task(run)["job"]["output"], git("show", f"{run['branch']}:made")) == (
        "Now it is.",
        "x",
    )
    assert run["cost"] > 0
    assert model.requests[-1].headers["authorization"] == "Bearer workers-own"
    assert "All done." in json.dumps(model.requests[-1].body)
    assert '> report {"kind"' in cli_runner.run_command("logs", run["id"]).stdout
