"""A real Temporal server on loopback."""

import os
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager

# By default the server polls its transfer queue 20 times a second, which limits the throughput of a chain.
_SETTINGS = (
    "history.transferProcessorMaxPollRPS=10000",
    "frontend.enableServerVersionCheck=false",
)


def find_free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def run_temporal_server(*options):
    """Run a Temporal dev server with the command-line `options`, and yield its address and its process."""
    (port,) = find_free_ports(1)
    address = f"127.0.0.1:{port}"
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}", *options]
    command += [f"--dynamic-config-value={setting}" for setting in _SETTINGS]
    if namespace := os.environ.get("TEMPORAL_NAMESPACE"):
        command.append(f"--namespace={namespace}")
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    env |= {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "GOGC": "400"}
    with subprocess.Popen(command, cwd="/", env=env, **discard_output) as server:
        try:
            probe_command = ["temporal", "workflow", "count", f"--address={address}"]
            probe_command.append(f"--namespace={namespace or 'default'}")
            while subprocess.run(probe_command, env=env, check=False, **discard_output).returncode:
                assert server.poll() is None, "Temporal did not start"
                time.sleep(0.1)
            yield address, server
        finally:
            server.kill()


def create_namespace(address):
    """Create a namespace on the server at `address`, and return its name.

    In a shared namespace, a turn that an earlier test left queued would occupy a slot of this test's worker.
    """
    name = uuid.uuid4().hex
    command = ["temporal", "operator", "namespace", "create", f"--namespace={name}", f"--address={address}"]
    subprocess.run(command, check=True, capture_output=True)
    return name
