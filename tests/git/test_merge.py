import pytest

from tests.git.project import INITIAL_FILES, create_manual_commit, read_files, run_git, write_files
from watchbill.errors import RequestError
from watchbill.git import candidate_checkout, merge, worktree_operations
from watchbill.git.merge import MergeCandidate, MergeConflict


@pytest.fixture
def conflicted_worktree(project):
    """The worktree of the second of two tickets that edited the same line."""
    first = project.fork_worktree("first", {"src/b.txt": "first\n", "elsewhere": "1"})
    second = project.fork_worktree("second", {"src/b.txt": "second\n"})
    project.commit_and_merge(first)
    project.commit_worktree(second)
    write_files(second.path, {"coverage": "left by a check"})
    assert project.merge_target(second) == MergeConflict(("src/b.txt",))
    return second


def test_a_ticket_merges_as_checked_if_its_target_is_unchanged(project):
    worktree = project.fork_worktree("t", {"new": "1"})
    commit, merge_candidate = project.commit_worktree(worktree), project.commit_and_merge(worktree)
    assert merge_candidate == MergeCandidate(commit, project.initial_commit, commit)
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {"new": "1"}
    write_files(project.run_worktree.path, {"new": "edited since"})
    assert project.land_candidate(merge_candidate)
    assert read_files(project.run_worktree.path)["new"] == "edited since"


def test_files_from_checks_neither_block_nor_enter_a_merge(project):
    worktree = project.fork_worktree("t", {"mine": "1"})
    project.commit_and_merge(project.fork_worktree("other", {"theirs": "1"}))
    project.commit_worktree(worktree)
    write_files(worktree.path, {"theirs": "in the way", "a.txt": "formatted", "coverage": "1"})
    merge_candidate = project.merge_target(worktree)
    candidate_checkout.check_out_candidate(worktree, merge_candidate.candidate, merge_candidate.own_commit)
    assert project.land_candidate(merge_candidate)
    assert (
        read_files(worktree.path)
        == read_files(project.run_worktree.path)
        == INITIAL_FILES | {"mine": "1", "theirs": "1"}
    )
    write_files(worktree.path, {"coverage": "1"})
    worktree_operations.discard_check_changes(worktree)
    assert project.commit_worktree(worktree) == merge_candidate.candidate


def test_an_agents_own_commits_land_as_one(project):
    worktree = project.fork_worktree("t")
    for name in ("first", "second"):
        create_manual_commit(worktree.path, {name: "1"})
    project.commit_and_merge(worktree)
    history = run_git(project.root, "log", "--format=%s %P", f"main..{project.run_worktree.branch}")
    assert history == f"Work {project.initial_commit}"


def test_a_conflict_with_only_a_pending_candidate_changes_no_file(project):
    first, second = (project.fork_worktree(name, {"a.txt": name}) for name in ("first", "second"))
    for worktree in (first, second):
        project.commit_worktree(worktree)
    assert project.merge_target(second, candidate=project.merge_target(first).candidate) is None
    assert read_files(second.path)["a.txt"] == "second"


def test_a_conflict_with_the_tip_has_none_of_a_pending_candidates_changes(project):
    late = project.fork_worktree("late", {"a.txt": "late"})
    project.commit_and_merge(project.fork_worktree("landed", {"a.txt": "landed"}))
    pending = project.fork_worktree("pending", {"pending": "1"})
    for worktree in (late, pending):
        project.commit_worktree(worktree)
    conflict = project.merge_target(late, candidate=project.merge_target(pending).candidate)
    assert (conflict, "pending" in read_files(late.path)) == (MergeConflict(("a.txt",)), False)


