"""An emulation of psutil 7.2.2 on macOS, based on its `_psosx.py` and `arch/osx/proc.c`.

`sitecustomize` runs this file by path, so the file imports nothing from the tests or from Watchbill.
"""

import functools
import inspect
import os
import sys

import psutil

_SYSTEM_DIRECTORIES = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
_read_environment = inspect.unwrap(psutil.Process.environ)
_read_status = inspect.unwrap(psutil.Process.status)


def read_environment(process):
    """Return the real environment of `process`, for the tests' own checks."""
    return _read_environment(process)


@functools.wraps(_read_environment)
def _read_restricted_environment(process):
    """Return the environment of `process`, or nothing for a system program, as the macOS kernel does.

    Watchbill's interpreter is never a system program there.
    """
    program = process.exe()
    is_restricted = program.startswith(_SYSTEM_DIRECTORIES) and program != os.path.realpath(sys.executable)
    return {} if is_restricted else _read_environment(process)


@functools.wraps(_read_status)
def _read_coarse_status(process):
    """Return the status of `process` as on macOS: a live process is `sleeping` if it is a session leader, and
    otherwise `running`.
    """
    status = _read_status(process)
    if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
        return status
    try:
        is_leader = os.getsid(process.pid) == process.pid
    except ProcessLookupError:
        raise psutil.NoSuchProcess(process.pid) from None
    return psutil.STATUS_SLEEPING if is_leader else psutil.STATUS_RUNNING


def patch_psutil(set_attribute=setattr, delete_attribute=delattr):
    set_attribute(psutil.Process, "environ", _read_restricted_environment)
    set_attribute(psutil.Process, "status", _read_coarse_status)
    if hasattr(psutil.Process, "io_counters"):
        delete_attribute(psutil.Process, "io_counters")


def enable_emulation(monkeypatch):
    """Patch psutil in this process, and in every interpreter that inherits its environment."""
    patch_psutil(monkeypatch.setattr, monkeypatch.delattr)
    directory = os.path.dirname(__file__)
    if directory not in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        monkeypatch.setenv("PYTHONPATH", directory, prepend=os.pathsep)
