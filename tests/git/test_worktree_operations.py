import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.git.project import INITIAL_FILES, create_manual_commit, read_files, run_git, write_files
from watchbill.errors import RequestError, UnavailableError
from watchbill.git import environment, worktree_operations
from watchbill.git.worktree import WorktreeRef


def test_sixteen_worktrees_are_created_and_removed_concurrently(project):
    with ThreadPoolExecutor(16) as pool:
        worktrees = list(pool.map(project.fork_worktree, map(str, range(16))))
        assert all(read_files(worktree.path) == INITIAL_FILES for worktree in worktrees)
        assert len(project.list_branches()) == run_git(project.root, "worktree", "list").count("\n") + 1 == 18
        assert not any(
            pool.map(
                lambda worktree: worktree_operations.remove_worktree(
                    worktree, merged_into=project.run_worktree.branch
                ),
                worktrees,
            )
        )
    assert project.list_branches() == ["main", "watchbill/run"]
    assert os.listdir(project.worktrees_directory) == ["run"]
    (run_entry_name,) = os.listdir(project.root / ".git/worktrees")
    assert os.listdir(project.root / ".git/watchbill") == [run_entry_name]


def test_creating_again_preserves_work_and_restores_a_missing_directory(project):
    run_worktree = project.run_worktree
    create_manual_commit(run_worktree.path, {"kept": "1"})
    write_files(run_worktree.path, {"draft": "1"})
    worktree_operations.create_worktree(run_worktree, project.initial_commit)
    assert (run_worktree.path / "draft").exists()
    shutil.rmtree(run_worktree.path)
    run_git(project.root, "pack-refs", "--all")
    worktree_operations.create_worktree(run_worktree, project.initial_commit)
    assert read_files(run_worktree.path) == INITIAL_FILES | {"kept": "1"}
    assert run_git(run_worktree.path, "status", "--porcelain") == ""


def test_a_missing_directory_is_not_committed_as_a_deletion(project):
    worktree = project.fork_worktree("t")
    shutil.rmtree(worktree.path)
    with pytest.raises(UnavailableError, match="is missing"):
        project.commit_worktree(worktree)


def test_a_snapshot_does_not_modify_its_parent(project):
    parent = project.fork_worktree("parent", {"a.txt": "edited\n", "new": "1"})
    index = project.root / run_git(parent.path, "rev-parse", "--git-path", "index")
    before = index.read_bytes()
    index.with_suffix(".lock").touch()
    child = project.fork_worktree("child", parent=parent)
    assert read_files(child.path) == read_files(parent.path)
    assert (index.read_bytes(), worktree_operations.get_tip(parent)) == (before, project.initial_commit)
    assert index.with_suffix(".lock").exists()
    write_files(parent.path, {"later": "1"})
    assert worktree_operations.fork_worktree(child, parent, snapshot=True) == project.base_commits[child]
    run_git(project.root, "branch", "kept", child.branch)
    assert worktree_operations.remove_worktree(child, merged_into="kept") is None
    assert "later" in read_files(project.fork_worktree("child", parent=parent).path)


@pytest.mark.parametrize("switch_command", ["switch -c other", "switch --detach", "switch --detach main"])
def test_work_is_preserved_when_the_agent_switches_branch(project, switch_command):
    worktree = project.fork_worktree("t")
    create_manual_commit(worktree.path, {"first": "1"})
    run_git(worktree.path, *switch_command.split())
    create_manual_commit(worktree.path, {"second": "2"})
    write_files(worktree.path, {"third": "3"})
    assert project.list_committed_paths(project.commit_worktree(worktree)) == {
        *INITIAL_FILES,
        "first",
        "second",
        "third",
    }
    assert run_git(worktree.path, "status", "--porcelain", "--branch") == f"## {worktree.branch}"


def test_work_is_preserved_when_the_agent_renames_its_branch(project):
    worktree = project.fork_worktree("t", {"new": "1"})
    run_git(worktree.path, "branch", "-m", "other")
    assert project.commit_worktree(worktree) == worktree_operations.get_tip(worktree)
    assert project.read_committed_file(worktree.branch, "new") == "1"


def test_an_unfinished_rebase_loses_none_of_its_commits(project):
    worktree = project.fork_worktree("t")
    create_manual_commit(worktree.path, {"first": "1"})
    create_manual_commit(worktree.path, {"second": "2"})
    run_git(worktree.path, "rebase", "--force-rebase", "--exec", "false", "main", check=False)
    write_files(worktree.path, {"third": "3"})
    assert project.list_committed_paths(project.commit_worktree(worktree)) == {
        *INITIAL_FILES,
        "first",
        "second",
        "third",
    }
    assert "rebase" not in run_git(worktree.path, "status")


