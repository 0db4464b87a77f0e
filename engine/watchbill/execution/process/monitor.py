"""External monitoring of a turn: its output, its file changes and its idle time."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from watchbill.backends.protocol import Continued, Ended, ToolCallFailed, ToolFinished
from watchbill.core.model.outcome import Usage
from watchbill.core.model.turn import TurnProgress
from watchbill.execution.process.change_detection import TIMESTAMP_LAG_SECONDS, ChangeDetector
from watchbill.execution.process.disk_space import is_disk_full
from watchbill.execution.process.line_reader import LineReader
from watchbill.execution.process.process_spec import ProcessSpec
from watchbill.execution.process.progress import ProgressDetector

_MAX_SHARED_SAMPLES = 20
"""The number of consecutive samples, two per idle period, in which changes to a shared directory count as
progress.
"""
_MAX_READ_SECONDS = 0.05
_DISK_CHECK_INTERVAL_SECONDS = 0.15

WriteSampler = Callable[[], Awaitable[tuple[int | None, bool]]]
"""A function that returns the total bytes written by the turn's processes, and whether earlier turns left
background processes.
"""


class TurnMonitor:
    """The monitor of one turn.

    Durations use the monotonic clock, which stops while the machine is suspended.
    """

    def __init__(self, spec: ProcessSpec, change_detector: ChangeDetector) -> None:
        self._spec = spec
        self._change_detector = change_detector
        self._reader = LineReader(spec.turn_directory.stdout_path)
        self._progress_detector = ProgressDetector()
        previous_progress, now = spec.turn.progress or TurnProgress(), time.monotonic()
        self._counted_offset, self._step_count = previous_progress.offset, previous_progress.step_count
        self._started_at = now - previous_progress.runtime_seconds
        self._last_progress_at = self._last_scan_at = now - previous_progress.idle_seconds
        self._last_full_read_at = self._last_disk_check_at = now
        self._was_disk_full = False
        self._last_file_change_at = time.time() - previous_progress.idle_seconds
        self._shared_sample_count = self._file_bytes_written = self._trimmed_bytes = 0
        self.usage: Usage | None = None
        self.has_failed_tool_call = False
        self.ended_at: float | None = None
        """The monotonic time at which the backend's end event was read."""

    @property
    def runtime_seconds(self) -> float:
        return time.monotonic() - self._started_at

    async def read_output(self, *, is_final: bool = False) -> None:
        """Parse new output. Unless `is_final`, stop after `_MAX_READ_SECONDS`, so that heavy output cannot
        block the engine.
        """
        spec, reader = self._spec, self._reader
        self._trimmed_bytes += spec.turn_directory.trim_stderr()
        if not is_final:
            self._check_disk()
        if not (spec.output_mode == "lines" or (spec.monitors_progress and not is_final)):
            return
        started_at = time.monotonic()
        size, deadline = (
            min(spec.turn_directory.get_file_size("stdout"), spec.max_stdout_bytes),
            started_at + _MAX_READ_SECONDS,
        )
        while reader.offset < size:
            is_unread = reader.offset >= self._counted_offset
            self._parse_lines(
                reader.read_lines(size if is_unread else min(size, self._counted_offset)), is_unread
            )
            if not is_final and time.monotonic() > deadline:
                return
            await asyncio.sleep(0)
        self._last_full_read_at = started_at
        if is_final:
            self._parse_lines(reader.flush_partial_line(), True)

    @property
    def idle_seconds(self) -> float:
        """The time in seconds since the turn's last observed progress."""
        return time.monotonic() - self._last_progress_at

    async def sample_progress(self, sample_writes: WriteSampler) -> TurnProgress:
        if self._spec.monitors_progress:
            await self._check_file_changes(sample_writes)
        now = time.monotonic()
        offset = max(self._reader.offset, self._counted_offset)
        return TurnProgress(
            now - self._started_at,
            self.idle_seconds,
            self._progress_detector.is_in_tool_call,
            offset,
            self._step_count,
        )

    def _check_disk(self) -> None:
        """Renew the output files' preallocation, at most once per `_DISK_CHECK_INTERVAL_SECONDS`.

        `runtime_seconds` and `idle_seconds` pause while the disk is full, or a timeout would kill a shim that
        has a buffered result.
        """
        now = time.monotonic()
        if (elapsed := now - self._last_disk_check_at) < _DISK_CHECK_INTERVAL_SECONDS:
            return
        self._spec.turn_directory.preallocate_output()
        is_full = is_disk_full(self._spec.turn_directory.path)
        if is_full or self._was_disk_full:
            self._started_at += elapsed
            self._last_progress_at = min(self._last_progress_at + elapsed, now)
        self._last_disk_check_at, self._was_disk_full = now, is_full

    def _parse_lines(self, lines: list[bytes], is_unread: bool) -> None:
        now, has_progressed = time.monotonic(), False
        for line in lines:
            for signal in self._spec.parser.parse_line(line):
                if isinstance(signal, Usage):
                    self.usage = signal
                elif isinstance(signal, Ended):
                    self.ended_at = self.ended_at or now
                elif isinstance(signal, Continued):
                    self.ended_at = None
                elif isinstance(signal, ToolCallFailed):
                    self.has_failed_tool_call = True
                elif self._progress_detector.record_signal(signal) and is_unread:
                    has_progressed, self._shared_sample_count = True, 0
                    self._step_count += isinstance(signal, ToolFinished)
        # A busy engine reads late, and idle time starts at the write, not at the read.
        if has_progressed:
            self._record_progress(
                self._spec.turn_directory.get_last_write_time("stdout"), after=self._last_full_read_at
            )

    def _record_progress(self, timestamp: float, *, after: float) -> None:
        """Record progress at the file time `timestamp`, but no earlier than `after`, the previous sample's
        time.

        A system suspend makes `timestamp` appear older than it is.
        """
        progress_at = max(time.monotonic() - max(time.time() - timestamp - TIMESTAMP_LAG_SECONDS, 0), after)
        self._last_progress_at = max(self._last_progress_at, progress_at)

    async def _check_file_changes(self, sample_writes: WriteSampler) -> None:
        directory, previous_change_at, previous_scan_at = (
            self._spec.working_directory,
            self._last_file_change_at,
            self._last_scan_at,
        )
        self._last_scan_at = time.monotonic()
        changed_at = await self._change_detector.get_last_change_time(directory)
        if changed_at <= previous_change_at:
            return
        self._last_file_change_at = changed_at
        written_bytes, has_background_processes = await sample_writes()
        if (
            has_background_processes or self._change_detector.is_shared(directory, previous_change_at)
        ) and not self._can_attribute_change(written_bytes):
            return
        self._step_count += 1
        self._record_progress(changed_at, after=previous_scan_at)

    def _can_attribute_change(self, total_bytes: int | None) -> bool:
        """Return whether a file change may count as this turn's progress, given the `total_bytes` that the
        turn has written.

        Files do not record their writer, but a turn that wrote only its own output changed no other file.
        """
        turn_directory = self._spec.turn_directory
        if total_bytes is not None:
            # Sizes are read after the I/O counters, so output printed in between is not counted as an edit.
            # Written by the program, and again by the shim's `cat`.
            stdout_copies = 2 if self._spec.output_mode == "result" else 1
            stderr_copies = 2 if turn_directory.is_buffered() else 1
            file_bytes = (
                total_bytes
                - stdout_copies * turn_directory.get_file_size("stdout")
                - stderr_copies * (turn_directory.get_file_size("stderr") + self._trimmed_bytes)
                - turn_directory.get_file_size("claim")
            )
            if file_bytes <= self._file_bytes_written:
                return False
            self._file_bytes_written = file_bytes
        self._shared_sample_count += 1
        return self._shared_sample_count <= _MAX_SHARED_SAMPLES
