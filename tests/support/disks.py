"""A home directory on a small file system that a test can fill."""

import asyncio
import os
import shutil
import signal
import subprocess

import pytest

from watchbill.execution.process.processes import ProcessScanner
from watchbill.runtime.engine_lock import find_engine


class SmallDisk:
    def __init__(self, path):
        self.path = path
        self._filler_path = path / "filler"

    def resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.path], check=True)

    def fill(self, free_bytes=0):
        """Shrink the file system so that it is quick to fill, and leave `free_bytes`."""
        self.resize(shutil.disk_usage(self.path).used + 16 * 2**20)
        subprocess.run(f"cat /dev/zero > {self._filler_path}", shell=True, capture_output=True, check=False)
        os.truncate(self._filler_path, self._filler_path.stat().st_size - free_bytes)

    def free_space(self):
        self._filler_path.unlink()


@pytest.fixture
def disk(home):
    home.path.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=32m", "none", home.path]
    if subprocess.run(mount_command, capture_output=True, check=False).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield SmallDisk(home.path)
    # The `home` fixture cannot find the engine or its turns once their files are unmounted.
    if (engine := find_engine(home)) and engine.pid != os.getpid():
        os.kill(engine.pid, signal.SIGKILL)
    for run_directory in home.runs_directory.glob("*"):
        asyncio.run(ProcessScanner().kill_processes(run_directory))
    subprocess.run(["umount", "--lazy", home.path], check=True)
