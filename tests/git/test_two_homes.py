"""Tests that suspend a leader at each git step, run an engine in another home, and then resume the leader."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from tests.git.project import INITIAL_FILES, create_manual_commit, run_git, write_files
from watchbill.errors import UnavailableError
from watchbill.git import command as running
from watchbill.git import loose_reader, remote_transfer, worktree_operations


@pytest.fixture
def url(tmp_path):
    run_git(tmp_path, "init", "--bare", "--template=", "remote.git")
    return str(tmp_path / "remote.git")


@pytest.fixture
def suspension_injector(project, tmp_path, monkeypatch, ref_writer):
    """A function that yields the result of `concurrent_action`, run before an operation and before each of
    its steps.
    """
    directories = (project.root / ".git", project.worktrees_directory)

    def run_with_suspension(operation, concurrent_action, suspend_index):
        step_counter, action_results = itertools.count(), []

        def suspend_if_due():
            if next(step_counter) == suspend_index:
                action_results.append(concurrent_action())

        def run_step(step, *arguments):
            suspend_if_due()
            return step(*arguments)

        with monkeypatch.context() as patch, suppress(UnavailableError):
            patch.setattr(running, "run_git_process", partial(run_step, running.run_git_process))
            patch.setattr(loose_reader, "swap_ref", partial(run_step, loose_reader.swap_ref))
            suspend_if_due()
            operation()
        return action_results

    def iter_action_results(operation, concurrent_action):
        for directory in directories:
            shutil.copytree(directory, tmp_path / "saved" / directory.name)
        for suspend_index in itertools.count():
            if not (action_results := run_with_suspension(operation, concurrent_action, suspend_index)):
                assert suspend_index > 2
                return
            yield action_results[0]
            for directory in directories:
                shutil.rmtree(directory)
                shutil.copytree(tmp_path / "saved" / directory.name, directory)

    return iter_action_results


def restore_in_another_home(worktree):
    other_worktree = replace(worktree, path=worktree.path.parent / "another home" / worktree.path.name)
    worktree_operations.restore_worktree(other_worktree)
    return other_worktree


def advance_branch(worktree):
    return create_manual_commit(restore_in_another_home(worktree).path, {"newer": "1"})


@pytest.mark.parametrize("uncommitted_files", [{}, {"a.txt": "stale\n"}])
def test_pushing_commits_nothing_on_top_of_newer_work(project, url, suspension_injector, uncommitted_files):
    worktree = project.fork_worktree("t", uncommitted_files)
    for newer_commit in suspension_injector(
        lambda: remote_transfer.push_worktree(worktree, url, "refs/sent/t", None),
        lambda: advance_branch(worktree),
    ):
        assert worktree_operations.get_tip(worktree) == newer_commit


def test_pushing_does_not_recreate_a_merged_branch(project, url, suspension_injector):
    worktree = project.fork_worktree("t", {"a.txt": "stale\n"})
    for _ in suspension_injector(
        lambda: remote_transfer.push_worktree(worktree, url, "refs/sent/t", None),
        lambda: run_git(project.root, "update-ref", "-d", f"refs/heads/{worktree.branch}"),
    ):
        assert worktree.branch not in project.list_branches()


def test_committing_does_not_revert_newer_work(project, suspension_injector):
    worktree = project.fork_worktree("t", {"mine": "1"})
    for _ in suspension_injector(lambda: project.commit_worktree(worktree), lambda: advance_branch(worktree)):
        assert "newer" in project.list_committed_paths(worktree.branch)


def test_merging_does_not_revert_newer_work_in_the_parent(project, suspension_injector):
    parent = project.fork_worktree("parent", {"draft": "1"})
    child = project.fork_worktree("child", {"mine": "1"}, parent)
    project.commit_worktree(child)
    for _ in suspension_injector(lambda: project.merge_target(child, parent), lambda: advance_branch(parent)):
        assert "newer" in project.list_committed_paths(parent.branch)


def test_stashing_does_not_remove_newer_commits_from_the_branch(project, suspension_injector):
    run_worktree = project.run_worktree
    create_manual_commit(run_worktree.path, {"failed": "1"})
    for newer_commit in suspension_injector(
        lambda: worktree_operations.stash_to_branch(run_worktree, "watchbill/aside", project.initial_commit),
        lambda: advance_branch(run_worktree),
    ):
        assert worktree_operations.get_tip(run_worktree) == newer_commit


def test_a_suspended_sync_does_not_revert_a_later_commit(project, suspension_injector):
    run_worktree = project.run_worktree
    create_manual_commit(restore_in_another_home(run_worktree).path, {"first": "1"})
    for _ in suspension_injector(
        lambda: worktree_operations.sync_worktree(run_worktree), lambda: advance_branch(run_worktree)
    ):
        assert project.list_committed_paths(
            worktree_operations.commit_worktree(run_worktree, "Work", base=project.initial_commit)
        ) == {
            *INITIAL_FILES,
            "first",
            "newer",
        }


def test_a_push_succeeds_on_retry_after_the_branch_moved(project, url):
    worktree = project.fork_worktree("t")
    advance_branch(worktree)
    write_files(worktree.path, {"mine": "1"})
    with pytest.raises(UnavailableError, match="moved from another checkout"):
        remote_transfer.push_worktree(worktree, url, "refs/sent/t", None)
    commit, _ = remote_transfer.push_worktree(worktree, url, "refs/sent/t", None)
    assert project.list_committed_paths(commit) == {*INITIAL_FILES, "newer", "mine"}
