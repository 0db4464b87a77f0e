"""Tests of which changes may be merged into a run's branch, and of the handling of rejected changes."""

import asyncio
import os

import pytest

from tests.runtime.test_delegation import wait_until_settled
from tests.support.cli_runner import index_tickets_by_task
from tests.support.repositories import commit_files, configure_worker, run_graph
from watchbill.git import inspection

COMMIT_COMMAND = "git add -A; git commit -qm work"
ADVANCE_BRANCH = (
    f"touch unverified; {COMMIT_COMMAND}; git update-ref refs/heads/watchbill/$WATCHBILL_RUN HEAD"
)


def list_merged_paths(git, branch):
    return git("diff", "--name-only", "main", branch).split()


def list_history_paths(git, branch):
    return set(git("log", "--format=", "--name-only", "-m", f"main..{branch}").split())


async def start_mission(engine, scripted_agents, check="true", grounding="shared.txt"):
    run = await engine.start_mission("Make", checks=[check])
    lead = await scripted_agents.wait_for_turn("supervisor")
    await lead.call_tool("get_goal")
    await lead.call_tool("start_goal", objective="A", grounding=[grounding])
    return run, lead


async def delegate_work(lead, scripted_agents, script):
    """Return the next turn of `lead`, after a child has run `script` and been merged."""
    await lead.call_tool("agent_implement", prompt="x", run_in_background=True)
    lead.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command=script)
    return await scripted_agents.wait_for_turn("supervisor")


async def complete_goal(lead):
    await lead.call_tool("update_goal", action="complete", revision=1)
    lead.end_turn()


def test_an_invalid_pattern_is_rejected_at_load_time(cli_runner, git):
    configure_worker(cli_runner, "touch a")
    process = cli_runner.start_command(
        "run", cli_runner.write_file("../graph.json", [{"id": "a", "protect": "[z-a]"}])
    )
    assert "BAD_PATTERN" in "".join(process.communicate(timeout=30))


