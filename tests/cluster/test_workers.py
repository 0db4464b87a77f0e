"""Turns on workers: their routing, their inputs and their results."""

import asyncio

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until,
)
from tests.support.workers import TOOL_COMMAND, write_agent_file
from watchbill.cluster.connection import connect_to_temporal


def run_graph(cli_runner, graph, status=0, env=None):
    return cli_runner.run_json("run", cli_runner.write_file("graph.json", graph), status=status, env=env)


async def fetch_histories(address):
    """Return the serialized history of every workflow on the Temporal server at `address`, by workflow id."""
    client, histories = await connect_to_temporal(address), {}
    async for execution in client.list_workflows():
        history = await client.get_workflow_handle(execution.id).fetch_history()
        histories[execution.id] = b"".join(event.SerializeToString() for event in history.events)
    return histories


def test_labels_select_the_worker_and_large_outputs_transfer_in_both_directions(cli_runner, worker_factory):
    left, right = worker_factory("left", "a,both"), worker_factory("right", "b,both")
    tasks = [
        {"id": "big", "run": "head -c 2200000 /dev/urandom", "runsOn": "a"},
        {"id": "here", "run": 'cksum < "$WATCHBILL_OUTPUTS/big"', "dependencies": "big"},
        {"id": "there", "run": 'cksum < "$WATCHBILL_OUTPUTS/big"', "dependencies": "big", "runsOn": "b"},
        {"id": "skipped", "run": "false", "when": 'test "$WHERE" != left', "runsOn": "a"},
        {"id": "flood", "run": "yes", "runsOn": "b"},
        {"id": "bad", "run": "echo $WHERE broke >&2; exit 3", "runsOn": "b"},
    ]
    tickets = index_tickets_by_task(run_graph(cli_runner, tasks, status=1))

    assert tickets["here"]["output"] == tickets["there"]["output"]
    assert tickets["there"]["output"].split()[1] == "2200000"
    assert [tickets[name]["turns"][0]["host"] for name in ("big", "here", "there")] == [
        left.host,
        None,
        right.host,
    ]
    assert tickets["skipped"]["state"] == "skipped"
    assert "OUTPUT_LIMIT" in tickets["flood"]["reason"]
    assert "exit status 3: right broke" in tickets["bad"]["reason"]


def test_a_worker_with_whitespace_in_its_home_uses_a_whitespace_free_directory(cli_runner, worker_factory):
    worker = worker_factory("Application Support")
    (ticket,) = run_graph(cli_runner, [{"id": "a", "run": "pwd -P", "runsOn": "far"}])["tickets"]
    assert ticket["output"].startswith(f"{(worker.home / 'build').readlink()}/worker/")


def test_labels_share_slots_and_a_queued_ticket_reports_its_label(cli_runner, worker_factory):
    exclusive_command = "mkdir busy && sleep 0.2 && rmdir busy"
    run_id = cli_runner.submit_graph(
        {
            "maxConcurrency": 4,
            "tasks": [{"id": n, "run": exclusive_command, "runsOn": n[0]} for n in ("a1", "a2", "b1", "b2")],
        }
    )
    assert (
        "watchbill worker --labels b"
        in index_tickets_by_task(cli_runner.run_json("status", run_id))["b1"]["reason"]
    )

    worker_factory("one", "a,b", slots=1)
    assert cli_runner.run_json("wait", run_id)["state"] == "done"


