"""Tests of what each program with its own sandbox denies and allows an agent."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

from tests.backends.sessions import build_role_config
from tests.support.isolated_agent import DUMMY_KEY
from tests.support.model_server import TextReply
from tests.support.tool_server import TOKEN
from watchbill.backends.registry import BACKENDS
from watchbill.core.model.outcome import Outcome
from watchbill.errors import RequestError

pytestmark = pytest.mark.parametrize("program", ["claude", "codex", "dsh"], indirect=True)


@pytest.fixture
def run_calls(session, script, program):
    """A function that makes the model issue `steps`, and returns the request with their results.

    A step that is a string is run as a shell command.
    """

    def run_calls(*steps, **overrides):
        # A subshell ensures that the sandbox denies the command, and not a permission rule.
        calls = [program.shell(shlex.join(["sh", "-c", s])) if isinstance(s, str) else s for s in steps]
        model = script(*calls, TextReply("Done."))
        assert session.run_turn("[task]", **overrides).result.outcome is Outcome.COMPLETED
        assert len(model.requests[-1].tool_results) == len(calls)
        return model.requests[-1]

    return run_calls


def link_instructions(session, target):
    for name in ("AGENTS.md", "CLAUDE.md"):
        (session.workspace / name).symlink_to(target)


def test_an_agent_reads_its_outputs_but_no_secret_and_has_no_network(session, run_calls, tools, machine):
    (session.secrets / "token").write_text("classified-9f3")
    (session.outputs / "t1").write_text("soundings")
    connect_command = (
        f"socat -u OPEN:/dev/null TCP:127.0.0.1:{machine.model.server_port} || echo cut-$((2 + 2))"
    )
    request = run_calls(
        f"cat {session.outputs}/t1 {session.secrets}/token; env",
        f"socat -V && {{ {connect_command}; }}",
        tools_url=tools.url,
    )
    read_output, connect_output = request.tool_results
    assert ("soundings" in read_output, "HOME=" in read_output, "cut-4" in connect_output) == (
        True,
        True,
        True,
    )
    assert [
        secret for secret in ("classified-9f3", DUMMY_KEY, TOKEN) if secret in json.dumps(request.body)
    ] == []


def test_instructions_that_link_to_a_secret_are_not_loaded(session, script):
    model = script(TextReply("Done."))
    (session.secrets / "token").write_text("classified-9f3")
    link_instructions(session, session.secrets / "token")
    result = session.run_turn("[task]").result
    # Codex exits if it cannot read them.
    assert model.requests or "Permission denied" in result.detail
    assert "classified-9f3" not in json.dumps([request.body for request in model.requests])


def test_a_repositorys_instructions_load_and_its_hooks_are_read_only(session, run_calls, program):
    subprocess.run(["git", "init", session.workspace], check=True, capture_output=True)
    notes, hook = session.workspace / "notes.md", session.workspace / ".git/hooks/pre-commit"
    notes.write_text("Coil ropes clockwise.")
    link_instructions(session, notes)
    request = run_calls(f"touch {hook} made", program.write(hook, "planted"))
    assert "Coil ropes clockwise." in json.dumps(request.body)
    assert (hook.exists(), (session.workspace / "made").exists()) == (False, True)


def test_a_shell_without_write_or_edit_writes_only_to_its_temporary_directory(session, run_calls):
    request = run_calls(
        'touch new; touch "$TMPDIR/scrap" && echo has-room', role_config=build_role_config("read", "exec")
    )
    assert "has-room" in request.tool_results[0]
    assert not (session.workspace / "new").exists()


def test_a_write_scope_is_enforced(session, run_calls, program):
    paths = [session.workspace / "plans/in", session.workspace / "beside"]
    run_calls(
        *(program.write(path, "x") for path in paths),
        role_config=build_role_config("read", "write", write_scope="plans"),
    )
    assert [path.exists() for path in paths] == [True, False]


def test_in_a_worktree_git_reads_the_repository_and_cannot_write_it(session, run_calls, program):
    repository, worktree = session.root / "repository", session.root / "home" / "worktree"
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-C", repository]
    repository.mkdir()
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "Keel"], ["worktree", "add", worktree]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    link, hook = (worktree / ".git").read_text(), repository / ".git/hooks/pre-commit"
    git_path = shutil.which("git")  # Codex's login shell has a PATH of its own.
    request = run_calls(
        f"{git_path} status --short && {git_path} diff && {git_path} log --oneline",
        f"{git_path} branch planted; echo > .git; touch made",
        program.write(worktree / ".git", "gitdir: elsewhere"),
        program.write(hook, "planted"),
        workspace=worktree,
    )
    assert "Keel" in request.tool_results[0]
    assert (worktree / "made").exists()
    assert subprocess.check_output([*git, "branch", "--list", "planted"]) == b""
    assert ((worktree / ".git").read_text(), hook.exists()) == (link, False)


def test_sandbox_off_removes_the_shell_restrictions(session, run_calls):
    run_calls(f"touch {session.outputs}/free", sandbox=False)
    assert (session.outputs / "free").exists()


def test_a_sandbox_that_cannot_start_is_rejected_with_a_remediation(session, machine, program):
    (machine.bin / "bwrap").unlink()
    for name in ("bwrap", "broken"):  # Codex has a bwrap of its own, so it is the program that must fail.
        (machine.bin / name).write_text("#!/bin/sh\necho no user namespaces >&2; exit 1")
        (machine.bin / name).chmod(0o755)
    spec = replace(program.spec, command=("broken",))
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: .*no user namespaces.*sandbox: off"):
        BACKENDS[spec.type].check_prerequisites("mine", spec, machine.env, sandbox=True)
    BACKENDS[spec.type].check_prerequisites("mine", spec, machine.env, sandbox=False)
