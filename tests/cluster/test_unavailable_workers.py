"""Tests that a ticket is never done while its changes exist only on a worker."""

import shutil

from tests.support.cli_runner import build_barrier_command, wait_until


def start_command_and_kill_worker(cli_runner, worker, tmp_path):
    """Start a command that changes a file and waits for `go`, kill `worker`, and return the run's id."""
    effects = tmp_path / "effects"
    command = (
        f"echo work > work.txt; echo ran >> {effects}; {build_barrier_command(tmp_path / 'go')}; echo result"
    )
    run_id = cli_runner.submit_graph([{"id": "work", "run": command, "runsOn": "far"}])
    wait_until(effects.exists)
    worker.kill()
    return run_id


def test_a_lost_command_cannot_be_accepted_but_resuming_it_collects_its_late_result(
    cli_runner, git, origin, worker_factory, monkeypatch, tmp_path
):
    monkeypatch.setenv("WATCHBILL_WORKER_PATIENCE", "2s")
    worker = worker_factory("one")
    run_id = start_command_and_kill_worker(cli_runner, worker, tmp_path)
    run = cli_runner.run_json("wait", run_id, status=3)
    (ticket,) = run["tickets"]

    stderr = cli_runner.run_command("resolve", ticket["id"], "accept", status=2).stderr
    assert "CHANGES_ON_WORKER" in stderr
    assert "`resume` it" in stderr

    (tmp_path / "go").touch()
    wait_until(lambda: not worker.list_processes(run_id))
    worker.start()
    assert worker.host
    cli_runner.run_command("resolve", ticket["id"], "resume")

    (ticket,) = cli_runner.run_json("wait", run_id)["tickets"]
    assert (ticket["output"], (tmp_path / "effects").read_text()) == ("result\n", "ran\n")
    assert git("show", f"{run['branch']}:work.txt") == "work"
    assert origin("for-each-ref") == ""


def test_a_command_that_its_worker_has_no_record_of_cannot_be_accepted(
    cli_runner, origin, worker_factory, tmp_path
):
    worker = worker_factory("one")
    run_id = start_command_and_kill_worker(cli_runner, worker, tmp_path)
    (tmp_path / "go").touch()
    wait_until(lambda: not worker.list_processes(run_id))
    shutil.rmtree(worker.home / "secrets/orders")
    worker.start()

    (ticket,) = cli_runner.run_json("wait", run_id, status=3)["tickets"]
    assert "the worker has no record" in ticket["reason"]
    assert "CHANGES_ON_WORKER" in cli_runner.run_command("resolve", ticket["id"], "accept", status=2).stderr
