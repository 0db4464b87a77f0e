"""The engine's direct access to loose refs and objects, verified with git."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.git.project import create_manual_commit, run_git
from watchbill.errors import UnavailableError
from watchbill.git import command as running
from watchbill.git import loose_reader, worktree_operations
from watchbill.git import refs as refs_module
from watchbill.git.command import Git

BRANCH = "watchbill/other"


@pytest.fixture
def refs(project):
    return Git.from_git_directory(project.run_worktree.git_dir)


@pytest.mark.refs("files")
def test_a_simple_ticket_spawns_git_only_for_file_operations(project, monkeypatch):
    commands, spawn = [], running.run_git_process
    monkeypatch.setattr(
        running, "run_git_process", lambda *arguments: commands.append(arguments[0][0]) or spawn(*arguments)
    )
    worktree = project.fork_worktree("t", {"new": "1"})
    tip = project.commit_and_merge(worktree).candidate
    assert run_git(project.root, "reflog", "--format=%H", worktree.branch).split() == [
        tip,
        project.initial_commit,
    ]
    assert (
        worktree_operations.remove_worktree(
            worktree, merged_into=project.run_worktree.branch, force_clean=True
        )
        is None
    )
    assert not {"update-ref", "merge-base", "rev-parse"} & set(commands)
    # Lists the directories that the merge must make writable.
    assert commands.count("diff-tree") == 1
    assert run_git(project.run_worktree.path, "reflog", "--format=%H").split() == [
        tip,
        project.initial_commit,
    ]
    assert os.listdir(project.root / ".git/logs/refs/heads/watchbill") == ["run"]
    assert (project.list_branches(), run_git(project.root, "fsck", "--strict")) == (
        ["main", "watchbill/run"],
        "",
    )


@pytest.mark.parametrize("packed", [False, True])
def test_a_branch_is_updated_only_from_the_expected_commit(project, refs, packed):
    first, second = project.initial_commit, create_manual_commit(project.root, {"new": "1"})
    refs_module.update_branch(refs, BRANCH, None, first)
    if packed:
        run_git(project.root, "pack-refs", "--all")
        run_git(project.root, "branch", "watchbill/loose")
    for wrong_commit in (None, second):
        with pytest.raises(UnavailableError):
            refs_module.update_branch(refs, BRANCH, wrong_commit, second)
    with pytest.raises(UnavailableError):
        refs_module.delete_branch(refs, BRANCH, second)
    refs_module.update_branch(refs, BRANCH, first, second)
    assert run_git(project.root, "rev-parse", BRANCH) == second
    refs_module.delete_branch(refs, BRANCH, second)
    assert BRANCH not in project.list_branches()
    assert not list(project.root.glob(".git/**/*.lock"))


@pytest.mark.parametrize("name", ["a..b", "a.lock", "a.", ".a", "a b", "../../escaped", "below", "run/above"])
def test_a_branch_name_that_git_rejects_is_not_created(project, refs, name):
    run_git(project.root, "branch", "watchbill/below/this")
    run_git(project.root, "pack-refs", "--all")
    run_git(project.root, "branch", "watchbill/loose")
    before = run_git(project.root, "for-each-ref")
    with pytest.raises(UnavailableError):
        refs_module.update_branch(refs, f"watchbill/{name}", None, project.initial_commit)
    assert run_git(project.root, "for-each-ref") == before


def test_a_branch_is_not_updated_to_a_non_commit_object(project, refs):
    for object_id in ("1" * len(project.initial_commit), run_git(project.root, "rev-parse", "HEAD^{tree}")):
        with pytest.raises(UnavailableError):
            refs_module.update_branch(refs, project.run_worktree.branch, project.initial_commit, object_id)
    assert worktree_operations.get_tip(project.run_worktree) == project.initial_commit


def test_updating_a_symbolic_ref_does_not_move_the_users_branch(project, refs):
    tip = project.commit_worktree(project.fork_worktree("t", {"new": "1"}))
    run_git(project.root, "symbolic-ref", f"refs/heads/{BRANCH}", "refs/heads/main")
    refs_module.update_branch(refs, BRANCH, project.initial_commit, tip)
    assert run_git(project.root, "rev-parse", "main", BRANCH).split() == [project.initial_commit, tip]


@pytest.mark.refs("files")
def test_new_refs_use_the_shared_repository_mode(project, refs):
    run_git(project.root, "branch", "-m", "watchbill/run", "moved")
    run_git(project.root, "pack-refs", "--all")
    run_git(project.root, "config", "core.sharedRepository", "0660")
    umask = os.umask(0o077)
    try:
        for name in ("first", "second"):
            refs_module.update_branch(refs, f"watchbill/{name}", None, project.initial_commit)
    finally:
        os.umask(umask)
    created_paths = list(project.root.glob(".git/**/heads/watchbill/*"))
    assert [path.stat().st_mode & 0o777 for path in created_paths] == [0o660] * 4


@pytest.mark.refs("files")
def test_a_lock_replaced_during_a_suspension_is_not_used(project, refs, monkeypatch):
    ref, tip = (
        f"refs/heads/{project.run_worktree.branch}",
        project.commit_worktree(project.fork_worktree("t", {"new": "1"})),
    )
    lock, write_text = refs.common_directory / f"{ref}.lock", loose_reader._write_text

    def replace_lock_then_write(*arguments):
        lock.unlink()
        lock.write_text("another engine's")
        write_text(*arguments)

    monkeypatch.setattr(loose_reader, "_write_text", replace_lock_then_write)
    assert not loose_reader.swap_ref(refs, ref, project.initial_commit, tip)
    assert (worktree_operations.get_tip(project.run_worktree), lock.read_text()) == (
        project.initial_commit,
        "another engine's",
    )


def test_no_ref_update_is_lost_with_a_concurrent_git(project, refs):
    branch = project.run_worktree.branch
    user_script = f"""for n in $(seq 40); do
        old=$(git rev-parse {branch})
        new=$(git -c user.name=A -c user.email=a@b commit-tree -m theirs$n -p $old $old^{{tree}})
        git update-ref refs/heads/{branch} $new $old && echo $new
        test $((n % 4)) = 0 && git pack-refs --all
    done"""
    engine_commits = []
    with ThreadPoolExecutor() as pool:
        user_future = pool.submit(
            subprocess.run, user_script, shell=True, cwd=project.root, capture_output=True
        )
        while not user_future.done() or not engine_commits:
            old_commit = refs_module.get_branch_tip(refs, branch)
            new_commit = refs_module.create_commit(refs, old_commit, [old_commit], "ours")
            try:
                refs_module.update_branch(refs, branch, old_commit, new_commit)
            except UnavailableError:
                continue
            engine_commits.append(new_commit)
    expected_commits = {
        project.initial_commit,
        *engine_commits,
        *user_future.result().stdout.decode().split(),
    }
    assert set(run_git(project.root, "rev-list", branch).split()) == expected_commits
