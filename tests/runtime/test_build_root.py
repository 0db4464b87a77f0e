"""Build tools receive no path with whitespace, regardless of the home's path."""

import os
import stat
from pathlib import Path

import platformdirs
import pytest
from platformdirs.macos import MacOS

from tests.backends.sessions import BackendSession
from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until_async
from tests.support.repositories import commit_files, configure_worker, run_graph
from watchbill import Engine, build_root
from watchbill.backends.paths import create_temporary_directory
from watchbill.home import Home

MAKEFILE = "check: $(CURDIR)/shared.txt\n\ttrue\n"


@pytest.fixture
def home_with_space(home, monkeypatch):
    """The `home` fixture with a space in its path.

    It is mutated so that its teardown still stops the test's processes.
    """
    object.__setattr__(home, "path", home.path.parent / "Application Support/watchbill")
    monkeypatch.setenv("WATCHBILL_HOME", str(home.path))
    return home


def test_make_succeeds_in_the_worktree_and_prune_removes_all_files(home_with_space, cli_runner, git):
    configure_worker(cli_runner, "echo more >> shared.txt")
    commit_files(cli_runner, git, {"Makefile": MAKEFILE})
    run = run_graph(cli_runner, [{"id": "a", "checks": ["make", 'test "$PYTHONPATH" = "${PYTHONPATH% *}"']}])
    assert get_ticket_states(run) == {"a": "done"}
    root = cli_runner.home.build_root
    assert [path.name for path in root.glob("*/*")] == [run["id"]] * 2
    cli_runner.run_command("merge", run["id"])
    assert cli_runner.run_json("prune", "--older-than", "0")["removed"] == 1
    assert [*root.glob("*/*")] == []


def test_ignored_files_in_the_build_root_prevent_pruning(home_with_space, cli_runner, git):
    configure_worker(cli_runner, "touch source model.bin")
    commit_files(cli_runner, git, {".gitignore": "model.bin\n"})
    cli_runner.run_command("merge", run_graph(cli_runner, [{"id": "a"}])["id"])
    result = cli_runner.run_json("prune", "--older-than", "0")
    assert (result["removed"], "model.bin" in "".join(result["notes"])) == (0, True)


async def test_an_active_run_of_an_existing_home_keeps_its_worktree(
    home_with_space, cli_runner, git, monkeypatch
):
    log, release = cli_runner.directory.with_name("log"), cli_runner.directory.with_name("go")
    graph = {
        "isolation": "worktree",
        "tasks": [{"id": "a", "run": f"pwd >> {log}; {build_barrier_command(release)}; date >a"}],
    }
    with monkeypatch.context() as patch:
        patch.setattr(build_root, "ensure_link", lambda _: None)  # As in 0.1.0.
        async with Engine() as engine:
            old_run = await engine.submit(graph)
            await wait_until_async(log.exists)
    async with Engine() as engine:
        release.touch()
        assert ((await engine.wait(old_run)).state, (await engine.run(graph)).state) == ("done", "done")
    old_directory, new_directory = map(Path, log.read_text().splitlines())
    assert (old_directory.is_relative_to(cli_runner.home.path), " " in str(new_directory)) == (True, False)
    assert git("diff", "--name-only", f"main..watchbill/{old_run}") == "a"
    assert len(cli_runner.home.list_runs_with_worktrees()) == 2


def test_an_agents_temporary_directory_has_no_whitespace(tmp_path):
    session = BackendSession(tmp_path / "a b", "codex", {})
    (home := Home(session.secrets.parent)).create_directories()
    assert create_temporary_directory(session.build_request()).is_relative_to(home.build_root)
    assert home.build_root.parent == tmp_path


def test_a_home_without_whitespace_is_its_own_build_root(home):
    home.create_directories()
    assert home.get_worktree_path("run", "name") == home.path / "worktrees/run/name"


def test_the_build_root_is_private_and_survives_deletion_and_a_home_move(tmp_path):
    (home := Home(tmp_path / "a\tb")).create_directories()
    root = home.build_root
    root.rmdir()
    (moved := Home(home.path.rename(tmp_path / "moved"))).create_directories()
    assert (moved.build_root, stat.S_IMODE(root.stat().st_mode)) == (root, 0o700)


def test_a_build_root_that_became_a_link_is_replaced(tmp_path):
    (home := Home(tmp_path / "a b")).create_directories()
    root = home.build_root
    root.rmdir()
    root.symlink_to(tmp_path)
    home.create_directories()
    assert (home.build_root != root, home.build_root.is_symlink()) == (True, False)


def test_the_build_root_uses_the_fallback_without_a_user_owned_directory(tmp_path, monkeypatch):
    (tmp_path / "fallback").mkdir()
    monkeypatch.setattr(build_root, "_FALLBACK_PARENT", tmp_path / "fallback")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    (home := Home(tmp_path / "a b")).create_directories()
    assert home.build_root.parent == tmp_path / "fallback"


def test_the_default_home_on_macos_has_no_space_unless_it_already_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WATCHBILL_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platformdirs, "user_state_path", lambda name: MacOS(name).user_state_path)
    assert Home.from_path().path == tmp_path / ".local/state/watchbill"
    (existing := tmp_path / "Library/Application Support/watchbill").mkdir(parents=True)
    assert Home.from_path().path == existing
