"""Finding and killing the processes of a turn or a run, and no others.

Every shim starts its own session. A process belongs to a turn if it has one of the turn's markers (see
`markers`), descends from such a process, or is in the session of one: agent programs start shells in new
process groups, and a program may lose every marker.
"""

import asyncio
import os
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from watchbill.execution.process.markers import read_shim_directory, read_turn_directory
from watchbill.execution.process.turn_directory import TurnDirectory

KILL_GRACE_SECONDS = 3.0
"""The delay between SIGTERM and SIGKILL."""
_MAX_SCANS = 4
_CLOCK_TOLERANCE_SECONDS = 2.0
"""Process start times are counted from a boot time that is known only to the second."""

shim_sessions: set[int] = set()
"""The pids of the shims that this process has started and not yet reaped. Each is also a session id."""


class ProcessSnapshot:
    def __init__(self, skipped_sessions: Collection[int] = ()) -> None:
        self.skipped_sessions = skipped_sessions
        self._processes_by_marker: dict[str, list[psutil.Process]] = defaultdict(list)
        self._children_by_pid: dict[int, list[psutil.Process]] = defaultdict(list)
        self._members_by_session: dict[int, list[psutil.Process]] = defaultdict(list)
        self._session_by_pid: dict[int, int] = {}
        self._own_session = os.getsid(0)
        scanned_pids: set[int] = set()
        # A process that exits between the listing and its inspection may leave a child that is not listed.
        for _ in range(_MAX_SCANS):
            pids = set(psutil.pids()) - scanned_pids
            scanned_pids |= pids
            exited_pids = [pid for pid in pids if not self._scan_process(pid)]
            if not exited_pids:
                break

    def _scan_process(self, pid: int) -> bool:
        """Add the process `pid` to the snapshot. Return False if the process has exited."""
        try:
            # Kernel threads have session 0, and no turn is ever in the engine's session.
            session = os.getsid(pid)
            if session not in (0, self._own_session) and session not in self.skipped_sessions:
                self._add_process(psutil.Process(pid), session)
        except (psutil.NoSuchProcess, ProcessLookupError):
            return False
        except (psutil.Error, OSError):
            pass
        return True

    def _add_process(self, process: psutil.Process, session: int) -> None:
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(process.pid)
            self._session_by_pid[process.pid] = session
            self._members_by_session[session].append(process)
            self._children_by_pid[process.ppid()].append(process)
        if marker := read_turn_directory(process):
            self._processes_by_marker[marker].append(process)
            self._processes_by_marker[os.path.dirname(marker)].append(process)

    def find_processes(
        self, directory: Path, shim_pid: int | None = None, known_processes: Iterable[psutil.Process] = ()
    ) -> list[psutil.Process]:
        """Return the processes of the turn or run whose directory is `directory`.

        `shim_pid` must be an unreaped child, which guarantees that its session belongs to the turn. The live
        members of `known_processes` are included, with their descendants.
        """
        processes_by_pid: dict[int, psutil.Process] = {}
        unvisited_processes = [
            *self._processes_by_marker.get(str(directory), ()),
            *self._members_by_session.get(shim_pid or 0, ()),
        ]
        unvisited_processes += (
            *self._iter_orphaned_session_members(directory),
            *filter(self._is_present, known_processes),
        )
        while unvisited_processes:
            process = unvisited_processes.pop()
            if process.pid not in processes_by_pid:
                processes_by_pid[process.pid] = process
                # Only a session's leader proves ownership: a daemon's session is not the turn's, even if it
                # runs a job for the turn.
                unvisited_processes += (
                    *self._children_by_pid.get(process.pid, ()),
                    *self._members_by_session.get(process.pid, ()),
                )
        return list(processes_by_pid.values())

    def can_find_turn(self, shim_pid: int | None) -> bool:
        """Return whether this snapshot includes the turn of `shim_pid`, or every turn if `shim_pid` is
        None.
        """
        return not self.skipped_sessions if shim_pid is None else shim_pid not in self.skipped_sessions

    def list_session_members(self, sessions: Iterable[int]) -> list[psutil.Process]:
        return [member for session in sessions for member in self._members_by_session.get(session, ())]

    def find_owned_sessions(self, processes: Collection[psutil.Process]) -> set[int]:
        """Return the sessions that have no member outside `processes`."""
        sessions = {
            self._session_by_pid[process.pid] for process in processes if process.pid in self._session_by_pid
        }
        return {
            session
            for session in sessions
            if all(member in processes for member in self._members_by_session[session])
        }

    def find_turns_with_background_processes(self, parent_directory: Path) -> list[Path]:
        """Return the directories, under `parent_directory`, of ended turns whose marker a process still
        has.
        """
        directories = (
            Path(marker) for marker in self._processes_by_marker if marker.startswith(f"{parent_directory}/")
        )
        return [
            directory for directory in directories if TurnDirectory(directory).read_exit_status() is not None
        ]

    def _is_present(self, process: psutil.Process) -> bool:
        """Return whether `process` is in this snapshot or alive.

        If `process` has exited since the snapshot, only a later snapshot shows its children.
        """
        return process in self._members_by_session.get(
            self._session_by_pid.get(process.pid, 0), ()
        ) or is_alive(process)

    def _iter_orphaned_session_members(self, directory: Path) -> Iterator[psutil.Process]:
        """Yield the members of the sessions whose shims, under `directory`, have exited.

        A session that reuses a shim's pid, in this boot or a later one, has only members that started after
        the shim exited.
        """
        leaderless_sessions = self._members_by_session.keys() - self._session_by_pid.keys()
        if not leaderless_sessions or not directory.is_dir():
            return
        for turn_directory in map(TurnDirectory, [directory] if directory.suffix else directory.iterdir()):
            if (session := turn_directory.read_shim_pid()) in leaderless_sessions:
                with suppress(psutil.Error, OSError):
                    earliest_start = min(member.create_time() for member in self._members_by_session[session])
                    started_at, last_alive_at = turn_directory.read_shim_lifetime()
                    if (
                        started_at - _CLOCK_TOLERANCE_SECONDS
                        <= earliest_start
                        <= last_alive_at + _CLOCK_TOLERANCE_SECONDS
                    ):
                        yield from self._members_by_session[session]


