"""A `Popen` subclass that starts Watchbill's programs through the fork server, and other programs
normally.
"""

import inspect
import os
import select
import shlex
import subprocess
import sys
import threading

from tests.support.fork_server import client
from watchbill.home import MARKER_VARIABLE

_ORIGINAL_POPEN = subprocess.Popen
_EXECUTE_CHILD_SIGNATURE = inspect.signature(_ORIGINAL_POPEN._execute_child)
_UNSUPPORTED_OPTIONS = ("executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids")


def build_proxy_command(address):
    """Return the command that replaces the interpreter in a shell command line, for the fork server at
    `address`.
    """
    return [sys.executable, "-I", "-S", client.__file__, address]


def write_cli_wrapper(directory, address):
    """Write a `watchbill` script to `directory`, for the PATH. It bypasses the fork server in a turn, which
    may be sandboxed, and for completion, which inspects the parent shell.
    """
    directory.mkdir()
    (directory / "watchbill").write_text(f"""#!/bin/sh
        case ${{{MARKER_VARIABLE}:+turn}}$1 in turn* | *-completion)
            exec {shlex.quote(sys.executable)} -P -m watchbill "$@"
        esac
        exec {shlex.join(build_proxy_command(address))} -P -m watchbill "$@"
    """)
    (directory / "watchbill").chmod(0o755)


class Popen(_ORIGINAL_POPEN):
    address = None
    """The fork server's socket path. If None, every program starts in a fresh interpreter."""
    _connection = None

    def _execute_child(self, argv, *other_arguments):
        if self.address and isinstance(argv, list | tuple):
            argv, prefix = [os.fsdecode(argument) for argument in argv], build_proxy_command(self.address)
            if argv[: len(prefix)] == prefix:
                argv[: len(prefix)] = [sys.executable]
            if sys.executable in argv:
                interpreter_index = argv.index(sys.executable)
                if client.match_program(argv[interpreter_index + 1 :]):
                    if interpreter_index == 0 and self._try_fork(
                        argv[1:], _EXECUTE_CHILD_SIGNATURE.bind(self, argv, *other_arguments).arguments
                    ):
                        return
                    # The shim needs a real child to wait for.
                    if argv[0] == "/bin/sh" and "-m" in argv[interpreter_index:]:
                        argv[interpreter_index : interpreter_index + 1] = prefix
        super()._execute_child(argv, *other_arguments)

    def _try_fork(self, arguments, popen_options):
        directory = os.path.abspath(popen_options["cwd"] or ".")
        if (
            any(popen_options[name] for name in _UNSUPPORTED_OPTIONS)
            or (popen_options["umask"], popen_options["process_group"]) != (-1, -1)
            or not os.path.isdir(directory)
        ):
            return False
        env = os.environ if popen_options["env"] is None else popen_options["env"]
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        pipe_ends = [
            popen_options[name]
            for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        ]
        descriptors = [
            inherited_descriptor if pipe_end == -1 else pipe_end
            for inherited_descriptor, pipe_end in enumerate((pipe_ends[0], pipe_ends[3], pipe_ends[5]))
        ]
        options = {"new_session": popen_options["start_new_session"], "kill_on_disconnect": False}
        if forked := client.request_fork(self.address, arguments, env, directory, descriptors, **options):
            self.pid, self._connection = forked
            self._read_lock = threading.Lock()
            self._close_pipe_fds(*pipe_ends)
        return bool(forked)

    def poll(self):
        return self._wait_for_status(0) if self._connection else super().poll()

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self._wait_for_status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _wait_for_status(self, timeout):
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        if self.returncode is None and poller.poll(timeout and max(0, timeout * 1000)):
            with self._read_lock:
                if self.returncode is None:
                    self.returncode = int(self._connection.recv(16))
        return self.returncode

    def __del__(self):
        if self._connection:
            self._connection.close()
        super().__del__()


def patch_popen(address):
    Popen.address = address
    subprocess.Popen = Popen
