"""The squash that joins a repair to its task's commit, in a run that no operator has revised."""

import pytest

from tests.support.cli_runner import build_barrier_command, wait_until
from tests.support.repositories import commit_files, configure_worker


def submit_repaired_run(cli_runner, git, script, *, is_command=False):
    """Submit a chain in which t4 breaks the check of t0, and return the run's id.

    The repair of t4 runs `script`, or a command after the chain does if `is_command`.
    """
    repair_script = ":" if is_command else script
    configure_worker(
        cli_runner,
        f'if grep -q "a check of the task t0 fails"; then touch t0; {repair_script}; '
        'else touch "$WATCHBILL_TASK"; test "$WATCHBILL_TASK" != t4 || rm t0; fi',
    )
    commit_files(cli_runner, git, {})
    tasks = [
        {"id": f"t{index}", "checks": 'test -e "$WATCHBILL_TASK"', "dependencies": [f"t{index - 1}"][:index]}
        for index in range(6)
    ]
    commands = [{"id": "deploy", "run": script, "dependencies": "t5"}] if is_command else []
    graph = cli_runner.write_file("../graph.json", [*tasks, *commands])
    return cli_runner.run_json("run", graph, "--detach")["id"]


def list_landed_tasks(git, run_id):
    trailer_format = "--format=%(trailers:key=Watchbill-Task,valueonly)"
    return git("log", "--reverse", trailer_format, f"main..watchbill/{run_id}").split()


def test_a_repaired_task_ends_as_one_commit(cli_runner, git):
    run_id = submit_repaired_run(cli_runner, git, "true")
    cli_runner.run_command("wait", run_id)
    assert list_landed_tasks(git, run_id) == ["t0", "t1", "t2", "t3", "t4", "t5"]
    assert git("show", "--name-status", "--format=", f"watchbill/{run_id}~").split() == ["A", "t4"]


def test_a_repair_rewrites_no_commit_that_a_command_has_used(cli_runner, git):
    run_id = submit_repaired_run(
        cli_runner, git, "git rev-parse HEAD > $WATCHBILL_CHECKOUT/../used", is_command=True
    )
    cli_runner.run_command("wait", run_id)
    assert cli_runner.read_lines("../used") == [git("rev-parse", f"watchbill/{run_id}")]


def test_prune_deletes_the_refs_of_the_squashed_commits(cli_runner, git):
    run_id = submit_repaired_run(cli_runner, git, "true")
    cli_runner.run_command("wait", run_id)
    assert git("for-each-ref", f"refs/watchbill/{run_id}/replaced")
    cli_runner.run_command("merge", run_id)
    cli_runner.run_command("prune", "--older-than", "0s")
    assert cli_runner.run_json("status") == []
    assert git("for-each-ref", "refs/watchbill") == ""


@pytest.mark.parametrize("restarts_engine", [False, True])
def test_a_task_that_is_dropped_before_a_queued_squash_leaves_the_branch(cli_runner, git, restarts_engine):
    started_file, release_file = cli_runner.directory.parent / "started", cli_runner.directory.parent / "go"
    run_id = submit_repaired_run(
        cli_runner, git, f"touch {started_file}; {build_barrier_command(release_file)}"
    )
    wait_until(started_file.exists)
    cli_runner.run_command("pause", run_id)
    release_file.touch()
    wait_until(lambda: "squash-" in cli_runner.run_command("status", run_id).stdout)
    if restarts_engine:
        cli_runner.kill_engine()
    cli_runner.run_command("drop", f"{run_id}/t5", "--dependants")
    cli_runner.run_command("resume", run_id)
    cli_runner.run_command("wait", run_id)
    assert "t5" not in git("ls-tree", "--name-only", f"watchbill/{run_id}").split()
    assert list_landed_tasks(git, run_id) == ["t0", "t1", "t2", "t3", "t4"]
