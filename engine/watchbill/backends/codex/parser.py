"""Conversion of Codex's output to signals, a turn result and `watchbill logs` lines."""

import json
import re
from collections.abc import Iterable, Iterator

from watchbill.backends.codex.events import (
    AssistantMessage,
    ErrorInfo,
    ItemEvent,
    ThreadStarted,
    ToolCall,
    TurnEnded,
    parse_event,
)
from watchbill.backends.codex.transcript import Transcript, compute_usage
from watchbill.backends.error_classification import (
    build_answer_result,
    build_crash_result,
    build_error_result,
    classify_error,
    classify_error_by_phrase,
    is_transport_error,
)
from watchbill.backends.executables import detect_missing_program
from watchbill.backends.jsonlines import format_call, format_result, serialize_call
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

_LOGIN_REMEDIATION = "run `codex login`, or start the run with a valid key"

# Codex's events report the cause of an error only as message text.
_HTTP_STATUS = re.compile(r"\bstatus:? (\d{3})\b")
_ERROR_PHRASES = {
    "Missing environment variable": FailureCode.BAD_KEY,
    "sign in again": FailureCode.BAD_KEY,
    "model is not supported": FailureCode.BAD_MODEL,
    "model_not_found": FailureCode.BAD_MODEL,
    "reasoning.effort": FailureCode.BAD_MODEL,
    "rate limit exceeded": FailureCode.RATE_LIMIT,
    "Rate limit reached": FailureCode.RATE_LIMIT,
    "experiencing high demand": FailureCode.SERVER_ERROR,
    "at capacity": FailureCode.SERVER_ERROR,
    "capacity unavailable": FailureCode.SERVER_ERROR,
    "capacity is unavailable": FailureCode.SERVER_ERROR,
    "idle timeout": FailureCode.TIMEOUT,
    "timed out": FailureCode.TIMEOUT,
    "stream disconnected": FailureCode.TRANSPORT,
    "Connection failed": FailureCode.TRANSPORT,
    "Error while reading the server response": FailureCode.TRANSPORT,
    "error sending request": FailureCode.TRANSPORT,
}
_STDERR_PHRASES = {
    "no rollout found": FailureCode.RESUME_REFUSED,
    "required MCP servers failed to initialize": FailureCode.TOOLS_UNAVAILABLE,
}


class CodexParser:
    def __init__(self, request: TurnRequest, program: str) -> None:
        self._request = request
        self._program = program
        self._transcript: Transcript | None = None
        self._answer = ""
        self._end_event: TurnEnded | None = None

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        signals = list(self._generate_signals(line))
        previous_usage = self.get_usage()
        if self._transcript:
            self._transcript.read_new_records()
        return signals if self.get_usage() == previous_usage else [self.get_usage(), *signals]

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        request, transcript = self._request, self._transcript
        if transcript:
            transcript.read_new_records()
        if self._end_event:
            return _build_result(self._answer, self._end_event.error, "end event", now)
        if transcript and (completion := transcript.completion):
            return _build_result(completion.last_agent_message or "", completion.error, "transcript", now)
        missing_result = detect_missing_program(status, self._program, request.working_directory, request.env)
        return missing_result or build_crash_result(status, stderr, _STDERR_PHRASES, now)

    def get_usage(self) -> Usage:
        if self._transcript and self._transcript.usage:
            return self._transcript.usage.to_usage()
        if self._end_event and self._end_event.usage and not self._request.resume:
            return compute_usage(self._request.model.model or "", self._end_event.usage).to_usage()
        return Usage()

    def _generate_signals(self, line: bytes) -> Iterator[Signal]:
        match parse_event(line):
            case ThreadStarted(thread_id=thread_id):
                self._transcript = Transcript(self._request.env, thread_id, self._request.turn)
            case ItemEvent(type="item.completed", item=AssistantMessage(type=message_type, text=text)):
                if message_type == "agent_message":
                    self._answer = text
                yield Text(text.encode())
            case ItemEvent(type="item.started", item=ToolCall() as call):
                self._answer = ""  # Text before a tool call is not the final answer.
                yield ToolStarted(call.id, serialize_call(call.name, call.tool_input))
            case ItemEvent(item=ToolCall() as call):
                result = json.dumps(call.tool_output)
                yield ToolFinished(call.id, result)
                if call.server == TOOL_SERVER_NAME and call.has_failed and is_transport_error(result):
                    yield ToolCallFailed()
            case TurnEnded() as end_event:
                self._end_event = end_event
                yield Ended()


def _build_result(answer: str, error: ErrorInfo | None, source: str, now: float) -> TurnResult:
    if error is None:
        return build_answer_result(answer, source, now)
    status_match = _HTTP_STATUS.search(error.message)
    failure = classify_error(
        error.message, int(status_match[1]) if status_match else None
    ) or classify_error_by_phrase(error.message, _ERROR_PHRASES)
    return build_error_result(failure, error.message, _LOGIN_REMEDIATION, source, now)


def render_line(line: bytes) -> str | None:
    match parse_event(line):
        case (
            ItemEvent(item=AssistantMessage(type="agent_message", text=text))
            | TurnEnded(error=ErrorInfo(message=text))
        ):
            return text
        case ItemEvent(type="item.started", item=ToolCall() as call):
            return format_call(call.name, call.tool_input)
        case ItemEvent(item=ToolCall() as call):
            return format_result(call.tool_output, is_error=call.has_failed)
    return None