class ProcessScanner:
    """A source of process snapshots. A scan takes milliseconds, so concurrent callers share one."""

    def __init__(self, wait_for_leadership: Callable[[], Awaitable[None]] | None = None) -> None:
        self._wait_for_leadership = wait_for_leadership
        self._scan_lock = asyncio.Lock()
        self._cached_snapshot: tuple[float, ProcessSnapshot] | None = None
        self._requested_sessions: list[int | None] = []

    async def wait_for_permission(self) -> None:
        """Wait until this engine may start or signal a process, which is only while it is the leader."""
        if self._wait_for_leadership:
            await self._wait_for_leadership()

    async def take_snapshot(self, max_age_seconds: float = 0, shim_pid: int | None = None) -> ProcessSnapshot:
        """Return a snapshot that began no earlier than `max_age_seconds` before this call.

        With `shim_pid`, the snapshot is valid only for that shim's turn and may omit the sessions of other
        shims. No process can join an existing session, so no member of those sessions belongs to this turn.
        """
        earliest_start = time.monotonic() - max_age_seconds
        self._requested_sessions.append(shim_pid)
        try:
            async with self._scan_lock:
                if (
                    self._cached_snapshot
                    and self._cached_snapshot[0] > earliest_start
                    and self._cached_snapshot[1].can_find_turn(shim_pid)
                ):
                    return self._cached_snapshot[1]
                requested_sessions = self._requested_sessions
                skipped_sessions = (
                    set() if None in requested_sessions else shim_sessions.difference(requested_sessions)
                )
                self._cached_snapshot = (
                    time.monotonic(),
                    await asyncio.to_thread(ProcessSnapshot, skipped_sessions),
                )
                return self._cached_snapshot[1]
        finally:
            self._requested_sessions.remove(shim_pid)

    async def find_processes(self, directory: Path, shim_pid: int | None = None) -> list[psutil.Process]:
        return (await self.take_snapshot(shim_pid=shim_pid)).find_processes(directory, shim_pid)

    async def kill_processes(
        self,
        directory: Path,
        shim_pid: int | None = None,
        known_processes: Iterable[psutil.Process] = (),
        grace_seconds: float | None = None,
    ) -> bool:
        """Send SIGTERM to the processes of `directory`, then SIGKILL after `grace_seconds`, until a new
        snapshot contains none of those processes.

        `shim_pid` and `known_processes` identify further processes, as in `ProcessSnapshot.find_processes`.
        Return whether the grace period expired.
        """
        deadline, signalled_processes, poll_interval_seconds = (
            time.monotonic() + (grace_seconds or KILL_GRACE_SECONDS),
            set[psutil.Process](),
            0.005,
        )
        snapshot = await self.take_snapshot(shim_pid=shim_pid)
        remaining_processes, is_forced = (
            set(snapshot.find_processes(directory, shim_pid, known_processes)),
            False,
        )
        await self.wait_for_permission()
        # Shims are killed first. Any recorded exit status then predates the signals, so a program that
        # handles SIGTERM by exiting 0 is not mistaken for one that finished.
        for process in _sort_parents_first(filter(read_shim_directory, remaining_processes)):
            send_signal(process, signal.SIGKILL)
        while remaining_processes:
            is_forced = time.monotonic() >= deadline
            for process in _sort_parents_first(
                remaining_processes if is_forced else remaining_processes - signalled_processes
            ):
                send_signal(process, signal.SIGKILL if is_forced else signal.SIGTERM)
            signalled_processes |= remaining_processes
            await asyncio.sleep(poll_interval_seconds)
            poll_interval_seconds = min(2 * poll_interval_seconds, 0.2)
            # Processes and sessions still belong to the turn after the marked process that identified them
            # has exited.
            sessions, snapshot = (
                snapshot.find_owned_sessions(remaining_processes),
                await self.take_snapshot(shim_pid=shim_pid),
            )
            remaining_processes = set(
                snapshot.find_processes(
                    directory, shim_pid, [*remaining_processes, *snapshot.list_session_members(sessions)]
                )
            )
            await self.wait_for_permission()
        return is_forced


