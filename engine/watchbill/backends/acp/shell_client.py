"""A replacement for `bash -c` in an ACP agent's sandbox, which forwards the command to the bridge.

Usage: `python -I -S shell_client.py SOCKET ARGUMENT...`

The script imports only the standard library. `shell_server` implements the server.
"""

import json
import os
import socket
import sys

SANDBOX_FAILURE_STATUS = 126


def forward_command(address: str, arguments: list[str]) -> int:
    """Send `arguments` and this process's stdio, directory and environment to the server at `address`, and
    return the command's exit status.
    """
    command = {"arguments": arguments, "directory": os.getcwd(), "env": dict(os.environ)}
    with socket.socket(socket.AF_UNIX) as connection:
        os.chdir(os.path.dirname(address))  # The absolute path may exceed the limit of sun_path.
        connection.connect(os.path.basename(address))
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps(command).encode() + b"\n")
        status = connection.recv(1)
    return status[0] if status else SANDBOX_FAILURE_STATUS


if __name__ == "__main__":
    sys.exit(forward_command(sys.argv[1], sys.argv[2:]))
