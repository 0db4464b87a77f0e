"""Failover between engines in separate processes and homes, on one real PostgreSQL server."""

import asyncio
import json
import re
import signal
import time
from contextlib import contextmanager

import pytest

from tests.support.cli_runner import (
    TIMEOUT_SECONDS,
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until,
)
from tests.support.postgres import PASSWORD, execute_sql
from watchbill import connect


def build_chain_graph(**first_task_overrides):
    return {
        "tasks": [
            {
                "id": "a",
                "run": f"echo a >>effects; {build_barrier_command()}; echo result; touch ended",
                **first_task_overrides,
            },
            {"id": "b", "run": "echo b >>effects", "dependencies": ["a"]},
        ]
    }


def test_a_killed_leaders_turn_is_uncertain_until_its_home_is_the_leader_again(nodes):
    first, second = (node.start_engine() for node in nodes)
    assert second.run_json("engine", "status")["leader"]["pid"] == first.engine.pid
    run_id = second.submit_graph(build_chain_graph(idempotent=True))
    wait_until(lambda: first.read_lines("effects"))

    first.kill_engine()
    wait_until(second.is_leader)
    ticket = index_tickets_by_task(
        wait_until(lambda: (view := first.run_json("status", run_id))["state"] == "blocked" and view)
    )["a"]
    assert ticket["state"] == "uncertain"
    assert "may still be running" in json.dumps(ticket)

    first.write_file("go", "")
    wait_until(lambda: (first.list_turn_directories(run_id)[0] / "exit").exists())
    first.start_engine()
    second.run_command("engine", "stop")
    wait_until(lambda: len(first.read_lines("effects")) > 1)  # No client request triggers this.
    assert get_ticket_states(second.run_json("wait", run_id)) == {"a": "done", "b": "done"}
    assert first.read_lines("effects") == ["a", "b"]


def test_a_suspended_leader_is_replaced_and_resumes_as_a_standby_without_killing_its_turn(nodes, database):
    first, second = (node.start_engine() for node in nodes)
    # Not awaited yet: on a busy machine the turn would time out before the engine is suspended.
    submit_process = first.start_command(
        "run", first.write_file("old.json", build_chain_graph(maxRuntime="5s")), "--detach", "--json"
    )
    wait_until(lambda: first.read_lines("effects"))

    first.suspend_engine()
    old_run_id = json.loads(submit_process.communicate()[0])["id"]
    new_run = first.run_json(
        "run", first.write_file("new.json", {"tasks": [{"id": "c", "run": "echo c >>effects"}]})
    )
    assert (new_run["state"], second.is_leader()) == ("done", True)

    journal = execute_sql(database, "SELECT * FROM journal ORDER BY seq")
    first.resume_engine()
    wait_until(lambda: "Standing by" in first.home.log_path.read_text())
    first.write_file("go", "")
    # The turn exceeded `maxRuntime`, but the former leader has not killed it.
    wait_until((first.directory / "ended").exists)
    assert execute_sql(database, "SELECT * FROM journal ORDER BY seq") == journal
    assert first.read_lines("effects") == ["a", "c"]

    # The new leader does not have the old run's environment, and does not substitute its own.
    first.run_command("resolve", f"{old_run_id}/a", "accept")
    assert "ENVIRONMENT_LOST" in json.dumps(
        index_tickets_by_task(first.run_json("wait", old_run_id, status=1))["b"]
    )
    first.run_command("retry", old_run_id, "--refresh-env")
    assert first.run_json("wait", old_run_id)["state"] == "done"
    assert first.read_lines("effects") == ["a", "c", "b"]
    first.run_command("engine", "stop")
    assert first.engine.wait() == 0


@pytest.mark.parametrize("engine_count", [1, 2])
def test_stop_resumes_a_suspended_leader_and_kills_its_turn(nodes, engine_count):
    first, *_ = [node.start_engine() for node in nodes[:engine_count]]
    run_id = first.submit_graph(build_chain_graph())
    wait_until(lambda: first.read_lines("effects"))
    first.suspend_engine()
    assert "was suspended" in first.run_command("stop", run_id).stderr
    assert (first.run_json("status", run_id)["state"], first.list_processes(run_id)) == ("stopped", [])


def test_a_database_crash_keeps_the_leader_and_repeats_nothing(nodes, postgres, database):
    first, second = (node.start_engine() for node in nodes)
    graph = build_chain_graph()
    graph["tasks"].append({"id": "env", "run": "env"})
    run_process = second.start_command("run", second.write_file("graph.json", graph), "--json")
    wait_until(lambda: first.read_lines("effects"))

    postgres.stop()
    first.write_file("go", "")
    wait_until(lambda: "Could not commit" in first.home.log_path.read_text())
    assert first.read_lines("effects") == ["a"]
    postgres.start()

    stdout, stderr = run_process.communicate()
    assert get_ticket_states(json.loads(stdout)) == {"a": "done", "b": "done", "env": "done"}
    assert first.read_lines("effects") == ["a", "b"]
    assert execute_sql(database, "SELECT term FROM leader") == [(1,)]
    files = [path for node in nodes for path in node.home.path.rglob("*") if path.is_file()]
    assert [path.name for path in files if PASSWORD.encode() in path.read_bytes()] == ["database.url"] * 2
    assert PASSWORD not in stdout + stderr


