"""Tests of Watchbill's own sandbox with real bubblewrap."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.sandbox import require_sandbox_support
from watchbill.backends.sandbox import build_sandboxed_command, require_builtin_sandbox
from watchbill.backends.sandbox_policy import Access, SandboxPolicy
from watchbill.errors import RequestError
from watchbill.execution.process.process_spec import ShellCommand
from watchbill.execution.process.processes import ProcessScanner, ProcessSnapshot
from watchbill.execution.process.turn_directory import TurnDirectory
from watchbill.home import MARKER_VARIABLE, Home


class SandboxHarness:
    """A user's home directory, an agent's working directory, and Watchbill's home."""

    def __init__(self, root):
        self.root, self.user, self.directory = root, root / "user", root / "work"
        self.home = Home(root / "state")
        self.turn_directory = TurnDirectory(self.home.get_turn_directory("run", "check.1"))
        self.secrets, self.outputs = self.home.secrets_directory, self.turn_directory.outputs_directory
        for directory in (self.user, self.directory, self.secrets, self.outputs, self.turn_directory.path):
            directory.mkdir(parents=True)
        self.env = {"HOME": str(self.user), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}

    def build_command(self, script, **env):
        command = ShellCommand(text=script, env=self.env | env, is_sandboxed=True, is_strict=False)
        return command.build_command(self.directory, self.turn_directory, self.secrets)

    def run_check(self, script, **env):
        return self.run_command(self.build_command(script, **env))

    def run_command(self, process_command):
        return subprocess.run(
            process_command.argv, env=process_command.env, cwd=self.directory, capture_output=True, text=True
        )


@pytest.fixture
def machine(tmp_path, loopback_only):
    require_sandbox_support()
    return SandboxHarness(tmp_path)


def test_a_check_changes_only_its_directory_and_its_projects_cache(machine):
    (machine.user / ".cache").mkdir()
    allowed = [".", "$TMPDIR", "/tmp", "$XDG_CACHE_HOME"]
    denied = ["..", "$HOME", "$HOME/.cache", machine.outputs, machine.secrets.parent]
    result = machine.run_check(
        "; ".join(f"touch {path}/made && echo '{path}'" for path in (*allowed, *denied))
    )
    assert result.stdout.split()[: len(allowed)] == allowed
    (cache,) = machine.home.path.glob("caches/*")
    assert set(machine.root.rglob("made")) == {machine.directory / "made", cache / "made"}


def test_a_build_root_outside_the_home_is_hidden_and_contains_the_cache(tmp_path, loopback_only):
    require_sandbox_support()
    machine = SandboxHarness(tmp_path / "a b")
    machine.home.create_directories()
    machine.directory, other_worktree = (
        machine.home.get_worktree_path(run, "tree") for run in ("own", "other")
    )
    for worktree in (machine.directory, other_worktree):
        worktree.mkdir(parents=True)
        (worktree / "file").write_text(f"{worktree.parent.name}\n")
    result = machine.run_check(f'cat file {other_worktree}/file; touch "$XDG_CACHE_HOME/made"')
    assert (result.stdout, len([*machine.home.build_root.glob("caches/*/made")])) == ("own\n", 1)


def test_a_check_cannot_read_keys_logins_secrets_or_other_turns(machine):
    files = [".claude/.credentials.json", ".claude.json", ".codex/auth.json", "elsewhere/auth.json"]
    files = [*(machine.user / name for name in files), machine.secrets / "engine.json"]
    files.append(machine.home.get_turn_directory("run", "worker") / "stdout")
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("hush")
    (machine.outputs / "survey").write_text("a reef")
    keys = dict.fromkeys(["ANTHROPIC_AUTH_TOKEN", "NVIDIA_API_KEY", "WATCHBILL_TOKEN"], "hush")
    result = machine.run_check(
        f"env; cat /proc/*/environ {machine.outputs}/survey {' '.join(map(str, files))}",
        **keys,
        CODEX_HOME=str(machine.user / "elsewhere"),
        WATCHBILL_INPUT_API_KEY="meant",
    )
    assert "hush" not in result.stdout
    assert "a reef" in result.stdout
    assert "WATCHBILL_INPUT_API_KEY=meant" in result.stdout


