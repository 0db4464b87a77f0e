"""Execution of a turn that is a process: launching or adopting it, monitoring it, killing it and reporting
its result.
"""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from watchbill.core.model.events import (
    OutputLimitExceeded,
    ProgressSampled,
    TurnEnded,
    TurnEvent,
    UsageReported,
)
from watchbill.core.model.outcome import FATAL_FAILURES, FailureCode, Outcome, TurnResult
from watchbill.core.model.turn import TurnProgress
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.process import pid_range_check
from watchbill.execution.process.change_detection import ChangeDetector
from watchbill.execution.process.markers import is_environment_hidden
from watchbill.execution.process.monitor import TurnMonitor
from watchbill.execution.process.process_spec import ProcessSpec
from watchbill.execution.process.processes import ProcessScanner, count_written_bytes, is_alive
from watchbill.execution.process.shim import Shim

_POLL_INTERVAL_SECONDS = 0.2
_MAX_OUTPUT_TAIL_CHARS = 500
_TRACKING_INTERVAL_SECONDS = 2.0
_DRAIN_SECONDS = 1.0
"""The time allowed for `cat` to copy an exited program's remaining output, which is at most one pipe
buffer.
"""
_MAX_DRAIN_POLLS = 150
_BLOCKED_STATUSES = {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_DISK_SLEEP}
EXIT_TIMEOUT_SECONDS = 5.0
"""The time allowed for a program to exit after its backend's end event."""
_TRANSIENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM}
"""Launch errors that indicate a temporary resource shortage."""


