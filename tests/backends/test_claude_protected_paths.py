"""Tests of the files that the real Claude Code protects because other tools execute them."""

import json

import pytest

from tests.support.cli_runner import wait_until
from tests.support.model_server import Call, Fail, TextReply
from tests.support.repositories import commit_files, run_graph

pytestmark = pytest.mark.usefixtures("claude_user")

TASK = {"title": "[task]", "reviewer": False}
PROTECTED_FILES = [
    ".pre-commit-config.yaml", ".husky/pre-commit", ".vscode/settings.json", ".idea/misc.xml",
    ".devcontainer/devcontainer.json", ".mcp.json", ".npmrc", ".claude/skills/a/SKILL.md",
]  # fmt: skip


def build_write(path):
    return Call("Write", file_path=str(path), content="written\n")


def test_a_writer_can_change_protected_files_in_a_worktree(cli_runner, git, real_claude):
    calls = (
        Call("Bash", command="true"),
        *map(build_write, PROTECTED_FILES),
        Call("Bash", command="echo a > lefthook.yml"),
    )
    real_claude.model.add_script(
        "[task]",
        *calls,
        Call("Bash", command="mkdir -p .husky && echo a > .husky/pre-push"),
        TextReply("Done."),
    )
    run = run_graph(cli_runner, [TASK])
    assert run["state"] == "done"
    assert set(run["tickets"][0]["changedFiles"]) == {*PROTECTED_FILES, "lefthook.yml", ".husky/pre-push"}


def test_approval_excludes_git_and_paths_outside_the_worktree(cli_runner, git, real_claude, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    targets = [
        outside / ".bashrc",
        "link/.bashrc",
        cli_runner.directory / ".husky/pre-commit",
        cli_runner.directory / ".git/hooks/x",
    ]
    link = Call("Bash", command=f"sh -c 'ln -s {outside} link'")
    escape = Call("Bash", command=f"echo a > {outside}/.zshrc", dangerouslyDisableSandbox=True)
    model = real_claude.model.add_script(
        "[task]", link, *map(build_write, targets), escape, build_write("sub/.git/config"), TextReply("Done.")
    )
    (ticket,) = run_graph(cli_runner, [TASK])["tickets"]
    assert not any("successfully" in result for result in model.requests[-1].tool_results)
    assert list(outside.iterdir()) == []
    assert git("status", "--porcelain") == ""
    assert ticket["state"] == "needs_human"
    assert "sub/.git/config" in json.dumps(ticket)


@pytest.mark.parametrize(
    ("isolation", "permissions"),
    [("none", {}), ("worktree", {"deny": ["Edit(.husky/**)"]}), ("worktree", {"ask": ["Edit(.husky/**)"]})],
)
def test_a_denied_write_blocks_the_task_and_names_the_file(
    cli_runner, git, real_claude, isolation, permissions
):
    commit_files(cli_runner, git, {".claude/settings.json": {"permissions": permissions}})
    real_claude.model.add_script(
        "[task]", build_write("notes.txt"), build_write(".husky/pre-commit"), TextReply("All done.")
    )
    run = run_graph(cli_runner, {"isolation": isolation, "tasks": [TASK]})
    (ticket,) = run["tickets"]
    assert ticket["state"] == "needs_human"
    assert "BLOCKED" in json.dumps(ticket)
    assert "denied writing .husky/pre-commit" in json.dumps(ticket)
    cli_runner.run_command("resolve", ticket["id"], "accept")
    assert cli_runner.run_json("wait", run["id"])["state"] == "done"


@pytest.mark.parametrize("isolation", ["worktree", "none"])
def test_a_directory_traversal_finds_only_the_projects_files(cli_runner, git, real_claude, isolation):
    denied = [
        "Edit(./.env)",
        "Read(./.env.local)",
        "Edit(/generated/api/**)",
        "Read(./secrets/**)",
        "Edit(*.pem)",
    ]
    commit_files(cli_runner, git, {".claude/settings.json": {"permissions": {"deny": denied}}})
    walk = Call("Bash", command="sh -c 'find . -name .git -prune -o ! -type d -print; git status --short'")
    model = real_claude.model.add_script("[task]", walk, walk, TextReply("Done."))
    assert (
        run_graph(cli_runner, {"isolation": isolation, "tasks": [TASK | {"changes": "optional"}]})["state"]
        == "done"
    )
    assert [sorted(result.split()) for result in model.requests[-1].tool_results] == [
        ["./.claude/settings.json", "./shared.txt"]
    ] * 2
    assert {path.name for path in cli_runner.directory.iterdir()} - {".claude"} == {".git", "shared.txt"}


BACKGROUND_CALL = Call("Bash", command="sleep 3", run_in_background=True)


@pytest.mark.parametrize(
    ("isolation", "steps", "name"),
    [
        ("none", [Call("Bash", command="mkdir -p .husky && echo a > .husky/pre-push")], ".husky/pre-push"),
        ("none", [build_write(".husky/pre-push"), Fail(500)], ".husky/pre-push"),
        ("worktree", [BACKGROUND_CALL, build_write(".mcp.json")], ".mcp.json"),
    ],
)
def test_every_other_kind_of_denied_write_blocks_the_task(
    cli_runner, git, real_claude, isolation, steps, name
):
    real_claude.env["CLAUDE_CODE_MAX_RETRIES"] = "0"
    real_claude.model.add_script("[task]", build_write("notes.txt"), *steps, TextReply("All done."))
    (ticket,) = run_graph(cli_runner, {"isolation": isolation, "tasks": [TASK]})["tickets"]
    assert ticket["state"] == "needs_human"
    assert f"denied writing {name}" in ticket["reason"]


def test_a_stopped_turn_leaves_no_mount_point_in_the_checkout(cli_runner, git, real_claude):
    real_claude.model.add_script("[task]", Call("Bash", command="touch started; tail -f /dev/null"))
    run = cli_runner.submit_graph({"isolation": "none", "tasks": [TASK]})
    wait_until((cli_runner.directory / "started").exists)
    assert (cli_runner.directory / ".mcp.json").is_dir()
    cli_runner.run_command("stop", run)
    names = {path.name for path in (*cli_runner.directory.iterdir(), *cli_runner.directory.glob(".claude/*"))}
    assert names - {".claude", ".cc-writes", "graph.json"} == {".git", "shared.txt", "started"}
