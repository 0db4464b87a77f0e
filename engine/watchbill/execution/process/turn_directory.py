"""The turn directory, which is the only state that the shim and the engine share.

    reserved   Written before the turn is committed; emptied by the shim before it starts the program.
    claim      Created exclusively: by the shim, with its pid, or by an engine, as a directory.
    stdin, stdout, stderr
    marker     Empty. The turn's processes inherit descriptors for it, by which they can be found.
    buffered   Present if the copier writes stdout and stderr.
    status     The program's exit status, if its output is piped. The pipe may not be drained yet.
    exit       The exit status, which the shim writes last.

The creator of `claim` decides whether the turn ever runs. None of these files is synced, so their
absence proves nothing after a reboot, or in a copied or partly deleted directory. So the proof
that a turn never ran is positive: a reservation with this boot's id and this directory's inode.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import psutil

from watchbill.execution.process import disk_space

SHIM_SCRIPT_PREFIX = 'set -C; echo $$ >"$0/claim"'
MAX_LOG_BYTES = 8 * 2**20
_RETAINED_LOG_BYTES = 2**20
_TAIL_BYTES = 4096

LineRenderer = Callable[[bytes], str | None]
"""A function that converts one stdout line to human-readable text, or returns None to omit the line."""


def decode_line(line: bytes) -> str:
    return line.decode(errors="replace")


def read_small_file(path: str, max_bytes: int = 256) -> bytes:
    """Read up to `max_bytes` of `path`.

    This function is five times as fast as `Path.read_bytes`, and each task transition reads several files.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, max_bytes)
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)


def _unlink_files(directory: Path) -> None:
    """Delete the files in `directory`.

    Raise `OSError` if `directory` is a symlink, which a turn may have substituted.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for name in os.listdir(descriptor):
            os.unlink(name, dir_fd=descriptor)
    finally:
        os.close(descriptor)


@cache
def _read_boot_id() -> str:
    if psutil.LINUX:  # On Linux, the boot time changes whenever the clock is set.
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return str(psutil.boot_time())


class TurnDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def stdout_path(self) -> Path:
        return self.path / "stdout"

    @cached_property
    def outputs_directory(self) -> Path:
        """The directory of the dependencies' outputs.

        All turns of a ticket share this directory, since a session may reuse the path.
        """
        return self.path.with_suffix(".outputs")

    def reserve_turn(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # The claim exists if the ledger was restored from an earlier backup.
        if not os.path.isfile(f"{self.path}/claim"):
            self.write_file("reserved", self._build_reservation())

    def write_file(self, name: str, content: bytes) -> None:
        write_file(f"{self.path}/{name}", content)

    def is_unstarted(self) -> bool:
        """Return whether the program provably has not started.

        The result is stable only after `prevent_start`.
        """
        try:
            return read_small_file(f"{self.path}/reserved") == self._build_reservation()
        except FileNotFoundError:
            return False

    def prevent_start(self) -> None:
        """Create `claim` unless it exists, so that a delayed shim cannot start the program."""
        with suppress(FileExistsError, FileNotFoundError):
            (self.path / "claim").mkdir()

    def read_shim_pid(self) -> int | None:
        return self._read_integer("claim")

    def read_shim_lifetime(self) -> tuple[float, float]:
        """Return the shim's start time, and the last time at which it is known to have been alive.

        The output files are ignored: background processes and later engines also modify them.
        """
        started_at = (self.path / "claim").stat().st_mtime
        return started_at, self.get_last_write_time("claim", "status", "exit")

    def read_exit_status(self) -> int | None:
        return self._read_integer("exit")

    def finalize_exit_status(self) -> None:
        """Copy `status` to `exit` for a shim that is blocked on a pipe that a background process holds
        open.
        """
        shutil.copyfile(self.path / "status", self.path / "exit")

    def has_status(self) -> bool:
        return self._read_integer("status") is not None

    def is_buffered(self) -> bool:
        return os.path.exists(f"{self.path}/buffered")

    def preallocate_output(self) -> None:
        if not self.is_buffered():
            for name in ("stdout", "stderr"):
                disk_space.preallocate_headroom(self.path / name)

    def release_output_headroom(self) -> None:
        for name in ("stdout", "stderr"):
            disk_space.release_headroom(self.path / name)

    def get_file_size(self, name: str) -> int:
        try:
            return os.stat(f"{self.path}/{name}").st_size
        except FileNotFoundError:
            return 0

    def read_tail(self, name: str, max_bytes: int = _TAIL_BYTES) -> bytes:
        if not (file_size := self.get_file_size(name)):
            return b""
        with (self.path / name).open("rb") as file:
            file.seek(max(0, file_size - max_bytes))
            return file.read(max_bytes)

    def render_output_tail(self, render_line: LineRenderer, max_chars: int) -> str:
        lines = map(render_line, self.read_tail("stdout", _RETAINED_LOG_BYTES).split(b"\n"))
        return "\n".join(filter(None, lines))[-max_chars:]

    def read_stderr_tail(self) -> str:
        tail = self.read_tail("stderr")
        if len(tail) < _TAIL_BYTES:
            tail = self.read_tail("stderr.earlier", _TAIL_BYTES - len(tail)) + tail
        return tail.decode(errors="replace")

    def trim_stderr(self) -> int:
        """Truncate stderr if it exceeds `MAX_LOG_BYTES`, saving its tail, and return the number of bytes
        removed.

        The program writes in append mode, so it continues at the new end of the file.
        """
        if (size := self.get_file_size("stderr")) <= MAX_LOG_BYTES:
            return 0
        tail = self.read_tail("stderr", _RETAINED_LOG_BYTES)
        os.truncate(self.path / "stderr", 0)
        self.write_file("stderr.earlier", tail)
        return size

    def get_last_write_time(self, *names: str) -> float:
        """Return the latest mtime of the files `names`, by default the output files, or the current time if
        none exists.

        A message such as "resets 4pm" is relative to this time, not to when the turn is collected.
        """
        timestamps = []
        for name in names or ("stdout", "stderr", "exit"):
            with suppress(FileNotFoundError, NotADirectoryError):
                timestamps.append(os.stat(f"{self.path}/{name}").st_mtime)
        return max(timestamps, default=time.time())

    @property
    def failed_tool_call_path(self) -> Path:
        """The file that `watchbill tool` creates when the engine does not respond."""
        return self.path / "unreached"

    def clean_up_files(self, max_stdout_bytes: int) -> None:
        """Delete an ended turn's inputs, and truncate its stdout to `max_stdout_bytes`.

        The ledger has the inputs, and a copy per turn would fill the disk.
        """
        try:
            # Removing the directory too would add a tenth to a task transition.
            _unlink_files(self.outputs_directory)
        except OSError:
            shutil.rmtree(self.outputs_directory, ignore_errors=True)
        self.truncate_stdout(max_stdout_bytes)

    def truncate_stdout(self, max_bytes: int) -> None:
        if self.get_file_size("stdout") > max_bytes:
            # Stays over the limit, so that it is never mistaken for complete output.
            os.truncate(self.stdout_path, max_bytes + 1)

    def _build_reservation(self) -> bytes:
        status = self.path.stat()
        return f"{_read_boot_id()} {status.st_dev} {status.st_ino}".encode()

    def _read_integer(self, name: str) -> int | None:
        """Return the integer in the file `name`, or None if the file is missing or its line is incomplete."""
        try:
            line = read_small_file(f"{self.path}/{name}")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None
        return int(line) if line.endswith(b"\n") and line[:-1].isdigit() else None