@pytest.mark.parametrize("command", ["cherry-pick", "revert"])
def test_an_unfinished_cherry_pick_blocks_removal_until_committed(project, command):
    worktree = project.fork_worktree("t")
    picked = create_manual_commit(worktree.path, {"a.txt": "first\n"})
    create_manual_commit(worktree.path, {"a.txt": "second\n"})
    run_git(worktree.path, command, picked, check=False)
    write_files(worktree.path, {"a.txt": "resolved\n"})
    assert "in the middle of" in worktree_operations.remove_worktree_directory(worktree)
    assert project.read_committed_file(project.commit_worktree(worktree), "a.txt") == "resolved"
    assert worktree_operations.remove_worktree_directory(worktree) is None


@pytest.mark.refs("reftable")
def test_the_reftable_lock_is_reported_and_never_removed(project, monkeypatch):
    monkeypatch.setitem(environment._FIXED_SETTINGS, "reftable.lockTimeout", "0")
    worktree = project.fork_worktree("t", {"new": "1"})
    lock = project.root / ".git/reftable/tables.list.lock"
    lock.touch()
    os.utime(lock, (0, 0))
    with pytest.raises(UnavailableError, match=f"remove {lock}$"):
        project.commit_worktree(worktree)
    lock.unlink()
    assert project.read_committed_file(project.commit_worktree(worktree), "new") == "1"


def test_an_agents_unfinished_merge_is_concluded_once_resolved(project):
    worktree = project.fork_worktree("t")
    theirs = create_manual_commit(project.root, {"a.txt": "theirs\n"})
    create_manual_commit(worktree.path, {"a.txt": "ours\n"})
    run_git(worktree.path, "merge", "main", check=False)
    with pytest.raises(RequestError, match=r"CONFLICT_MARKERS.*a\.txt"):
        project.commit_worktree(worktree)
    write_files(worktree.path, {"a.txt": "both\n"})
    assert run_git(project.root, "rev-parse", f"{project.commit_worktree(worktree)}^2") == theirs


@pytest.mark.parametrize("state", ["empty", "committed", "linked"])
def test_a_nested_repository_is_committed_as_files_and_blocks_removal(project, state):
    worktree = project.fork_worktree("t", {"lib/code": "1", "lib/noise.log": "1"})
    run_git(worktree.path / "lib", "init")
    if state != "empty":
        create_manual_commit(worktree.path / "lib", {})
    if state == "linked":
        create_manual_commit(worktree.path, {})
    project.commit_and_merge(worktree)
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {"lib/code": "1"}
    assert "lib" in worktree_operations.remove_worktree(
        worktree, merged_into=project.run_worktree.branch, force_clean=True
    )


@pytest.mark.parametrize("state", ["empty", "committed"])
def test_a_repository_that_replaces_a_file_is_committed_as_files(project, state):
    worktree = project.fork_worktree("t")
    for name in ("a.txt", "src/b.txt"):
        (worktree.path / name).unlink()
    write_files(worktree.path, {"a.txt/code": "1"})
    run_git(worktree.path / "a.txt", "init")
    if state == "committed":
        create_manual_commit(worktree.path / "a.txt", {})
    (worktree.path / "src/b.txt").symlink_to("../a.txt")
    assert project.list_committed_paths(project.commit_worktree(worktree)) == {
        ".gitignore",
        "a.txt/code",
        "src/b.txt",
    }


def test_an_edit_inside_a_submodule_is_rejected(project):
    add_arguments = ("-c", "protocol.file.allow=always", "submodule", "add", str(project.root), "lib")
    worktree = project.fork_worktree("t")
    run_git(worktree.path, *add_arguments)
    project.commit_and_merge(worktree)
    assert "lib" in project.list_committed_paths(project.run_worktree.branch)
    for edited_worktree in (worktree, project.fork_worktree("unpopulated")):
        write_files(edited_worktree.path, {"lib/a.txt": "edited"})
        with pytest.raises(RequestError, match=r"OUT_OF_SCOPE.*lib"):
            project.commit_worktree(edited_worktree)


def test_unusual_file_names_and_modes_are_merged_unchanged(project):
    unusual_files = dict.fromkeys(["-rf", 'a b\n"c"', ":(top)*", "naïve", "a.txt/inside"], "x\r\ny\r\n")
    worktree = project.fork_worktree("t")
    (worktree.path / "a.txt").unlink()
    write_files(worktree.path, unusual_files)
    shutil.rmtree(worktree.path / "src")
    (worktree.path / "src").symlink_to("nowhere")
    (worktree.path / "-rf").chmod(0o755)
    project.commit_and_merge(worktree)
    assert read_files(project.run_worktree.path) == unusual_files | {".gitignore": "*.log\n"}
    assert os.readlink(project.run_worktree.path / "src") == "nowhere"
    assert os.access(project.run_worktree.path / "-rf", os.X_OK)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_a_change_hidden_by_an_index_flag_is_committed(project, flag):
    worktree = project.fork_worktree("t", {"a.txt": "hidden\n"})
    run_git(worktree.path, "update-index", flag, "a.txt")
    assert project.read_committed_file(project.commit_worktree(worktree), "a.txt") == "hidden"


