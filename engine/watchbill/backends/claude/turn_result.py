"""Construction of a Claude Code turn's result from its end event or its transcript."""

import re

from watchbill.backends.claude.events import AssistantEvent, ResultEvent, UserEvent
from watchbill.backends.claude.variant import ClaudeVariant
from watchbill.backends.error_classification import (
    build_answer_result,
    build_error_result,
    classify_error,
    classify_error_by_phrase,
)
from watchbill.core.model.outcome import FailureCode, TurnResult

# Claude Code's error labels, from `subtype`, `startup_failure_reason`, `api_error` or `error`.
_FAILURES_BY_LABEL = {
    "error_max_turns": FailureCode.STEP_LIMIT,
    "resume_target_not_found": FailureCode.RESUME_REFUSED,
    "sandbox_required_unavailable": FailureCode.SANDBOX_MISSING,
    "usage_limit_reached": FailureCode.USAGE_LIMIT,
    "request_too_large": FailureCode.CONTEXT_OVERFLOW,
    "request_timeout": FailureCode.TIMEOUT,
    "connection_failed": FailureCode.TRANSPORT,
    "authentication_failed": FailureCode.BAD_KEY,
    "billing_error": FailureCode.USAGE_LIMIT,
    "model_not_found": FailureCode.BAD_MODEL,
    "rate_limit": FailureCode.RATE_LIMIT,
    "server_error": FailureCode.SERVER_ERROR,
}

STDERR_PHRASES = {
    "is already in use": FailureCode.RESUME_REFUSED,
    "sandbox required but unavailable": FailureCode.SANDBOX_MISSING,
}


def from_end_event(
    variant: ClaudeVariant, result: ResultEvent, last_error: str | None, now: float
) -> TurnResult:
    """Return the turn result for the end event `result` that `variant` emitted.

    `last_error` is the error label of the last message, which the end event does not repeat. Usage limit
    reset times are relative to `now`.
    """
    if not result.is_error:
        return build_answer_result(result.result, "end event", now)
    message = result.result or "; ".join(result.errors) or result.subtype
    failure = _classify_labels(result.subtype, result.startup_failure_reason, result.api_error)
    failure = (
        failure
        or _classify_message(variant, message, result.api_error_status)
        or _classify_labels(last_error)
    )
    return build_error_result(failure, message, variant.login_remediation, "end event", now)


def from_transcript(
    variant: ClaudeVariant, last_record: AssistantEvent | UserEvent | None, now: float
) -> TurnResult | None:
    """Return the turn result for `last_record` in the transcript of `variant`, or None if the turn was
    interrupted before an answer or an error.

    Usage limit reset times are relative to `now`.
    """
    if not isinstance(last_record, AssistantEvent):
        return None
    message = last_record.message.text
    if last_record.error:
        failure = _classify_labels(last_record.api_error) or _classify_message(
            variant, message, last_record.api_error_status
        )
        return build_error_result(
            failure or _classify_labels(last_record.error),
            message,
            variant.login_remediation,
            "transcript",
            now,
        )
    if last_record.message.stop_reason == "end_turn" and message:
        return build_answer_result(message, "transcript", now)
    return None


def _classify_labels(*labels: str | None) -> FailureCode | None:
    return next((_FAILURES_BY_LABEL[label] for label in labels if label in _FAILURES_BY_LABEL), None)


def _classify_message(variant: ClaudeVariant, message: str, status: int | None) -> FailureCode | None:
    """Return the failure code for the error `message` and HTTP `status` from `variant`, or None if the error
    is unrecognized.

    OpenClaude reports the status only in `message`, and has no label for a missing session.
    """
    status_match = re.search(r"API Error: (\d{3})\b", message)
    phrases = {**variant.error_phrases, "No conversation found": FailureCode.RESUME_REFUSED}
    return classify_error_by_phrase(message, phrases) or classify_error(
        message, int(status_match[1]) if status_match and not status else status
    )
