"""Recovery of isolated runs from failures of the engine's own git commands."""

import asyncio
import re
import subprocess

import pytest

from tests.runtime.test_worktrees import list_branch_files
from tests.support.cli_runner import (
    ENFORCE_PERMISSIONS_PREFIX,
    FRESH_INTERPRETER_COMMAND,
    build_barrier_command,
    wait_until_async,
)
from watchbill.errors import RequestError


@pytest.fixture
def git_fault(cli_runner, git, monkeypatch):
    """A shell command that makes the engine's git commands fail, and a function that repairs the
    repository.
    """
    monkeypatch.setattr("watchbill.runtime.effect_runner.RETRY_DELAY_SECONDS", 0.02)
    head, away = cli_runner.directory / ".git/HEAD", cli_runner.directory / ".git/away"
    return f"mv {head} {away}", lambda: away.rename(head)


async def test_a_git_failure_blocks_the_run_and_the_suggested_fix_repeats_no_command(
    cli_runner, git, engine, git_fault
):
    break_command, repair_git = git_fault
    task = {"id": "a", "run": f"echo once >> {cli_runner.directory}/../effects; touch new; {break_command}"}
    run = await engine.run({"isolation": "worktree", "tasks": [task]})
    assert (run.state, run.reason.partition(":")[0]) == ("blocked", "CANNOT_SET_ASIDE")
    (advice,) = re.findall(r"`watchbill (.*?)`", run.tickets[0].reason)
    repair_git()
    await asyncio.to_thread(cli_runner.run_command, *advice.split())
    run = await engine.wait(run.id)
    assert (run.state, list_branch_files(git, run), cli_runner.read_lines("../effects")) == (
        "done",
        ["new", "shared.txt"],
        ["once"],
    )


async def test_resume_after_a_git_failure_merges_no_attempt_whose_check_failed(
    cli_runner, git, engine, git_fault
):
    break_command, repair_git = git_fault
    check_marker, release_file = cli_runner.directory.parent / "checking", cli_runner.directory.parent / "go"
    task = {
        "id": "a",
        "run": "touch bad",
        "checks": f"touch {check_marker}; {build_barrier_command(release_file)}; false",
        "retries": 1,
    }
    run = await engine.submit({"isolation": "worktree", "tasks": [task]})
    await wait_until_async(check_marker.exists)
    await engine.pause(run)
    release_file.touch()
    await engine.wait(run)
    await asyncio.to_thread(subprocess.run, break_command, shell=True, check=True)
    await engine.resume(run)
    (ticket,) = (await engine.wait(run)).tickets
    assert ticket.reason.startswith("GIT_FAILED")
    repair_git()
    await engine.resolve(ticket.id, "resume")
    view = await engine.wait(run)
    assert (view.state, list_branch_files(git, view), len(view.tickets[0].turns)) == (
        "failed",
        ["shared.txt"],
        2,
    )


@pytest.mark.parametrize(("action", "turns"), [("resume", 1), ("accept", 1), ("retry", 2)])
async def test_check_artifacts_are_not_merged_when_git_fails_to_discard_them(
    cli_runner, git, engine, git_fault, action, turns
):
    break_command, repair_git = git_fault
    cli_runner.set_agent_script("touch new")
    checks = [
        "touch built",
        f"test -e built && {{ ! mkdir {cli_runner.directory}/../once || {break_command}; }}",
    ]
    run = await engine.run([{"id": "a", "checks": checks}])
    (item,) = await engine.inbox()
    assert item.command == f"watchbill resolve {item.id} resume|fail|retry"
    repair_git()
    run = await engine.wait(await engine.resolve(item.id, action))
    assert (run.state, list_branch_files(git, run), len(run.tickets[0].turns)) == (
        "done",
        ["new", "shared.txt"],
        turns,
    )


async def test_a_failed_check_cannot_pass_on_its_own_artifacts_after_a_git_failure(
    cli_runner, git, engine, git_fault
):
    break_command, repair_git = git_fault
    cli_runner.set_agent_script("touch new")
    check = (
        f"test -e snapshot || "
        f"{{ touch snapshot; ! mkdir {cli_runner.directory}/../once || {break_command}; false; }}"
    )
    (ticket,) = (await engine.run([{"id": "a", "retries": 0, "checks": check}])).tickets
    repair_git()
    run = await engine.wait(await engine.resolve(ticket.id, "resume"))
    assert (run.tickets[0].reason.partition(":")[0], list_branch_files(git, run)) == (
        "CHECK_FAILED",
        ["shared.txt"],
    )


@pytest.mark.parametrize(("action", "reviews"), [("resume", 2), ("accept", 1)])
async def test_reviewer_edits_are_not_merged_when_git_fails_to_revert_them(
    cli_runner, git, engine, git_fault, action, reviews
):
    break_command, repair_git = git_fault
    cli_runner.set_agent_script(f"""
        test "$WATCHBILL_AGENT" = review || exec touch new
        echo review >> {cli_runner.directory}/../reviews
        watchbill tool verdict '{{"action": "accept", "reason": "Fine."}}'
        touch committed && git add . && git commit -qm Mine; touch scribble
        ! mkdir {cli_runner.directory}/../once || {break_command}
    """)
    await engine.run([{"id": "a", "acceptanceCriteria": "Good"}])
    (item,) = await engine.inbox()
    assert (item.task, item.reason.partition(":")[0]) == ("a", "GIT_FAILED")
    repair_git()
    run = await engine.wait(await engine.resolve(item.id, action))
    assert (run.state, list_branch_files(git, run), len(cli_runner.read_lines("../reviews"))) == (
        "done",
        ["new", "shared.txt"],
        reviews,
    )