def test_a_symlink_from_one_check_grants_no_access_to_the_next(machine):
    (machine.secrets / "token").write_text("hush")
    cache = {"UV_CACHE_DIR": str(machine.user / ".cache/uv")}
    assert (
        machine.run_check(f"ln -s ~ $UV_CACHE_DIR && ln -s {machine.secrets}/token .git", **cache).returncode
        == 0
    )
    assert machine.run_check("touch ~/made $UV_CACHE_DIR/made; cat .git", **cache).stdout == ""
    assert not (machine.user / "made").exists()


def test_the_exit_status_is_propagated(machine):
    assert [machine.run_check(script).returncode for script in ("true", "exit 7", "nonesuch")] == [0, 7, 127]


def test_git_reads_a_linked_worktree_and_cannot_change_the_repository(machine):
    machine.env |= {
        f"GIT_{role}_{field}": "a@b" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
    }
    setup = "git init -q main; cd main; git commit -q --allow-empty -m Launched; git worktree add -q ../work"
    subprocess.run(setup, shell=True, cwd=machine.root, env=machine.env, check=True)
    result = machine.run_check("touch new; git status --short && git diff && git log --format=%s")
    assert (result.returncode, result.stdout) == (0, "?? new\nLaunched\n")
    assert "Read-only" in machine.run_check("git add new").stderr
    assert "Read-only" in machine.run_check("echo gitdir: elsewhere >.git").stderr


@pytest.mark.parametrize("command", ["pytest -q", "uv run --offline pytest -q", "npm test"])
def test_common_test_runners_succeed_in_the_sandbox(machine, command):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"{program} is not installed")
    files = {
        "test_it.py": "def test_it(tmp_path): (tmp_path / 'f').touch(); open('ran', 'w').close()",
        "pyproject.toml": "[project]\nname = 'it'\nversion = '1'",
        "package.json": '{"scripts": {"test": "touch ran"}}',
    }
    for name, text in files.items():
        (machine.directory / name).write_text(text)
    result = machine.run_check(command, UV_PYTHON=sys.executable, npm_config_update_notifier="false")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (machine.directory / "ran").exists()


@pytest.mark.parametrize("network", [True, False])
def test_the_network_is_available_only_if_enabled(machine, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        argv = (sys.executable, "-c", f"import socket; socket.create_connection({server.getsockname()})")
        process_command = build_sandboxed_command(
            argv, machine.env, SandboxPolicy({machine.directory: Access.WRITE}, (), {}, network)
        )
        assert (machine.run_command(process_command).returncode == 0) == network


def test_the_rule_for_the_deepest_path_applies(machine):
    (machine.root / "beside").write_text("hush")
    argv = ("/bin/sh", "-c", "touch made; ls ..")
    rules = {machine.directory: Access.WRITE, machine.root: Access.NONE}
    process_command = build_sandboxed_command(
        argv, machine.env, SandboxPolicy(rules, (), {}, has_network=False)
    )
    assert machine.run_command(process_command).stdout == "work\n"
    assert (machine.directory / "made").exists()


def test_the_sandbox_outlives_its_parent_and_the_marker_finds_all_its_processes(machine):
    directory = machine.root / "state/run/turn"
    process_command = machine.build_command(
        "setsid env -i sleep 600 & echo up; sleep 600", **{MARKER_VARIABLE: str(directory)}
    )
    orphan = ["/bin/sh", "-c", '"$@" &', "sh", *process_command.argv]
    with subprocess.Popen(
        orphan, env=process_command.env, stdout=subprocess.PIPE, start_new_session=True
    ) as parent:
        parent.wait()
        try:
            assert parent.stdout.readline() == b"up\n"
            assert ProcessSnapshot().find_processes(directory)
        finally:
            asyncio.run(ProcessScanner().kill_processes(directory))
        # EOF arrives only after the last writer has exited.
        assert parent.stdout.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="macOS needs nothing installed")
def test_a_missing_or_forbidden_sandbox_is_rejected_with_a_remediation(tmp_path):
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: .*apt install bubblewrap.*sandbox: off"):
        require_builtin_sandbox({"PATH": str(tmp_path)})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho No permission >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: .*\(No permission\).*user namespaces"):
        require_builtin_sandbox({"PATH": str(tmp_path)})
