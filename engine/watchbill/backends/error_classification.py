"""Classification of provider errors and final answers into turn results, shared by all agent programs."""

import re
from collections.abc import Mapping
from dataclasses import replace

from watchbill.backends.protocol import TOOL_ERROR_PREFIX
from watchbill.backends.quota_reset import parse_reset_time
from watchbill.backends.sandbox_probe import SANDBOX_REMEDIATION
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult

MAX_DETAIL_LENGTH = 2048
TRUNCATED_ANSWER_MESSAGE = (
    "the answer was truncated at the model's output limit; request a shorter answer, or a file"
)
TOOLS_UNAVAILABLE_MESSAGE = "it could not connect to Watchbill's tools"

_LIMIT_PHRASES = r"""
      you(?:'ve|\u2019ve|\ have)\ (?:hit|reached)\ your\ (?:[\w'-]+\ ){0,4}limits?
    | (?:you(?:'re|\u2019re)|your\ org(?:anization)?\ is)\ out\ of\ (?:extra\ )?usage(?:\ credits)?
    | (?:claude\ (?:ai\ )?)?(?:usage|session|(?:\w+\ )?weekly|\d+-hour)\ limit\ reached
    | (?:your\ )?credit\ balance\ is\ too\ low
    | you\ exceeded\ your\ current\ quota | quota\ exceeded
"""
_LIMIT_ERROR = re.compile(
    rf"""{_LIMIT_PHRASES}
    | you\ hit\ your\ spend\ cap | has\ reached\ its\ spend\ limit | out\ of\ credits
    | (?:quota|usage)\ exhausted | subscription\ limit\ reached""",
    re.IGNORECASE | re.VERBOSE,
)
_MODEL_LIMIT = re.compile(
    r"\b(?:opus|sonnet|haiku|fable) (?:weekly )?limit|switch to another model|per[ _]?(?:base[ _]?)?model",
    re.IGNORECASE,
)
# Google names a quota's period in its metric: `..._tokens_per_minute_...`, `GenerateRequestsPerDay...`.
_SHORT_PERIOD = re.compile(r"per[ _-]?(?:min|second)", re.IGNORECASE)
_LONG_PERIOD = re.compile(r"per[ _-]?(?:day|week|month)", re.IGNORECASE)

_CONTEXT_OVERFLOW = re.compile(
    r"""(?:prompt|input)\ is\ too\ long | autocompact\ is\ thrashing
    | context[ _](?:length|window)[ _](?:exceeded|limit) | maximum\ context\ length
    | (?:exceed(?:s|ed)?|ran\ out\ of\ room\ in)\ (?:[\w'\u2019]+\ ){0,3}context\ (?:window|limit|size|length)
    | input\ token\ count\b.{0,40}\bexceeds""",
    re.IGNORECASE | re.VERBOSE,
)
_UNKNOWN_MODEL = re.compile(
    r"issue with the selected model|\bmodel \S+ is not available on|endpoint at \S+ returned 404"
)

# An answer is a limit notice only if it is a single line that starts with one of `_LIMIT_PHRASES`, followed
# by nothing or by the reset time. An answer that merely discusses limits contains other text.
_LIMIT_NOTICE = re.compile(
    rf"""(?:{_LIMIT_PHRASES}) (?:\ for\ \S+(?=\.\ switch\ to\ another\ model))?
    (?: \.? | \|\d+ | \ [·\u2219]\ .+
      | [.,]\ (?:.*\ )?(?:resets?|try\ again|regain\ access)\ (?:(?:at|on|in)\ )?(?:[a-z]+\ )?\d.* )""",
    re.IGNORECASE | re.VERBOSE,
)
_MAX_NOTICE_LENGTH = 400

_FAILURES_BY_HTTP_STATUS = {
    401: FailureCode.BAD_KEY,
    402: FailureCode.USAGE_LIMIT,
    403: FailureCode.BAD_KEY,
    404: FailureCode.BAD_MODEL,
    408: FailureCode.TIMEOUT,
    413: FailureCode.CONTEXT_OVERFLOW,
    429: FailureCode.RATE_LIMIT,
    504: FailureCode.TIMEOUT,
}

_SEE_LOGS_REMEDIATION = "if the error persists, see `watchbill engine logs`"
_REMEDIATIONS = {
    FailureCode.BAD_MODEL: "set `model` to a model that the account can access, in the agent's file or in "
    "watchbill.yaml",
    FailureCode.SANDBOX_MISSING: SANDBOX_REMEDIATION,
    FailureCode.STEP_LIMIT: "raise maxSteps, or split the task",
    FailureCode.TOOLS_UNAVAILABLE: _SEE_LOGS_REMEDIATION,
}