class ProcessTurn:
    def __init__(
        self,
        spec: ProcessSpec,
        scanner: ProcessScanner,
        change_detector: ChangeDetector,
        post_event: Callable[[TurnEvent], None],
    ) -> None:
        self._spec = spec
        self._scanner = scanner
        self._change_detector = change_detector
        self._post_event = post_event
        self._monitor = TurnMonitor(spec, change_detector)
        self._wakeup = asyncio.Event()
        self._shim: Shim | None = None
        self._initial_fork_count: int | None = None
        self._known_processes: list[psutil.Process] = []
        self._is_kill_requested = self._is_sample_requested = self._has_exceeded_output_limit = False
        self._last_drain_check_at: float | None = None
        self._drain_seconds = 0.0
        self._last_tracked_at = time.monotonic()
        self._grace_seconds: float | None = None

    def create_replacement(self, spec: ProcessSpec) -> "ProcessTurn":
        """Return a new `ProcessTurn` for the same turn, using `spec`, which inherits any pending kill
        request.
        """
        replacement = ProcessTurn(spec, self._scanner, self._change_detector, self._post_event)
        replacement._is_kill_requested, replacement._grace_seconds, replacement._is_sample_requested = (
            self._is_kill_requested,
            self._grace_seconds,
            True,
        )
        replacement._known_processes = self._known_processes
        return replacement

    @property
    def idle_seconds(self) -> float:
        return self._monitor.idle_seconds

    @property
    def turn_directory(self) -> Path:
        return self._spec.turn_directory.path

    @property
    def can_leave_processes(self) -> bool:
        """Whether the turn's background processes may keep running.

        A successful command's processes may serve later tasks, so they run until the run ends. A check's
        processes run only until the task's checks end, since they may hold the task's port.
        """
        spec = self._spec
        return (
            spec.turn.kind != "agent"
            and not spec.is_last_check
            and spec.turn_directory.read_exit_status() == 0
        )

    async def sample_progress(self) -> TurnProgress:
        return await self._monitor.sample_progress(self._sample_writes)

    def request_kill(self, grace_seconds: float | None = None) -> None:
        self._is_kill_requested, self._grace_seconds = True, grace_seconds
        self._wakeup.set()

    def request_progress_sample(self) -> None:
        self._is_sample_requested = True
        self._wakeup.set()

    async def run_turn(self, *, should_launch: bool) -> TurnEnded:
        """Launch the turn if `should_launch`, otherwise adopt it, and return its end event.

        Cancellation leaves the processes running, for the next engine to adopt.
        """
        spec, turn = self._spec, self._spec.turn
        if should_launch and not self._is_kill_requested and (launch_failure := await self._launch_process()):
            return TurnEnded(turn.run, turn.id, launch_failure)
        self._change_detector.register_turn(spec.working_directory)
        try:
            if self._shim is None:
                spec.turn_directory.prevent_start()
            await self._monitor_process()
            was_force_killed = await self._terminate_processes()
        except asyncio.CancelledError:
            # There may be no engine to renew it before the disk fills.
            spec.turn_directory.preallocate_output()
            raise
        finally:
            self._change_detector.unregister_turn(spec.working_directory)
            if self._shim:
                self._shim.release_process()
                self._shim = None
        if spec.clean_up:
            spec.clean_up()
        spec.turn_directory.release_output_headroom()
        spec.turn_directory.clean_up_files(spec.max_stdout_bytes)
        event = replace(
            await _build_end_event(spec, self._monitor),
            was_force_killed=was_force_killed,
            runtime_seconds=self._monitor.runtime_seconds,
        )
        if event.result.outcome is Outcome.LOST:
            event = replace(event, result=await self._describe_lost_turn(event.result))
        return event

    async def _launch_process(self) -> TurnResult | None:
        spec = self._spec
        try:
            command = await spec.prepare_command()
            await self._scanner.wait_for_permission()
            self._initial_fork_count = (
                pid_range_check.read_fork_count() if spec.turn.kind == "agent" or spec.is_last_check else None
            )
            self._shim = Shim(
                spec.turn_directory,
                command.argv,
                command.env,
                spec.working_directory,
                output_mode=spec.output_mode,
                on_exit=self._wakeup.set,
            )
        except (OSError, ValueError, RequestError, UnavailableError) as error:
            return build_launch_failure(error)
        return None

    async def _monitor_process(self) -> None:
        """Poll the turn until it ends or a kill is requested."""
        spec, turn, monitor = self._spec, self._spec.turn, self._monitor
        loop, reported_usage = asyncio.get_running_loop(), None
        while not self._is_kill_requested and await self._is_running():
            await monitor.read_output()
            if monitor.usage and monitor.usage != reported_usage:
                reported_usage = monitor.usage
                self._post_event(UsageReported(turn.run, turn.id, reported_usage))
            if monitor.ended_at and time.monotonic() - monitor.ended_at > EXIT_TIMEOUT_SECONDS:
                return
            if (
                not self._has_exceeded_output_limit
                and spec.turn_directory.get_file_size("stdout") > spec.max_stdout_bytes
            ):
                self._has_exceeded_output_limit = True
                self._post_event(OutputLimitExceeded(turn.run, turn.id, spec.max_stdout_bytes))
            if self._is_sample_requested:
                self._is_sample_requested = False
                self._post_event(ProgressSampled(turn.run, turn.id, await self.sample_progress()))
            await self._track_processes()
            poll_timer = loop.call_later(_POLL_INTERVAL_SECONDS, self._wakeup.set)
            await self._wakeup.wait()
            poll_timer.cancel()
            self._wakeup.clear()

    async def _track_processes(self) -> None:
        """If the OS hides environments, record the turn's processes while their parents still identify them.

        An agent starts its shell in a new session and with no inherited descriptor, so on macOS that shell
        has no readable marker once the agent has exited.
        """
        if time.monotonic() - self._last_tracked_at < _TRACKING_INTERVAL_SECONDS:
            return
        self._last_tracked_at = time.monotonic()
        if (shim_pid := self._spec.turn_directory.read_shim_pid()) and is_environment_hidden(shim_pid):
            snapshot = await self._scanner.take_snapshot(max_age_seconds=_TRACKING_INTERVAL_SECONDS)
            self._known_processes = snapshot.find_processes(
                self.turn_directory, self._shim_pid, self._known_processes
            )

    async def _terminate_processes(self) -> bool:
        """Kill the turn's processes unless `can_leave_processes`, and return whether SIGKILL was required."""
        spec = self._spec
        for _ in range(
            _MAX_DRAIN_POLLS if self._is_kill_requested and spec.turn_directory.has_status() else 0
        ):
            # The program exited by itself, and its output is drained.
            if not await self._is_running():
                break
            await asyncio.sleep(0.01)
        if self.can_leave_processes:
            return False
        for turn_number in range(spec.turn.number - (spec.turn.check_index or 0), spec.turn.number):
            await self._scanner.kill_processes(self.turn_directory.with_suffix(f".{turn_number}"))
        if (
            self._shim
            and not self._known_processes
            and self._shim.has_process_tree_exited(self._initial_fork_count)
        ):
            return False
        return await self._scanner.kill_processes(
            self.turn_directory, self._shim_pid, self._known_processes, self._grace_seconds
        )

    async def _is_running(self) -> bool:
        if self._shim and not self._shim.has_exited:
            return not await self._is_drained()
        if self._spec.turn_directory.read_exit_status() is not None or await self._is_drained():
            return False
        # The shim has exited or belongs to another engine. A snapshot can miss a process during fork or exec,
        # so two empty snapshots are required.
        for delay_seconds in (0, 0.05):
            if any(map(is_alive, self._known_processes)):
                return True
            await asyncio.sleep(delay_seconds)
            self._known_processes = await self._find_processes()
        return bool(self._known_processes)

    async def _is_drained(self) -> bool:
        """Return whether the program has exited and the shim's `cat` has written all of its output.

        `cat` gets no EOF while a background process holds its pipe, and macOS does not report that a process
        is blocked on a read. So `cat` is allowed `_DRAIN_SECONDS`, counted only while it is runnable.
        """
        if not self._spec.turn_directory.has_status():
            return False
        previous_check, self._last_drain_check_at = self._last_drain_check_at, time.monotonic()
        if previous_check is None:  # Usually the shim is about to exit by itself.
            return False
        statuses = set()
        for process in await self._find_processes():
            with suppress(psutil.Error):
                if process.cmdline() == ["/bin/cat"]:
                    statuses.add(process.status())
        if not statuses or statuses & _BLOCKED_STATUSES:
            return False
        # A longer gap may be one in which the whole machine was paused.
        self._drain_seconds += min(self._last_drain_check_at - previous_check, _POLL_INTERVAL_SECONDS)
        if self._drain_seconds < _DRAIN_SECONDS:
            return False
        self._spec.turn_directory.finalize_exit_status()
        return True

    @property
    def _shim_pid(self) -> int | None:
        return self._shim.pid if self._shim else None

    async def _find_processes(self) -> list[psutil.Process]:
        return await self._scanner.find_processes(self.turn_directory, self._shim_pid)

    async def _sample_writes(self) -> tuple[int | None, bool]:
        snapshot = await self._scanner.take_snapshot(shim_pid=self._shim_pid)
        written_bytes = count_written_bytes(snapshot.find_processes(self.turn_directory, self._shim_pid))
        return written_bytes, bool(snapshot.find_turns_with_background_processes(self.turn_directory.parent))

    async def _describe_lost_turn(self, result: TurnResult) -> TurnResult:
        """Return `result` with the last output and the changed files, which the operator needs to resolve a
        lost turn.
        """
        spec = self._spec
        changed_files = await self._change_detector.format_changed_files(
            spec.working_directory, spec.turn.started_at
        )
        last_output = spec.turn_directory.render_output_tail(spec.render_line, _MAX_OUTPUT_TAIL_CHARS)
        detail = (
            f"the processes of turn {spec.turn.id} exited without recording a result. "
            f"Last output: {last_output or 'none'}. "
            f"Files changed since the turn started: {changed_files or 'none'}."
        )
        return replace(result, detail=detail)