async def test_a_lead_whose_commit_failed_is_offered_no_further_turn(cli_runner, git, engine, git_fault):
    break_command, repair_git = git_fault
    cli_runner.set_agent_script(f"""
        watchbill tool get_goal
        ! mkdir {cli_runner.directory}/../armed || exec watchbill tool start_goal '{{"objective": "Add it"}}'
        touch new; watchbill tool update_goal '{{"action": "complete", "revision": 1}}'; {break_command}
    """)
    await engine.wait(await engine.start_mission("Add it"))
    (item,) = await engine.inbox()
    assert item.command == f"watchbill resolve {item.id} resume|fail|retry"
    repair_git()
    run = await engine.wait(await engine.resolve(item.id, "resume"))
    assert (run.state, list_branch_files(git, run), len(run.tickets[0].turns)) == (
        "done",
        ["new", "shared.txt"],
        2,
    )


@pytest.mark.parametrize("stopped", [False, True])
async def test_changes_that_cannot_be_stashed_are_never_merged(cli_runner, git, engine, git_fault, stopped):
    break_command, repair_git = git_fault
    task = {"id": "a", "run": f"touch bad; git add .; git commit -qm bad; {break_command}; false"}
    run = await engine.run({"isolation": "worktree", "tasks": [task]})
    (item,) = await engine.inbox()
    assert (run.state, "restore the repository" in item.reason) == ("blocked", True)
    if stopped:
        await engine.stop(run.id)
    assert (
        "WRONG_STATE" in (await asyncio.to_thread(cli_runner.run_command, "merge", run.id, status=2)).stderr
    )
    repair_git()
    if stopped:
        await engine.resume(run.id)

    async def has_failed():
        return (await engine.status(run.id)).state == "failed"

    await wait_until_async(has_failed)
    assert list_branch_files(git, run) == ["shared.txt"]


async def test_a_git_failure_names_the_stash_branch_and_blocks_messages_to_children(
    cli_runner, git, engine, scripted_agents, git_fault
):
    break_command, repair_git = git_fault
    check = f"! mkdir {cli_runner.directory}/../once || {{ touch junk; {break_command}; }}"
    run = await engine.submit([{"id": "parent", "assignee": "executor", "checks": check}])
    parent = await scripted_agents.wait_for_turn("parent")
    child = await parent.call_tool("agent_implement", prompt="Write a", run_in_background=True)
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch a")
    parent.end_turn()
    (await scripted_agents.wait_for_turn("parent")).end_turn()
    await engine.wait(run)
    (item,) = await engine.inbox()
    repair_git()
    with pytest.raises(RequestError, match="SESSION_BUSY"):
        await engine.send(child["session"], "Write b")
    assert list_branch_files(git, await engine.wait(await engine.resolve(item.id, "resume"))) == [
        "a",
        "shared.txt",
    ]
    (stash_branch,) = re.findall(r"\S+-leftovers", item.reason)
    assert "junk" in git("ls-tree", "--name-only", stash_branch).split()


async def test_a_git_failure_before_a_review_escalates_to_the_operator(
    git, engine, scripted_agents, git_fault
):
    break_command, repair_git = git_fault
    run = await engine.submit([{"id": "a", "acceptanceCriteria": "Good"}])
    (await scripted_agents.wait_for_turn("a")).end_turn(final_command="touch new")
    await scripted_agents.wait_for_turn("review")
    await engine.wait(await engine.stop(run))
    await asyncio.to_thread(subprocess.run, break_command, shell=True, check=True)
    await engine.wait(await engine.resume(run))
    (item,) = await engine.inbox()
    assert (item.task, item.reason.partition(":")[0]) == ("a", "GIT_FAILED")
    repair_git()
    await engine.resolve(item.id, "resume")
    reviewer = await scripted_agents.wait_for_turn("review")
    await reviewer.call_tool("verdict", action="accept", reason="Fine.")
    reviewer.end_turn()
    assert list_branch_files(git, await engine.wait(run)) == ["new", "shared.txt"]


@pytest.mark.cold
def test_read_only_directories_from_a_check_or_failed_command_are_not_merged(cli_runner, git):
    stray_files_command = "mkdir -p cache/deep; touch cache/deep/junk; chmod a-w cache cache/deep"
    cli_runner.set_agent_script("touch new")
    tasks = [
        {"id": "checked", "checks": f"mkdir -p shut/empty; chmod a-w shut; {stray_files_command}"},
        {"id": "failed", "run": f"{stray_files_command}; false"},
        {"id": "next", "run": "test ! -e cache", "dependencies": "failed", "always": True},
    ]
    command = [
        *ENFORCE_PERMISSIONS_PREFIX,
        *FRESH_INTERPRETER_COMMAND,
        "run",
        cli_runner.write_file("../graph.json", tasks),
        "--project",
        cli_runner.directory,
    ]
    subprocess.run(command, capture_output=True, check=False)
    (run,) = cli_runner.run_json("status")
    run = cli_runner.run_json("status", run["id"])
    assert [ticket["state"] for ticket in run["tickets"]] == ["done", "failed", "done"]
    assert git("ls-tree", "-r", "--name-only", run["branch"]).split() == ["new", "shared.txt"]
