"""`prune` removes runs whose data exists elsewhere, and reports the data that does not."""

import shutil

import pytest

from tests.support.cli_runner import build_barrier_command, wait_until
from tests.support.repositories import commit_files, configure_worker, run_graph, run_shell

BUILD = "mkdir -p dist; echo weights > dist/model.bin"


@pytest.fixture(autouse=True)
def project(cli_runner, git):
    configure_worker(cli_runner, 'echo "$WATCHBILL_TASK" >> shared.txt')
    commit_files(cli_runner, git, {".gitignore": "dist/\nnode_modules/\n__pycache__/\n.env\ngenerated\n"})


def run_prune(cli_runner, *options):
    result = cli_runner.run_json("prune", "--older-than", "0", *options)
    return result["removed"], "\n".join(result["notes"])


def run_command(cli_runner, command, **keys):
    return run_graph(
        cli_runner, {"isolation": "worktree", "tasks": [{"id": "build", "run": command}], **keys}
    )


@pytest.mark.parametrize("author", ["command", "agent"])
@pytest.mark.parametrize("has_repository", [True, False])
def test_ignored_files_prevent_pruning_and_force_lists_them(cli_runner, git, author, has_repository):
    configure_worker(cli_runner, f"{BUILD}; touch source")
    commit_files(cli_runner, git, {})
    run = run_command(cli_runner, BUILD) if author == "command" else run_graph(cli_runner, [{"id": "build"}])
    cli_runner.run_command("merge", run["id"])
    if not has_repository:
        shutil.rmtree(cli_runner.directory / ".git")
    removed, notes = run_prune(cli_runner)
    assert (removed, "dist/model.bin" in notes, "--force" in notes) == (0, True, True)
    assert len([*cli_runner.home.path.rglob("model.bin")]) == 1
    removed, notes = run_prune(cli_runner, "--force")
    assert (removed, "dist/model.bin" in notes) == (1, True)
    assert [*cli_runner.home.path.rglob("model.bin")] == []


def test_provisioned_files_caches_and_packages_do_not_prevent_pruning(cli_runner, git):
    cli_runner.write_file(".env", "SETTING=1")
    command = "mkdir -p node_modules/a dist/__pycache__; touch node_modules/a/b.js dist/__pycache__/c.pyc"
    run = run_command(cli_runner, command, setup="touch generated", copy=[".env"])
    assert (run["state"], run_prune(cli_runner)[0]) == ("done", 1)
    assert git("branch", "--format=%(refname:short)") == "main"


@pytest.mark.parametrize(
    "method", ["merge --squash {branch}; git commit -qm Squash", "cherry-pick main..{branch}"]
)
@pytest.mark.parametrize("is_edited_later", [False, True])
def test_a_squashed_or_rebased_run_is_removed(cli_runner, git, method, is_edited_later):
    run = run_graph(cli_runner, [{"id": "first"}, {"id": "second", "dependencies": "first"}])
    commit_files(cli_runner, git, {"unrelated": "text"})
    run_shell(cli_runner, f"git {method.format(branch=run['branch'])}")
    if is_edited_later:
        commit_files(cli_runner, git, {"shared.txt": "rewritten\n"})
    assert run_prune(cli_runner)[0] == 1
    assert git("branch", "--format=%(refname:short)") == "main"


def test_a_partly_merged_run_is_kept_and_force_names_its_commit(cli_runner, git):
    run = run_graph(cli_runner, [{"id": "first"}, {"id": "second", "dependencies": "first"}])
    tip = git("rev-parse", run["branch"])
    commit_files(cli_runner, git, {"unrelated": "text"})
    git("cherry-pick", f"{tip}~")
    assert (run_prune(cli_runner)[0], git("rev-parse", run["branch"])) == (0, tip)
    removed, notes = run_prune(cli_runner, "--force")
    assert (removed, tip[:12] in notes, git("branch", "--format=%(refname:short)")) == (1, True, "main")


def test_force_keeps_a_branch_that_the_user_has_checked_out(cli_runner, git):
    run = run_graph(cli_runner, [{"id": "first"}])
    git("checkout", "--quiet", "--ignore-other-worktrees", run["branch"])
    assert run_prune(cli_runner, "--force")[0] == 1
    assert git("show", "HEAD:shared.txt").split()[-1] == "first"


