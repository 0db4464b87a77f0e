"""Tests that no stash entry of a task or of the user is lost, or merged without a warning."""

import pytest

from tests.support.repositories import commit_files, configure_worker, run_graph

STASH_COMMAND = "echo stashed > shared.txt; echo new > untracked.txt; git stash -q -u"
APPLY_STASH_COMMAND = "git stash apply -q $(git branch --list '*-stash-*' --format='%(refname)')"


@pytest.fixture
def list_stash_branches(cli_runner, git):
    """A function that lists the stash branches.

    Teardown asserts that only the user's own stash entry remains.
    """
    cli_runner.write_file("shared.txt", "the user's\n")
    git("stash", "-m", "Mine")
    expected = git("stash", "list", "--format=%H %gs")
    yield lambda: git("branch", "--list", "*-stash-*", "--format=%(refname:short)").split()
    assert git("stash", "list", "--format=%H %gs") == expected


def run_agent(cli_runner, first_turn, later_turn):
    configure_worker(cli_runner, f"if grep -q STASHED; then {later_turn}; else touch made; {first_turn}; fi")
    return run_graph(cli_runner, [{"id": "work", "retries": 0}])


def test_an_agent_notified_of_its_stash_can_apply_and_merge_it(cli_runner, git, list_stash_branches):
    run = run_agent(cli_runner, STASH_COMMAND, APPLY_STASH_COMMAND)
    assert (run["state"], run["warnings"], list_stash_branches()) == ("done", [], [])
    assert run["tickets"][0]["changedFiles"] == ["made", "shared.txt", "untracked.txt"]


def test_unapplied_stashes_are_saved_on_branches_and_reported(cli_runner, git, list_stash_branches):
    run = run_agent(
        cli_runner, f"{STASH_COMMAND}; echo second > shared.txt; git stash -q -m Second", "touch other"
    )
    branches = list_stash_branches()
    assert (run["state"], run["tickets"][0]["changedFiles"]) == ("done", ["other"])
    assert {git("show", f"{branch}:shared.txt") for branch in branches} == {"stashed", "second"}
    assert sorted(warning.split()[-1] for warning in run["warnings"]) == branches


def test_an_applied_stash_needs_no_extra_turn(cli_runner, git, list_stash_branches):
    run = run_agent(cli_runner, f"{STASH_COMMAND}; git stash apply -q", "exit 1")
    assert (run["state"], run["warnings"], list_stash_branches()) == ("done", [], [])


def test_an_applied_and_edited_stash_consumes_no_retry(cli_runner, git, list_stash_branches):
    run = run_agent(cli_runner, f"{STASH_COMMAND}; git stash apply -q; echo edited > shared.txt", "true")
    assert (run["state"], git("show", f"{run['branch']}:shared.txt")) == ("done", "edited")


def test_an_agent_that_stashes_in_every_turn_fails(cli_runner, git, list_stash_branches, tmp_path):
    script = f"echo turn >> {tmp_path}/turns; {STASH_COMMAND}"
    run = run_agent(cli_runner, script, script)
    assert (run["state"], run["tickets"][0]["reason"].partition(":")[0]) == ("failed", "STASHED")
    assert (tmp_path / "turns").read_text().split() == ["turn"] * 3


def test_a_checks_stash_is_saved_and_reported(cli_runner, git, list_stash_branches):
    configure_worker(cli_runner, "touch made")
    run = run_graph(cli_runner, [{"id": "work", "checks": "touch by-check; git stash -q -u"}])
    [warning] = run["warnings"]
    assert (run["state"], list_stash_branches()) == ("done", [warning.split()[-1]])


def run_commands(cli_runner, *commands):
    tasks = [
        {"id": f"t{index}", "run": command, "dependencies": [f"t{index - 1}"] if index else []}
        for index, command in enumerate(commands)
    ]
    return run_graph(cli_runner, {"isolation": "worktree", "tasks": tasks})


def test_a_later_command_pops_an_earlier_commands_stash(cli_runner, git, list_stash_branches):
    run = run_commands(cli_runner, STASH_COMMAND, "true", "git stash pop")
    assert (run["state"], git("show", f"{run['branch']}:shared.txt")) == ("done", "stashed")
    assert list_stash_branches() == []


def test_a_commands_stash_stays_in_the_list_and_is_reported(cli_runner, git):
    run = run_commands(cli_runner, STASH_COMMAND)
    [warning] = run["warnings"]
    assert (run["state"], warning.split()[-1]) == ("done", git("stash", "list", "--format=%H"))


@pytest.mark.parametrize("kind", ["agent", "command"])
@pytest.mark.parametrize("action", ["pop", "apply"])
def test_the_users_stash_is_merged_only_if_the_operator_resumes(
    cli_runner, git, list_stash_branches, kind, action
):
    script, original = f"touch new; git stash; git stash {action}", git("show", "HEAD:shared.txt")
    run = run_agent(cli_runner, script, "exit 1") if kind == "agent" else run_commands(cli_runner, script)
    [ticket] = run["tickets"]
    assert (ticket["state"], git("show", f"{run['branch']}:shared.txt")) == ("needs_human", original)
    assert ": Mine'" in ticket["reason"]
    cli_runner.run_command("resolve", ticket["id"], "resume")
    assert cli_runner.run_json("wait", run["id"])["state"] == "done"
    assert git("show", f"{run['branch']}:shared.txt") == "the user's"


def test_the_users_stash_is_restored_after_a_failed_turn(cli_runner, git, list_stash_branches):
    assert run_agent(cli_runner, "git stash pop; exit 1", "exit 1")["state"] == "failed"


@pytest.mark.parametrize("script", ["git stash clear", "git stash pop; echo edited > shared.txt"])
def test_an_entry_that_a_task_drops_is_saved_and_reported(cli_runner, git, script):
    cli_runner.write_file("shared.txt", "the user's\n")
    git("stash")
    expected = git("rev-parse", "stash")
    [warning] = run_agent(cli_runner, script, "exit 1")["warnings"]
    assert git("rev-parse", warning.split()[-1]) == expected


def test_the_user_may_pop_a_stash_during_a_turn(cli_runner, git):
    cli_runner.write_file("shared.txt", "the user's\n")
    cli_runner.write_file("untracked.txt", "the user's\n")
    git("stash", "-u")
    run = run_agent(cli_runner, f"git -C {cli_runner.directory} stash pop", "exit 1")
    assert (run["state"], run["warnings"]) == ("done", [])
    assert (git("stash", "list"), git("branch", "--list", "*stash*")) == ("", "")


def test_an_already_committed_stash_does_not_block_the_run(cli_runner, git, list_stash_branches):
    commit_files(cli_runner, git, {"shared.txt": "the user's\n"})
    run = run_agent(cli_runner, "true", "exit 1")
    assert (run["state"], run["warnings"]) == ("done", [])


@pytest.mark.parametrize("options", [(), ("--force",)])
def test_prune_leaves_a_stash_that_the_user_made_in_a_runs_worktree(cli_runner, git, options):
    run = run_commands(cli_runner, "touch made")
    worktree = cli_runner.home.get_worktree_path(run["id"], "tree")
    (worktree / "shared.txt").write_text("review edits")
    git("-C", str(worktree), "stash")
    expected = git("stash", "list", "--format=%H %gs")
    cli_runner.run_command("merge", run["id"])
    cli_runner.run_command("prune", "--older-than", "0s", *options)
    assert (worktree.exists(), git("stash", "list", "--format=%H %gs")) == (False, expected)