def _sort_parents_first(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return `processes` sorted so that each parent precedes its children.

    An agent whose tool process is killed first would run its next step. Older process trees come first, since
    any older process may have started an orphan.
    """
    process_list = list(processes)
    process_info: dict[int, tuple[float, int]] = {}
    for process in process_list:
        with suppress(psutil.Error), process.oneshot():
            process_info[process.pid] = process.create_time(), process.ppid()

    def get_ancestry(process: psutil.Process) -> list[tuple[float, int]]:
        ancestry, pid = dict[int, float](), process.pid
        while pid in process_info and pid not in ancestry:
            ancestry[pid], parent_pid = process_info[pid]
            pid = parent_pid
        return [(created_at, ancestor_pid) for ancestor_pid, created_at in reversed(ancestry.items())]

    return sorted(process_list, key=get_ancestry)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send_signal(process: psutil.Process, signal_number: signal.Signals) -> None:
    with suppress(psutil.Error):  # psutil checks that the pid has not been reused.
        process.send_signal(signal_number)


def count_written_bytes(processes: Iterable[psutil.Process]) -> int | None:
    """Return the bytes written by `processes` and their reaped children, or None if the OS has no I/O
    counters.
    """
    if not hasattr(psutil.Process, "io_counters"):
        return None
    total_bytes = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            total_bytes += process.io_counters().write_chars
    return total_bytes