def test_changes_are_transferred_by_git_and_checked_on_the_same_worker(
    cli_runner, git, origin, worker_factory, tmp_path
):
    worker_factory("left", slots=1), worker_factory("right", slots=1)
    # Both tasks start from the same commit, so the second to merge has a conflict to resolve.
    cli_runner.set_agent_script(f"""
        test -e ready.tmp || exit 9
        echo $WHERE > {tmp_path}/$WATCHBILL_TASK.where; touch ignored.tmp
        if grep -q '<<<<<<<' shared.txt; then echo both > shared.txt; exit; fi
        touch {tmp_path}/$WATCHBILL_TASK; {build_barrier_command(tmp_path / "x")}
        {build_barrier_command(tmp_path / "y")}
        echo $WATCHBILL_TASK | tee shared.txt > $WATCHBILL_TASK.txt
    """)
    cli_runner.write_file(".gitignore", "*.tmp\n")
    git("add", ".gitignore")
    git("commit", "--quiet", "-m", "Ignore")
    check = f"grep -x $WHERE {tmp_path}/$WATCHBILL_TASK.where; test $(echo *.tmp) = ready.tmp; touch litter"
    tasks = [{"id": name, "runsOn": "far", "checks": check, "retries": 0} for name in "xy"]
    tasks += [{"id": "sum", "run": "cat x.txt y.txt > sum.txt", "runsOn": "far", "dependencies": ["x", "y"]}]
    run = run_graph(cli_runner, {"setup": 'test -n "$WHERE" && touch ready.tmp', "tasks": tasks})

    assert git("show", f"{run['branch']}:shared.txt") == "both"
    assert git("show", f"{run['branch']}:sum.txt") == "x\ny"
    assert "litter" not in git("ls-tree", "--name-only", run["branch"])
    worker_ids_by_task = [
        {turn["host"] for turn in index_tickets_by_task(run)[name]["turns"]} for name in "xy"
    ]
    assert [len(worker_ids) for worker_ids in worker_ids_by_task] == [1, 1]
    assert worker_ids_by_task[0] != worker_ids_by_task[1]
    assert origin("for-each-ref") == ""
    assert not list(tmp_path.glob("*/worker/worktrees/*/*/shared.txt"))


def test_tasks_on_workers_share_the_merge_queue_and_its_bisection(cli_runner, git, origin, worker_factory):
    worker_factory("one", slots=4)
    cli_runner.set_agent_script('touch "$WATCHBILL_TASK"')
    check = 'test -n "$WHERE"; ! test -e b -a -e d'
    tasks = [{"id": name, "runsOn": "far", "checks": check, "retries": 0} for name in "abcd"]
    run = run_graph(cli_runner, {"maxConcurrency": 4, "tasks": tasks}, status=1)

    landed_files = set(git("diff", "--name-only", "main", run["branch"]).split())
    assert landed_files in ({*"abc"}, {*"acd"})
    assert git("rev-list", "--count", f"main..{run['branch']}") == "3"


def test_check_artifacts_are_not_merged_and_a_check_that_modifies_files_fails(
    cli_runner, git, origin, worker_factory
):
    worker_factory("one")
    cli_runner.set_agent_script("true")
    checks = ["touch built", "test -e built && echo mended > shared.txt"]
    run = run_graph(
        cli_runner, [{"id": "work", "runsOn": "far", "checks": checks, "retries": 1, "changes": "optional"}]
    )
    assert len(index_tickets_by_task(run)["work"]["turns"]) == 2
    assert git("ls-tree", "--name-only", run["branch"]) == "shared.txt"
    assert git("show", f"{run['branch']}:shared.txt") == "mended"

    tasks = [{"id": "work", "run": "true", "runsOn": "far"}]
    (ticket,) = run_graph(cli_runner, {"setup": "touch litter", "tasks": tasks}, status=1)["tickets"]
    assert "setup left files" in ticket["reason"]


