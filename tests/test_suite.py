"""The test infrastructure: the fork server, leaked process detection and slow test selection."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.cli_runner import wait_until
from tests.support.fork_server import process_launcher
from watchbill.execution.process.processes import is_alive

ROOT = Path(__file__).parents[1]

REPORT_SCRIPT = """
import json, os, sys
print(json.dumps({
    "pid": os.getpid(), "session": os.getsid(0), "directory": os.getcwd(), "arguments": sys.argv[1:],
    "network": os.readlink("/proc/self/ns/net"), "who": os.environ["WHO"], "warm": "watchbill" in sys.modules,
}), flush=True)
sys.exit(int(input()))
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def script(cli_runner):
    if not process_launcher.Popen.address:
        pytest.skip("the fork server is disabled")
    return str(cli_runner.write_file("reports.py", REPORT_SCRIPT))


def test_a_forked_program_has_the_requested_process_state_and_psutil_reports_it(
    cli_runner, script, loopback_only
):
    command = [sys.executable, script, "two words"]
    with subprocess.Popen(command, env={"WHO": "me"}, start_new_session=True, **PIPES) as process:
        assert json.loads(process.stdout.readline()) == {
            "pid": process.pid,
            "session": process.pid,
            "directory": str(cli_runner.directory),
            "arguments": ["two words"],
            "network": os.readlink("/proc/thread-self/ns/net"),
            "who": "me",
            "warm": True,
        }
        observed = psutil.Process(process.pid)
        assert (observed.cmdline()[:3], observed.environ(), process.poll()) == (command, {"WHO": "me"}, None)
        process.communicate("7\n")
    assert process.returncode == 7


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_proxy_terminates_the_forked_program(script, signal_number):
    command = (
        f"exec {shlex.join([*process_launcher.build_proxy_command(process_launcher.Popen.address), script])}"
    )
    with subprocess.Popen(command, shell=True, env={"WHO": "me"}, **PIPES) as proxy:
        forked = psutil.Process(json.loads(proxy.stdout.readline())["pid"])
        assert forked.pid != proxy.pid
        proxy.send_signal(signal_number)
        assert proxy.wait() == -signal_number
        wait_until(lambda: not is_alive(forked))


def test_a_program_with_a_python_startup_variable_gets_a_fresh_interpreter(script):
    env = {"WHO": "me", "PYTHONHASHSEED": "4321"}
    assert not json.loads(subprocess.check_output([sys.executable, script], env=env, input=b"0\n"))["warm"]


def run_pytest(plugin, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", f"tests.support.{plugin}", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, env=env, capture_output=True, text=True)


LEAKING_TEST_SOURCE = """
import pathlib, subprocess
from tests.support import suite

def test_it(tmp_path):
    suite.EXIT_TIMEOUT_SECONDS = 0
    process = subprocess.Popen(["sleep", "600"], env={}, cwd=tmp_path, stdout=subprocess.DEVNULL)
    pathlib.Path("pid").write_text(str(process.pid))
"""


def test_a_leaked_process_fails_the_session(cli_runner, tmp_path):
    cli_runner.write_file("test_it.py", LEAKING_TEST_SOURCE)
    result = run_pytest("suite", f"--basetemp={tmp_path / 'inner'}")
    (pid,) = cli_runner.read_lines("pid")
    os.kill(int(pid), signal.SIGKILL)
    assert (result.returncode, "1 passed" in result.stdout) == (1, True), result.stdout
    assert f"{pid}: sleep 600" in result.stdout


MIXED_TESTS_SOURCE = """
import pytest

@pytest.fixture
def browser(): ...

def test_quick(): ...
def test_in_a_browser(browser): ...
@pytest.mark.slow
def test_marked(): ...
"""


@pytest.mark.parametrize(
    ("arguments", "expected_count"), [([], 1), (["--all"], 3), (["--all", "-m", "slow"], 2), (["tests"], 3)]
)
def test_only_a_default_run_deselects_slow_tests_and_reports_it(cli_runner, arguments, expected_count):
    cli_runner.write_file("pytest.ini", "[pytest]\ntestpaths = tests")
    cli_runner.write_file("tests/test_it.py", MIXED_TESTS_SOURCE)
    result = run_pytest("slow_selection", *arguments)
    assert (f" {expected_count} passed" in result.stdout, "slow tests were deselected" in result.stdout) == (
        True,
        not arguments,
    ), result.stdout


def test_no_guarantee_cites_a_slow_test(request):
    config = request.config
    if (
        config.args_source is not pytest.Config.ArgsSource.TESTPATHS
        or config.option.keyword
        or config.option.lf
    ):
        pytest.skip("it needs every test to be collected")
    cited_tests = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    fast_tests = {item.originalname for item in request.session.items if not item.get_closest_marker("slow")}
    assert cited_tests
    assert cited_tests <= fast_tests
