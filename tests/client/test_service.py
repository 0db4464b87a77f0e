"""Tests of service installation, with a temporary HOME and only stubs of the system programs on PATH."""

import os
import plistlib
import shlex
import shutil
import subprocess
import sys

import pytest

from watchbill.errors import RequestError, UnavailableError
from watchbill.home import Home
from watchbill.server.system_service import install_service, is_service_installed

SYSTEMD_ANALYZE = shutil.which("systemd-analyze")
SPECIAL_CHARACTERS = "a b %h $HOME \"c\" 'd' \\n; é"


@pytest.fixture(autouse=True)
def install_stub(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)

    def install_stub(name, script):
        path = tmp_path / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    install_stub("systemctl", 'echo "$@" >> "$HOME/calls"')
    install_stub("loginctl", "echo Linger=yes")
    return install_stub


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / SPECIAL_CHARACTERS)


def parse_unit_file(service):
    return dict(line.split("=", 1) for line in service.path.read_text().splitlines() if "=" in line)


def test_a_systemd_unit_is_enabled_and_does_not_kill_turn_processes(home, tmp_path):
    assert not is_service_installed(home, platform="linux")
    service = install_service(home, platform="linux")
    unit = parse_unit_file(service)
    assert service.path == tmp_path / ".config/systemd/user" / service.name
    assert (unit["KillMode"], unit["Restart"]) == ("process", "on-failure")
    assert shlex.split(unit["ExecStart"]) == [sys.executable, "-m", "watchbill", "serve"]
    assert (unit["StandardOutput"], unit["StandardError"]) == (
        "null",
        f"append:{home.log_path}".replace("%", "%%"),
    )
    assert (tmp_path / "calls").read_text() == f"--user daemon-reload\n--user enable {service.name}\n"
    assert [step.command.split(" && ")[-1] for step in service.steps] == [
        f"systemctl --user start {service.name}"
    ]
    assert is_service_installed(home, platform="linux")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_each_home_has_one_service(home, tmp_path, platform):
    first_service, other_home = install_service(home, platform=platform), Home(tmp_path / "other")
    assert not is_service_installed(other_home, platform=platform)
    assert install_service(home, platform=platform) == first_service
    assert (
        {first_service.path, install_service(other_home, platform=platform).path}
        == set(first_service.path.parent.iterdir())
        != {first_service.path}
    )


@pytest.mark.parametrize(
    ("program", "script", "step"),
    [
        ("loginctl", "echo Linger=no", "loginctl enable-linger"),
        ("loginctl", "exit 1", "loginctl enable-linger"),
        ("systemctl", "exit 1", "systemctl --user enable"),
    ],
)
def test_an_unconfirmed_system_command_is_returned_as_a_manual_step(
    home, install_stub, program, script, step
):
    install_stub(program, script)
    assert step in install_service(home, platform="linux").steps[0].command


@pytest.mark.skipif(not SYSTEMD_ANALYZE, reason="systemd is not installed")
@pytest.mark.parametrize("python", ["plain 100%", SPECIAL_CHARACTERS])
def test_systemd_parses_paths_with_special_characters_verbatim(
    home, tmp_path, install_stub, monkeypatch, python
):
    monkeypatch.setattr(sys, "executable", str(install_stub(python, "")))
    unit = install_service(home, platform="linux").path
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    verify_argv = [SYSTEMD_ANALYZE, "--user", "--man=no", "verify", unit]
    result = subprocess.run(verify_argv, env=env, capture_output=True, text=True)
    assert (result.returncode, unit.name in result.stderr) == (0, False), result.stderr
    debug_output = subprocess.check_output(
        verify_argv, env=env | {"SYSTEMD_LOG_LEVEL": "debug"}, stderr=subprocess.DEVNULL, text=True
    )
    assert f"Environment: WATCHBILL_HOME={home.path}\n" in debug_output
    assert f"{home.log_path}\n" in debug_output


def test_a_launchd_agent_does_not_kill_turn_processes(home, tmp_path):
    service = install_service(home, platform="darwin")
    agent = plistlib.loads(service.path.read_bytes())
    assert service.path == tmp_path / "Library/LaunchAgents" / f"{agent['Label']}.plist"
    assert (agent["AbandonProcessGroup"], agent["RunAtLoad"]) == (True, True)
    assert agent["ProgramArguments"] == [sys.executable, "-m", "watchbill", "serve"]
    assert agent["EnvironmentVariables"]["WATCHBILL_HOME"] == str(home.path)
    assert shlex.split(service.steps[0].command)[-3:] == [
        "bootstrap",
        f"gui/{os.getuid()}",
        str(service.path),
    ]


def test_no_file_is_written_for_an_invalid_path_or_without_systemd(home, tmp_path):
    with pytest.raises(RequestError, match="BAD_PATH"):
        install_service(Home(tmp_path / "two\nlines"), platform="linux")
    (tmp_path / "bin/systemctl").unlink()
    with pytest.raises(UnavailableError, match="NO_SYSTEMD"):
        install_service(home, platform="linux")
    assert not (tmp_path / ".config").exists()
