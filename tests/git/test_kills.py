"""Idempotency tests that interrupt each operation at each git step and then repeat the operation."""

import fcntl
import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.git.project import INITIAL_FILES, create_manual_commit, read_files, run_git, write_files
from watchbill.git import candidate_checkout, loose_reader, worktree_operations
from watchbill.git import command as running
from watchbill.git.merge import MergeConflict

MERGED_FILES = INITIAL_FILES | {"mine": "1", "theirs": "1"}


class SimulatedKillError(BaseException):
    pass


def list_git_lock_targets(arguments, cwd, env, *other_arguments):
    common_directory, private_directory = Path(env["GIT_COMMON_DIR"]), Path(env["GIT_DIR"])
    if arguments[0] in ("update-index", "read-tree"):
        return [Path(env.get("GIT_INDEX_FILE", private_directory / "index"))]
    if arguments[0] != "update-ref":
        return []
    if (common_directory / "reftable").exists():
        return [private_directory / "reftable/tables.list"] * (private_directory != common_directory)
    refs = [common_directory / argument for argument in arguments if argument.startswith("refs/")]
    return (
        refs
        + [common_directory / "packed-refs"] * ("-d" in arguments)
        + [private_directory / "HEAD"] * (private_directory != common_directory)
    )


def list_engine_lock_targets(run_git, ref, *values):
    return [] if run_git.has_reftable else [run_git.common_directory / ref]


def create_stale_locks(paths):
    """Create an old lock file for each of `paths`, as a killed process would leave."""
    for lock in (Path(f"{path}.lock") for path in paths):
        write_files(lock.parent, {lock.name: ""})
        os.utime(lock, (0, 0))


@pytest.fixture
def kill_injector(project, tmp_path, monkeypatch, ref_writer):
    """A function that yields an operation's result when retried after a kill following or during each of its
    steps.
    """
    directories = (project.root / ".git", project.worktrees_directory)

    def run_until_killed(operation, kill_index):
        step_counter = itertools.count()

        def wrap_step(step, list_lock_targets):
            def run_step(*arguments):
                if (locks := list_lock_targets(*arguments)) and next(step_counter) == kill_index:
                    create_stale_locks(locks)
                    raise SimulatedKillError
                result = step(*arguments)
                if next(step_counter) == kill_index:
                    raise SimulatedKillError
                return result

            return run_step

        with monkeypatch.context() as patch:
            patch.setattr(
                running, "run_git_process", wrap_step(running.run_git_process, list_git_lock_targets)
            )
            for name in ("swap_ref", "delete_ref"):
                patch.setattr(
                    loose_reader, name, wrap_step(getattr(loose_reader, name), list_engine_lock_targets)
                )
            try:
                operation()
            except SimulatedKillError:
                return True
        return False

    def iter_retry_results(operation):
        for directory in directories:
            shutil.copytree(directory, tmp_path / "saved" / directory.name)
        for kill_index in itertools.count():
            was_killed = run_until_killed(operation, kill_index)
            yield operation()
            if not was_killed:
                assert kill_index > 1
                return
            for directory in directories:
                shutil.rmtree(directory)
                shutil.copytree(tmp_path / "saved" / directory.name, directory)

    return iter_retry_results


def test_fork_is_idempotent_after_a_kill(project, kill_injector):
    parent, child = project.fork_worktree("parent", {"draft": "1"}), project.get_worktree("child")
    for base in kill_injector(lambda: worktree_operations.fork_worktree(child, parent, snapshot=True)):
        assert (worktree_operations.get_tip(child), read_files(child.path)) == (
            base,
            INITIAL_FILES | {"draft": "1"},
        )
        assert sorted(os.listdir(project.worktrees_directory)) == ["child", "parent", "run"]


