"""A home whose files were copied back is detected as restored. A restarted or renamed home is not."""

import os
import shutil
import subprocess

import pytest

from tests.support.cli_runner import build_barrier_command, get_ticket_states, wait_until
from watchbill.home import Home

PUBLISH = {"id": "publish", "run": "echo publish >> effects"}
RESTORE_COMMANDS = {
    "cp over the home": 'cp -a "$COPY/." "$HOME_PATH"',
    "cp without attributes": 'rm -r "$HOME_PATH"; cp -R "$COPY" "$HOME_PATH"',
    "tar": 'tar -C "$COPY" -cf - . | tar -C "$HOME_PATH" -xf -',
    "rename": 'rm -r "$HOME_PATH"; mv "$COPY" "$HOME_PATH"',
    "ledger overwritten in place": 'cp "$COPY"/ledger.db* "$HOME_PATH"',
    # As rsync does, this replaces the files that changed and leaves the marker alone.
    "changed files only": 'rm -f "$HOME_PATH"/ledger.db-*; mv "$COPY"/ledger.db* "$HOME_PATH"',
}


def start_run_awaiting_approval(cli_runner):
    tasks = [{"id": "gate", "run": "true", "approval": True}, PUBLISH | {"dependencies": "gate"}]
    return cli_runner.run_json("run", cli_runner.write_file("graph.json", tasks), status=3)["id"]


@pytest.mark.parametrize("restore", RESTORE_COMMANDS.values(), ids=RESTORE_COMMANDS)
def test_a_command_that_ran_since_the_copy_does_not_run_again(cli_runner, tmp_path, restore):
    cli_runner.run_command("engine", "start")
    run_id = cli_runner.submit_graph(
        [{"id": "gate", "run": f"touch began; {build_barrier_command()}"}, PUBLISH | {"dependencies": "gate"}]
    )
    wait_until((cli_runner.directory / "began").exists)
    shutil.copytree(cli_runner.home.path, tmp_path / "copy", symlinks=True)
    cli_runner.write_file("go", "")
    cli_runner.run_command("wait", run_id)
    cli_runner.run_command("engine", "stop")
    env = {**os.environ, "COPY": str(tmp_path / "copy"), "HOME_PATH": str(cli_runner.home.path)}
    subprocess.run(["sh", "-ec", restore], env=env, check=True)
    cli_runner.run_command("engine", "start")
    assert get_ticket_states(cli_runner.run_json("wait", run_id, status=3))["publish"] == "uncertain"
    assert cli_runner.read_lines("effects") == ["publish"]


def test_a_crash_restart_copy_or_rename_is_not_detected_as_a_restore(cli_runner, tmp_path):
    cli_runner.run_command("engine", "start")
    run_id = start_run_awaiting_approval(cli_runner)
    cli_runner.kill_engine()
    # Simulates a crash during marker renewal.
    (cli_runner.home.path / "ledger.origin-uncommitted").touch()
    shutil.copytree(cli_runner.home.path, tmp_path / "copy", symlinks=True)
    cli_runner.run_command("engine", "start")
    cli_runner.run_command("engine", "stop")
    original_home, cli_runner.home = cli_runner.home, Home(cli_runner.home.path.rename(tmp_path / "renamed"))
    cli_runner.run_command("engine", "start")
    cli_runner.run_command("engine", "stop")
    cli_runner.home = Home(cli_runner.home.path.rename(original_home.path))
    cli_runner.run_command("approve", run_id)
    assert cli_runner.run_json("wait", run_id)["state"] == "done"
    assert len(list(cli_runner.home.path.glob("ledger.origin-*"))) == 1
