"""Tests of the timeouts and scope cancellation of git commands."""

import fcntl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import psutil
import pytest

from tests.support.cli_runner import wait_until
from watchbill.execution.process.processes import is_alive
from watchbill.git import cancellation, filesystem
from watchbill.git.cancellation import CancelScope, GitCancelledError, GitTimeoutError
from watchbill.git.command import Git


def build_hanging_git(project, script):
    return Git(
        project.root / ".git", project.root / ".git", project.root, settings={"alias.hang": f"!{script}"}
    )


@pytest.mark.parametrize("script", ["sleep 600", "trap '' TERM; sleep 600"])
def test_a_command_outside_any_scope_times_out(project, monkeypatch, script):
    git = build_hanging_git(project, script)
    git.read_overrides()
    monkeypatch.setattr(cancellation, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(cancellation, "_KILL_DELAY_SECONDS", 0.1)
    with pytest.raises(GitTimeoutError, match=r"`git hang` in .* did not finish within 0\.5 s"):
        git("hang")


def test_a_wait_for_a_lock_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(cancellation, "TIMEOUT_SECONDS", 0.05)
    with (tmp_path / "lock").open("ab") as owner:
        fcntl.flock(owner, fcntl.LOCK_EX)
        with pytest.raises(GitTimeoutError, match="lock"), filesystem.lock_file(tmp_path / "lock"):
            pass


def test_cancelling_kills_a_child_in_another_session_and_no_unrelated_process(project, tmp_path):
    pid_file, scope, context = tmp_path / "pid", CancelScope(), copy_context()
    child = f"import os, time; os.setsid(); open('{pid_file}', 'w').write(str(os.getpid())); time.sleep(600)"
    git = build_hanging_git(project, f'{sys.executable} -c "{child}"')
    context.run(cancellation.current_scope.set, scope)
    with subprocess.Popen(["sleep", "600"]) as unrelated, ThreadPoolExecutor() as pool:
        try:
            result = pool.submit(context.run, git, "hang")
            process = psutil.Process(int(wait_until(lambda: pid_file.exists() and pid_file.read_text())))
            scope.set_cancellation(True, 0.05)
            with pytest.raises(GitCancelledError):
                result.result()
            wait_until(lambda: not is_alive(process))
            assert unrelated.poll() is None
        finally:
            unrelated.kill()