def test_commit_is_idempotent_after_a_kill(project, kill_injector):
    worktree = project.fork_worktree("t", {"mine": "1"})
    for tip in kill_injector(lambda: project.commit_worktree(worktree)):
        assert run_git(project.root, "rev-list", worktree.branch).split() == [tip, project.initial_commit]
        assert project.list_committed_paths(tip) == {*INITIAL_FILES, "mine"}


def test_commit_on_a_detached_head_is_idempotent_after_a_kill(project, kill_injector):
    worktree = project.fork_worktree("t")
    create_manual_commit(worktree.path, {"theirs": "1"})
    run_git(worktree.path, "switch", "--detach", "main")
    write_files(worktree.path, {"mine": "1"})
    for tip in kill_injector(lambda: project.commit_worktree(worktree)):
        assert (project.list_committed_paths(tip), read_files(worktree.path)) == (
            set(MERGED_FILES),
            MERGED_FILES,
        )


def test_merge_into_a_dirty_parent_is_idempotent_after_a_kill(project, kill_injector):
    parent = project.fork_worktree("parent", {"theirs": "draft"})
    child = project.fork_worktree("child", {"mine": "1"}, parent)
    project.commit_worktree(child)
    write_files(parent.path, {"theirs": "1"})
    for merge_candidate in kill_injector(lambda: project.merge_target(child, parent)):
        assert run_git(project.root, "log", "-1", "--format=%P", merge_candidate.candidate) == (
            worktree_operations.get_tip(parent)
        )
        assert project.list_committed_paths(merge_candidate.candidate) == set(MERGED_FILES)


def test_a_worktree_returns_to_its_own_commit_after_a_kill_during_a_checkout(project, kill_injector):
    other, worktree = (
        project.fork_worktree("other", {"theirs": "1"}),
        project.fork_worktree("t", {"mine": "1"}),
    )
    project.commit_worktree(other)
    own_commit, own_files = project.commit_worktree(worktree), read_files(worktree.path)
    candidate = project.merge_target(worktree, candidate=project.merge_target(other).candidate).candidate
    for _ in kill_injector(lambda: candidate_checkout.check_out_candidate(worktree, candidate, own_commit)):
        assert (worktree_operations.get_tip(worktree), read_files(worktree.path)) == (candidate, MERGED_FILES)
        candidate_checkout.restore_own_commit(worktree, None, [candidate], "watchbill/backup")
        assert (project.commit_worktree(worktree), read_files(worktree.path)) == (own_commit, own_files)


def test_a_conflicting_merge_is_idempotent_after_a_kill(project, kill_injector):
    worktree = project.fork_worktree("t", {"a.txt": "mine\n"})
    project.commit_worktree(worktree)
    target_tip = create_manual_commit(project.run_worktree.path, {"a.txt": "theirs\n"})
    for conflict in kill_injector(lambda: project.merge_target(worktree)):
        assert conflict == MergeConflict(("a.txt",))
        assert read_files(worktree.path)["a.txt"].count("<<<<<<<") == 1
        assert run_git(worktree.path, "rev-parse", "MERGE_HEAD") == target_tip


def test_advancing_the_target_is_idempotent_after_a_kill(project, kill_injector):
    worktree = project.fork_worktree("t", {"mine": "1", "a.txt": "edited"})
    project.commit_worktree(worktree)
    merge_candidate = project.merge_target(worktree)
    for is_merged in kill_injector(lambda: project.land_candidate(merge_candidate)):
        assert is_merged
        assert (worktree_operations.get_tip(project.run_worktree), read_files(project.run_worktree.path)) == (
            merge_candidate.candidate,
            read_files(worktree.path),
        )
        assert run_git(project.run_worktree.path, "status", "--porcelain") == ""
        assert len(project.list_branches()) == 3


