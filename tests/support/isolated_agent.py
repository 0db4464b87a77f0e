"""Fixtures that run a real agent program without this host's login, keys, settings or network.

A test registers a script with `real_claude.model.add_script`, and runs the program with
`env=real_claude.env`. That is a complete environment: pass it instead of `os.environ`, without merging the
two.
"""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.model_server import ModelServer

DUMMY_KEY = "dummy-key-for-tests"

_SANDBOX_PROGRAMS = ("bwrap", "socat") if sys.platform == "linux" else ()
_STANDARD_UTILITIES = (
    "sh bash env git cat cp mv rm mkdir rmdir ln ls touch chmod echo printf test true false sleep "
    "grep sed awk find head tail sort tr cut wc cmp diff dirname basename uname id ps"
)
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Machine:
    """The isolated environment in which an agent program runs."""

    model: ModelServer
    home: Path
    """The program's `$HOME`, initially empty."""
    bin: Path
    """The only directory on the program's `$PATH`. Link any other executable that a test needs into it."""
    env: dict[str, str]


@pytest.fixture
def loopback_only():
    """Move the test into a new network namespace if permitted, and yield whether it was moved.

    A namespace belongs to a thread and is inherited by the threads and processes that it starts. Servers and
    engines must therefore start after this fixture, or the test cannot connect to them.
    """
    if sys.platform != "linux" or not shutil.which("ip"):
        yield False
        return
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original_namespace:
        can_restore = libc.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0
        if not can_restore or libc.unshare(_CLONE_NEWNET) != 0:
            yield False
            return
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield True
        finally:
            assert libc.setns(original_namespace.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def model_server(loopback_only):
    with ModelServer() as server:
        yield server


@pytest.fixture
def machine(model_server, tmp_path_factory):
    """An isolated environment with no agent program installed."""
    if missing_programs := [name for name in _SANDBOX_PROGRAMS if not shutil.which(name)]:
        skip_or_fail_test(
            f"the sandboxes need {' and '.join(missing_programs)}; install bubblewrap and socat"
        )
    root = tmp_path_factory.mktemp("machine")
    home, bin_directory = root / "home", root / "bin"
    home.mkdir()
    bin_directory.mkdir()
    (bin_directory / "python3").symlink_to(sys.executable)
    for name in (*_SANDBOX_PROGRAMS, *_STANDARD_UTILITIES.split()):
        if executable := shutil.which(name):
            (bin_directory / name).symlink_to(executable)
    env = {
        "HOME": str(home),
        "PATH": str(bin_directory),
        # Without a network namespace, the proxy blocks other hosts: the server rejects every CONNECT request.
        "HTTPS_PROXY": model_server.url,
        "NO_PROXY": "127.0.0.1",
    }
    return Machine(model_server, home, bin_directory, env)


@pytest.fixture
def real_claude(machine):
    install_claude(machine)
    return machine


def install_claude(machine):
    link_packaged_program(machine, "claude", "claude_agent_sdk", "_bundled/claude")
    machine.env.update(
        ANTHROPIC_API_KEY=DUMMY_KEY,
        ANTHROPIC_BASE_URL=machine.model.url,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
    )


def link_packaged_program(machine, name, package, pattern):
    """Link the binary that matches `pattern` in the Python `package` into `machine` as `name`.

    The host's `$PATH` is never searched.
    """
    spec = importlib.util.find_spec(package)
    program = spec and min(Path(spec.origin).parent.glob(pattern), default=None)
    if not program:
        skip_or_fail_test(f"{name} is not installed in this environment; run `uv sync --group agents`")
    (machine.bin / name).symlink_to(program)


def skip_or_fail_test(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