def test_sandbox_placeholders_are_not_committed(project):
    read_only = {".bashrc": "", "src/.mcp.json": "", ".claude/agents": "", "py.typed": "", ".zshrc": "real"}
    worktree = project.fork_worktree("t", read_only | {".profile": ""})
    for name in read_only:
        (worktree.path / name).chmod(0o444)
    assert project.list_committed_paths(project.commit_worktree(worktree)) == {
        *INITIAL_FILES,
        "py.typed",
        ".zshrc",
        ".profile",
    }


def test_changes_outside_the_scope_are_rejected(project):
    worktree = project.fork_worktree("t", {"src/in": "1", "srcs": "1"})
    with pytest.raises(RequestError, match=r"OUT_OF_SCOPE.* srcs$"):
        project.commit_worktree(worktree, "src")
    assert worktree_operations.get_tip(worktree) == project.initial_commit
    (worktree.path / "srcs").unlink()
    assert project.list_committed_paths(project.commit_worktree(worktree, "src/")) == {
        *INITIAL_FILES,
        "src/in",
    }


def test_lines_that_resemble_conflict_markers_are_allowed(project):
    sample = "<<<<<<< ours\n=======\n>>>>>>> theirs\n"
    create_manual_commit(project.run_worktree.path, {"old": sample})
    files = {"old": sample + "more\n", "title": "Heading\n=======\n", "fixture": sample}
    worktree = project.fork_worktree("t", files | {".gitattributes": "fixture conflict-marker-size=32\n"})
    assert project.list_committed_paths(project.commit_worktree(worktree)) >= set(files)


def test_a_failed_commands_changes_are_stashed_to_a_branch(project):
    run_worktree = project.run_worktree
    assert not worktree_operations.stash_to_branch(run_worktree, "watchbill/aside", None)
    manual_commit = create_manual_commit(run_worktree.path, {"committed": "1"})
    write_files(
        run_worktree.path, {"a.txt": "broken", "build.log": "1", ".gitignore": "*.log\nout\n", "out": "1"}
    )
    for _ in range(2):
        assert worktree_operations.stash_to_branch(run_worktree, "watchbill/aside", project.initial_commit)
        assert (worktree_operations.get_tip(run_worktree), read_files(run_worktree.path)) == (
            project.initial_commit,
            INITIAL_FILES | {"build.log": "1"},
        )
    assert project.read_committed_file("watchbill/aside", "out") == "1"
    assert project.read_committed_file("watchbill/aside", "a.txt") == "broken"
    assert manual_commit in run_git(project.root, "rev-list", "watchbill/aside")


def test_only_a_merged_and_clean_worktree_is_removed(project):
    worktree, target_branch = project.fork_worktree("t", {"new": "1"}), project.run_worktree.branch
    assert "uncommitted changes: new" in worktree_operations.remove_worktree(
        worktree, merged_into=target_branch
    )
    assert "uncommitted changes: new" in worktree_operations.remove_worktree_directory(worktree)
    project.commit_worktree(worktree)
    assert "not merged" in worktree_operations.remove_worktree(
        worktree, merged_into=target_branch, force_clean=True
    )
    project.commit_and_merge(worktree)
    assert "not merged" in worktree_operations.remove_worktree(worktree, merged_into=None)
    write_files(worktree.path, {"coverage": "1"})
    assert worktree_operations.remove_worktree(worktree, merged_into=target_branch, force_clean=True) is None
    assert worktree_operations.remove_worktree_directory(project.run_worktree) is None
    assert (project.list_branches(), os.listdir(project.worktrees_directory)) == (["main", target_branch], [])
    run_git(project.root, "merge", target_branch)
    assert worktree_operations.remove_worktree(project.run_worktree, merged_into=None) is None
    assert project.list_branches() == ["main"]


def test_commits_on_a_detached_head_block_removal(project):
    worktree = project.fork_worktree("t")
    run_git(worktree.path, "switch", "--detach")
    create_manual_commit(worktree.path, {"new": "1"})
    assert "has commits" in worktree_operations.remove_worktree(
        worktree, merged_into="main", force_clean=True
    )


def test_the_users_own_worktrees_and_checked_out_branch_survive_removal(project, tmp_path):
    run_git(project.root, "worktree", "add", tmp_path / "unplugged")
    shutil.rmtree(tmp_path / "unplugged")
    assert worktree_operations.remove_worktree_directory(project.run_worktree) is None
    run_git(project.root, "switch", project.run_worktree.branch)
    assert "checked out" in worktree_operations.remove_worktree(project.run_worktree, merged_into=None)
    assert "unplugged" in run_git(project.root, "worktree", "list")


def test_worktree_metadata_is_group_writable_in_a_shared_repository(tmp_path):
    run_git(tmp_path, "init", "--shared=0660", "--template=")
    common_directory = tmp_path / ".git"
    initial_commit = create_manual_commit(tmp_path, INITIAL_FILES)
    worktree_operations.create_worktree(
        WorktreeRef(str(common_directory), tmp_path / "run", "watchbill/run"), initial_commit
    )
    directories = [
        common_directory / "watchbill",
        *(directory for directory, _, _ in os.walk(common_directory / "worktrees")),
    ]
    assert [os.stat(directory).st_mode & 0o777 for directory in directories] == [0o770] * 4