def classify_error_by_phrase(message: str, phrases: Mapping[str, FailureCode]) -> FailureCode | None:
    return next((failure for phrase, failure in phrases.items() if phrase in message), None)


def classify_error(message: str, http_status: int | None) -> FailureCode | None:
    """Return the failure code of a provider's error, or None if neither `message` nor `http_status`
    identifies it.
    """
    if limit_match := _LIMIT_ERROR.search(message):
        is_short_period = _SHORT_PERIOD.search(message) and not _LONG_PERIOD.search(message)
        return (
            FailureCode.RATE_LIMIT
            if is_short_period or "rate limit" in limit_match[0].lower()
            else FailureCode.USAGE_LIMIT
        )
    if _CONTEXT_OVERFLOW.search(message):
        return FailureCode.CONTEXT_OVERFLOW
    if _UNKNOWN_MODEL.search(message):
        return FailureCode.BAD_MODEL
    if http_status is None:
        return None
    return _FAILURES_BY_HTTP_STATUS.get(http_status, FailureCode.SERVER_ERROR if http_status >= 500 else None)


def build_failure_result(failure: FailureCode, detail: str, source: str, now: float) -> TurnResult:
    result = TurnResult(Outcome.FAILED, source, failure, detail[:MAX_DETAIL_LENGTH])
    if failure is not FailureCode.USAGE_LIMIT:
        return result
    return replace(
        result, resets_at=parse_reset_time(detail, now), is_model_limit=bool(_MODEL_LIMIT.search(detail))
    )


def build_error_result(
    failure: FailureCode | None, message: str, login_remediation: str, source: str, now: float
) -> TurnResult:
    """Return a failed result for the error `message`, with the remediation for `failure` appended if one
    exists.

    `login_remediation` is the remediation for `BAD_KEY`. `source` names the evidence for the result. Usage
    limit reset times are relative to `now`.
    """
    failure = failure or FailureCode.AGENT_ERROR
    if remediation := {**_REMEDIATIONS, FailureCode.BAD_KEY: login_remediation}.get(failure):
        message = f"{message[: MAX_DETAIL_LENGTH // 2].rstrip('.')}; {remediation}"
    return build_failure_result(failure, message, source, now)


def build_crash_result(
    status: int | None, stderr: str, phrases: Mapping[str, FailureCode], now: float
) -> TurnResult | None:
    """Return the result of an agent program that exited with `status` without emitting an end event.

    Return None if `status` is 0 or None, since neither is evidence of success. `phrases` classifies `stderr`.
    Usage limit reset times are relative to `now`.
    """
    if not status:
        return None
    detail = f"exit status {status} with no result. {stderr[-MAX_DETAIL_LENGTH // 2 :].strip()}".rstrip()
    return build_failure_result(
        classify_error_by_phrase(stderr, phrases) or FailureCode.EXIT_STATUS, detail, "exit status", now
    )


def build_tools_unavailable_result(reason: str, source: str, now: float) -> TurnResult:
    return build_failure_result(
        FailureCode.TOOLS_UNAVAILABLE,
        f"{TOOLS_UNAVAILABLE_MESSAGE}: {reason}; {_SEE_LOGS_REMEDIATION}",
        source,
        now,
    )


def is_transport_error(error: str) -> bool:
    """Return whether `error`, from a call to an engine tool, means that the engine did not respond."""
    return TOOL_ERROR_PREFIX not in error


def build_answer_result(answer: str, source: str, now: float) -> TurnResult:
    """Return the turn result for `answer`, which the agent program reported as a success in `source`.

    The result is a failure if `answer` is empty or is only a usage limit notice, whose reset time is relative
    to `now`.
    """
    text = answer.strip()
    if not text:
        detail = "the model ended its turn without an answer; if the error persists, choose another model"
        return build_failure_result(FailureCode.EMPTY_ANSWER, detail, source, now)
    if len(text) <= _MAX_NOTICE_LENGTH and _LIMIT_NOTICE.fullmatch(text):
        return build_failure_result(classify_error(text, None) or FailureCode.RATE_LIMIT, text, source, now)
    return TurnResult(Outcome.COMPLETED, source, output=answer.encode())
