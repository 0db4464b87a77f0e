"""Startup and shutdown of the background engine process."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from watchbill.client.unresponsive import WarningCallback, resume_engine_if_suspended
from watchbill.cluster import settings
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.environment_store import capture_shell_environment
from watchbill.home import Home
from watchbill.runtime.engine_lock import (
    EngineAddress,
    EngineMode,
    find_engine,
    is_home_locked,
    save_database_url,
)

log = logging.getLogger("watchbill")
_START_TIMEOUT_SECONDS = 120.0
_POLL_INTERVAL_SECONDS = 0.01
_WARN_AFTER_SECONDS = 5.0
_KILL_AFTER_SECONDS = 15.0
_EXIT_TIMEOUT_SECONDS = 30.0


def ensure_engine(home: Home, mode: EngineMode = "on-demand") -> EngineAddress:
    """Return the address of the engine for `home`, spawning one in `mode` if none is running.

    If several engines start concurrently, one acquires the lock and the others exit.
    """
    process: subprocess.Popen[bytes] | None = None
    deadline, attempts_left = time.monotonic() + _START_TIMEOUT_SECONDS, 3
    while (address := find_engine(home)) is None:
        if not is_home_locked(home) and (process is None or process.returncode is not None):
            if not attempts_left:
                last_log_line = home.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise UnavailableError(
                    "ENGINE_DOWN", f"the engine failed to start: {last_log_line}; see {home.log_path}"
                )
            process, attempts_left = _spawn_engine(home, mode), attempts_left - 1
        if time.monotonic() > deadline:
            raise UnavailableError("ENGINE_DOWN", f"the engine is not responding; see {home.log_path}")
        time.sleep(_POLL_INTERVAL_SECONDS)
    return address


def stop_engine(home: Home, warn: WarningCallback = log.warning) -> EngineAddress | None:
    """Send SIGTERM to the engine for `home`, then SIGKILL after a timeout. Call `warn` if the engine is
    suspended or unresponsive.

    Return the address of the stopped engine, or None if none was running. The engine's turns keep running,
    and every acknowledged request is committed, so SIGKILL loses no data.
    """
    address = find_engine(home)
    if address is None:
        return None
    if address.mode == "embedded":
        raise RequestError(
            "ENGINE_EMBEDDED",
            f"the engine is part of the program with pid {address.pid}; terminate that program instead",
        )
    with suppress(ProcessLookupError):
        os.kill(address.pid, signal.SIGTERM)
    resume_engine_if_suspended(address, warn)
    if _wait_for_exit(home, address, _WARN_AFTER_SECONDS):
        return address
    warn(f"The engine (pid {address.pid}) is not responding; sending SIGKILL in {_KILL_AFTER_SECONDS:.0f} s.")
    if _wait_for_exit(home, address, _KILL_AFTER_SECONDS):
        return address
    with suppress(ProcessLookupError):
        os.kill(address.pid, signal.SIGKILL)
    if _wait_for_exit(home, address, _EXIT_TIMEOUT_SECONDS):
        return address
    raise UnavailableError(
        "ENGINE_STUCK",
        f"the engine (pid {address.pid}) has not exited after SIGKILL; "
        "check for a frozen cgroup or a file system that hangs",
    )


def _wait_for_exit(home: Home, address: EngineAddress, timeout: float) -> bool:
    """Return whether the engine at `address` released `home` within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while (current_address := find_engine(home)) and current_address.pid == address.pid:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


def _spawn_engine(home: Home, mode: EngineMode) -> subprocess.Popen[bytes]:
    home.create_directories()
    worker_variables = {name: os.environ[name] for name in settings.VARIABLES if name in os.environ}
    # The engine reads the URL from `home`, so it is in no process's environment.
    save_database_url(home)
    with home.log_path.open("ab") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "watchbill", "serve", *(["--on-demand"] if mode == "on-demand" else [])],
            cwd="/",
            env={**capture_shell_environment(), **worker_variables, "WATCHBILL_HOME": str(home.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log_file,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return process
