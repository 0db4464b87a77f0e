"""The shim: a one-line `sh` wrapper that starts a turn at most once and lets it outlive the engine."""

import asyncio
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from watchbill.execution.process import pid_range_check
from watchbill.execution.process.disk_space import can_preallocate
from watchbill.execution.process.markers import OPEN_MARKER
from watchbill.execution.process.process_spec import OutputMode
from watchbill.execution.process.processes import shim_sessions
from watchbill.execution.process.turn_directory import SHIM_SCRIPT_PREFIX, TurnDirectory
from watchbill.home import MARKER_VARIABLE, UMASK_VARIABLE


def _build_status_write(name: str) -> str:
    """Return the `sh` code that writes `$status` to the file `name`, retrying while the file's directory is
    writable.
    """
    path = f'"$0/{name}"'
    return (
        f'{{ echo "$status" >|{path} || until /bin/echo "$status" >|{path}; '
        f'do [ -w "$0" ] && [ ! -d {path} ] && /bin/sleep 1 || exit; done; }}'
    )


# `set -C` makes the first redirection exclusive. The output files are created while `reserved` still proves
# that the turn never ran. The subshell's `exec` prevents a program that is named like a shell builtin from
# running inside the shim.
_CREATE_FILES = f'{SHIM_SCRIPT_PREFIX} && : >>"$0/stdout" 2>>"$0/stderr" && {OPEN_MARKER}'
_CLAIM = f'{_CREATE_FILES} && : >|"$0/reserved" || exit; '
_PROGRAM = '(exec "$@") <"$0/stdin" 2>>"$0/stderr"'
_WRITE_STATUS, _WRITE_EXIT = _build_status_write("status"), _build_status_write("exit")
SCRIPTS: Mapping[OutputMode, str] = {
    # No retry: after a full disk, the events may be incomplete, and only the end event shows they are not.
    "lines": f'{_CLAIM}{_PROGRAM} >>"$0/stdout"; echo $? >"$0/exit"',
    "log": f"{_CLAIM}{_PROGRAM} >&2; status=$?; {_WRITE_EXIT}",
    # A pipe, because a program that opens /dev/stdout would empty a file of all that it had printed.
    # If `cat` fails, stdout is truncated, and no exit status is written.
    "result": (
        f'{_CLAIM}{{ {_PROGRAM}; status=$?; {_WRITE_STATUS}; }} | /bin/cat >>"$0/stdout" && '
        f'read -r status <"$0/status" && {_WRITE_EXIT}'
    ),
}
"""The scripts for a file system on which the engine preallocates the output files."""


def _build_buffered_script(output_mode: OutputMode, epilogue: str) -> str:
    copier = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).absolute().with_name("copier.py"))])
    return (
        f'{_CREATE_FILES} && : >|"$0/buffered" && : >|"$0/reserved" || exit; '
        f'status=$(exec {copier} "$LC_CTYPE" {output_mode} "$@" <"$0/stdin" 3>>"$0/stdout" 4>>"$0/stderr") '
        f"&& {epilogue}"
    )


BUFFERED_SCRIPTS: Mapping[OutputMode, str] = {
    "lines": SCRIPTS["lines"],
    "log": _build_buffered_script("log", _WRITE_EXIT),
    "result": _build_buffered_script("result", f"{_WRITE_STATUS} && {_WRITE_EXIT}"),
}
"""The scripts for a file system without preallocation.

The copier buffers output in memory while writes fail.
"""


class Shim:
    """A shim process that this engine started."""

    def __init__(
        self,
        turn_directory: TurnDirectory,
        argv: Sequence[str],
        env: Mapping[str, str],
        working_directory: Path,
        *,
        output_mode: OutputMode,
        on_exit: Callable[[], None],
    ) -> None:
        scripts = SCRIPTS if can_preallocate(turn_directory.path) else BUFFERED_SCRIPTS
        variables = {**env, MARKER_VARIABLE: str(turn_directory.path)}
        umask = variables.pop(UMASK_VARIABLE, None)
        # Only the shim holds this pipe, so it closes when the shim exits. asyncio subprocesses are
        # unsuitable: they are killed when the event loop closes.
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", scripts[output_mode], turn_directory.path, *argv],
            umask=int(umask, 8) if umask else -1,
            cwd=working_directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdout
        self._pipe = self._process.stdout
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pipe, self._handle_pipe_closed)
        self.pid = self._process.pid
        self.has_exited = False
        shim_sessions.add(self.pid)

    def has_process_tree_exited(self, initial_fork_count: int | None) -> bool:
        """Return whether the process IDs allocated since `initial_fork_count` prove, without a scan, that all
        the turn's processes exited.
        """
        return self.has_exited and pid_range_check.is_pid_range_clear(
            self.pid, initial_fork_count, shim_sessions
        )

    def release_process(self) -> None:
        """Close the pipe and reap the shim if it has exited.

        The shim's process ID cannot be reused until the shim is reaped.
        """
        shim_sessions.discard(self.pid)
        if not self.has_exited:
            self._loop.remove_reader(self._pipe)
        self._pipe.close()
        if self.has_exited:
            self._process.wait()

    def _handle_pipe_closed(self) -> None:
        self._loop.remove_reader(self._pipe)
        self.has_exited = True
        self._on_exit()
