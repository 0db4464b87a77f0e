"""The fork server, which imports everything once and forks for each request.

Forking is safe because it has one thread and no open ledger. It exits when its stdin closes.
"""

import atexit
import ctypes
import gc
import marshal
import os
import runpy
import select
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.fork_server import client, process_launcher

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)
_MAX_COMMAND_BYTES = 4096
_exit_status = None


class ForkRequest(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    directory: str
    umask: int
    mount_namespace: str
    new_session: bool
    kill_on_disconnect: bool


def get_startup_variables(env):
    """Return the variables in `env` that an interpreter reads only at start-up."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith(("PYTHON", "LANG", "LC_", "LD_"))
        and name not in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
        and (name, value) != ("LC_CTYPE", "C.UTF-8")  # Python sets this itself where there is no locale.
    }


@contextmanager
def run_fork_server(address, *, preload):
    """Run the server on the socket `address`.

    Unless `preload`, it defers its imports until the first request, which some tests never make.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        os.chmod(address, 0o600)
        listener.listen()
        # The padding reserves memory that each child overwrites with its own command line and environment.
        command = [sys.executable, "-m", __name__, str(listener.fileno()), " " * _MAX_COMMAND_BYTES]
        env = {
            "SOCKET": address,
            "PADDING": " " * client.MAX_REQUEST_BYTES,
            **get_startup_variables(os.environ),
        }
        root = Path(__file__).parents[3]
        server = subprocess.Popen(
            command, cwd=root, env=env, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )
    with server:
        if preload:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.connect(address)
        yield


def serve_requests(listener):
    """Fork for each request on `listener`.

    Return only in a child, with its request and its file descriptors.
    """
    selector, children = selectors.PollSelector(), {}
    for source in (sys.stdin, listener):
        selector.register(source, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            if key.fileobj is sys.stdin:
                os._exit(0)
            elif key.fileobj is listener:
                connection = listener.accept()[0]
                message, descriptors, *_ = socket.recv_fds(connection, client.MAX_REQUEST_BYTES, 4)
                if message and _can_fork(request := ForkRequest(*marshal.loads(message))):
                    if (pid := os.fork()) == 0:
                        for open_socket in (
                            listener,
                            connection,
                            *(open_socket for open_socket, _ in children.values()),
                        ):
                            open_socket.close()
                        for _, pidfd in children.values():
                            os.close(pidfd)
                        return request, descriptors
                    children[pid] = connection, os.pidfd_open(pid)
                    selector.register(children[pid][1], selectors.EVENT_READ, pid)
                    if request.kill_on_disconnect:
                        selector.register(connection, selectors.EVENT_READ, pid)
                    _send_integer(connection, pid)
                else:
                    connection.close()
                for descriptor in descriptors:
                    os.close(descriptor)
            elif key.data in children:
                _handle_child_event(selector, children, key)
                # The handler may have closed descriptors that still have events in this list.
                break


def _handle_child_event(selector, children, key):
    """Report the exit status of the child in `key`, or forward a signal from its proxy.

    Kill the child if the proxy has disconnected.
    """
    pid = key.data
    connection, pidfd = children[pid]
    if key.fileobj is connection:
        signal_bytes = b""
        with suppress(ConnectionError):
            signal_bytes = connection.recv(16)
        if not signal_bytes:
            selector.unregister(connection)
        signal.pidfd_send_signal(pidfd, int(signal_bytes or signal.SIGKILL))
        return
    _send_integer(connection, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    for source in children.pop(pid):
        with suppress(KeyError):
            selector.unregister(source)
    connection.close()
    os.close(pidfd)


def _send_integer(connection, value):
    with suppress(ConnectionError):
        connection.send(b"%d" % value)


def _can_fork(request):
    return (
        client.match_program(request.arguments)
        # Otherwise the child would run outside its sandbox.
        and request.mount_namespace == os.readlink("/proc/self/ns/mnt")
        and get_startup_variables(request.env).items() <= get_startup_variables(os.environ).items()
        and len(_encode_nul_terminated([sys.executable, *request.arguments])) < _MAX_COMMAND_BYTES
    )


def _encode_nul_terminated(strings):
    return b"".join(os.fsencode(string) + b"\0" for string in strings)


def apply_process_state(request, descriptors):
    """Give this process the environment, cwd, umask and streams from `request` and `descriptors`, as `exec`
    would.
    """
    os.environ.clear()
    os.environ.update(request.env)
    _overwrite_proc_entries(
        _encode_nul_terminated([sys.executable, *request.arguments]),
        _encode_nul_terminated(map("=".join, request.env.items())),
    )
    if request.new_session:
        os.setsid()
    *streams, network_namespace = descriptors
    for stream_number, descriptor in enumerate(streams):
        os.dup2(descriptor, stream_number)
    if not os.path.samestat(os.fstat(network_namespace), os.stat("/proc/self/ns/net")) and _LIBC.setns(
        network_namespace, _CLONE_NEWNET
    ):
        raise OSError(ctypes.get_errno(), "cannot enter the test's network namespace")
    for descriptor in descriptors:
        os.close(descriptor)
    for stream_number, name in enumerate(("stdin", "stdout", "stderr")):
        old_stream, is_line_buffered = getattr(sys, name), name == "stderr" or os.isatty(stream_number)
        new_stream = open(  # noqa: SIM115
            stream_number,
            old_stream.mode,
            1 if is_line_buffered else -1,
            old_stream.encoding,
            old_stream.errors,
            "\n",
            closefd=False,
        )
        setattr(sys, name, new_stream)
        setattr(sys, f"__{name}__", new_stream)
    os.chdir(request.directory)
    os.umask(request.umask)
    time.tzset()
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _overwrite_proc_entries(command, environment):
    """Write `command` and `environment` to the memory that /proc exposes, which the engine reads to find a
    turn's processes.
    """
    bounds = [int(field) for field in Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:49]]
    for content, (start, end) in ((command, bounds[:2]), (environment, bounds[2:])):
        ctypes.memmove(start, content.ljust(end - start, b"\0"), end - start)


def run_program(request):
    global _exit_status
    program = client.match_program(request.arguments)
    sys.argv = list(request.arguments[len(program) - 1 :])
    if "-P" not in program:
        sys.path.insert(0, request.directory if "-m" in program else os.path.dirname(program[0]))
    try:
        if "-m" in program:
            runpy.run_module(program[-1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as exit_request:
        _exit_status = exit_request.code or 0
        raise
    _exit_status = 0


def _exit_without_teardown():
    """Exit from the last `atexit` handler, because interpreter teardown takes longer than most commands."""
    if isinstance(_exit_status, int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_exit_status)


def main():
    atexit.register(_exit_without_teardown)
    # Test teardown still needs the server after Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    listener = socket.socket(fileno=int(sys.argv[1]))
    if sys.stdin in select.select([sys.stdin, listener], [], [])[0]:
        return
    gc.disable()
    from tests.support.fork_server.preloading import preload_modules

    del sys.path[0]
    preload_modules()
    assert threading.active_count() == 1, threading.enumerate()
    process_launcher.patch_popen(listener.getsockname())
    gc.collect()
    gc.freeze()
    gc.enable()
    request, descriptors = serve_requests(listener)
    apply_process_state(request, descriptors)
    run_program(request)


if __name__ == "__main__":
    main()
