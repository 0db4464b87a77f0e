"""Conversion of dsh's output to signals, a turn result and `watchbill logs` lines."""

from collections.abc import Iterable, Iterator

from watchbill.backends.dsh.events import (
    AssistantMessage,
    EndReason,
    StatusEvent,
    ToolCall,
    ToolResult,
    parse_event,
)
from watchbill.backends.dsh.transcript import Transcript
from watchbill.backends.error_classification import (
    TOOLS_UNAVAILABLE_MESSAGE,
    build_answer_result,
    build_crash_result,
    build_error_result,
    classify_error,
    classify_error_by_phrase,
    is_transport_error,
)
from watchbill.backends.executables import detect_missing_program
from watchbill.backends.jsonlines import format_call, format_result, serialize_call
from watchbill.backends.mcp_servers import get_tool_prefix
from watchbill.backends.protocol import (
    TOOL_SERVER_NAME,
    Ended,
    Signal,
    Text,
    ToolCallFailed,
    ToolFinished,
    ToolStarted,
    TurnRequest,
)
from watchbill.core.model.outcome import FailureCode, TurnResult, Usage

_LOGIN_REMEDIATION = (
    "start the run with a valid DEEPSEEK_API_KEY, or the key of the provider that dsh is set to use"
)

_FAILURES_BY_CODE = {
    "AUTH": FailureCode.BAD_KEY,
    "MISSING_CREDENTIAL": FailureCode.BAD_KEY,
    "INVALID_CREDENTIAL": FailureCode.BAD_KEY,
    "QUOTA": FailureCode.USAGE_LIMIT,
    "ACCOUNT_QUOTA": FailureCode.USAGE_LIMIT,
    "CONTEXT_WINDOW_EXCEEDED": FailureCode.CONTEXT_OVERFLOW,
    "RATE_LIMIT": FailureCode.RATE_LIMIT,
    "SERVER": FailureCode.SERVER_ERROR,
    "TIMEOUT": FailureCode.TIMEOUT,
    "TRANSPORT": FailureCode.TRANSPORT,
    "STREAM_CLOSED": FailureCode.TRANSPORT,
    "EMPTY_RESPONSE": FailureCode.EMPTY_ANSWER,
    "UNKNOWN_MODEL": FailureCode.BAD_MODEL,
    "UNSUPPORTED_REASONING_EFFORT": FailureCode.BAD_MODEL,
}
_PLUGIN_ERROR_PHRASES = {TOOLS_UNAVAILABLE_MESSAGE: FailureCode.TOOLS_UNAVAILABLE}
_STDERR_PHRASES = {"omit --session-id to start a new Session": FailureCode.RESUME_REFUSED}

_INTERRUPTION_REASONS = ("aborted", "interrupted")
"""The end reasons that dsh records for a killed turn. They are not evidence of its outcome."""


class DshParser:
    def __init__(self, request: TurnRequest, program: str) -> None:
        self._request = request
        self._program = program
        self._transcript = Transcript(request)
        self._engine_call_ids: set[str] = set()
        self._reason: EndReason | None = None
        self._answer: str | None = None

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        signals = list(self._generate_signals(line))
        previous_usage = self.get_usage()
        self._transcript.read_new_records()
        return signals if self.get_usage() == previous_usage else [self.get_usage(), *signals]

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        request, transcript = self._request, self._transcript
        transcript.read_new_records()
        if self._reason and self._answer is not None:
            return _build_result(self._reason, self._answer, "end event", now)
        if transcript.reason:
            return _build_result(transcript.reason, transcript.answer, "transcript", now)
        missing_result = detect_missing_program(status, self._program, request.working_directory, request.env)
        return missing_result or build_crash_result(status, stderr, _STDERR_PHRASES, now)

    def get_usage(self) -> Usage:
        return self._transcript.usage.to_usage() if self._transcript.usage else Usage()

    def _generate_signals(self, line: bytes) -> Iterator[Signal]:
        match parse_event(line):
            case AssistantMessage(type="final", text=text):
                self._answer = text
                yield Ended()
            case AssistantMessage(text=text):
                yield Text(text.encode())
            case ToolCall(call_id=call_id, tool=tool, input=arguments) as event:
                if tool.startswith(get_tool_prefix(TOOL_SERVER_NAME)):
                    self._engine_call_ids.add(call_id)
                yield ToolStarted(call_id, serialize_call(tool, arguments), self._get_read_path(event))
            case ToolResult(call_id=call_id, status=status, result=result):
                yield ToolFinished(call_id, result)
                if call_id in self._engine_call_ids and status == "error" and is_transport_error(result):
                    yield ToolCallFailed()
            case StatusEvent(reason=EndReason() as reason):
                self._reason = reason

    def _get_read_path(self, call: ToolCall) -> str | None:
        match call.tool, call.input:
            case "read" | "read_image", {"file_path": str(path)}:
                return str(self._request.working_directory / path)
        return None


def _build_result(reason: EndReason, answer: str, source: str, now: float) -> TurnResult | None:
    if reason.kind in _INTERRUPTION_REASONS:
        return None
    if reason.kind == "completed":
        return build_answer_result(answer, source, now)
    error = reason.error
    message = error.message or f"dsh ended the turn as {reason.kind}"
    # The message comes first, since dsh gives a per-minute quota the code QUOTA.
    failure = (
        classify_error(message, None)
        or _FAILURES_BY_CODE.get(error.code)
        or classify_error(message, error.status)
    )
    failure = failure or classify_error_by_phrase(message, _PLUGIN_ERROR_PHRASES)
    return build_error_result(failure, message, _LOGIN_REMEDIATION, source, now)


def render_line(line: bytes) -> str | None:
    match parse_event(line):
        case AssistantMessage(type="text", text=text):
            return text
        case ToolCall(tool=tool, input=arguments):
            return format_call(tool, arguments)
        case ToolResult(status=status, result=result):
            return format_result(result, is_error=status == "error")
        case StatusEvent(reason=EndReason(error=error)):
            return error.message or None
    return None