async def test_an_unexpected_inspection_error_escalates(git, engine, scripted_agents, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(inspection, "inspect_diff", lambda *_: 1 / 0)
        run = await engine.submit([{"id": "a"}])
        (await scripted_agents.wait_for_turn("a")).end_turn(final_command="touch a")
        await engine.wait(run)
    (item,) = await engine.inbox()
    assert "unexpected ZeroDivisionError" in item.reason
    await engine.resolve(item.id, "resume")
    assert (await engine.wait(run)).state == "done"


@pytest.mark.parametrize("work", [ADVANCE_BRANCH, f"(cd ../tree; touch unverified; {COMMIT_COMMAND})"])
def test_an_agent_cannot_advance_the_run_branch(cli_runner, git, work):
    configure_worker(cli_runner, f"{work}; touch a")
    run = run_graph(cli_runner, [{"id": "a", "retries": 0}])
    assert (run["state"], run["tickets"][0]["reason"].partition(":")[0]) == ("blocked", "BRANCH_RESET")
    cli_runner.run_command("merge", run["id"], status=1)


async def test_a_run_continues_once_foreign_commits_are_removed_from_its_branch(git, engine, scripted_agents):
    run = await engine.submit([{"id": "a"}])
    (await scripted_agents.wait_for_turn("a")).end_turn(
        final_command=f"touch a; cd ../tree; touch unverified; {COMMIT_COMMAND}"
    )
    await engine.wait(run)
    (item,) = await engine.inbox()
    git(*item.reason.split("`")[1].split()[1:])
    await engine.resolve(item.id, "resume")
    view = await engine.wait(run)
    assert (view.state, list_merged_paths(git, view.branch)) == ("done", ["a"])


async def test_protected_changes_of_a_lead_stay_uncommitted_when_a_child_merges(
    cli_runner, git, engine, scripted_agents
):
    commit_files(cli_runner, git, {"check.sh": "true"})
    run, lead = await start_mission(engine, scripted_agents, "sh check.sh", "check.sh")
    lead.run_shell_command(f"echo T=1 > .env; {COMMIT_COMMAND}; echo : > check.sh; touch b")
    lead = await delegate_work(lead, scripted_agents, "touch a")
    assert lead.run_shell_command("cat .env check.sh").split() == ["T=1", ":"]
    await complete_goal(lead)
    assert "protected" in (await scripted_agents.wait_for_turn("supervisor")).message
    await engine.stop(run)
    assert list_history_paths(git, f"watchbill/{run}") == {"a", "b"}


async def test_a_stopped_mission_with_unvalidated_commits_is_not_merged(
    cli_runner, git, engine, scripted_agents
):
    run, lead = await start_mission(engine, scripted_agents)
    lead.run_shell_command(f"echo T=1 > .env; {COMMIT_COMMAND}")
    await engine.stop(run)
    await engine.wait(run)
    output = await asyncio.to_thread(lambda: "".join(cli_runner.start_command("merge", run).communicate()))
    assert ("unverified commits" in output, git("ls-files", ".env")) == (True, "")


@pytest.mark.parametrize(
    ("rewrite", "expected_state"),
    [
        ("echo 2 > a; git commit -qa --amend -m amended", "done"),
        (f"git reset -q --soft main; touch b; {COMMIT_COMMAND}", "done"),
        (f"git reset -q --hard main; echo 2 > a; {COMMIT_COMMAND}", "blocked"),
    ],
)
async def test_a_lead_may_rewrite_merged_commits_but_not_drop_them(
    git, engine, scripted_agents, rewrite, expected_state
):
    run, lead = await start_mission(engine, scripted_agents)
    lead = await delegate_work(lead, scripted_agents, "echo 1 > a")
    lead.run_shell_command(rewrite)
    await complete_goal(lead)
    assert (await engine.wait(run)).state == expected_state


@pytest.mark.parametrize("work", [": > .gitignore", "git add -f local.cfg"])
def test_a_copied_file_is_not_merged(cli_runner, git, work):
    configure_worker(cli_runner, work, copy="local.cfg")
    commit_files(cli_runner, git, {".gitignore": "local.cfg\n"})
    cli_runner.write_file("local.cfg", "password=1")
    run = run_graph(cli_runner, [{"id": "a", "retries": 0}])
    assert "local.cfg (copied by `copy`" in run["tickets"][0]["reason"]
    assert list_merged_paths(git, run["branch"]) == []


@pytest.mark.parametrize(("last_command", "expected"), [(":", ["a", "test_b.py"]), ("rm test_b.py", ["a"])])
def test_a_file_added_with_intent_to_add_is_a_new_file(cli_runner, git, last_command, expected):
    configure_worker(cli_runner, f"echo 1 | tee a > test_b.py; git add -N test_b.py; {last_command}")
    run = run_graph(cli_runner, [{"id": "a", "retries": 0}])
    assert (run["state"], run["tickets"][0]["changedFiles"]) == ("done", expected)


def test_the_ignored_files_of_each_command_are_recorded(cli_runner, git):
    configure_worker(cli_runner, ":", setup="mkdir -p deps; touch deps/a")
    commit_files(cli_runner, git, {".gitignore": "dist/\ndeps/\n*.log\n__pycache__/\n"})
    tasks = [
        {"id": "a", "run": "mkdir dist __pycache__; touch dist/model.bin __pycache__/a.pyc"},
        {"id": "b", "run": "touch b.log", "dependencies": "a"},
    ]
    run = run_graph(cli_runner, {"isolation": "worktree", "tasks": tasks})
    assert [ticket["ignoredFiles"] for ticket in run["tickets"]] == [["dist/model.bin"], ["b.log"]]


@pytest.mark.parametrize(
    ("work", "expected"),
    [("echo b >> requirements.txt", ["deps.lock", "requirements.txt"]), ("touch a", ["a"])],
)
def test_a_lock_file_that_setup_updates_is_merged_only_with_its_manifest(cli_runner, git, work, expected):
    configure_worker(cli_runner, work, setup="cp requirements.txt deps.lock")
    commit_files(cli_runner, git, {"requirements.txt": "a\n", "deps.lock": "outdated\n"})
    run = run_graph(cli_runner, [{"id": "a", "retries": 0, "checks": "true"}])
    assert (run["state"], list_merged_paths(git, run["branch"])) == ("done", expected)


def test_packages_of_a_deleted_lock_file_are_removed_before_the_check(cli_runner, git):
    configure_worker(cli_runner, "test -e node_modules/a && rm package-lock.json")
    commit_files(
        cli_runner, git, {".gitignore": "node_modules/\n", "package.json": "{}", "package-lock.json": "{}"}
    )
    npm = cli_runner.write_file("../bin/npm", "#!/bin/sh\nmkdir -p node_modules/a\n")
    npm.chmod(0o755)
    task = {"id": "a", "retries": 0, "checks": "test -e node_modules/a"}
    run = run_graph(cli_runner, [task], {"PATH": f"{npm.parent}:{os.environ['PATH']}"})
    assert run["tickets"][0]["reason"].startswith("CHECK_FAILED")


async def test_git_clean_does_not_resolve_a_conflict(cli_runner, git, engine, scripted_agents):
    commit_files(cli_runner, git, {"data": "\0base"})
    run = await engine.submit([{"id": "a"}, {"id": "b"}])
    a, b = await scripted_agents.wait_for_turn("a"), await scripted_agents.wait_for_turn("b")
    a.end_turn(final_command="printf '\\0a' > data")
    await wait_until_settled(engine, a.ticket)
    b.end_turn(final_command="printf '\\0b' > data")
    (await scripted_agents.wait_for_turn("b")).end_turn(final_command="git clean -fdxq")
    assert "needs an explicit choice" in (await scripted_agents.wait_for_turn("b")).message
    assert index_tickets_by_task(await engine.status(run))["b"].state != "done"