def test_an_agent_can_resolve_a_conflict_without_git(project, conflicted_worktree):
    assert "<<<<<<< " in read_files(conflicted_worktree.path)["src/b.txt"]
    assert project.merge_target(conflicted_worktree) == MergeConflict(("src/b.txt",))
    with pytest.raises(RequestError, match=r"CONFLICT_MARKERS.*src/b\.txt"):
        project.commit_worktree(conflicted_worktree)
    write_files(conflicted_worktree.path, {"src/b.txt": "both\n"})
    project.commit_worktree(conflicted_worktree, scope="src")
    own_diff = merge.diff_own_changes(
        conflicted_worktree, project.run_worktree, project.base_commits[conflicted_worktree]
    )
    assert b"-first\n+both\n" in own_diff
    assert b"elsewhere" not in own_diff
    project.commit_and_merge(conflicted_worktree)
    assert run_git(project.root, "rev-list", "--count", project.run_worktree.branch) == "3"
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {"src/b.txt": "both\n", "elsewhere": "1"}


def test_committed_conflict_markers_are_not_merged(project, conflicted_worktree):
    create_manual_commit(conflicted_worktree.path, {})
    with pytest.raises(RequestError, match="CONFLICT_MARKERS"):
        project.commit_worktree(conflicted_worktree)
    assert project.merge_target(conflicted_worktree) == MergeConflict(("src/b.txt",))


def test_an_aborted_merge_does_not_undo_the_other_ticket(project, conflicted_worktree):
    run_git(conflicted_worktree.path, "merge", "--abort")
    project.commit_worktree(conflicted_worktree)
    assert project.merge_target(conflicted_worktree) == MergeConflict(("src/b.txt",))


def test_a_ticket_without_changes_creates_no_commit(project):
    unchanged_worktree = project.fork_worktree("idle")
    target_tip = project.commit_and_merge(project.fork_worktree("other", {"new": "1"})).candidate
    assert (
        project.commit_and_merge(unchanged_worktree).candidate
        == worktree_operations.get_tip(project.run_worktree)
        == target_tip
    )
    assert (
        worktree_operations.remove_worktree(unchanged_worktree, merged_into=project.run_worktree.branch)
        is None
    )


def test_a_target_that_moved_is_not_overwritten(project):
    worktree = project.fork_worktree("t", {"mine": "1"})
    project.commit_worktree(worktree)
    merge_candidate = project.merge_target(worktree)
    theirs = create_manual_commit(project.run_worktree.path, {"theirs": "1"})
    assert not project.land_candidate(merge_candidate)
    assert worktree_operations.get_tip(project.run_worktree) == theirs
    assert project.land_candidate(project.merge_target(worktree))
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {"mine": "1", "theirs": "1"}


@pytest.mark.parametrize("write_time", ["before the merge", "before landing"])
def test_stray_files_in_the_target_are_stashed_to_a_branch(project, write_time):
    worktree = project.fork_worktree("t", {"new": "work"})
    project.commit_worktree(worktree)
    merge_candidate = project.merge_target(worktree)
    write_files(project.run_worktree.path, {"new": "stray"})
    assert project.land_candidate(
        project.merge_target(worktree) if write_time == "before the merge" else merge_candidate,
    )
    [stash_branch] = [branch for branch in project.list_branches() if "aside" in branch]
    assert (
        read_files(project.run_worktree.path)["new"],
        project.read_committed_file(stash_branch, "new"),
    ) == ("work", "stray")


def test_a_detached_commit_is_stashed_even_if_no_changes_are_expected(project):
    worktree = project.fork_worktree("t", {"new": "work"})
    project.commit_worktree(worktree)
    run_git(project.run_worktree.path, "switch", "--detach")
    detached_commit = create_manual_commit(project.run_worktree.path, {"stray": "1"})
    assert project.land_candidate(
        merge.merge_target(
            worktree, project.run_worktree, "Work", base=project.initial_commit, uncommitted_kind="none"
        ),
    )
    assert "aside" in run_git(project.root, "branch", "--contains", detached_commit)
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {"new": "work"}


def test_children_merge_against_their_snapshots(project):
    parent = project.fork_worktree("parent", {"a.txt": "draft\n", "notes": "1"})
    first = project.fork_worktree("first", {"a.txt": "polished\n"}, parent)
    second = project.fork_worktree("second", {"second": "1"}, parent)
    write_files(parent.path, {"notes": "2"})
    project.commit_worktree(first)
    assert b"notes" not in merge.diff_own_changes(first, parent, project.base_commits[first])
    for child in (first, second):
        project.commit_and_merge(child, parent)
        assert worktree_operations.remove_worktree(child, merged_into=parent.branch) is None
    project.commit_and_merge(parent)
    assert read_files(project.run_worktree.path) == INITIAL_FILES | {
        "a.txt": "polished\n",
        "notes": "2",
        "second": "1",
    }


