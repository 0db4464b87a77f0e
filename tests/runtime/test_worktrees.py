"""Isolated runs on a real repository."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.test_delegation import wait_until_settled
from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)
from tests.support.scripted_agents import ToolCallError
from watchbill.errors import RequestError
from watchbill.runtime import requests


def list_branch_files(git, run):
    return git("ls-tree", "-r", "--name-only", run.branch).split()


def list_branches(git):
    return git("branch", "--format=%(refname:short)").split()


async def test_sixteen_writers_merge_into_one_branch_and_the_users_checkout_is_unchanged(
    cli_runner, git, engine
):
    cli_runner.set_agent_script(
        f'test -e ready && touch "$WATCHBILL_TASK" {cli_runner.directory}/../"$WATCHBILL_TASK"; '
        + f"until test $(ls {cli_runner.directory}/.. | grep -c ^w) = 16; do sleep 0.05; done"
    )
    cli_runner.write_file("shared.txt", "my own edit\n")
    writers = [
        {"id": f"w{n}", "dependencies": "first", "checks": "test -e $WATCHBILL_TASK && touch litter"}
        for n in range(16)
    ]
    graph = {"maxConcurrency": 16, "tasks": [{"id": "first", "run": "touch ready"}, *writers]}
    with pytest.raises(RequestError, match=r"UNCOMMITTED_CHANGES.*--base"):
        await engine.run(graph)
    before = git("status", "--porcelain"), git("rev-parse", "HEAD")
    run = await engine.run(graph, base="HEAD")
    assert (run.state, set(list_branch_files(git, run))) == (
        "done",
        {"shared.txt", "ready", *(f"w{n}" for n in range(16))},
    )
    assert (
        (git("status", "--porcelain"), git("rev-parse", "HEAD")),
        cli_runner.read_lines("shared.txt"),
    ) == (
        before,
        ["my own edit"],
    )
    assert list_branches(git) == ["main", run.branch]


async def test_a_conflict_returns_to_its_agent_then_escalates_and_no_marker_is_merged(
    git, engine, scripted_agents
):
    run = await engine.submit([{"id": "a"}, {"id": "b", "retries": 1}])
    a, b = await scripted_agents.wait_for_turn("a"), await scripted_agents.wait_for_turn("b")
    a.end_turn(final_command="sed -i s/two/a/ shared.txt")
    await wait_until_settled(engine, a.ticket)
    b.end_turn(final_command="sed -i s/two/b/ shared.txt")
    next_turn = await scripted_agents.wait_for_turn(b.session)
    assert (
        "shared.txt" in next_turn.message,
        "<<<<<<<" in next_turn.run_shell_command("cat shared.txt"),
    ) == (True, True)
    next_turn.end_turn("Resolved, honestly")
    view = await engine.wait(run)
    stuck = index_tickets_by_task(view)["b"]
    assert (stuck.state, "shared.txt" in stuck.reason, stuck.branch in list_branches(git)) == (
        "needs_human",
        True,
        True,
    )
    assert git("show", f"{view.branch}:shared.txt") == "one\na\nthree"
    await engine.answer(stuck.id, "Keep both.")
    (await scripted_agents.wait_for_turn(b.session)).end_turn(
        final_command=r"printf 'one\na\nb\nthree\n' > shared.txt"
    )
    assert ((await engine.wait(run)).state, git("show", f"{view.branch}:shared.txt")) == (
        "done",
        "one\na\nb\nthree",
    )


async def test_checks_rerun_on_the_merge_and_a_failing_merge_is_rejected(git, engine, scripted_agents):
    run = await engine.submit([{"id": name, "checks": "touch litter; ! test -e a -a -e b"} for name in "ab"])
    a, b = await scripted_agents.wait_for_turn("a"), await scripted_agents.wait_for_turn("b")
    a.end_turn(final_command="touch a")
    await wait_until_settled(engine, a.ticket)
    b.end_turn(final_command="touch b")
    next_turn = await scripted_agents.wait_for_turn(b.session)
    assert ("RED_MERGE" in next_turn.message, list_branch_files(git, await engine.status(run))) == (
        True,
        ["a", "shared.txt"],
    )
    next_turn.end_turn(final_command="mv b c")
    assert list_branch_files(git, await engine.wait(run)) == ["a", "c", "shared.txt"]


async def test_a_failed_commands_changes_are_stashed_and_nothing_merges_while_it_runs(
    cli_runner, git, engine, scripted_agents
):
    release_file = cli_runner.directory.parent / "go"
    tasks = [
        {"id": "writer"},
        {
            "id": "command",
            "run": f"touch half; git add .; git commit -qm half; {build_barrier_command(release_file)}; "
            f"! test -e new && false",
        },
    ]
    run = await engine.submit(tasks)
    writer = await scripted_agents.wait_for_turn("writer")
    await wait_until_async(lambda: (cli_runner.home.get_worktree_path(run, "tree") / "half").exists())
    writer.end_turn(final_command="touch new")

    async def is_blocked():
        return "DIRECTORY_BUSY" in ((await engine.why(writer.ticket)).reason or "")

    await wait_until_async(is_blocked)
    release_file.touch()
    view = await engine.wait(run)
    assert (get_ticket_states(view), list_branch_files(git, view)) == (
        {"writer": "done", "command": "failed"},
        ["new", "shared.txt"],
    )
    assert "half" in git("ls-tree", "--name-only", index_tickets_by_task(view)["command"].branch)


@pytest.mark.parametrize(
    "first",
    [
        {"when": "touch litter", "changes": "optional"},
        {"assignee": "explorer", "checks": "touch litter"},
        {"assignee": "explorer", "checks": "touch litter", "forEach": ["one"]},
    ],
)
async def test_uncommitted_changes_in_the_run_worktree_are_stashed_before_a_merge(
    cli_runner, git, engine, first
):
    cli_runner.set_agent_script("test $WATCHBILL_TASK != b || touch b")
    run = await engine.run([{"id": "a", **first}, {"id": "b", "dependencies": "a"}])
    [stash_branch] = [branch for branch in list_branches(git) if ".aside-" in branch]
    assert (list_branch_files(git, run), "litter" in git("ls-tree", "--name-only", stash_branch)) == (
        ["b", "shared.txt"],
        True,
    )
    assert not (cli_runner.home.get_worktree_path(run.id, "tree") / "litter").exists()


async def test_an_untracked_file_that_a_merge_would_overwrite_is_stashed(
    cli_runner, git, engine, scripted_agents
):
    run = await engine.submit([{"id": "a"}])
    writer = await scripted_agents.wait_for_turn("a")
    (cli_runner.home.get_worktree_path(run, "tree") / "new").write_text("stray")
    writer.end_turn(final_command="echo work > new")
    view = await engine.wait(run)
    [stash_branch] = [branch for branch in list_branches(git) if ".aside-" in branch]
    assert [git("show", f"{branch}:new") for branch in (view.branch, stash_branch)] == ["work", "stray"]


async def test_accepting_an_uncertain_command_merges_its_changes(git, engine):
    run = await engine.run(
        {
            "isolation": "worktree",
            "tasks": [{"id": "a", "run": "touch made; kill -9 $$", "checks": "test -e made"}],
        }
    )
    assert (get_ticket_states(run), list_branch_files(git, run)) == ({"a": "uncertain"}, ["shared.txt"])
    run = await engine.wait(await engine.resolve(run.id, "accept"))
    assert (run.state, list_branch_files(git, run), len(run.tickets[0].turns)) == (
        "done",
        ["made", "shared.txt"],
        1,
    )


async def test_a_child_forks_from_its_parents_files_and_merges_before_its_result_is_delivered(
    git, engine, scripted_agents
):
    run = await engine.submit([{"id": "parent", "assignee": "executor"}])
    parent = await scripted_agents.wait_for_turn("parent")
    parent.run_shell_command("echo parent > draft")
    await parent.call_tool("agent_explorer", prompt="Look", run_in_background=True)
    reader = await scripted_agents.wait_for_turn("explorer")
    assert (reader.directory, (await parent.call_tool("agent_implement", prompt="Add"))["status"]) == (
        parent.directory,
        "pending",
    )
    reader.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn("Added", final_command="echo child >> draft")
    assert parent.run_shell_command("cat draft") == "parent\n"
    parent.end_turn()
    while '"Added"' not in (parent := await scripted_agents.wait_for_turn("parent")).message:
        parent.end_turn()
    assert (parent.run_shell_command("cat draft"), list_branch_files(git, await engine.status(run))) == (
        "parent\nchild\n",
        ["shared.txt"],
    )
    parent.end_turn()
    assert git("show", f"{(await engine.wait(run)).branch}:draft") == "parent\nchild"


async def test_setup_runs_once_per_worktree_and_an_agent_that_switches_branch_loses_nothing(
    cli_runner, git, engine
):
    log = cli_runner.directory.parent / "setups"
    cli_runner.set_agent_script(
        "git checkout -qb elsewhere; touch committed; git add .; git commit -qm mine; touch untracked"
    )
    tasks = [{"id": "agent"}, *({"id": name, "run": "true"} for name in "ab")]
    run = await engine.run({"setup": f"pwd >> {log}", "tasks": tasks})
    assert list_branch_files(git, run) == ["committed", "shared.txt", "untracked"]
    assert sorted(Path(line).name for line in log.read_text().split()) == sorted(["tree", run.tickets[0].id])


async def test_a_write_scope_that_the_program_cannot_enforce_is_enforced_before_the_merge(
    cli_runner, git, engine
):
    cli_runner.write_file(
        "agents/scribe.yaml",
        {
            "id": "scribe",
            "description": "d",
            "child": {"instructions": "x", "tools": "write", "writeScope": "notes"},
        },
    )
    cli_runner.set_agent_script("mkdir -p notes; touch notes/a outside")
    run = await engine.run([{"id": "a", "assignee": "scribe", "retries": 0}])
    assert (run.tickets[0].reason[:12], list_branch_files(git, run)) == ("OUT_OF_SCOPE", ["shared.txt"])


async def test_writers_run_serially_outside_a_repository(cli_runner, engine):
    cli_runner.set_agent_script("mkdir busy && sleep 0.1 && rmdir busy")
    run = await engine.run(
        {
            "maxRetriesPerTask": 0,
            "maxConcurrency": 4,
            "tasks": [{"id": n} for n in "abcd"],
        }
    )
    assert (run.state, run.branch) == ("done", None)


KILL_AFTER_EACH_STEP_SCRIPT = """
import asyncio, os, pathlib
from watchbill import Engine
from watchbill.execution import internal_steps

