"""Conversion of Claude Code's output to signals, a turn result and `watchbill logs` lines."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from watchbill.backends.claude import turn_result
from watchbill.backends.claude.denials import describe_denied_writes
from watchbill.backends.claude.events import (
    AssistantEvent,
    BackgroundTaskEnded,
    BackgroundTasksChanged,
    BlockDelta,
    BlockStart,
    ContentBlock,
    InitEvent,
    Message,
    MessageDelta,
    MessageStart,
    PermissionDenial,
    RateLimitEvent,
    RateLimitInfo,
    ResultEvent,
    StreamEvent,
    ThinkingProgress,
    UserEvent,
    parse_event,
)
from watchbill.backends.claude.mount_points import find_mount_point
from watchbill.backends.claude.transcript import read_turn_records
from watchbill.backends.claude.usage import UsageAccumulator
from watchbill.backends.claude.variant import ClaudeVariant
from watchbill.backends.error_classification import (
    build_crash_result,
    build_tools_unavailable_result,
    is_transport_error,
)
from watchbill.backends.executables import detect_missing_program
from watchbill.backends.jsonlines import format_call, format_result, serialize_call
from watchbill.backends.mcp_servers import get_tool_prefix
from watchbill.backends.protocol import (
    TOOL_SERVER_NAME,
    Continued,
    Ended,
    Signal,
    Text,
    ToolCallFailed,
    ToolFinished,
    ToolStarted,
    TurnRequest,
)
from watchbill.backends.stream_chunker import StreamChunker
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult, Usage

_BACKGROUND_CALL_ID = "background commands"
_THINKING_TOKENS_PER_SIGNAL = 1000
"""The number of redacted thinking tokens that produce one `Text` signal."""


class ClaudeParser:
    def __init__(self, request: TurnRequest, program: str, variant: ClaudeVariant) -> None:
        self._variant = variant
        self._request = request
        self._program = program
        self._usage_accumulator = UsageAccumulator()
        self._message_id = ""
        self._chunker = StreamChunker()
        self._pending_calls: dict[str, str] = {}
        """The tool name of each pending call, by call id."""
        self._failed_server_status: str | None = None
        """The status of the engine's MCP server, if Claude Code could not connect to it."""
        self._last_error: str | None = None
        self._rate_limit_info: RateLimitInfo | None = None
        self._result: ResultEvent | None = None
        self._background_commands: list[str] = []
        self._is_waiting = False
        """Whether the model has answered and Claude Code is waiting for a background command."""
        self._earlier_answers: list[str] = []
        """Answers that would have been final had a background command, such as a server, not been stopped."""
        self._denials: list[PermissionDenial] = []

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        # Evaluated eagerly, so the state advances if the result is unused.
        return list(self._generate_signals(line))

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        if self._failed_server_status:
            return build_tools_unavailable_result(
                f"the server is reported as {self._failed_server_status}", "end event", now
            )
        if self._result is None or (self._is_waiting and status != 0):
            request = self._request
            return (
                self._read_transcript(now)
                or detect_missing_program(status, self._program, request.working_directory, request.env)
                or build_crash_result(status, stderr, turn_result.STDERR_PHRASES, now)
            )
        result = turn_result.from_end_event(self._variant, self._result, self._last_error, now)
        result = replace(result, blocker=describe_denied_writes(self._request, self._denials))
        if result.outcome is Outcome.COMPLETED:
            earlier_text = "".join(f"{answer}\n\n" for answer in self._earlier_answers)
            return replace(result, output=earlier_text.encode() + result.output)
        match self._rate_limit_info:
            case RateLimitInfo(status="rejected", resets_at=float(resets_at)) if resets_at > now:
                return (
                    replace(result, resets_at=resets_at)
                    if result.failure is FailureCode.USAGE_LIMIT
                    else result
                )
        return result

    def get_usage(self) -> Usage:
        return self._usage_accumulator.get_total()

    def _generate_signals(self, line: bytes) -> Iterator[Signal]:
        match parse_event(line):
            case InitEvent() if self._result and not self._failed_server_status:
                yield (
                    ToolFinished(_BACKGROUND_CALL_ID, self._result.result)
                    if self._is_waiting
                    else Continued()
                )
                self._result, self._is_waiting = None, False
            case BackgroundTasksChanged(tasks=tasks):
                self._background_commands = [task.description for task in tasks if not task.ambient]
            case BackgroundTaskEnded(status="stopped") if self._result and self._is_waiting:
                self._earlier_answers = list(dict.fromkeys([*self._earlier_answers, self._result.result]))
            case InitEvent(mcp_servers=servers) if self._request.tools_url:
                status = next(
                    (server.status for server in servers if server.name == TOOL_SERVER_NAME), "unknown"
                )
                if status != "connected":
                    self._failed_server_status = status
                    # Claude Code would otherwise continue without the engine's tools.
                    yield Ended()
            case StreamEvent(event=MessageStart(message=message)):
                yield from self._handle_message_start(message)
            case StreamEvent(event=BlockStart()):
                self._chunker = StreamChunker()
            case StreamEvent(event=BlockDelta(delta=delta)):
                yield from (Text(chunk.encode()) for chunk in self._chunker.append_text(delta.text))
            case StreamEvent(event=MessageDelta(usage=counts)):
                self._usage_accumulator.update_counts(counts)
                yield self._usage_accumulator.get_total()
            case ThinkingProgress(estimated_tokens=tokens) if tokens >= _THINKING_TOKENS_PER_SIGNAL:
                yield Text(f"{self._message_id} {tokens // _THINKING_TOKENS_PER_SIGNAL}".encode())
            case AssistantEvent(error=str(error)):
                self._last_error = error
            case AssistantEvent(message=message):
                yield from self._handle_message_start(message)
                yield from self._handle_assistant_message(message)
            case UserEvent(message=message):
                yield from self._handle_tool_results(message)
            case RateLimitEvent(rate_limit_info=rate_limit_info):
                self._rate_limit_info = rate_limit_info
            case ResultEvent() as result:
                yield from self._handle_result_event(result)

    def _handle_message_start(self, message: Message) -> Iterator[Signal]:
        if message.id == self._message_id:
            return
        self._message_id, self._last_error = message.id, None
        # The model responds only after every call has returned, so these results were on truncated lines.
        while self._pending_calls:
            yield ToolFinished(self._pending_calls.popitem()[0], "")
        self._usage_accumulator.add_message(message)
        yield self._usage_accumulator.get_total()

    def _handle_assistant_message(self, message: Message) -> Iterator[Signal]:
        for block in message.blocks:
            if block.type == "tool_use":
                self._pending_calls[block.id] = block.name
                yield ToolStarted(
                    block.id, serialize_call(block.name, block.input), self._get_read_path(block)
                )
            elif block.text:
                yield Text(block.text.encode())

    def _handle_tool_results(self, message: Message) -> Iterator[Signal]:
        for block in message.blocks:
            if block.tool_use_id in self._pending_calls:
                name, result = self._pending_calls.pop(block.tool_use_id), json.dumps(block.content)
                yield ToolFinished(block.tool_use_id, result)
                if name == "Write" and block.is_error and (path := find_mount_point(result)):
                    self._denials.append(PermissionDenial(tool_name=name, tool_input={"file_path": path}))
                if (
                    name.startswith(get_tool_prefix(TOOL_SERVER_NAME))
                    and block.is_error
                    and is_transport_error(result)
                ):
                    yield ToolCallFailed()

    def _get_read_path(self, call: ContentBlock) -> str | None:
        match call.name, call.input:
            case "Read", {"file_path": str(path)}:
                return str(self._request.working_directory / path)
        return None

    def _handle_result_event(self, result: ResultEvent) -> Iterator[Signal]:
        self._result = result
        if result.model_usage_since_last_result is not None:
            self._usage_accumulator.apply_reported_usage(result.model_usage_since_last_result)
            yield self._usage_accumulator.get_total()
        self._denials += result.permission_denials
        self._is_waiting = bool(self._background_commands) and not result.is_error
        if self._is_waiting:  # As an open tool call, the wait is bounded by toolTimeout.
            yield ToolStarted(
                _BACKGROUND_CALL_ID,
                serialize_call(_BACKGROUND_CALL_ID, [*self._background_commands, self._message_id]),
            )
        else:
            yield Ended()

    def _read_transcript(self, now: float) -> TurnResult | None:
        """Return the turn result from the transcript, or None if the transcript has no evidence of the
        outcome.

        Also adopt the transcript's usage if it exceeds the usage parsed from stdout. Usage limit reset times
        are relative to `now`.
        """
        accumulator, last_record, has_background_command = UsageAccumulator(), None, False
        request = self._request
        for last_record in read_turn_records(
            self._variant.get_config_directory(request.env), request.handle, request.turn
        ):
            if isinstance(last_record, AssistantEvent):
                accumulator.add_message(last_record.message)
            else:
                has_background_command |= last_record.starts_background_command
        self._usage_accumulator = max(
            self._usage_accumulator, accumulator, key=lambda candidate: candidate.get_total().tokens or 0
        )
        # An answer is not evidence of completion if a background command may still have been running.
        return (
            None if has_background_command else turn_result.from_transcript(self._variant, last_record, now)
        )


def render_line(line: bytes) -> str | None:
    match parse_event(line):
        case AssistantEvent(message=message) | UserEvent(message=message):
            return "\n".join(filter(None, map(_render_block, message.blocks))) or None
        case ResultEvent(errors=errors):
            return "\n".join(errors) or None
    return None


def _render_block(block: ContentBlock) -> str:
    if block.type == "tool_use":
        return format_call(block.name, block.input)
    if block.type == "tool_result":
        return format_result(block.content, is_error=bool(block.is_error))
    return block.text