def test_stash_to_branch_is_idempotent_after_a_kill(project, kill_injector):
    create_manual_commit(project.run_worktree.path, {"theirs": "1"})
    write_files(project.run_worktree.path, {"mine": "1"})
    for is_saved in kill_injector(
        lambda: worktree_operations.stash_to_branch(
            project.run_worktree, "watchbill/aside", project.initial_commit
        )
    ):
        assert is_saved
        assert (worktree_operations.get_tip(project.run_worktree), read_files(project.run_worktree.path)) == (
            project.initial_commit,
            INITIAL_FILES,
        )
        assert project.list_committed_paths("watchbill/aside") == set(MERGED_FILES)


@pytest.mark.refs("files")
def test_a_reflog_entry_without_its_ref_update_is_ignored(project, monkeypatch):
    create_manual_commit(project.run_worktree.path, {"a.txt": "committed"})
    write_files(project.run_worktree.path, {"a.txt": "left"})
    append_entry = loose_reader._append_reflog_entry

    def append_then_kill(reflog_path, *arguments):
        append_entry(reflog_path, *arguments)
        if reflog_path.name == "HEAD":
            raise SimulatedKillError

    with monkeypatch.context() as patch:
        patch.setattr(loose_reader, "_append_reflog_entry", append_then_kill)
        with pytest.raises(SimulatedKillError):
            worktree_operations.stash_to_branch(
                project.run_worktree, "watchbill/aside", project.initial_commit
            )
    assert worktree_operations.stash_to_branch(
        project.run_worktree, "watchbill/aside", project.initial_commit
    )
    assert (
        read_files(project.run_worktree.path),
        project.read_committed_file("watchbill/aside", "a.txt"),
    ) == (INITIAL_FILES, "left")


def test_removal_is_idempotent_after_a_kill(project, kill_injector):
    worktree = project.fork_worktree("t")
    for reason in kill_injector(lambda: worktree_operations.remove_worktree(worktree, merged_into="main")):
        assert (reason, os.listdir(project.worktrees_directory)) == (None, ["run"])
        assert project.list_branches() == ["main", "watchbill/run"]
        assert not list(project.root.glob(".git/**/*.lock"))


ADVANCE_TARGET_SCRIPT = """
import sys, pathlib
from watchbill.git import merge, worktree
git_dir, path, branch, candidate, onto = sys.argv[1:]
target = worktree.WorktreeRef(git_dir, pathlib.Path(path), branch)
merge.advance_target_branch(target, onto, candidate)
"""


@pytest.mark.parametrize("should_kill_git", [False, True])
def test_a_merge_recovers_from_sigkill_during_checkout(project, global_config, tmp_path, should_kill_git):
    run_worktree, fifo_path = project.run_worktree, tmp_path / "gate"
    worktree = project.fork_worktree(
        "t", {".gitattributes": "slow filter=gate\n", "a.txt": "edited", "slow": "1"}
    )
    project.commit_worktree(worktree)
    merge_candidate = project.merge_target(worktree)
    os.mkfifo(fifo_path)
    global_config.write_text(f'[filter "gate"]\nsmudge = "cat {fifo_path}; cat"\n')
    arguments = [
        run_worktree.git_dir,
        run_worktree.path,
        run_worktree.branch,
        merge_candidate.candidate,
        merge_candidate.parent,
    ]
    with (
        subprocess.Popen([sys.executable, "-c", ADVANCE_TARGET_SCRIPT, *arguments]) as engine,
        ThreadPoolExecutor() as pool,
    ):
        with fifo_path.open("w"):
            [orphan] = psutil.Process(engine.pid).children()
            engine.kill()
            engine.wait()
            global_config.unlink()
            [index_lock] = project.root.glob(".git/worktrees/*/index.lock")
            os.utime(index_lock, (0, 0))
            if should_kill_git:
                orphan.kill()
            [lock] = project.root.glob(".git/watchbill/*.lock")
            with lock.open() as file, pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            retry_future = pool.submit(project.land_candidate, merge_candidate)
        assert retry_future.result()
    assert read_files(run_worktree.path) == read_files(worktree.path)
    assert (run_git(run_worktree.path, "status", "--porcelain"), len(project.list_branches())) == ("", 3)
