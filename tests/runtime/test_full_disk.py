"""Turns that finish while the home's disk is full."""

import pytest

from tests.support.cli_runner import build_barrier_command, index_tickets_by_task, wait_until
from watchbill.execution.process.disk_space import HEADROOM_BYTES

PREALLOCATING_SIZE = "2g"
LINES = "".join(f"{number}\n" for number in range(1, 100_001))


def build_script(name, body):
    return f"echo x >> {name}.started; {build_barrier_command()}; {body}"


def wait_for_headroom(cli_runner, run):
    def list_outputs():
        return [turn for turn in cli_runner.list_turn_directories(run) if not (turn / "exit").exists()]

    wait_until(
        lambda: all((turn / "stderr").stat().st_blocks * 512 >= HEADROOM_BYTES for turn in list_outputs())
    )


@pytest.mark.parametrize("is_engine_killed", [False, True], ids=["engine up", "engine killed"])
@pytest.mark.parametrize("is_preallocated", [False, True], ids=["buffered", "preallocated"])
def test_every_kind_of_turn_preserves_its_result(cli_runner, disk, is_preallocated, is_engine_killed):
    if is_preallocated:
        disk.resize(PREALLOCATING_SIZE)
    cli_runner.set_agent_script(
        "set -e; " + build_script("agent", "echo log >&2; echo answer; touch agent.finished")
    )
    tasks = [
        {"id": "large", "run": build_script("large", "seq 100000; seq 50000 >&2; touch large.finished")},
        {"id": "failing", "run": build_script("failing", "echo cause >&2; touch failing.finished; exit 3")},
        {"id": "check", "run": "true", "checks": build_script("check", "seq 50000; touch check.finished")},
        {"id": "agent"},
    ]
    names = [task["id"] for task in tasks]
    run = cli_runner.submit_graph({"maxConcurrency": 4, "maxRetriesPerTask": 0, "tasks": tasks})
    wait_until(lambda: all(cli_runner.read_lines(f"{name}.started") for name in names))
    if is_preallocated:
        wait_for_headroom(cli_runner, run)
    assert cli_runner.run_json("inbox") == []
    if is_engine_killed:
        cli_runner.kill_engine()
    disk.fill()
    cli_runner.write_file("go", "")
    wait_until(lambda: all((cli_runner.directory / f"{name}.finished").exists() for name in names))
    assert [(item["kind"], item["state"]) for item in cli_runner.run_json("inbox")] == [("disk", "full")]
    assert "the disk is full" in cli_runner.run_command("inbox").stdout

    disk.free_space()
    tickets = index_tickets_by_task(cli_runner.run_json("wait", run, status=1))
    assert [tickets[name]["state"] for name in names] == ["done", "failed", "done", "done"]
    assert (tickets["large"]["output"], tickets["agent"]["output"]) == (LINES, "answer\n")
    assert "exit status 3: cause" in tickets["failing"]["reason"]
    assert [cli_runner.read_lines(f"{name}.started") for name in names] == [["x"]] * 4
    assert "disk" not in [item["kind"] for item in cli_runner.run_json("inbox")]
    assert (
        max((turn / "stdout").stat().st_blocks * 512 for turn in cli_runner.list_turn_directories(run))
        < HEADROOM_BYTES
    )


def test_output_beyond_the_headroom_is_uncertain_and_never_a_result(cli_runner, disk):
    disk.resize(PREALLOCATING_SIZE)
    body = f"head -c {2 * HEADROOM_BYTES} /dev/zero || true; touch finished"
    run = cli_runner.submit_graph([{"id": "a", "run": build_script("a", body), "retries": 3}])
    wait_until(lambda: cli_runner.read_lines("a.started"))
    wait_for_headroom(cli_runner, run)
    disk.fill()
    cli_runner.write_file("go", "")
    wait_until((cli_runner.directory / "finished").exists)
    disk.free_space()
    assert index_tickets_by_task(cli_runner.run_json("wait", run, status=3))["a"]["state"] == "uncertain"
    assert cli_runner.read_lines("a.started") == ["x"]


def test_the_inbox_reports_a_result_that_is_too_large_to_commit(cli_runner, disk):
    run = cli_runner.submit_graph(
        [{"id": "a", "run": build_script("a", "head -c 3000000 /dev/urandom | base64")}]
    )
    wait_until(lambda: cli_runner.read_lines("a.started"))
    disk.fill(free_bytes=5 * 2**20)
    cli_runner.write_file("go", "")
    wait_until(lambda: "Could not commit" in cli_runner.home.log_path.read_text())
    assert [item["kind"] for item in wait_until(lambda: cli_runner.run_json("inbox"))] == ["disk"]
    disk.free_space()
    assert cli_runner.run_json("wait", run)["state"] == "done"
    assert cli_runner.run_json("inbox") == []


def test_the_inbox_reports_a_full_disk_after_the_engine_has_exited(cli_runner, disk):
    cli_runner.run_command("run", cli_runner.write_file("graph.json", [{"id": "a", "run": "true"}]))
    cli_runner.run_command("engine", "stop")
    disk.fill()
    assert [item["kind"] for item in cli_runner.run_json("inbox")] == ["disk"]
