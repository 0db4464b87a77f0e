"""Identifying the turn that started a process, from the markers that it inherited.

No single marker is sufficient. A program may clear its environment or close its descriptors, and macOS hides
the environment of system programs such as /bin/sh and /bin/sleep. It does expose their arguments and open
files.
"""

import os
from contextlib import suppress

import psutil

from watchbill.execution.process.turn_directory import SHIM_SCRIPT_PREFIX
from watchbill.home import MARKER_VARIABLE

_MARKER_FILE = "marker"
_MARKER_DESCRIPTORS = 7, 8
"""The file descriptors of the marker file.

Two are required, since a backup or indexing process may have the file open at either number.
"""
OPEN_MARKER = (
    f': >>"$0/{_MARKER_FILE}" && '
    f'exec {_MARKER_DESCRIPTORS[0]}<"$0/{_MARKER_FILE}" {_MARKER_DESCRIPTORS[1]}<&{_MARKER_DESCRIPTORS[0]}'
)
"""The part of the shim's script that opens the descriptors, which the turn's processes inherit."""
_STDERR_DESCRIPTOR = 2


def read_turn_directory(process: psutil.Process) -> str | None:
    """Return the directory of the turn that `process` is marked with, if any.

    Listing open files is slow, so it is only done for a process whose environment is empty or hidden.
    """
    with suppress(psutil.Error, OSError):
        if environment := process.environ():
            return environment.get(MARKER_VARIABLE)
    return read_shim_directory(process) or _read_descriptor_directory(process)


def read_shim_directory(process: psutil.Process) -> str | None:
    """Return the turn directory of `process` if the process is a shim or a fork of a shim, otherwise None."""
    with suppress(psutil.Error, OSError):
        argv = process.cmdline()
        if len(argv) > 3 and argv[2].startswith(SHIM_SCRIPT_PREFIX):
            return argv[3]
    return None


def is_environment_hidden(shim_pid: int) -> bool:
    """Return whether the operating system reports an empty environment for the shim `shim_pid`, whose actual
    environment is never empty.
    """
    with suppress(psutil.Error, OSError):
        return not psutil.Process(shim_pid).environ()
    return False


def _read_descriptor_directory(process: psutil.Process) -> str | None:
    try:
        paths = {file.fd: file.path for file in process.open_files()}
    except (psutil.Error, OSError, RuntimeError):  # RuntimeError: on macOS, a call failed without an errno.
        return None
    # stderr stays open when a program closes other descriptors, and 0.1.0 opened no marker file.
    for descriptors, expected_name in ((_MARKER_DESCRIPTORS, _MARKER_FILE), ([_STDERR_DESCRIPTOR], "stderr")):
        path, *other_paths = {paths.get(descriptor, "") for descriptor in descriptors}
        directory, name = os.path.split(path)
        if name == expected_name and not other_paths:
            return directory
    return None
