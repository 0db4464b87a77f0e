"""Tests that a turn on a worker starts at most once, whichever component fails."""

import asyncio
import shutil

from tests.support.cli_runner import build_barrier_command, index_tickets_by_task, wait_until
from tests.support.temporal import run_temporal_server
from watchbill.cluster.connection import connect_to_temporal
from watchbill.cluster.messages import ENGINE_TASK_QUEUE, Route, TurnRef, WorkerTimeouts
from watchbill.cluster.workflows import TurnWorkflow


def build_effect_task(cli_runner, **overrides):
    """Return a task that appends its worker's name to `effects`, and then waits for the file `go`."""
    command = (
        f"echo $WHERE >> {cli_runner.directory}/effects; "
        f"{build_barrier_command(cli_runner.directory / 'go')}; echo result"
    )
    return {"id": "effect", "run": command, "runsOn": "far", **overrides}


def test_a_restarted_worker_and_an_engine_without_its_directories_adopt_the_turn(cli_runner, worker_factory):
    worker = worker_factory("one")
    run_id = cli_runner.submit_graph(
        [
            build_effect_task(cli_runner),
            {
                "id": "next",
                "run": 'cat "$WATCHBILL_OUTPUTS/effect"',
                "runsOn": "far",
                "dependencies": "effect",
            },
        ]
    )
    wait_until(lambda: cli_runner.read_lines("effects"))
    worker.kill()
    cli_runner.kill_engine()
    for directory in (cli_runner.home.runs_directory, cli_runner.home.secrets_directory):
        shutil.rmtree(directory)
    worker.start()
    assert worker.host
    worker.stop()
    worker.start()
    cli_runner.write_file("go", "")

    tickets = index_tickets_by_task(cli_runner.run_json("wait", run_id))
    assert (tickets["next"]["output"], len(tickets["effect"]["turns"])) == ("result\n", 1)
    assert cli_runner.read_lines("effects") == ["one"]


def test_a_lost_worker_leaves_its_ticket_uncertain_and_kills_the_turn_on_restart(
    cli_runner, worker_factory, monkeypatch
):
    monkeypatch.setenv("WATCHBILL_WORKER_PATIENCE", "2s")
    lost_worker = worker_factory("lost")
    run_id = cli_runner.submit_graph([build_effect_task(cli_runner)])
    wait_until(lambda: cli_runner.read_lines("effects"))
    worker_factory("spare")
    lost_worker.kill()

    ticket = index_tickets_by_task(cli_runner.run_json("wait", run_id, status=3))["effect"]
    assert ticket["state"] == "uncertain"
    assert f"the worker {ticket['turns'][0]['host']} is lost" in ticket["reason"]
    assert cli_runner.read_lines("effects") == ["lost"]

    cli_runner.run_command("resolve", ticket["id"], "retry")
    wait_until(lambda: cli_runner.read_lines("effects") == ["lost", "spare"])
    assert lost_worker.list_processes(run_id)
    lost_worker.start()
    wait_until(lambda: not lost_worker.list_processes(run_id))


def test_a_turn_missing_from_temporal_is_not_started_again(cli_runner, worker_factory, monkeypatch):
    worker = worker_factory("one")
    run_id = cli_runner.submit_graph([build_effect_task(cli_runner)])
    wait_until(lambda: cli_runner.read_lines("effects"))
    worker.kill()
    cli_runner.kill_engine()
    with run_temporal_server() as (empty_server_address, _):
        monkeypatch.setenv("TEMPORAL_ADDRESS", empty_server_address)
        worker_factory("one")
        assert (
            index_tickets_by_task(cli_runner.run_json("wait", run_id, status=3))["effect"]["state"]
            == "uncertain"
        )
        cli_runner.kill_engine()
    assert cli_runner.read_lines("effects") == ["one"]
    assert not worker.list_processes(run_id)


