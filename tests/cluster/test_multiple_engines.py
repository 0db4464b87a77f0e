"""Two engines and two workers, each with its own home, on one PostgreSQL and one Temporal."""

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until,
)

STAGES = ("killed-leader", "frozen-leader", "killed-worker", "database-restart")


def test_no_effect_is_repeated_and_no_result_is_lost_whichever_component_fails(
    nodes, postgres, worker_factory, git, origin, tmp_path
):
    workers_by_name = {name: worker_factory(name, slots=1) for name in ("left", "right")}
    first, second = (node.start_engine() for node in nodes)
    effects = tmp_path / "effects"

    def build_task(stage, side, dependencies):
        name = f"{stage}-{side}"
        command = (
            f"echo {name} $WHERE >>{effects}; {build_barrier_command(tmp_path / stage)}; "
            f"echo {name} | tee {name}"
        )
        return {"id": name, "run": command, "runsOn": "far", "dependencies": dependencies}

    def wait_for_stage(stage):
        wait_until(lambda: effects.exists() and effects.read_text().count(stage) == 2)

    def release_stage(stage):
        (tmp_path / stage).touch()

    tasks = []
    for stage in STAGES:
        tasks += [build_task(stage, side, [task_spec["id"] for task_spec in tasks[-2:]]) for side in "ab"]
    run_id = first.submit_graph(tasks)

    wait_for_stage("killed-leader")
    first.kill_engine()
    release_stage("killed-leader")

    wait_for_stage("frozen-leader")
    first.start_engine()
    second.suspend_engine()
    release_stage("frozen-leader")

    wait_for_stage("killed-worker")
    second.resume_engine()
    workers_by_name["left"].kill()
    release_stage("killed-worker")
    workers_by_name["left"].start()

    wait_for_stage("database-restart")
    postgres.stop()
    try:
        release_stage("database-restart")
        wait_until(lambda: not any(worker.list_processes(run_id) for worker in workers_by_name.values()))
    finally:
        postgres.start()

    finished_run, names = second.run_json("wait", run_id), sorted(task_spec["id"] for task_spec in tasks)
    assert sorted(effects.read_text().split()[::2]) == names
    assert {name: ticket["output"] for name, ticket in index_tickets_by_task(finished_run).items()} == {
        n: f"{n}\n" for n in names
    }
    assert git("ls-tree", "--name-only", finished_run["branch"]).split() == [*names, "shared.txt"]


def test_a_reelected_leader_pushes_commits_merged_by_the_other_leader(
    nodes, worker_factory, git, origin, tmp_path
):
    worker_factory("early")
    first, second = (node.start_engine() for node in nodes)
    started_path, release_path = tmp_path / "began", tmp_path / "go"
    run_id = first.submit_graph(
        [
            {
                "id": "make",
                "run": f"touch {started_path}; {build_barrier_command(release_path)}; touch made",
                "runsOn": "far",
            },
            {"id": "use", "run": "true", "when": "test -e made", "runsOn": "late", "dependencies": "make"},
        ]
    )
    wait_until(started_path.exists)
    first.kill_engine()
    release_path.touch()
    wait_until(lambda: get_ticket_states(second.run_json("status", run_id))["make"] == "done")
    second.kill_engine()
    first.start_engine()
    worker_factory("late", "late")

    assert get_ticket_states(first.run_json("wait", run_id)) == {"make": "done", "use": "done"}