def build_launch_failure(error: Exception) -> TurnResult:
    detail = f"the turn could not be started: {error}"
    if isinstance(error, UnavailableError) and error.code == FailureCode.GIT_FAILED:
        return TurnResult(Outcome.UNSTARTED, "claim", FailureCode.GIT_FAILED, error.message)
    if isinstance(error, UnavailableError) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return TurnResult(Outcome.UNSTARTED, "claim", detail=detail)
    if isinstance(error, RequestError) and error.code in FATAL_FAILURES:
        return TurnResult(Outcome.FAILED, "claim", FailureCode(error.code), error.message)
    return TurnResult(
        Outcome.FAILED, "claim", FailureCode.LAUNCH_FAILED, f"{detail}; fix the cause, and retry the ticket"
    )


async def recover_result(spec: ProcessSpec, change_detector: ChangeDetector) -> TurnEnded:
    """Return the end event of the previously lost turn in `spec`, from the current contents of the turn's
    directory and backend.

    `change_detector` is passed to the `TurnMonitor` that reads the turn's output.
    """
    return await _build_end_event(spec, TurnMonitor(spec, change_detector))


async def _build_end_event(spec: ProcessSpec, monitor: TurnMonitor) -> TurnEnded:
    """Read the remaining output with `monitor` and return the end event of the turn in `spec`, whose
    processes must have exited.
    """
    turn_directory = spec.turn_directory
    exit_status = turn_directory.read_exit_status()
    if exit_status is None and turn_directory.is_unstarted():
        result = TurnResult(
            Outcome.UNSTARTED, "claim", detail="the turn never started, and can no longer start"
        )
        return TurnEnded(spec.turn.run, spec.turn.id, result)
    await monitor.read_output(is_final=True)
    # Without its stdout, an exit status would pass an empty result to the task's dependants.
    parsed_result = spec.parser.build_result(
        exit_status if turn_directory.stdout_path.exists() else None,
        turn_directory.read_stderr_tail(),
        turn_directory.get_last_write_time(),
    )
    partial_output = (
        b""
        if parsed_result or spec.output_mode == "lines"
        else turn_directory.read_tail("stdout", spec.max_stdout_bytes)
    )
    result = parsed_result or TurnResult(Outcome.LOST, "none", output=partial_output)
    return TurnEnded(
        spec.turn.run,
        spec.turn.id,
        result,
        spec.parser.get_usage(),
        exit_status,
        has_failed_tool_call=monitor.has_failed_tool_call or turn_directory.failed_tool_call_path.exists(),
    )