def test_cancelling_the_workflow_that_has_the_turns_id_kills_the_turn(cli_runner, worker_factory, temporal):
    worker = worker_factory("one")
    run_id = cli_runner.submit_graph([build_effect_task(cli_runner)])
    wait_until(lambda: cli_runner.read_lines("effects"))
    turn_id = index_tickets_by_task(cli_runner.run_json("status", run_id))["effect"]["turns"][0]["id"]

    async def cancel_workflow():
        await (await connect_to_temporal(temporal)).get_workflow_handle(turn_id).cancel()

    asyncio.run(cancel_workflow())
    assert (
        index_tickets_by_task(cli_runner.run_json("wait", run_id, status=3))["effect"]["state"] == "uncertain"
    )
    assert not worker.list_processes(run_id)


def test_a_retry_on_a_restarted_worker_waits_for_the_lost_turn_and_discards_its_files(
    cli_runner, git, origin, worker_factory, monkeypatch, tmp_path
):
    monkeypatch.setenv("WATCHBILL_WORKER_PATIENCE", "2s")
    worker, effects = worker_factory("one"), tmp_path / "effects"
    command = f"""echo line >> work.txt
        if test -e {effects}; then echo again >> {effects}; exit; fi
        trap 'trap "" TERM; sleep 1; echo ended >> {effects}; exit' TERM; exec >/dev/null 2>&1
        echo began >> {effects}; while :; do sleep 600 & wait; done
    """
    run_id = cli_runner.submit_graph([{"id": "work", "run": command, "runsOn": "far"}])
    wait_until(effects.exists)
    worker.kill()
    (ticket,) = cli_runner.run_json("wait", run_id, status=3)["tickets"]
    cli_runner.run_command("resolve", ticket["id"], "retry")
    worker.start()

    assert git("show", f"{cli_runner.run_json('wait', run_id)['branch']}:work.txt") == "line"
    assert effects.read_text().split() == ["began", "ended", "again"]


def test_a_check_that_modified_files_fails_even_if_its_worker_dies_during_the_push(
    cli_runner, git, origin, worker_factory, tmp_path
):
    worker, push_marker, release_path = worker_factory("one"), tmp_path / "pushing", tmp_path / "go"
    hook = tmp_path / "origin.git/hooks/update"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(
        f"#!/bin/sh\ncase $1 in refs/heads/*) if mkdir {push_marker}; "
        f"then {build_barrier_command(release_path)}; exit 1; fi; esac\n"
    )
    hook.chmod(0o755)
    cli_runner.set_agent_script("true")
    run_id = cli_runner.submit_graph(
        [
            {
                "id": "work",
                "runsOn": "far",
                "checks": "echo mended > shared.txt",
                "retries": 1,
                "changes": "optional",
            }
        ]
    )
    wait_until(push_marker.exists)
    worker.kill()
    release_path.touch()
    worker.start()

    assert git("show", f"{cli_runner.run_json('wait', run_id)['branch']}:shared.txt") == "mended"


def test_a_turn_that_a_restored_temporal_offers_again_does_not_start_on_another_worker(
    cli_runner, worker_factory, monkeypatch
):
    worker = worker_factory("one")
    run_id = cli_runner.submit_graph([build_effect_task(cli_runner)])
    wait_until(lambda: cli_runner.read_lines("effects"))
    turn_id = index_tickets_by_task(cli_runner.run_json("status", run_id))["effect"]["turns"][0]["id"]
    worker.kill()
    cli_runner.kill_engine()
    cli_runner.write_file("go", "")
    wait_until(lambda: not worker.list_processes(run_id))

    async def restart_workflow(address):
        route = Route(TurnRef(run_id, turn_id), "far", None, WorkerTimeouts(18))
        client = await connect_to_temporal(address)
        await client.start_workflow(TurnWorkflow.run, route, id=turn_id, task_queue=ENGINE_TASK_QUEUE)

    with run_temporal_server() as (restored_address, _):
        monkeypatch.setenv("TEMPORAL_ADDRESS", restored_address)
        asyncio.run(restart_workflow(restored_address))
        worker_factory("one", "near"), worker_factory("two")
        ticket = index_tickets_by_task(cli_runner.run_json("wait", run_id))["effect"]
        cli_runner.kill_engine()
    assert (cli_runner.read_lines("effects"), ticket["output"]) == (["one"], "result\n")
