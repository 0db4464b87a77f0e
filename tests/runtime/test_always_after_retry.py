"""An `always` task runs again after the work that a retry repeats."""

import pytest

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)
from tests.support.repositories import commit_files
from watchbill import Engine
from watchbill.errors import RequestError


def build_task(name, *dependencies, command="true", **keys):
    return {"id": name, "run": f"echo {name} >> log; {command}", "dependencies": dependencies, **keys}


PROVISION = build_task("provision", command="test -e fixed")


@pytest.mark.parametrize("target", ["", "/provision"])
async def test_only_the_always_tasks_downstream_run_again_even_after_a_restart(cli_runner, target):
    graph = [
        build_task("other"),
        build_task("other-cleanup", "other", always=True),
        PROVISION,
        build_task("deploy", "provision"),
        build_task("cleanup", "deploy", always=True),
        build_task("notify", "cleanup"),
        build_task("final-cleanup", "cleanup", always=True),
    ]
    async with Engine() as engine:
        run = await engine.run(graph)
    cli_runner.write_file("log", "")
    cli_runner.write_file("fixed", "")
    async with Engine() as engine:
        run = await engine.wait(await engine.retry(run.id + target))
    assert (run.state, cli_runner.read_lines("log")) == (
        "done",
        ["provision", "deploy", "cleanup", "final-cleanup"],
    )


async def test_always_task_reruns_after_each_failed_retry_and_waits_for_its_dependency(cli_runner, engine):
    provision = {"id": "provision", "run": "sleep 0.2; echo provision >> log; false"}
    run = await engine.run([provision, build_task("cleanup", "provision", command="false", always=True)])
    await engine.wait(await engine.retry(run.id))
    await engine.wait(await engine.retry(f"{run.id}/cleanup"))
    assert cli_runner.read_lines("log") == ["provision", "cleanup", "provision", "cleanup", "cleanup"]


async def test_always_task_condition_is_reevaluated_after_a_retried_item(cli_runner, engine):
    provision = build_task("provision", command="test $WATCHBILL_ITEM = a -o -e fixed", forEach=["a", "b"])
    run = await engine.run([provision, build_task("cleanup", "provision", always=True, when="test -e fixed")])
    assert get_ticket_states(run)["cleanup"] == "skipped"
    cli_runner.write_file("fixed", "")
    run = await engine.wait(await engine.retry(run.id))
    assert (run.state, cli_runner.read_lines("log")) == ("done", [*["provision"] * 3, "cleanup"])


async def test_always_task_expands_its_items_again(cli_runner, engine):
    provision = {"id": "provision", "run": "test -e fixed || { echo old; exit 1; }; echo new; echo newer"}
    command = 'echo "$WATCHBILL_ITEM" | tee -a log; test -e fixed'
    cleanup = {"id": "cleanup", "run": command, "forEach": {"task": "provision"}, "always": True}
    run = await engine.run({"maxConcurrency": 1, "tasks": [provision, cleanup]})
    cli_runner.write_file("fixed", "")
    run = await engine.wait(await engine.retry(run.id))
    assert (run.state, cli_runner.read_lines("log")) == ("done", ["old", "new", "newer"])
    assert index_tickets_by_task(run)["cleanup"].output == ["new\n", "newer\n"]
    assert (await engine.why(f"{run.id}/cleanup[1]")).state == "done"


async def test_retry_is_rejected_while_the_always_task_is_running(cli_runner, engine):
    run_id = await engine.submit(
        [PROVISION, build_task("cleanup", "provision", command=build_barrier_command(), always=True)]
    )
    await wait_until_async(lambda: "cleanup" in cli_runner.read_lines("log"))
    with pytest.raises(RequestError, match=r"WRONG_STATE.*cleanup is running"):
        await engine.retry(run_id)
    cli_runner.write_file("go", "")
    assert get_ticket_states(await engine.wait(run_id)) == {"provision": "failed", "cleanup": "done"}


async def test_always_task_is_merged_again_in_a_worktree(cli_runner, git, engine):
    fixed = cli_runner.directory.parent / "fixed"
    cli_runner.set_agent_script("echo agent >> agent-log")
    commit_files(cli_runner, git, {})
    graph = [
        build_task("provision", command=f"test -e {fixed}"),
        build_task("cleanup", "provision", always=True),
        {"id": "agent", "dependencies": "provision", "always": True},
    ]
    run = await engine.run(graph)
    fixed.touch()
    run = await engine.wait(await engine.retry(run.id))
    assert run.state == "done"
    assert git("show", f"{run.branch}:log").split() == ["cleanup", "provision", "cleanup"]
    assert git("show", f"{run.branch}:agent-log").split() == ["agent", "agent"]