def run_step(turn, *arguments, real=internal_steps._run_step):
    report, mark = real(turn, *arguments), pathlib.Path("..", f"killed in {turn.step} {turn.id}")
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return report

async def main():
    async with Engine() as engine:
        tasks = [{"id": n, "checks": "test -s $WATCHBILL_TASK"} for n in "ab"]
        print((await engine.run(tasks, key="k")).state)

internal_steps._run_step = run_step
asyncio.run(main())
"""


def test_a_kill_between_each_git_step_and_its_record_merges_each_ticket_once(cli_runner, git):
    cli_runner.set_agent_script('echo once >> "$WATCHBILL_TASK"')
    command = [sys.executable, cli_runner.write_file("../script.py", KILL_AFTER_EACH_STEP_SCRIPT)]
    while (result := subprocess.run(command, capture_output=True, text=True)).returncode == -9:
        pass
    steps = {mark.name.split()[2] for mark in cli_runner.directory.parent.glob("killed in *")}
    assert (result.stdout, steps) == ("done\n", {"worktree", "commit", "merge", "checkout", "land"}), (
        result.stderr
    )
    assert [git("show", f"{list_branches(git)[1]}:{name}") for name in "ab"] == ["once", "once"]


async def test_prune_removes_only_merged_runs_and_backup_diff_and_merge_succeed(cli_runner, git, engine):
    cli_runner.set_agent_script('touch "$WATCHBILL_TASK"')
    merged_run, unmerged_run = await engine.run([{"id": "taken"}]), await engine.run([{"id": "left"}])

    def run_commands():
        assert "b/taken" in cli_runner.run_command("diff", merged_run.id).stdout
        cli_runner.run_command("merge", merged_run.id)
        cli_runner.run_command("backup", "../copy.db")
        cli_runner.run_command("backup", "../copy.db", status=2)
        assert cli_runner.run_json("prune")["removed"] == 0

    await asyncio.to_thread(run_commands)
    pruned = await engine.send_request(requests.Prune(older_than=0))
    assert ((cli_runner.directory / "taken").exists(), pruned.id, unmerged_run.id in pruned.notes[0]) == (
        True,
        "1",
        True,
    )
    assert ([run.id for run in await engine.runs()], list_branches(git)) == (
        [unmerged_run.id],
        ["main", unmerged_run.branch],
    )
    assert not (cli_runner.home.runs_directory / merged_run.id).exists()
    (cli_runner.directory.parent / "restored").mkdir()
    (cli_runner.directory.parent / "copy.db").rename(cli_runner.directory.parent / "restored/ledger.db")
    assert (
        len(
            cli_runner.run_json(
                "status", env={"WATCHBILL_HOME": str(cli_runner.directory.parent / "restored")}
            )
        )
        == 2
    )


async def test_the_merged_commit_is_the_checked_one_even_if_a_check_modifies_files(cli_runner, git, engine):
    cli_runner.set_agent_script("test -e code || echo bad > code")
    run = await engine.run(
        [{"id": "a", "checks": ["sed -i s/bad/good/ code; touch litter", "grep -q good code"]}]
    )
    assert (git("show", f"{run.branch}:code"), list_branch_files(git, run)) == (
        "good",
        ["code", "shared.txt"],
    )
    assert "changed code" in run.tickets[0].checks[1].reason


@pytest.mark.parametrize(
    "meddling",
    [
        "git reset -q --hard HEAD~1",
        "touch extra; git add .; git commit -qm extra",
        "echo x > work; touch extra",
    ],
)
async def test_a_reviewer_cannot_change_what_is_merged(git, engine, scripted_agents, meddling):
    run = await engine.submit([{"id": "a", "acceptanceCriteria": "Good", "checks": "touch litter"}])
    (await scripted_agents.wait_for_turn("a")).end_turn(final_command="echo mine > work")
    reviewer = await scripted_agents.wait_for_turn("review")
    await reviewer.call_tool("verdict", action="escalate", reason="Unsure")
    reviewer.end_turn(final_command=meddling)
    await engine.wait(run)
    run = await engine.wait(await engine.resolve(f"{run}/a", "accept"))
    assert (list_branch_files(git, run), git("show", f"{run.branch}:work")) == (
        ["shared.txt", "work"],
        "mine",
    )


async def test_a_shell_cannot_commit_unchecked_changes_to_the_run_branch(cli_runner, git, engine):
    cli_runner.set_agent_script("touch bad; git add .; git commit -qm bad")
    run = await engine.run(
        {
            "isolation": "worktree",
            "tasks": [{"id": "a", "assignee": "review", "checks": "false", "retries": 0}],
        }
    )
    assert list_branch_files(git, run) == ["shared.txt"]


async def test_resume_never_runs_a_finished_command_again(cli_runner, git, engine):
    log = cli_runner.directory.parent / "log"
    tasks = [
        {"id": "a", "run": f"echo ran >> {log}; echo a > shared.txt; kill -9 $$"},
        {"id": "b", "run": "echo b > shared.txt"},
    ]
    run = await engine.run({"isolation": "worktree", "tasks": tasks})
    for action in ("accept", "resume"):
        assert (
            get_ticket_states(await engine.wait(await engine.resolve(f"{run.id}/a", action)))["a"]
            == "needs_human"
        )
    assert log.read_text() == "ran\n"


async def test_setup_that_leaves_files_which_git_would_commit_fails_and_names_them(git, engine):
    run = await engine.run(
        {"isolation": "worktree", "setup": "pwd > env.path", "tasks": [{"id": "a", "run": "true"}]}
    )
    assert (run.state, "env.path" in run.tickets[0].reason) == ("failed", True)


async def test_a_run_that_prune_keeps_can_still_be_retried(cli_runner, git, engine):
    cli_runner.set_agent_script('test $WATCHBILL_TASK = a && touch a || cp "$WATCHBILL_INPUT_GO" b')
    release_file = cli_runner.directory.parent / "go"
    run = await engine.run(
        {"inputs": {"go": str(release_file)}, "maxRetriesPerTask": 0, "tasks": [{"id": "a"}, {"id": "b"}]}
    )
    assert (await engine.send_request(requests.Prune(older_than=0))).id == "0"
    release_file.touch()
    assert (await engine.wait(await engine.retry(run.id))).state == "done"


async def test_merge_rejects_a_commands_commit_whose_check_has_not_passed(cli_runner, git, engine):
    checking = cli_runner.directory.parent / "checking"
    task = {
        "id": "a",
        "run": "touch new; git add .; git commit -qm new",
        "checks": f"touch {checking}; sleep 600",
    }
    run = await engine.submit({"isolation": "worktree", "tasks": [task]})
    await wait_until_async(checking.exists)
    await engine.stop(run)
    assert "WRONG_STATE" in (await asyncio.to_thread(cli_runner.run_command, "merge", run, status=2)).stderr


async def test_a_follow_up_to_a_child_awaiting_merge_is_a_ticket_that_its_parent_waits_for(
    git, engine, scripted_agents
):
    run = await engine.submit([{"id": "parent", "assignee": "executor"}])
    parent = await scripted_agents.wait_for_turn("parent")
    first = await parent.call_tool("agent_implement", prompt="Write a", run_in_background=True)
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch a")

    async def is_awaiting_merge():
        return "DIRECTORY_BUSY" in ((await engine.why(first["ticket"])).reason or "")

    await wait_until_async(is_awaiting_merge)
    second = await parent.call_tool("send_message", session=first["session"], message="Write b")
    assert second["ticket"] != first["ticket"]
    parent.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch b")
    while second["ticket"] not in (parent := await scripted_agents.wait_for_turn("parent")).message:
        parent.end_turn()
    parent.end_turn()
    assert list_branch_files(git, await engine.wait(run)) == ["a", "b", "shared.txt"]


async def test_a_child_rejects_follow_ups_while_its_parent_is_under_review(git, engine, scripted_agents):
    run = await engine.submit([{"id": "parent", "assignee": "executor", "acceptanceCriteria": "Good"}])
    parent = await scripted_agents.wait_for_turn("parent")
    child = await parent.call_tool("agent_implement", prompt="Write a", run_in_background=True)
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch a")
    parent.end_turn()
    (await scripted_agents.wait_for_turn("parent")).end_turn()
    reviewer = await scripted_agents.wait_for_turn("review")
    with pytest.raises(RequestError, match=f"SESSION_BUSY.*{parent.ticket}"):
        await engine.send(child["session"], "Write b")

    await reviewer.call_tool("verdict", action="revise", reason="It lacks b.")
    reviewer.end_turn()
    parent = await scripted_agents.wait_for_turn("parent")
    await engine.send(child["session"], "Write b")
    parent.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch b")
    (await scripted_agents.wait_for_turn("parent")).end_turn()
    reviewer = await scripted_agents.wait_for_turn("review")
    await reviewer.call_tool("verdict", action="accept", reason="Fine.")
    reviewer.end_turn()
    assert list_branch_files(git, await engine.wait(run)) == ["a", "b", "shared.txt"]


@pytest.mark.parametrize(("middle_tool", "archived"), [("edit", False), ("read", False), ("edit", True)])
async def test_a_ticket_waits_for_a_follow_up_sent_to_its_grandchild(
    cli_runner, git, engine, scripted_agents, middle_tool, archived
):
    for name, child, role_config in (
        ("boss", "top", {"main": {"instructions": "Lead.", "tools": ["read"], "maxDepth": 3}}),
        ("top", "middle", {"child": {"instructions": "Work.", "tools": ["edit"]}}),
        ("middle", "implement", {"child": {"instructions": "Work.", "tools": [middle_tool]}}),
    ):
        cli_runner.write_file(
            f"agents/{name}.yaml", {"id": name, "description": name, "allowedChildren": child, **role_config}
        )
    run = await engine.submit({"lead": "boss", "tasks": [{"id": "a", "assignee": "top"}]})
    top = await scripted_agents.wait_for_turn("a")
    await top.call_tool("agent_middle", prompt="See to it", run_in_background=True)
    middle = await scripted_agents.wait_for_turn("middle")
    grandchild = await middle.call_tool("agent_implement", prompt="Write a", run_in_background=True)
    middle.end_turn()
    top.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch a")
    (await scripted_agents.wait_for_turn("middle")).end_turn()
    top = await scripted_agents.wait_for_turn("a")

    await engine.perform(requests.Archive(id=middle.session, undo=not archived))
    await engine.send(grandchild["session"], "Write b")
    top.end_turn()
    assert await wait_until_settled(engine, top.ticket) == "waiting"
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="touch b")
    (await scripted_agents.wait_for_turn("middle")).end_turn()
    (await scripted_agents.wait_for_turn("a")).end_turn()
    assert list_branch_files(git, await engine.wait(run)) == ["a", "b", "shared.txt"]


async def create_reader_under_idle_writer(cli_runner, engine, scripted_agents):
    """Create the delegation chain top, writer, reader, `implement`, in which only top has a turn in
    progress.
    """
    scripted_agents.configure_project(lead={"notificationBatchMs": 1})
    for name, child, role_config in (
        ("boss", "top", {"main": {"instructions": "Lead.", "tools": ["read"], "maxDepth": 4}}),
        ("top", "writer", {"child": {"instructions": "Work.", "tools": ["edit", "agent-control"]}}),
        ("writer", "reader", {"child": {"instructions": "Work.", "tools": ["edit"]}}),
        ("reader", "implement", {"child": {"instructions": "Look.", "tools": ["read"]}}),
    ):
        cli_runner.write_file(
            f"agents/{name}.yaml", {"id": name, "description": name, "allowedChildren": child, **role_config}
        )
    run = await engine.submit({"lead": "boss", "tasks": [{"id": "a", "assignee": "top"}]})
    turns = [await scripted_agents.wait_for_turn("top")]
    for child in ("writer", "reader", "implement"):
        await turns[-1].call_tool(f"agent_{child}", prompt="See to it", run_in_background=True)
        turns[-1].end_turn()
        turns.append(await scripted_agents.wait_for_turn(child))
    turns[-1].end_turn(final_command="touch a")
    for name in ("reader", "writer"):
        (await scripted_agents.wait_for_turn(name)).end_turn()
    return run, await scripted_agents.wait_for_turn("top"), *(turn.session for turn in turns[1:])


async def test_a_reader_accepts_messages_only_while_its_owner_has_a_worktree(
    cli_runner, git, engine, scripted_agents
):
    _, top, writer, reader, _ = await create_reader_under_idle_writer(cli_runner, engine, scripted_agents)
    with pytest.raises(RequestError, match=f"OWNER_IDLE.*send your message to {writer}"):
        await engine.send(reader, "Look again")
    with pytest.raises(ToolCallError, match="OWNER_IDLE"):
        await top.call_tool("send_message", session=reader, message="Look again")

    await engine.send(writer, "Stand by")
    owner = await scripted_agents.wait_for_turn(writer)
    await engine.send(reader, "Look again")
    next_turn = await scripted_agents.wait_for_turn(reader)
    assert (next_turn.directory, next_turn.run_shell_command("ls").split()) == (
        owner.directory,
        ["a", "shared.txt"],
    )


@pytest.mark.parametrize("asked_by", ["message", "dispatch"])
async def test_a_result_skips_a_reader_without_a_worktree(cli_runner, git, engine, scripted_agents, asked_by):
    run, top, writer, reader, leaf_session = await create_reader_under_idle_writer(
        cli_runner, engine, scripted_agents
    )
    if asked_by == "message":
        await engine.send(leaf_session, "Write b")
    else:
        await engine.perform(
            requests.Group(action="create", group="crew", lead=reader, members=[leaf_session])
        )
        await engine.perform(requests.Dispatch(group="crew", member=leaf_session, text="Write b"))
    top.end_turn()
    (await scripted_agents.wait_for_turn(leaf_session)).end_turn("Wrote b", final_command="touch b")
    notified_turn = await scripted_agents.wait_for_turn(writer)
    assert ("Wrote b" in notified_turn.message, "LAUNCH_FAILED" in notified_turn.message) == (True, False)
    notified_turn.end_turn()
    (await scripted_agents.wait_for_turn("top")).end_turn()
    assert list_branch_files(git, await engine.wait(run)) == ["a", "b", "shared.txt"]


async def test_a_readers_unread_messages_go_to_its_writer_once_the_worktree_is_removed(
    cli_runner, git, engine, scripted_agents
):
    _, top, writer, reader, leaf_session = await create_reader_under_idle_writer(
        cli_runner, engine, scripted_agents
    )
    await engine.perform(requests.Archive(id=reader))
    await engine.send(writer, "Stand by")
    owner = await scripted_agents.wait_for_turn(writer)
    await engine.send(leaf_session, "Write b")
    interrupted_turn = await scripted_agents.wait_for_turn(leaf_session)
    await engine.perform(requests.Interrupt(id=leaf_session))
    await wait_until_settled(engine, interrupted_turn.ticket)
    owner.end_turn()
    top.end_turn()
    await scripted_agents.wait_for_turn("top")
    await engine.perform(requests.Archive(id=reader, undo=True))
    message = (await scripted_agents.wait_for_turn(writer)).message
    assert (interrupted_turn.ticket in message, "LAUNCH_FAILED" in message) == (True, False)


async def test_a_child_that_merges_into_anothers_worktree_cannot_be_a_group_member(
    git, engine, scripted_agents
):
    await engine.submit([{"id": "parent", "assignee": "executor"}])
    parent = await scripted_agents.wait_for_turn("parent")
    child = await parent.call_tool("agent_implement", prompt="Write a", run_in_background=True)
    group_arguments = {"group": "crew", "lead": await engine.new_session(), "members": [child["session"]]}
    with pytest.raises(RequestError, match="BAD_MEMBERS"):
        await engine.perform(requests.Group(action="create", **group_arguments))


async def start_mission_with_group(engine, scripted_agents, **settings):
    scripted_agents.configure_project(
        groups={"crew": {"lead": "supervisor", "members": ["implement"]}}, **settings
    )
    await engine.start_mission("Do it", base="HEAD")
    lead = await scripted_agents.wait_for_turn("supervisor")
    await lead.call_tool("get_goal")
    await lead.call_tool("start_goal", objective="Do it")
    return lead


async def test_a_missions_lead_that_waits_for_a_child_is_woken_despite_wake_cold_session(
    git, engine, scripted_agents
):
    lead = await start_mission_with_group(engine, scripted_agents, lead={"wakeColdSession": False})
    await lead.call_tool("agent_executor", prompt="Write a", run_in_background=True)
    lead.end_turn()
    assert await wait_until_settled(engine, lead.ticket) == "waiting"
    (await scripted_agents.wait_for_turn("executor")).end_turn("Wrote it", final_command="touch a")
    assert "Wrote it" in (await scripted_agents.wait_for_turn("supervisor")).message


async def test_a_missions_lead_need_not_wait_for_a_writers_dispatch(git, engine, scripted_agents):
    lead = await start_mission_with_group(engine, scripted_agents)
    await lead.call_tool("dispatch", group="crew", member="implement", text="Write a")
    await lead.call_tool("update_goal", action="block", revision=1, reason="No access")
    lead.end_turn()
    assert "No access" in (await wait_until_async(engine.inbox))[0].reason


async def test_a_dispatch_recreates_its_worktree_after_a_takeover(git, engine, scripted_agents):
    lead = await start_mission_with_group(engine, scripted_agents)
    await lead.call_tool("dispatch", group="crew", member="implement", text="Write a and c")
    member = await scripted_agents.wait_for_turn("implement")
    await engine.send(member.session, "Write b")
    member.end_turn(final_command="touch a")
    operator_turn = await scripted_agents.wait_for_turn("implement")
    operator_turn.end_turn(final_command="touch b")
    with pytest.raises(RequestError, match=r"NOTHING_TO_ACCEPT.*your message"):
        await engine.resolve(member.ticket, "accept")
    assert [item.command.split()[-1] for item in await engine.inbox()] == ["fail|resume|retry"]
    await engine.resolve(member.ticket, "resume")

    async def is_operator_turn_over():
        return (await engine.why(operator_turn.ticket)).state != "running"

    # Otherwise the lead's next turn, which this test never ends, would lock the run's worktree first.
    await wait_until_async(is_operator_turn_over)
    lead.end_turn()
    next_turn = await scripted_agents.wait_for_turn("implement")
    assert (next_turn.ticket, next_turn.run_shell_command("ls").split()) == (
        member.ticket,
        ["a", "b", "shared.txt"],
    )


async def test_stopped_checks_restart_from_the_first(cli_runner, git, engine):
    """The checks restart because the artifacts of the earlier ones were discarded."""
    cli_runner.set_agent_script("touch new")
    check_marker, release_file = cli_runner.directory.parent / "began", cli_runner.directory.parent / "go"
    checks = ["touch built", f"touch {check_marker}; {build_barrier_command(release_file)}; test -e built"]
    run = await engine.submit([{"id": "a", "retries": 0, "checks": checks}])
    await wait_until_async(check_marker.exists)
    await engine.wait(await engine.stop(run))
    release_file.touch()
    assert (await engine.wait(await engine.resume(run))).state == "done"


@pytest.mark.refs("reftable")
async def test_a_turns_own_git_waits_for_the_lock_on_all_refs(cli_runner, git, engine):
    lock = cli_runner.directory / ".git/reftable/tables.list.lock"
    commit = f"touch {lock}; (sleep 1; rm {lock}) & git commit -q --allow-empty -m mine"
    run = await engine.run({"isolation": "worktree", "tasks": [{"id": "a", "run": commit}]})
    assert (run.state, git("log", "-1", "--format=%s", run.branch)) == ("done", "mine")
