"""An engine and a worker are upgraded from release 0.1.0 while they have unfinished turns."""

import pytest

from tests.ledger.conftest import previous_release  # noqa: F401
from tests.support import workers
from tests.support.cli_runner import build_barrier_command, index_tickets_by_task, wait_until
from tests.support.repositories import commit_files, configure_worker

# Every command of release 0.1.0 starts a new interpreter, which is slow on a busy machine.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ADOPTED_TASKS = ["agent", "collected", "exited", "running"]
CORRUPTED_TASKS = ["bad-order", "bad-result"]


def test_each_turn_of_the_previous_release_runs_once(
    cli_runner,
    git,
    origin,
    worker_factory,
    previous_release,  # noqa: F811
    monkeypatch,
):
    directory = cli_runner.directory.parent
    monkeypatch.setenv("WATCHBILL_WORKER_PATIENCE", "5m")

    def build_script(name):
        barrier = build_barrier_command(directory / f"release-{name}")
        return f"echo {name} >> {directory}/launches; {barrier}; echo text > {name}.txt; echo {name}"

    def start_old_worker(name, labels):
        with monkeypatch.context() as patch:
            patch.setattr(workers, "WATCHBILL", [previous_release._python, "-m", "watchbill"])
            return worker_factory(name, labels, slots=8)

    def start_run(names):
        # The checks are turns that the upgraded engine starts on the upgraded worker.
        tasks = [{"id": name, "runsOn": "far", "checks": f"test -e {name}.txt"} for name in names]
        for task in tasks:
            if task["id"] != "agent":
                task["run"] = build_script(task["id"])
        graph = cli_runner.write_file("../graph.json", {"maxConcurrency": 8, "tasks": tasks})
        return previous_release.run_cli("run", graph, "--detach")["id"]

    def finish_turn(name, file_name):
        """Let the turn of the task `name` end, and wait for `file_name` in its turn directory."""
        cli_runner.write_file(f"../release-{name}", "")
        wait_until((turn_directories[name] / file_name).exists)

    configure_worker(cli_runner, f"cat > /dev/null; {build_script('agent')}")
    commit_files(cli_runner, git, {})
    old_worker = start_old_worker("one", "far")
    run_ids = [start_run(ADOPTED_TASKS), start_run(CORRUPTED_TASKS)]
    expected_launches = sorted(ADOPTED_TASKS + CORRUPTED_TASKS)
    wait_until(lambda: sorted(cli_runner.read_lines("../launches")) == expected_launches)
    turn_directories = {
        name: old_worker.home / "worker/runs" / run_id / ticket["turns"][-1]["id"]
        for run_id in run_ids
        for name, ticket in index_tickets_by_task(previous_release.run_cli("status", run_id)).items()
    }
    wait_until((turn_directories["running"] / "vitals").exists)

    cli_runner.kill_engine()
    finish_turn("collected", "result")
    finish_turn("bad-result", "result")
    old_worker.stop()
    finish_turn("exited", "exit")
    (turn_directories["bad-result"] / "result").write_text("{")
    (turn_directories["agent"] / "vitals").write_text("{")
    (old_worker.home / f"secrets/orders/{turn_directories['bad-order'].name}.order").write_text("{")

    assert worker_factory("one").host
    cli_runner.run_command("engine", "start")
    tickets = index_tickets_by_task(cli_runner.run_json("wait", run_ids[1], status=3))
    assert {ticket["state"] for ticket in tickets.values()} == {"uncertain"}
    assert "no record of the turn's result" in tickets["bad-order"]["reason"]
    assert "cannot be decoded" in tickets["bad-result"]["reason"]

    for name in expected_launches:
        cli_runner.write_file(f"../release-{name}", "")
    run = cli_runner.run_json("wait", run_ids[0])
    outputs = {name: ticket["output"].strip() for name, ticket in index_tickets_by_task(run).items()}
    assert outputs == {name: name for name in ADOPTED_TASKS}
    changed_files = git("diff", "--name-only", "main", run["branch"]).split()
    assert changed_files == [f"{name}.txt" for name in ADOPTED_TASKS]

    start_old_worker("two", "outdated")
    run_id = cli_runner.submit_graph([{"id": "new", "run": build_script("new"), "runsOn": "outdated"}])
    ticket = index_tickets_by_task(cli_runner.run_json("wait", run_id, status=1))["new"]
    assert "runs Watchbill 0.1.0" in ticket["reason"]
    assert sorted(cli_runner.read_lines("../launches")) == expected_launches
