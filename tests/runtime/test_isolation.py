"""The settings that a run inherits from the user's repository and shell, and worktree creation failures."""

import asyncio
import fcntl
import os
import stat

import psutil
import pytest

from tests.support.cli_runner import wait_until_async
from watchbill.commands import workspace_registry
from watchbill.errors import RequestError
from watchbill.git import cancellation, filesystem
from watchbill.graphs.plan import Plan
from watchbill.home import Home


@pytest.mark.parametrize("isolation", [{}, {"isolation": "worktree"}])
@pytest.mark.parametrize(
    "commands",
    [["branch watchbill", "branch watchbill-runs"], ["switch --orphan empty"], ["config core.bare true"]],
)
async def test_a_run_never_falls_back_to_the_checkout(cli_runner, git, engine, commands, isolation):
    cli_runner.set_agent_script("echo agent > notes.txt")
    cli_runner.write_file("notes.txt", "uncommitted\n")
    for command in commands:
        git(*command.split())
    with pytest.raises(RequestError, match=r"NO_WORKTREE.*`isolation: none`"):
        await engine.run({**isolation, "tasks": [{"id": "a"}]})
    assert cli_runner.read_lines("notes.txt") == ["uncommitted"]


def test_a_session_never_falls_back_to_the_checkout(cli_runner, git, tmp_path):
    git("switch", "--orphan", "empty")
    with pytest.raises(RequestError, match=r"NO_WORKTREE.*no commit yet.*`isolation: none`"):
        workspace_registry.create_session_worktree(
            Home(tmp_path), "run", object.__new__(Plan), "session", str(cli_runner.directory)
        )


async def test_outside_a_repository_an_explicit_worktree_is_rejected(cli_runner, engine):
    with pytest.raises(RequestError, match=r"NO_WORKTREE.*not in a git repository.*`isolation: none`"):
        await engine.run({"isolation": "worktree", "tasks": [{"id": "a", "run": "true"}]})


async def test_a_run_succeeds_with_an_existing_watchbill_branch_and_a_local_filter(cli_runner, git, engine):
    git("switch", "--quiet", "--create", "watchbill")
    git("config", "filter.redact.clean", "sed s/password=.*/password=REDACTED/")
    cli_runner.write_file(".git/info/attributes", "*.conf filter=redact\n")
    cli_runner.set_agent_script("git config filter.redact.clean cat; echo password=DUMMY > app.conf")
    run = await engine.run([{"id": "a"}])
    assert (run.state, run.branch) == ("done", f"watchbill-runs/{run.id}")
    assert not (cli_runner.directory / "app.conf").exists()
    await asyncio.to_thread(cli_runner.run_command, "merge", run.id)
    assert git("show", "watchbill:app.conf") == "password=REDACTED"


async def test_turns_inherit_the_submitters_umask(cli_runner, engine):
    cli_runner.set_agent_script("touch by-agent")
    graph = [{"id": "a", "run": "touch by-command", "checks": "touch by-check"}, {"id": "b"}]
    previous = os.umask(0o027)
    try:
        run_id = await engine.submit(
            [{"id": "gate", "run": "true", "approval": True}]
            + [{**task, "dependencies": "gate"} for task in graph]
        )
    finally:
        os.umask(previous)
    await engine.wait(run_id)
    await engine.approve(run_id)
    await engine.wait(run_id)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in cli_runner.directory.glob("by-*")}
    assert modes == {"by-agent": 0o640, "by-command": 0o640, "by-check": 0o640}


@pytest.mark.parametrize("trap", ["", "trap '' TERM; "])
async def test_stop_kills_a_hung_git_and_resume_repeats_no_work(
    cli_runner, git, engine, monkeypatch, tmp_path, trap
):
    monkeypatch.setattr(cancellation, "GRACE_SECONDS", 0.2)
    pid_file = tmp_path / "filter.pid"
    git("config", "--global", "filter.slow.clean", f"{trap}echo $$ > {pid_file}; sleep 60")
    cli_runner.write_file(".git/info/attributes", "*.dat filter=slow\n")
    cli_runner.set_agent_script(f"echo once >> {cli_runner.directory}/../effects; echo x > a.dat")
    run_id = await engine.submit([{"id": "a"}])
    await wait_until_async(lambda: pid_file.exists() and pid_file.read_text())
    process = psutil.Process(int(pid_file.read_text()))
    await engine.stop(run_id)
    assert (await asyncio.wait_for(engine.wait(run_id), 20)).state == "stopped"
    await wait_until_async(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    git("config", "--global", "filter.slow.clean", "cat")
    await engine.resume(run_id)
    run = await engine.wait(run_id)
    assert (run.state, git("show", f"{run.branch}:a.dat"), cli_runner.read_lines("../effects")) == (
        "done",
        "x",
        ["once"],
    )


async def test_a_stopped_run_does_not_wait_for_a_held_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(cancellation, "GRACE_SECONDS", 0.05)
    scope = cancellation.CancelScope()
    scope.set_cancellation(True)
    token = cancellation.current_scope.set(scope)
    with (tmp_path / "lock").open("ab") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with (
            pytest.raises(cancellation.GitCancelledError, match="lock"),
            filesystem.lock_file(tmp_path / "lock"),
        ):
            pass
    cancellation.current_scope.reset(token)
