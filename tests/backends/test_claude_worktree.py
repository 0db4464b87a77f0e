"""Tests that files left in a worktree by the real Claude Code's sandbox are not committed."""

from pathlib import Path

from tests.support.cli_runner import wait_until
from tests.support.model_server import Call, TextReply


def test_a_turn_killed_in_a_command_and_resumed_merges_only_its_own_changes(cli_runner, git, real_claude):
    cli_runner.env = real_claude.env
    real_claude.model.add_script(
        "[job]",
        Call("Bash", command="mkdir deck && cd deck"),
        Call("Bash", command="touch empty; sleep 600"),
        Call("Bash", command="echo aye > log"),
        TextReply("Finished."),
    )
    run = cli_runner.submit_graph([{"title": "[job]", "reviewer": False}])
    (empty_file,) = wait_until(lambda: list(cli_runner.home.path.glob("worktrees/*/*/deck/empty")))
    cli_runner.kill_engine()  # Otherwise it would stop Claude Code gracefully, which cleans up.
    cli_runner.simulate_power_loss(run)
    worktree = empty_file.parent.parent
    assert (worktree / ".mcp.json").exists()

    (ticket,) = cli_runner.run_json("wait", run, status=3)["tickets"]
    cli_runner.run_command("resolve", ticket["id"], "resume")
    branch = cli_runner.run_json("wait", run)["branch"]
    merged_paths = git("ls-tree", "-r", "--name-only", branch).split()
    assert sorted(Path(path).name for path in merged_paths) == ["empty", "log", "shared.txt"]
