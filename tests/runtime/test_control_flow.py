"""Sub-graphs and loops with real commands and git."""

import asyncio

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.repositories import commit_files


async def test_each_iteration_reads_the_previous_outputs_and_until_reads_the_current_ones(cli_runner, engine):
    previous_output = '"$(cat "$WATCHBILL_OUTPUTS/previous.grow" 2>/dev/null || true)"'
    grow = {"id": "grow", "run": f'printf %s {previous_output} "$WATCHBILL_ITEM$WATCHBILL_ITERATION"'}
    until = 'grep -q 3 "$WATCHBILL_OUTPUTS/grow"'
    run = await engine.run([{"id": "each", "forEach": ["a", "b"], "tasks": [grow], "until": until}])
    assert (run.state, index_tickets_by_task(run)["each"].output) == ("done", ["a1a2a3", "b1b2b3"])
    assert (await engine.why(f"{run.id}/each[2]@1/grow")).state == "done"
    process = await asyncio.to_thread(cli_runner.run_command, "why", f"{run.id}/each[1]")
    assert f"exited with status 0 after iteration 3\nuntil {until}: 3 iterations\n" in process.stdout


async def test_an_until_command_sees_the_commits_of_each_iteration(cli_runner, git, engine):
    cli_runner.set_agent_script('echo "$WATCHBILL_ITERATION" >> log')
    commit_files(cli_runner, git, {})
    run = await engine.run([{"id": "edit", "checks": "test -s log", "until": "grep -q 2 log"}])
    assert get_ticket_states(run) == {"edit": "done", "edit@1/edit": "done", "edit@2/edit": "done"}
    assert git("show", f"{run.branch}:log").split() == ["1", "2"]


@pytest.mark.parametrize(("action", "line_count"), [("accept", 1), ("retry", 2)])
async def test_an_operator_keeps_or_repeats_a_merged_join_whose_branch_ran_after_a_retry(
    cli_runner, git, engine, tmp_path, action, line_count
):
    cli_runner.set_agent_script("echo announced >> log")
    commit_files(cli_runner, git, {})
    flag_path = tmp_path / "flag"
    probe = f"test -e {flag_path} && echo true || echo false"
    tasks = [
        {"id": "work", "run": f"test -e {flag_path}"},
        {"id": "probe", "run": probe, "dependencies": "work", "always": True, "output": {"type": "boolean"}},
        {"id": "rollback", "run": "true", "if": {"task": "probe", "equals": False}},
        {"id": "publish", "run": "true", "if": {"task": "probe", "equals": True}},
        {"id": "announce", "dependencies": ["rollback", "publish"], "join": "any", "checks": "test -s log"},
    ]
    run = await engine.run(tasks)
    flag_path.touch()
    await engine.retry(run.id)
    run = await engine.wait(run.id)
    assert index_tickets_by_task(run)["announce"].reason.startswith("STALE_RESULT")
    await engine.resolve(f"{run.id}/announce", action)
    assert (await engine.wait(run.id)).state == "done"
    assert git("show", f"{run.branch}:log").split() == ["announced"] * line_count
