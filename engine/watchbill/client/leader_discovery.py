"""Leader election among engines that share a ledger, and leader discovery for clients."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from watchbill.errors import RequestError, UnavailableError, WatchbillError
from watchbill.home import Home
from watchbill.ledger import factory
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.errors import DatabaseUnreachableError
from watchbill.runtime.engine_lock import EngineAddress, get_home_name, save_database_url
from watchbill.runtime.requests import Recheck

if TYPE_CHECKING:
    from watchbill.commands.dispatcher import CommandDispatcher
    from watchbill.ledger.postgres.ledger import PostgresLedger

log = logging.getLogger("watchbill")
_POLL_INTERVAL_SECONDS = 0.25
_ELECTION_TIMEOUT_SECONDS = 15.0
"""The maximum time that a client waits for a leader, which exceeds the duration of a failover."""


async def acquire_leadership(
    home: Home, on_standby: Callable[[], None], cleanup: AsyncExitStack
) -> "PostgresLedger":
    """Return the shared ledger of `home` once this engine is the leader, calling `on_standby` if the engine
    has to wait.

    `cleanup` closes the ledger on exit.
    """
    assert home.database_url
    ledger = factory.open_postgres_ledger(home.database_url)
    cleanup.callback(ledger.close)
    save_database_url(home)
    await ledger.acquire_leadership(get_home_name(home), on_standby)
    await asyncio.to_thread(_sync_worktrees, home, ledger)
    return ledger


def _sync_worktrees(home: Home, ledger: "PostgresLedger") -> None:
    """Update the worktrees in `home` whose branches another leader has advanced, for the unfinished runs in
    `ledger`.

    Otherwise a read-only turn would see stale files.
    """
    from watchbill.execution import worktree_paths  # Every command imports this module, and few need git.
    from watchbill.git import worktree_operations

    with ledger.open_snapshot() as records:
        run_ids = home.list_runs_with_worktrees()
        runs = [
            records.try_get_run(run_id)
            for run_id in run_ids
            if records.get_run_state(run_id) not in (None, "done")
        ]
    for run in runs:
        if run and run.repository and run.branch:
            for git_file in home.get_worktree_path(run.id, "").glob("[!.]*/.git"):
                try:
                    worktree_operations.sync_worktree(
                        worktree_paths.get_worktree_ref(home, run, git_file.parent.name)
                    )
                except WatchbillError as error:
                    log.warning("%s is behind its branch: %s", git_file.parent, error)


def announce_leadership(
    ledger: "PostgresLedger", commands: "CommandDispatcher", address: EngineAddress, cleanup: AsyncExitStack
) -> None:
    """Publish `address` in `ledger` for clients, and start a task that monitors leadership.

    The task uses `commands` to recheck local turns, and to stop monitoring turns once leadership is lost.
    `cleanup` cancels the task on exit.
    """

    async def monitor_leadership() -> None:
        with suppress(WatchbillError):  # Viewing a run repeats this recheck.
            await _recheck_local_turns(commands)
        while not ledger.has_lost_leadership:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        log.warning("Another engine is now the leader")
        await commands.loop.stop_monitoring()

    ledger.publish_address(json.dumps({"machine": socket.gethostname(), "address": asdict(address)}).encode())
    cleanup.callback(asyncio.create_task(monitor_leadership()).cancel)


async def _recheck_local_turns(commands: "CommandDispatcher") -> None:
    """Recheck, through `commands`, the turns of this home that another leader had to mark as uncertain."""
    with commands.loop.ledger.open_snapshot() as records:
        run_ids = dict.fromkeys(run_id for run_id, _ in records.list_inbox_tickets())
    for run_id in run_ids:
        with suppress(CorruptRecordError):
            await commands.execute(Recheck(id=run_id))


def find_leader(url: str) -> tuple[str, EngineAddress] | None:
    """Return the host name and address of the leader of the ledger at `url`, or None if it has none."""
    with closing(factory.open_postgres_ledger(url)) as ledger:
        payload = ledger.get_leader_address() if ledger.resolve_for_reading() is ledger else None
    if payload is None:
        return None
    announcement = json.loads(payload)
    return announcement["machine"], EngineAddress(**announcement["address"])


def describe_leader(url: str) -> dict[str, object] | None:
    """Return the leader's machine and process ID, or None if there is no leader or the ledger at `url` is
    unreachable.
    """
    with suppress(DatabaseUnreachableError):
        if leader := find_leader(url):
            return {"machine": leader[0], "pid": leader[1].pid}
    return None


def wait_for_leader(url: str) -> EngineAddress:
    """Return the address of the leader of the ledger at `url`, or raise NO_LEADER after a timeout.

    No engine is started, because a local engine that won the election would take the work from the intended
    machines.
    """
    deadline = time.monotonic() + _ELECTION_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(DatabaseUnreachableError):
            if address := find_local_leader(url):
                return address
        time.sleep(_POLL_INTERVAL_SECONDS)
    if address := find_local_leader(url):
        return address
    raise UnavailableError(
        "NO_LEADER", "the shared ledger has no leader; run `watchbill engine start` on the intended host"
    )


def is_leader_replaced(url: str, address: EngineAddress) -> bool:
    with suppress(DatabaseUnreachableError):
        leader = find_leader(url)
        return leader is not None and leader[1] != address
    return False


def find_local_leader(url: str) -> EngineAddress | None:
    if (leader := find_leader(url)) is None:
        return None
    machine, address = leader
    # On this host another process owns that port, and requests contain secrets.
    if machine != socket.gethostname():
        raise RequestError(
            "LEADER_ELSEWHERE", f"the leader runs on host {machine}; run the command on that host"
        )
    return address
