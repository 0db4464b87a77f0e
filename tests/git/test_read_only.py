"""Directories whose permissions forbid removing their entries."""

import os
import pickle
import subprocess
import sys
from functools import partial

import pytest

from tests.git.project import INITIAL_FILES, read_files, run_git
from tests.support.cli_runner import ENFORCE_PERMISSIONS_PREFIX
from watchbill.git import filesystem, worktree_operations

STRAY_FILE_SCRIPTS = {
    "empty": "mkdir -p cache/empty; chmod a-w cache",
    "empty in a committed one": "mkdir src/empty; chmod a-w src",
    "empty at the top": "mkdir empty; chmod a-w .",
    "unreadable": "mkdir -p cache/deep; touch cache/deep/junk; chmod 0 cache/deep cache",
}


def run_unprivileged(*calls):
    """Run `calls` in a process that is subject to file permissions, which root is not."""
    program = "import pickle, sys\nfor call in pickle.load(sys.stdin.buffer): call()"
    result = subprocess.run(
        [*ENFORCE_PERMISSIONS_PREFIX, sys.executable, "-c", program],
        input=pickle.dumps(calls),
        capture_output=True,
        check=False,
    )
    assert not result.returncode, result.stderr.decode()


def run_script(directory, script):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("script", STRAY_FILE_SCRIPTS.values(), ids=STRAY_FILE_SCRIPTS)
def test_files_from_a_check_are_deleted_regardless_of_permissions(project, script):
    run_script(project.run_worktree.path, script)
    before = {project.run_worktree.path / name for name in (*INITIAL_FILES, "src", ".git")}
    run_unprivileged(partial(worktree_operations.clean_after_checks, project.run_worktree, passed=True))
    assert set(project.run_worktree.path.rglob("*")) == before


def test_a_reviewers_changes_are_reverted_in_a_read_only_directory(project):
    run_script(project.run_worktree.path, "echo changed > src/b.txt; touch src/new; chmod a-w src")
    run_unprivileged(partial(worktree_operations.discard_check_changes, project.run_worktree))
    assert read_files(project.run_worktree.path) == INITIAL_FILES


@pytest.mark.parametrize("change", ["rm src/b.txt", "echo new > src/b.txt"], ids=["deletion", "edit"])
@pytest.mark.parametrize("scenario", ["landing", "landing on an edit", "another checkout"])
def test_a_change_applies_in_a_read_only_directory_and_survives_the_next_commit(project, change, scenario):
    parent = project.fork_worktree("parent")
    child = project.fork_worktree("child", parent=parent)
    run_script(child.path, f"{change}; echo child > a.txt")
    tip, expected = project.commit_worktree(child), read_files(child.path)
    if scenario == "another checkout":
        run_git(project.root, "update-ref", f"refs/heads/{parent.branch}", tip)
        apply_change = partial(
            worktree_operations.commit_worktree, parent, "Work", base=project.initial_commit, scope=None
        )
    else:
        apply_change = partial(project.land_candidate, project.merge_target(child, parent), parent)
    if scenario == "landing on an edit":
        run_script(parent.path, "echo stray > a.txt; mkdir shut; touch shut/stray; chmod a-w shut")
    run_script(parent.path, "chmod a-w src")
    run_unprivileged(apply_change)
    assert (read_files(parent.path), project.commit_worktree(parent)) == (expected, tip)


def test_a_worktree_that_is_itself_read_only_is_removed(project):
    run_script(project.run_worktree.path, "chmod -R a-w .")
    run_unprivileged(partial(worktree_operations.remove_worktree_directory, project.run_worktree))
    assert not os.listdir(project.worktrees_directory)


def test_ignored_and_symlinked_directories_keep_their_permissions(project, tmp_path):
    store, worktree_path = tmp_path / "store", project.run_worktree.path
    run_script(
        tmp_path,
        "mkdir -p store/inner doomed; ln -s ../store doomed/link; chmod a-w store/inner store doomed",
    )
    run_script(
        worktree_path,
        f"mkdir cache kept.log; ln -s {store} cache/link; ln -s {store} link; chmod a-w cache kept.log",
    )
    run_unprivileged(
        partial(filesystem.make_paths_removable, worktree_path, ["link", "link/inner/file"]),
        partial(worktree_operations.clean_after_checks, project.run_worktree, passed=True),
        partial(filesystem.delete_path, tmp_path / "doomed"),
    )
    assert not any(
        path.exists() for path in (worktree_path / "cache", worktree_path / "link", tmp_path / "doomed")
    )
    assert not any(get_mode(path) & 0o200 for path in (store, store / "inner", worktree_path / "kept.log"))
