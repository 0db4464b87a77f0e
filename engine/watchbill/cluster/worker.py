"""The worker process, which receives turns from Temporal and runs them in its own home."""

import asyncio
import fcntl
import re
import secrets
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

from temporalio.worker import Worker

from watchbill.cluster.activities import WorkerActivities
from watchbill.cluster.connection import connect_to_temporal
from watchbill.cluster.encryption import KEY_BYTES, KeyPair
from watchbill.cluster.messages import WorkerInfo, get_label_queue, get_worker_queue
from watchbill.cluster.payloads import compute_digest
from watchbill.errors import RequestError
from watchbill.git import filesystem
from watchbill.home import Home
from watchbill.version import __version__

_MAX_CONCURRENT_ACTIVITIES = 100_000
"""The activity limit, set so high that a kill request is never queued behind turns. Slots limit the turns."""


class _WorkerHome(Home):
    """A subdirectory of the home, so that an engine in the same home never adopts a worker's turns."""

    @property
    def secrets_directory(self) -> Path:
        """The secrets directory of the enclosing home, which sandboxes must hide."""
        return self.path.parent / "secrets"


async def run_worker(
    home: Home, address: str | None, labels: Sequence[str], slot_count: int, on_ready: Callable[[str], None]
) -> None:
    """Connect to Temporal at `address`, and run up to `slot_count` concurrent turns for `labels` until
    SIGTERM or SIGINT.

    `on_ready` is called with the worker id once the worker has started. After shutdown, active turns keep
    running, for the next worker in `home` to adopt.
    """
    home.create_directories()
    home, shutdown = _WorkerHome(home.path / "worker"), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, shutdown.set)
    async with AsyncExitStack() as stack:
        client = await connect_to_temporal(address)
        stack.enter_context(_lock_home(home))
        worker_id, key = _load_identity(home)
        activities = WorkerActivities(
            home, WorkerInfo(worker_id, key.public_key, __version__), key, slot_count
        )
        activities.adopt_turns()
        # By default the SDK throttles heartbeats, and the progress in them, for most of their timeout.
        create_poller = partial(
            Worker,
            client,
            identity=worker_id,
            build_id=__version__,
            max_heartbeat_throttle_interval=timedelta(seconds=0.5),
        )
        direct_poller = create_poller(
            task_queue=get_worker_queue(worker_id),
            activities=activities.list_activities(),
            max_concurrent_activities=_MAX_CONCURRENT_ACTIVITIES,
        )
        # One offer at a time, so that a full worker leaves the rest of the queue to others.
        label_pollers = [
            create_poller(
                task_queue=get_label_queue(label),
                activities=[activities.accept_offer],
                max_concurrent_activities=1,
            )
            for label in labels
        ]
        for poller in (direct_poller, *label_pollers):
            await stack.enter_async_context(poller)
        on_ready(worker_id)
        await shutdown.wait()


@contextmanager
def _lock_home(home: Home) -> Iterator[None]:
    home.create_directories()
    with (home.path / "worker.lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            remediation = "stop that worker, or set WATCHBILL_HOME to another directory"
            raise RequestError(
                "WORKER_RUNNING", f"another worker has locked {home.path}; {remediation}"
            ) from None
        yield


def _load_identity(home: Home) -> tuple[str, KeyPair]:
    """Return the worker's id and key pair, creating both if needed.

    The identity is stored in `home`, with the worker's sessions, so the id survives a change of hostname.
    """
    path = home.secrets_directory / "worker.key"
    if not path.exists():
        secret, hostname = secrets.token_hex(KEY_BYTES), re.sub(r"[^\w-]", "-", socket.gethostname())[:40]
        filesystem.write_atomically(path, f"{hostname}-{compute_digest(secret)[:8]} {secret}", durable=True)
        path.chmod(0o600)
    worker_id, secret = path.read_text().split()
    return worker_id, KeyPair(bytes.fromhex(secret))