@contextmanager
def run_during_database_outage(node, postgres):
    """Yield a `run` command's process on `node`, with `postgres` stopped until the context exits."""
    run_process = node.start_command("run", node.write_file("graph.json", build_chain_graph()), "--json")
    wait_until(lambda: node.read_lines("effects"))
    postgres.stop()
    try:
        yield run_process
    finally:
        postgres.start()


def send_interrupt(run_process):
    run_process.send_signal(signal.SIGINT)
    next(line for line in run_process.stderr if "Stopping" in line)


def test_ctrl_c_during_a_database_outage_stops_the_run_after_recovery(nodes, postgres):
    first = nodes[0].start_engine()
    with run_during_database_outage(first, postgres) as run_process:
        send_interrupt(run_process)
    stdout, _ = run_process.communicate(timeout=TIMEOUT_SECONDS)
    assert (json.loads(stdout)["state"], first.read_lines("effects")) == ("stopped", ["a"])


def test_a_second_ctrl_c_during_a_database_outage_exits_with_a_warning(nodes, postgres):
    with run_during_database_outage(nodes[0].start_engine(), postgres) as run_process:
        send_interrupt(run_process)
        time.sleep(0.5)  # The start of the first attempt is not observable.
        run_process.send_signal(signal.SIGINT)
        run_process.wait(TIMEOUT_SECONDS)
    assert "may still be running" in run_process.stderr.read()


def test_a_run_reports_a_database_outage_once(nodes, postgres):
    first = nodes[0].start_engine()
    with run_during_database_outage(first, postgres) as run_process:
        message = next(line for line in run_process.stderr if "LEDGER_UNAVAILABLE" in line)
    first.write_file("go", "")
    assert message.startswith("Waiting for the database")
    assert "LEDGER_UNAVAILABLE" not in run_process.stderr.read()
    assert run_process.wait(TIMEOUT_SECONDS) == 0


async def test_a_wait_started_during_a_database_outage_completes(nodes, postgres):
    first = nodes[0].start_engine()
    async with connect(first.home.path) as client:
        run_id = await client.submit([{"id": "a", "run": "echo result"}], project=first.directory)
        postgres.stop()
        try:
            wait_task = asyncio.create_task(client.wait(run_id))
            await asyncio.sleep(0)  # Lets the task attempt its first read.
        finally:
            postgres.start()
        assert get_ticket_states(await wait_task) == {"a": "done"}


def test_a_command_with_changes_in_another_home_is_not_done_until_they_are_on_a_branch(nodes, git, tmp_path):
    first, second = (node.start_engine() for node in nodes)
    started_path, release_path = tmp_path / "began", tmp_path / "go"
    task = {"id": "a", "run": f"touch {started_path}; {build_barrier_command(release_path)}; touch made"}
    run_id = first.submit_graph({"isolation": "worktree", "tasks": [task]})
    wait_until(started_path.exists)
    first.kill_engine()
    wait_until(second.is_leader)
    second.run_command("wait", run_id, status=3)
    release_path.touch()
    wait_until(lambda: (first.list_turn_directories(run_id)[0] / "exit").exists())
    second.kill_engine()
    first.start_engine()
    wait_until(lambda: get_ticket_states(first.run_json("status", run_id))["a"] != "uncertain")

    (ticket,) = first.run_json("wait", run_id, status=3)["tickets"]
    branch, worktree = (
        re.search(r"branch (watchbill/\S+)", ticket["reason"])[1],
        first.home.get_worktree_path(run_id, "tree"),
    )
    for command in (("switch", "-c", branch), ("add", "."), ("commit", "-m", "Made")):
        git("-C", str(worktree), *command)
    first.run_command("resolve", ticket["id"], "resume")
    assert "made" in git("ls-tree", "--name-only", first.run_json("wait", run_id)["branch"])


def test_a_new_leader_uses_its_own_worktree_and_commits_no_changes_from_another_home(nodes, git, tmp_path):
    first, second = (node.start_engine() for node in nodes)
    started_path, release_path = tmp_path / "began", tmp_path / "go"
    task = {
        "id": "a",
        "run": "touch made",
        "checks": f"touch {started_path}; {build_barrier_command(release_path)}",
        "approval": True,
    }
    run_id = first.submit_graph({"isolation": "worktree", "tasks": [task]})
    first.run_command("wait", run_id, status=3)
    first.kill_engine()
    second.run_command("approve", run_id)
    assert "ENVIRONMENT_LOST" in second.run_command("wait", run_id, status=1).stdout
    second.run_command("retry", run_id, "--refresh-env")
    wait_until(started_path.exists)
    second.kill_engine()
    release_path.touch()
    first.start_engine()

    (ticket,) = first.run_json("wait", run_id, status=3)["tickets"]
    assert "are in the home" in ticket["reason"]