@pytest.mark.parametrize("replacement", ["true", "git init -q; git add .; git commit -qm Again"])
def test_a_run_whose_repository_was_deleted_is_removed_with_its_ports(cli_runner, replacement):
    cli_runner.write_file(".env", "SETTING=1")
    run = run_command(cli_runner, "true", copy=[".env"])
    assert [*cli_runner.home.ports_directory.iterdir()]
    run_shell(cli_runner, f"rm -rf .git; {replacement}")
    assert run_prune(cli_runner)[0] == 1
    assert (
        cli_runner.home.get_worktree_path(run["id"], "").exists(),
        [*cli_runner.home.ports_directory.iterdir()],
    ) == (False, [])


@pytest.mark.parametrize("is_cloned_by_git", [False, True])
def test_only_a_modified_submodule_prevents_pruning(cli_runner, is_cloned_by_git):
    run_shell(
        cli_runner,
        """git config --global protocol.file.allow always
        git init -q -b main ../library; git -C ../library commit -q --allow-empty -m Start
        git submodule -q add --name library "$PWD/../library" vendor; git commit -qm Vendor""",
    )
    runs = [run_command(cli_runner, "true") for _ in range(2)]
    worktrees = [cli_runner.home.get_worktree_path(run["id"], "tree") for run in runs]
    for worktree in worktrees if is_cloned_by_git else ():
        run_shell(cli_runner, f"cd {worktree}; rm -rf vendor; git submodule -q update --init")
    run_shell(
        cli_runner, f"cd {worktrees[1]}/vendor; git branch work $(git commit-tree -m Work HEAD^{{tree}})"
    )
    assert run_prune(cli_runner)[0] == 1
    assert [worktree.exists() for worktree in worktrees] == [False, True]


def test_an_uncertain_ticket_prevents_pruning_and_force_skips_a_running_run(cli_runner):
    stopped, running = (
        cli_runner.submit_graph([{"id": "publish", "run": f"touch {name}; {build_barrier_command()}"}])
        for name in "ab"
    )
    wait_until((cli_runner.directory / "a").exists)
    cli_runner.run_command("stop", stopped)
    removed, notes = run_prune(cli_runner)
    assert (removed, f"Kept run {stopped}: the run has uncertain tickets: publish" in notes) == (0, True)
    removed, notes = run_prune(cli_runner, "--force")
    assert (removed, "publish" in notes, [run["id"] for run in cli_runner.run_json("status")]) == (
        1,
        True,
        [running],
    )


@pytest.mark.parametrize("name", ["precious.txt", ".gitignore"])
def test_uncommitted_files_prevent_pruning_after_the_repository_is_moved(cli_runner, name):
    configure_worker(cli_runner, f"echo precious >> {name}; exit 1")
    run_shell(cli_runner, "git commit -qam Worker --allow-empty")
    run_graph(cli_runner, [{"id": "build", "retries": 0}])
    run_shell(cli_runner, "mv .git ../moved.git")
    removed, notes = run_prune(cli_runner)
    assert (removed, f"may be uncommitted: {name}" in notes) == (0, True)
    assert any("precious" in path.read_text() for path in cli_runner.home.path.rglob(name))
    removed, notes = run_prune(cli_runner, "--force")
    assert (removed, name in notes) == (1, True)


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_a_merge_driver_does_not_make_an_unmerged_run_appear_merged(cli_runner, git, scope):
    commit_files(cli_runner, git, {"shared.txt": "base\n", ".git/info/attributes": "shared.txt merge=ours\n"})
    git("config", scope, "merge.ours.driver", "true")
    run = run_graph(cli_runner, [{"id": "first"}])
    commit_files(cli_runner, git, {"shared.txt": "different\n"})
    removed, notes = run_prune(cli_runner)
    assert (removed, "is not merged" in notes) == (0, True)
    assert git("show", f"{run['branch']}:shared.txt").split()[-1] == "first"


def test_a_generic_cache_directory_is_disposable_only_inside_a_dependency_directory(cli_runner, git):
    configure_worker(
        cli_runner,
        "mkdir -p .cache node_modules/.cache; touch source .cache/model.bin node_modules/.cache/entry.bin",
    )
    commit_files(cli_runner, git, {".gitignore": ".cache/\nnode_modules/\n"})
    run = run_graph(cli_runner, [{"id": "build", "checks": "test -e source"}])
    cli_runner.run_command("merge", run["id"])
    removed, notes = run_prune(cli_runner)
    assert (removed, ".cache/model.bin" in notes) == (0, True)
    assert [path.name for path in cli_runner.home.path.rglob("*.bin")] == ["model.bin"]


def test_a_pool_that_a_killed_engine_left_in_the_trash_is_deleted(cli_runner):
    cli_runner.run_command("engine", "start")
    (cli_runner.home.trash_directory / "pool" / "node_modules").mkdir(parents=True)
    cli_runner.run_command("prune")
    assert [*cli_runner.home.trash_directory.iterdir()] == []
