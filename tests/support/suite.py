"""A pytest plugin for the resources that all test processes share, and for the detection of leaked
processes.
"""

import gc
import os
import shutil
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support import cli_runner
from tests.support.fork_server import process_launcher, server
from tests.support.macos import emulation

DIRECTORY_VARIABLE = "SUITE_DIRECTORY"
"""The environment variable that holds the session's shared directory.

It also marks every process that inherits it.
"""
_SERVERS = pytest.StashKey[ExitStack]()
EXIT_TIMEOUT_SECONDS = 5


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every program in a new interpreter")
    parser.addoption("--reftable", action="store_true", help="keep refs in reftables; needs git 2.47")
    parser.addoption("--macos", action="store_true", help="make psutil behave as on macOS, in every process")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold: every program that the test starts is a new interpreter")
    config.addinivalue_line("markers", "refs(format): the test is about one of git's two formats for refs")
    for signal_number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(signal_number) is signal.SIG_IGN:  # As under `nohup` or `&`.
            # Unlike SIG_IGN, a handler is not inherited across exec.
            signal.signal(signal_number, lambda *_: None)
    # Must precede the fork server, whose children inherit the emulation.
    if config.getoption("macos"):
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        emulation.enable_emulation(patch)
    uses_fork_server = hasattr(os, "pidfd_open") and not config.getoption("cold")
    if not hasattr(config, "workerinput"):
        # Otherwise every process recompiles every library.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ[DIRECTORY_VARIABLE] = os.path.realpath(tempfile.mkdtemp(prefix="watchbill-tests-"))
        get_shared_directory().chmod(0o711)  # PostgreSQL may run as another user.
        config.add_cleanup(lambda: shutil.rmtree(get_shared_directory()))
        config.stash[_SERVERS] = servers = ExitStack()
        config.add_cleanup(servers.close)
        if uses_fork_server:
            is_full_run = config.args_source is pytest.Config.ArgsSource.TESTPATHS
            servers.enter_context(server.run_fork_server(_get_socket_path(), preload=is_full_run))
            process_launcher.write_cli_wrapper(get_shared_directory() / "bin", _get_socket_path())
    if uses_fork_server:
        process_launcher.patch_popen(_get_socket_path())
        cli_runner.WATCHBILL[:1] = process_launcher.build_proxy_command(_get_socket_path())


def _get_socket_path():
    return str(get_shared_directory() / "warm")


def get_shared_directory():
    """Return the directory that all test processes of this pytest session share."""
    return Path(os.environ[DIRECTORY_VARIABLE])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Disable garbage collection while collecting tests, and freeze the imported objects, which live until
    exit.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # The same threshold as the engine's.
        gc.enable()


@pytest.fixture
def fork_server_path(request, monkeypatch):
    """The directories to prepend to PATH. For a test marked `cold`, this also disables the fork server."""
    command, original_command = cli_runner.WATCHBILL, list(cli_runner.WATCHBILL)
    if request.node.get_closest_marker("cold"):
        monkeypatch.setattr(process_launcher.Popen, "address", None)
        command[:] = cli_runner.FRESH_INTERPRETER_COMMAND
    yield [str(get_shared_directory() / "bin")] if process_launcher.Popen.address else []
    command[:] = original_command


@pytest.fixture
def macos_psutil(monkeypatch):
    """The `--macos` emulation, enabled for one test."""
    emulation.enable_emulation(monkeypatch)


@pytest.fixture(autouse=True)
def ref_format(request, monkeypatch):
    """The ref storage format of every repository that the test creates."""
    selected_format = "reftable" if request.config.getoption("reftable") else "files"
    if (marker := request.node.get_closest_marker("refs")) and marker.args != (selected_format,):
        pytest.skip("needs `--reftable`" if selected_format == "files" else "needs refs that are files")
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", selected_format)
    return selected_format


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if not (servers := session.config.stash.get(_SERVERS, None)):
        return
    servers.close()
    directories = get_shared_directory(), session.config._tmp_path_factory.getbasetemp()
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while (leaked_processes := find_leaked_processes(directories)) and time.monotonic() < deadline:
        time.sleep(0.05)
    if leaked_processes:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        reporter.ensure_newline()
        reporter.section("leaked processes", red=True)
        for pid, description in leaked_processes.items():
            reporter.line(f"{pid}: {description}")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def find_leaked_processes(directories):
    """Return a description, by pid, of each process whose cwd or environment refers to one of
    `directories`.
    """
    pytest_process = psutil.Process()
    descriptions = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process == pytest_process or process.create_time() < pytest_process.create_time():
                continue
            env, cwd = emulation.read_environment(process), process.cwd()
            paths = [f"{path}/" for path in (cwd, *env.values())]
            if any(f"{root}/" in path for root in directories for path in paths):
                origin = env.get("PYTEST_CURRENT_TEST", cwd)
                descriptions[process.pid] = f"{' '.join(process.cmdline()).strip()[:200]} (from {origin})"
    return descriptions
