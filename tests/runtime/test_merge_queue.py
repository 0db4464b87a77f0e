"""The merge queue and audits on a real repository."""

from tests.runtime.test_delegation import wait_until_settled
from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)


def list_landed_tasks(git, run):
    """Return the task of each commit on the branch of `run`, oldest first. The history must be linear."""
    assert git("rev-list", "--merges", run.branch) == ""
    trailer_format = "--format=%(trailers:key=Watchbill-Task,valueonly)"
    return git("log", "--reverse", trailer_format, f"main..{run.branch}").split()


def list_tip_files(git, run):
    """Return the set of files at each commit that has been the tip of the branch of `run`."""
    tips = git("reflog", "show", "--format=%H", run.branch).split()
    return [set(git("ls-tree", "--name-only", tip).split()) for tip in tips]


async def wait_until_queued(engine, *turns):
    async def are_queued():
        return all([(await engine.why(turn.ticket)).state == "merging" for turn in turns])

    await wait_until_async(are_queued)


async def test_an_incompatible_pair_is_bisected_and_every_other_task_lands_as_one_commit(
    cli_runner, git, engine
):
    cli_runner.set_agent_script(
        'touch "$WATCHBILL_TASK"; git add .; git commit -qm mine; echo 1 > "$WATCHBILL_TASK"'
    )
    tasks = [{"id": name, "retries": 0, "checks": "! test -e b -a -e e"} for name in "abcdef"]
    run = await engine.run({"maxConcurrency": 6, "tasks": tasks})
    landed_tickets = [ticket for ticket in run.tickets if ticket.state == "done"]
    assert {*"abcdef"} - {ticket.task for ticket in landed_tickets} in ({"b"}, {"e"})
    assert sorted(list_landed_tasks(git, run)) == [ticket.task for ticket in landed_tickets]
    assert {ticket.commit for ticket in landed_tickets} == set(git("rev-list", f"main..{run.branch}").split())
    assert not any({"b", "e"} <= files for files in list_tip_files(git, run))


async def test_a_script_that_reads_its_item_runs_for_each_item_on_the_merged_tree(cli_runner, git, engine):
    cli_runner.set_agent_script('touch "$WATCHBILL_ITEM"')
    script = cli_runner.write_file("../check.sh", 'test "$WATCHBILL_ITEM" != a || ! test -e c')
    task = {"id": "each", "forEach": [*"abc"], "retries": 0, "checks": f"sh {script}"}
    run = await engine.run({"maxConcurrency": 3, "tasks": [task]})
    assert (run.state, len(list_landed_tasks(git, run))) in (("blocked", 2), ("failed", 2))
    assert not any({"a", "c"} <= files for files in list_tip_files(git, run))


async def test_the_changes_of_a_rejected_task_reach_neither_the_branch_nor_its_successors(
    cli_runner, git, engine, scripted_agents
):
    release_file = cli_runner.directory.parent / "go"
    check = f"if test -e first -a -e bad; then {build_barrier_command(release_file)}; false; fi"
    names = ("first", "bad", "successor", "conflicting")
    run = await engine.submit(
        {"maxConcurrency": 4, "tasks": [{"id": name, "checks": check} for name in names]}
    )
    first, bad, successor, conflicting = [await scripted_agents.wait_for_turn(name) for name in names]
    first.end_turn(final_command="touch first")
    await wait_until_settled(engine, first.ticket)
    bad.end_turn(final_command="touch bad; echo bad > shared.txt")
    await wait_until_queued(engine, bad)
    successor.end_turn(final_command="touch successor")
    conflicting.end_turn(final_command="echo good > shared.txt")
    await wait_until_queued(engine, successor, conflicting)
    release_file.touch()
    next_turn = await scripted_agents.wait_for_turn(bad.session)
    for turn in (successor, conflicting):
        await wait_until_settled(engine, turn.ticket)
    assert next_turn.run_shell_command("ls").split() == ["bad", "first", "shared.txt"]
    view = await engine.status(run)
    assert sorted(list_landed_tasks(git, view)) == ["conflicting", "first", "successor"]
    assert not any("bad" in files for files in list_tip_files(git, view))
    assert len(index_tickets_by_task(view)["conflicting"].turns) == 1
    await engine.stop(run)


async def test_a_landed_commit_that_breaks_an_earlier_check_is_repaired_before_a_command_starts(
    cli_runner, git, engine
):
    cli_runner.set_agent_script(
        'if grep -q "a check of the task t0 fails"; then touch t0; else touch "$WATCHBILL_TASK"; '
        'test "$WATCHBILL_TASK" != t4 || rm t0; fi'
    )
    tasks = [
        {"id": f"t{index}", "checks": 'test -e "$WATCHBILL_TASK"', "dependencies": [f"t{index - 1}"][:index]}
        for index in range(6)
    ]
    run = await engine.run([*tasks, {"id": "deploy", "run": "test -e t0", "dependencies": "t5"}])
    assert (run.state, set(get_ticket_states(run).values())) == ("done", {"done"})
    assert list_landed_tasks(git, run) == ["t0", "t1", "t2", "t3", "t4", "t5", "t4"]
    assert git("branch", "--format=%(refname:short)").split() == ["main", run.branch]


async def test_a_commands_check_that_needs_its_ignored_files_blames_no_later_task(cli_runner, git, engine):
    cli_runner.write_file(".git/info/exclude", "dist\n")
    cli_runner.set_agent_script("touch later")
    build = {"id": "build", "run": "touch dist source", "checks": "test -e dist"}
    run = await engine.run([build, {"id": "later", "dependencies": "build"}])
    assert (run.state, len(index_tickets_by_task(run)["later"].turns)) == ("done", 1)
    assert "the checks of build are no longer repeated" in "".join(run.warnings)
