"""A server that runs an ACP agent's commands in a separate sandbox, without its login, API key or network.

Neither Gemini CLI nor dsh uses the protocol's `terminal/*` methods, and sandboxes cannot nest on macOS or as
root. So `bash` on the agent's PATH, and its SHELL, is a shim that forwards each command to the bridge.
"""

import contextlib
import json
import os
import secrets
import select
import shlex
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from pydantic import BaseModel

from watchbill.backends.acp import shell_client
from watchbill.backends.credentials import list_secret_variables
from watchbill.backends.executables import build_env_prefix
from watchbill.backends.paths import get_session_directory
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.sandbox import build_sandbox_prefix
from watchbill.backends.shell_sandbox import build_shell_policy, find_bash
from watchbill.backends.working_directory import CHANGE_DIRECTORY_ARGV

INTERPRETER = Path(sys.executable).resolve()
"""The shim's interpreter, which must be readable in the agent's sandbox."""

_POLL_INTERVAL_SECONDS = 0.02
# A script with a `#!/usr/bin/env bash` line has no -c. It is the agent's launcher or one of its MCP servers.
_SHIM = """#!/bin/sh
for argument; do
    case $argument in
        --*) ;;
        -*c*) exec {client} "$@" ;;
        -*) ;;
        *) break ;;
    esac
done
exec {bash} "$@"
"""


class _Command(BaseModel):
    arguments: list[str]
    directory: str
    env: dict[str, str]


@contextlib.contextmanager
def serve_shell(request: TurnRequest) -> Iterator[Path]:
    """Serve the commands of `request` until the context exits, and yield the path of the shim."""
    directory = get_session_directory(request).resolve() / "shell"
    shutil.rmtree(directory, ignore_errors=True)  # A killed turn leaves its socket.
    directory.mkdir(parents=True)
    # On macOS another turn's sandbox can connect to any socket whose name it knows.
    address, shim = directory / secrets.token_hex(16), directory / "bash"
    client = (str(INTERPRETER), "-I", "-S", shell_client.__file__, str(address))
    shim.write_bytes(
        os.fsencode(_SHIM.format(client=shlex.join(client), bash=shlex.quote(find_bash(request))))
    )
    shim.chmod(0o755)
    with contextlib.chdir(directory):  # The absolute path may exceed the limit of sun_path.
        server = _ShellServer(address.name, request)
    with server:
        threading.Thread(target=server.serve_forever, args=(_POLL_INTERVAL_SECONDS,), daemon=True).start()
        try:
            yield shim
        finally:
            server.is_closing.set()
            server.shutdown()
            shutil.rmtree(directory, ignore_errors=True)


class _ShellServer(socketserver.ThreadingUnixStreamServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, turn: TurnRequest) -> None:
        super().__init__(address, socketserver.BaseRequestHandler)
        self.is_closing = threading.Event()
        self._turn = turn

    def finish_request(self, request: object, client_address: object) -> None:
        """Run the command received on the socket `request`, and send back its exit status. `client_address`
        is unused.

        Kill the command if the shim exits, which is how an agent cancels a command.
        """
        assert isinstance(request, socket.socket)
        request.settimeout(self._turn.spec.read_timeout)
        _, descriptors, _, _ = socket.recv_fds(request, 1, 3)
        try:
            with request.makefile("rb") as reader:
                process = self._start_command(_Command(**json.loads(reader.readline())), *descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        while process.poll() is None:
            if select.select([request], [], [], _POLL_INTERVAL_SECONDS)[0] or self.is_closing.is_set():
                _kill_process_tree(process.pid)
                process.wait()
        with contextlib.suppress(OSError):
            request.send(bytes([process.returncode if process.returncode >= 0 else 128 - process.returncode]))

    def _start_command(
        self, command: _Command, stdin: int, stdout: int, stderr: int
    ) -> subprocess.Popen[bytes]:
        """Start `command` in the sandbox with the descriptors `stdin`, `stdout` and `stderr`, and return its
        process.

        `command` comes from a sandboxed process, so none of its fields is applied outside the sandbox.
        """
        turn = self._turn
        policy = build_shell_policy(turn, has_network="web" in turn.role_config.tools)
        env = {name: value for name, value in turn.env.items() if name not in policy.withheld_variables}
        excluded_names = {
            *list_secret_variables(command.env),
            *policy.withheld_variables,
            *policy.variables,
            "PATH",
            "SHELL",
        }
        added_variables = {name: value for name, value in command.env.items() if name not in excluded_names}
        argv = (
            *build_sandbox_prefix(policy),
            *build_env_prefix(
                {name: value for name, value in added_variables.items() if env.get(name) != value}
            ),
            *(*CHANGE_DIRECTORY_ARGV, command.directory, find_bash(turn), *command.arguments),
        )
        return subprocess.Popen(argv, env=env, cwd=turn.workspace, stdin=stdin, stdout=stdout, stderr=stderr)


def _kill_process_tree(pid: int) -> None:
    """Kill `pid` and its descendants.

    `pid` must be an unreaped child of this process, so that it cannot be reused.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()