def test_changes_that_cannot_be_pushed_are_never_done_and_survive_for_a_resume(
    cli_runner, git, origin, worker_factory, tmp_path
):
    worker_factory("one")
    hook = tmp_path / "origin.git/hooks/update"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ncase $1 in refs/heads/*) exit 1; esac\n")
    hook.chmod(0o755)
    cli_runner.set_agent_script("echo turn >> work.txt")
    blocked_run = run_graph(cli_runner, [{"id": "work", "runsOn": "far"}], status=3)
    ticket = index_tickets_by_task(blocked_run)["work"]
    assert ticket["state"] == "uncertain"
    assert "could not be pushed" in ticket["reason"]

    assert "CHANGES_ON_WORKER" in cli_runner.run_command("resolve", ticket["id"], "accept", status=2).stderr

    hook.unlink()
    cli_runner.run_command("resolve", ticket["id"], "resume")
    assert git("show", f"{cli_runner.run_json('wait', blocked_run['id'])['branch']}:work.txt") == "turn\nturn"


def test_an_agent_calls_its_tools_and_temporal_holds_no_secret(cli_runner, worker_factory, temporal):
    worker_factory("bare", "bare"), worker_factory("one", OWN_KEY="worker-secret", BACKEND_KEY="workers-own")
    script = f"""{TOOL_COMMAND} report '{{"kind": "progress", "text": "hello"}}' >&2 || exit
        echo "$WATCHBILL_TOKEN $OWN_KEY $BACKEND_KEY ${{SHELL_KEY-unset}} ${{TEMPORAL_ADDRESS-unset}}"
    """
    cli_runner.set_agent_script(script, backend={"env": {"BACKEND_KEY": "backend-secret"}})
    write_agent_file(cli_runner, "scout", runsOn="far")
    tasks = [{"title": "a private brief"}, {"id": "lacking", "runsOn": "bare"}]
    run = run_graph(
        cli_runner, {"assignee": "scout", "tasks": tasks}, status=1, env={"SHELL_KEY": "shell-secret"}
    )
    ticket, failed_ticket = run["tickets"]
    assert "set BACKEND_KEY in the worker's own environment" in failed_ticket["reason"]
    token, *variable_values = ticket["output"].split()
    assert variable_values == ["worker-secret", "workers-own", "unset", "unset"]

    turn_id = ticket["turns"][0]["id"]
    stored_histories = wait_until(
        lambda: turn_id in (histories := asyncio.run(fetch_histories(temporal))) and histories
    )
    for secret in (
        token,
        "worker-secret",
        "workers-own",
        "backend-secret",
        "shell-secret",
        "a private brief",
    ):
        assert not any(secret.encode() in history for history in stored_histories.values())


def test_the_watchdog_receives_progress_and_a_stalled_session_resumes_on_its_worker(
    cli_runner, worker_factory
):
    worker_factory("left"), worker_factory("right")
    cli_runner.set_agent_script("""
        case $WATCHBILL_TASK in
          busy) for n in 1 2 3 4 5 6 7 8 9 10; do echo $n; sleep 0.5; done ;;
          *) grep -q IDLE_TIMEOUT || sleep 600 ;;
        esac
    """)
    write_agent_file(cli_runner, "scout", runsOn="far")
    tickets = index_tickets_by_task(
        run_graph(
            cli_runner, {"assignee": "scout", "idleTimeout": "3s", "tasks": [{"id": "busy"}, {"id": "stuck"}]}
        )
    )

    assert [turn["outcome"] for turn in tickets["busy"]["turns"]] == ["completed"]
    first, second = tickets["stuck"]["turns"]
    assert (first["outcome"], second["outcome"]) == ("interrupted", "completed")
    assert (first["host"], first["session"]) == (second["host"], second["session"])


def test_logs_stream_during_a_turn_and_a_stop_leaves_no_process(cli_runner, worker_factory):
    worker = worker_factory("one")
    tasks = [
        {"id": "server", "run": "sleep 600 >/dev/null &", "runsOn": "far"},
        {
            "id": "long",
            "run": "echo out; echo err >&2; sleep 600 & wait",
            "runsOn": "far",
            "dependencies": "server",
        },
        {"id": "unplaced", "run": "true", "runsOn": "nowhere"},
    ]
    run_id = cli_runner.submit_graph(tasks)
    wait_until(lambda: {"out", "err"} <= set(cli_runner.run_command("logs", run_id).stdout.split()))
    assert worker.list_processes(run_id)

    cli_runner.run_command("stop", run_id)
    assert get_ticket_states(cli_runner.run_json("wait", run_id, status=1)) == {
        "server": "done",
        "long": "uncertain",
        "unplaced": "ready",
    }
    assert not worker.list_processes(run_id)
