"""The fork server's client. Run as a script, it is a proxy for the forked process in a shell:

`python -I -S client.py SOCKET -m watchbill status`

It starts for every such command, so it uses `_socket` and `_signal`: their wrappers would double its start-up
time.
"""

import _signal
import _socket
import marshal
import os
import sys

PROGRAMS = {
    ("-m", "watchbill"),
    ("-P", "-m", "watchbill"),
    ("-P", "-E", "-m", "watchbill.backends.acp"),
    ("-P", "-E", "-m", "watchbill.backends.model"),
}
MAX_REQUEST_BYTES = 2**16
"""The size limit of one serialized request."""


def match_program(arguments):
    """Return the prefix of the interpreter `arguments` that names a script or one of `PROGRAMS`, or None."""
    if arguments and os.path.isabs(arguments[0]) and arguments[0].endswith(".py"):
        return (arguments[0],)
    return next((prefix for prefix in PROGRAMS if tuple(arguments[: len(prefix)]) == prefix), None)


def request_fork(address, arguments, env, directory, descriptors, *, new_session, kill_on_disconnect):
    """Request a process from the server at `address`, and return its pid and a connection that delivers its
    exit status. Return None if the program needs a fresh interpreter.

    If `kill_on_disconnect`, the process is killed when that connection closes.
    """
    umask = next(line for line in _read_lines("/proc/self/status") if line.startswith(b"Umask:"))
    mount_namespace = os.readlink("/proc/self/ns/mnt")
    request = marshal.dumps(
        (arguments, env, directory, int(umask[6:], 8), mount_namespace, new_session, kill_on_disconnect)
    )
    if len(request) > MAX_REQUEST_BYTES:
        return None
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    network_namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        if connection.connect_ex(address) == 0:
            descriptor_bytes = b"".join(
                descriptor.to_bytes(4, sys.byteorder) for descriptor in (*descriptors, network_namespace)
            )
            connection.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor_bytes)])
            if pid := connection.recv(16):
                return int(pid), connection
    finally:
        os.close(network_namespace)
    connection.close()
    return None


def _read_lines(path):
    with open(path, "rb") as file:
        return file.readlines()


def main(address, *arguments):
    # A new session is needed because an engine never attributes a process in its own session to a turn.
    forked = request_fork(
        address,
        arguments,
        dict(os.environ),
        os.getcwd(),
        (0, 1, 2),
        new_session=True,
        kill_on_disconnect=True,
    )
    if not forked:
        os.execv(sys.executable, [sys.executable, *arguments])
    _, connection = forked
    for signal_number in (_signal.SIGHUP, _signal.SIGINT, _signal.SIGTERM):
        _signal.signal(
            signal_number,
            lambda signal_number, _: connection.send(b"%d" % signal_number, _socket.MSG_NOSIGNAL),
        )
    status = int(connection.recv(16))
    if status < 0:
        if -status != _signal.SIGKILL:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
