"""Runs a program and copies its output to files, buffering it in memory while the disk is full.

    python -I -S copier.py LC_CTYPE result|log PROGRAM [ARGUMENT...] 3>>STDOUT_FILE 4>>STDERR_FILE

The program writes to pipes, so it never sees ENOSPC, and cannot truncate a file by opening /dev/stdout.
In `log` mode both of its streams go to STDERR_FILE. Its exit status is printed only once all of its
output is in the files, so a copier that is killed leaves no status beside a truncated output.

Starting Python costs several times what the rest of a turn does, so the shim uses the copier only
where output files cannot be preallocated. It imports nothing from the package.
"""

import os
import select
import signal
import sys
import time

_READ_SIZE_BYTES = 2**20
"""The size of one read: at least a pipe's capacity, so that one read returns all output of an exited
program.
"""
_MAX_BUFFER_BYTES = 2**26
"""The buffer limit per stream. At this size the pipe is no longer read, which blocks the program."""
_POLL_INTERVAL_SECONDS = 0.2
_DRAIN_TIMEOUT_SECONDS = 2
"""The maximum time for which a background process that keeps writing can delay the exit status."""


class _Stream:
    def __init__(self, file: int) -> None:
        os.set_inheritable(file, False)
        self.file = file
        self.reader, self.writer = os.pipe()
        self.is_open = True
        self.buffer = bytearray()

    def flush_buffer(self) -> bool:
        """Write `buffer` to `file`, and return whether `buffer` is now empty.

        Unwritten bytes remain buffered.
        """
        try:
            while self.buffer:
                del self.buffer[: os.write(self.file, self.buffer)]
        except OSError:
            return False
        return True


def _copy_available_output(timeout_seconds: float, streams: list[_Stream]) -> bool:
    """Copy the available output of `streams` to their files.

    Return whether any pipe became readable within `timeout_seconds`.
    """
    streams_by_reader = {
        stream.reader: stream
        for stream in streams
        if stream.is_open and len(stream.buffer) < _MAX_BUFFER_BYTES
    }
    ready_readers, _, _ = select.select(streams_by_reader, [], [], timeout_seconds)
    for reader in ready_readers:
        chunk = os.read(reader, _READ_SIZE_BYTES)
        streams_by_reader[reader].buffer += chunk
        streams_by_reader[reader].is_open = bool(chunk)
    for stream in streams:
        stream.flush_buffer()
    return bool(ready_readers)


def _has_active_stream(streams: list[_Stream]) -> bool:
    return any(stream.is_open or stream.buffer for stream in streams)


def _flush_all_buffers(streams: list[_Stream]) -> None:
    for stream in streams:
        while not stream.flush_buffer():
            time.sleep(_POLL_INTERVAL_SECONDS)


def _spawn_program(argv: list[str], stdout: int, stderr: int, lc_ctype: str) -> int:
    """Start `argv` with the file descriptors `stdout` and `stderr`, and return the process ID.

    `lc_ctype` is the turn's own value of LC_CTYPE, which Python overwrites in the C locale.
    """
    env = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    return os.posix_spawn(
        "/bin/sh",
        ["/bin/sh", "-c", 'exec "$@"', "sh", *argv],
        env | ({"LC_CTYPE": lc_ctype} if lc_ctype else {}),
        file_actions=[(os.POSIX_SPAWN_DUP2, stdout, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)],
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )


def run_program(lc_ctype: str, mode: str, *argv: str) -> None:
    streams = stdout, stderr = [_Stream(3), _Stream(4)]
    pid = _spawn_program([*argv], (stderr if mode == "log" else stdout).writer, stderr.writer, lc_ctype)
    # A program that prints while it handles one of these would otherwise die of SIGPIPE.
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    for stream in streams:
        os.close(stream.writer)

    while not (result := os.waitpid(pid, os.WNOHANG if _has_active_stream(streams) else 0))[0]:
        _copy_available_output(_POLL_INTERVAL_SECONDS, streams)
    exit_code = os.waitstatus_to_exitcode(result[1])

    _flush_all_buffers(streams)
    _copy_available_output(0, streams)
    deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
    while (
        stdout.is_open
        and time.monotonic() < deadline
        and _copy_available_output(_POLL_INTERVAL_SECONDS, streams)
    ):
        pass  # A filter in the background, as in `> >(sort)`, may still be writing the result.
    _copy_available_output(0, streams)
    _flush_all_buffers(streams)

    # The child copies the output of background processes.
    if _has_active_stream(streams) and not os.fork():
        os.close(1)
        while _has_active_stream(streams):
            _copy_available_output(_POLL_INTERVAL_SECONDS, streams)
        return
    print(exit_code if exit_code >= 0 else 128 - exit_code)


if __name__ == "__main__":
    run_program(*sys.argv[1:])
