"""Tests that the direct and buffered shim scripts pass the same environment and record the same result."""

import os
import signal
import subprocess

import pytest

from tests.support.cli_runner import build_barrier_command, wait_until
from watchbill.execution.process.shim import BUFFERED_SCRIPTS, SCRIPTS
from watchbill.execution.process.turn_directory import TurnDirectory


@pytest.fixture(params=[SCRIPTS, BUFFERED_SCRIPTS], ids=["direct", "buffered"])
def run_shim(request, tmp_path):
    def run_shim(*argv, output="result", env=None):
        turn_directory = TurnDirectory(tmp_path / "turn.1")
        turn_directory.reserve_turn()
        turn_directory.write_file("stdin", b"input")
        command = ["/bin/sh", "-c", request.param[output], turn_directory.path, *argv]
        subprocess.run(command, cwd=tmp_path, env=env, check=False)
        return turn_directory

    return run_shim


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (r"cat; printf '\0\377'; printf error >&2; exit 7", (7, b"input\0\xff", "error")),
        ("printf a; printf b >/dev/stdout", (0, b"ab", "")),
        ("kill -TERM $$", (128 + signal.SIGTERM, b"", "")),
        ("yes | head -n 1", (0, b"y\n", "")),
        ("kill -KILL $PPID", (None, b"", "")),
    ],
)
def test_status_and_streams_are_recorded(run_shim, script, expected):
    turn_directory = run_shim("sh", "-c", script)
    assert (
        turn_directory.read_exit_status(),
        turn_directory.stdout_path.read_bytes(),
        turn_directory.read_stderr_tail(),
    ) == expected


def test_a_log_has_both_streams_in_order(run_shim):
    turn_directory = run_shim("sh", "-c", "echo 1; echo 2 >&2; echo 3", output="log")
    assert (
        turn_directory.read_exit_status(),
        turn_directory.stdout_path.read_bytes(),
        turn_directory.read_stderr_tail(),
    ) == (0, b"", "1\n2\n3\n")


def test_a_missing_program_has_status_127(run_shim):
    turn_directory = run_shim("no-such-program")
    assert turn_directory.read_exit_status() == 127
    assert "no-such-program" in turn_directory.read_stderr_tail()


def test_the_environment_is_passed_unchanged(run_shim):
    turn_directory = run_shim("env", env={"PATH": os.defpath, "PYTHONHOME": "/missing"})
    names = {line.partition("=")[0] for line in turn_directory.stdout_path.read_text().splitlines()}
    assert names - {"PWD", "SHLVL", "_", "__CF_USER_TEXT_ENCODING"} == {"PATH", "PYTHONHOME"}


def test_a_background_process_logs_after_the_exit_status(run_shim, tmp_path):
    turn_directory = run_shim("sh", "-c", f"({build_barrier_command()}; echo late) &", output="log")
    status = turn_directory.read_exit_status()
    (tmp_path / "go").touch()
    assert (status, wait_until(turn_directory.read_stderr_tail)) == (0, "late\n")


def test_the_shim_exits_if_its_directory_is_deleted(run_shim):
    assert not run_shim("rm", "-r", "turn.1").path.exists()