def test_a_child_conflicts_once_with_a_parent_that_reverted_its_snapshot(project):
    parent = project.fork_worktree("parent", {"a.txt": "draft\n", "scratch": "1"})
    child = project.fork_worktree("child", {"a.txt": "polished\n"}, parent)
    run_git(parent.path, "stash", "--include-untracked")
    project.commit_worktree(child)
    assert project.merge_target(child, parent) == MergeConflict(("a.txt",))
    write_files(child.path, {"a.txt": "resolved\n"})
    project.commit_and_merge(child, parent)
    assert read_files(parent.path) == INITIAL_FILES | {"a.txt": "resolved\n"}


def test_a_dirty_checkout_on_the_runs_branch_is_untouched(project):
    run_git(project.root, "switch", "--ignore-other-worktrees", project.run_worktree.branch)
    write_files(project.root, {"a.txt": "the user's\n"})
    before = project.get_checkout_state()
    project.commit_and_merge(project.fork_worktree("t", {"a.txt": "the ticket's\n"}))
    assert project.get_checkout_state() == before
    assert project.read_committed_file(project.run_worktree.branch, "a.txt") == "the ticket's"


@pytest.mark.parametrize("expire", ["never", "now"])
def test_the_users_commit_to_the_run_branch_is_not_reverted(project, expire):
    run_git(project.root, "reflog", "expire", f"--expire={expire}", "--all")
    run_git(project.root, "switch", "--ignore-other-worktrees", project.run_worktree.branch)
    create_manual_commit(project.root, {"users": "1"})
    write_files(project.run_worktree.path, {"commands": "1"})
    run_git(project.run_worktree.path, "add", "commands")
    tip = worktree_operations.commit_worktree(project.run_worktree, "Command", base=project.initial_commit)
    assert project.list_committed_paths(tip) == {*INITIAL_FILES, "users", "commands"}


def test_the_users_commit_is_not_reverted_after_an_amend_and_reflog_expiry(project):
    project.commit_and_merge(project.fork_worktree("t", {"first": "1"}))
    run_git(project.run_worktree.path, "commit", "--amend", "-m", "Reworded")
    run_git(project.root, "reflog", "expire", "--expire=now", "--all")
    base = worktree_operations.commit_worktree(project.run_worktree, "Command", base=project.initial_commit)
    run_git(project.root, "switch", "--ignore-other-worktrees", project.run_worktree.branch)
    create_manual_commit(project.root, {"users": "1"})
    assert project.list_committed_paths(
        worktree_operations.commit_worktree(project.run_worktree, "Command", base=base)
    ) == {
        *INITIAL_FILES,
        "first",
        "users",
    }


def test_an_agents_commit_is_recognized_after_reflog_expiry(project):
    worktree = project.fork_worktree("t")
    name = min(INITIAL_FILES)
    run_git(worktree.path, "rm", name)
    run_git(worktree.path, "commit", "-m", "Remove it")
    write_files(worktree.path, {name: "rewritten"})
    run_git(project.root, "reflog", "expire", "--expire=now", "--all")
    assert run_git(project.root, "show", f"{project.commit_worktree(worktree)}:{name}") == "rewritten"


@pytest.mark.parametrize("should_commit", [False, True])
def test_a_staged_revert_is_committed_after_reflog_expiry(project, should_commit):
    project.commit_and_merge(project.fork_worktree("t", {"secret": "1"}))
    base = worktree_operations.get_tip(project.run_worktree)
    run_git(project.run_worktree.path, "rm", "secret")
    if should_commit:
        run_git(project.run_worktree.path, "commit", "-m", "Forget it")
    run_git(project.root, "reflog", "expire", "--expire=now", "--all")
    assert project.list_committed_paths(
        worktree_operations.commit_worktree(project.run_worktree, "Command", base=base)
    ) == set(INITIAL_FILES)
