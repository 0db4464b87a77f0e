from datetime import datetime

import pytest

from watchbill.backends.error_classification import build_answer_result, build_failure_result, classify_error
from watchbill.backends.quota_reset import parse_reset_time
from watchbill.core.model.outcome import FailureCode, Outcome


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


NOW = parse_timestamp("2026-09-15T12:00Z")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("resets 10:20pm (America/Edmonton)", "2026-09-15T22:20-06:00"),
        ("resets 1:30am (Asia/Dhaka)", "2026-09-16T01:30+06:00"),
        ("resets 12am (UTC)", "2026-09-16T00:00Z"),
        ("resets 12:24pm (UTC)", "2026-09-15T12:24Z"),
        ("Your limit will reset at 5pm (Europe/Warsaw).", "2026-09-15T17:00+02:00"),
        ("resets Sep 23 at 4pm (America/Recife)", "2026-09-23T16:00-03:00"),
        ("resets Jan 2, 9am (UTC)", "2027-01-02T09:00Z"),
        ("try again at Sep 18th, 2026 12:04 AM", "2026-09-18T00:04"),
        ("You will regain access on 2026-10-01 at 00:00 UTC.", "2026-10-01T00:00Z"),
        ("Try again in 1 day, 2 hours and 5 minutes.", "2026-09-16T14:05Z"),
        ("resets in 1h30m", "2026-09-15T13:30Z"),
        ("Claude AI usage limit reached|1789488000", "2026-09-15T16:00Z"),
    ],
)
def test_reset_times_are_parsed_in_each_format(message, expected):
    assert parse_reset_time(message, NOW) == parse_timestamp(expected)


@pytest.mark.parametrize(
    "message",
    [
        "try again later",
        "resets 3 counters",
        "try again in 20ms",
        "resets 25:00",
        "resets Feb 30, 4pm",
        "resets 4pm (Middle/Earth)",
        "resets 4pm (America)",
        "resets 4pm (/etc/passwd)",
        "try again at Sep 1st, 2026 12:04 AM",
        "resets Sep 14, 4pm (UTC)",
        "resets 11:59am (UTC)",
    ],
)
def test_an_absent_invalid_or_past_reset_time_is_none(message):
    assert parse_reset_time(message, NOW) is None


def test_an_ambiguous_local_time_resolves_to_its_next_occurrence():
    between = parse_timestamp("2026-11-01T01:50-04:00")
    assert parse_reset_time("resets 1:30am (America/New_York)", between) == parse_timestamp(
        "2026-11-01T01:30-05:00"
    )


@pytest.mark.parametrize(
    ("notice", "has_time"),
    [
        ("You've hit your limit · resets 10:20pm (America/Edmonton)", True),
        ("You've hit your 5-hour limit · resets 12:24pm (UTC)\n", True),
        ("You're out of extra usage · resets 3pm (UTC)", True),
        ("5-hour limit reached \u2219 resets 3pm", True),
        ("Claude AI usage limit reached|1789488000", True),
        ("Claude usage limit reached. Your limit will reset at 5pm (Europe/Warsaw).", True),
        ("You've hit your usage limit. Upgrade your plan or try again at Sep 18th, 2026 12:04 AM.", True),
        (
            "You've hit your usage limit for gpt-6. Switch to another model now, or try again at 4:00 PM.",
            True,
        ),
        ("You've hit your monthly spend limit.", False),
        ("Credit balance is too low", False),
    ],
)
def test_a_usage_limit_that_is_labelled_a_success_is_still_a_limit(notice, has_time):
    result = build_answer_result(notice, "end event", NOW)
    assert (result.outcome, result.failure) == (Outcome.FAILED, FailureCode.USAGE_LIMIT)
    assert (result.resets_at is not None) == has_time


@pytest.mark.parametrize(
    "answer",
    [
        'The client now waits when it sees "You\'ve hit your limit · resets 4pm (UTC)".',
        "You've hit your limit of three retries because the loop never resets the counter.",
        "Usage limit reached is now shown in red.",
        "Usage limit reached. That is the message, and the test resets it between cases.",
        "You've hit your limit · resets 4pm (UTC)\n\nThat is the text which the parser missed.",
    ],
)
def test_an_answer_that_discusses_limits_is_a_success(answer):
    result = build_answer_result(answer, "end event", NOW)
    assert (result.outcome, result.output) == (Outcome.COMPLETED, answer.encode())


@pytest.mark.parametrize(
    ("message", "status", "expected"),
    [
        ("You exceeded your current quota, please check your plan", 429, FailureCode.USAGE_LIMIT),
        ("You have reached your specified workspace API usage limits.", 400, FailureCode.USAGE_LIMIT),
        ("You've hit your rate limit", 429, FailureCode.RATE_LIMIT),
        ("Insufficient Balance", 402, FailureCode.USAGE_LIMIT),
        ("You hit your spend cap set in your workspace.", None, FailureCode.USAGE_LIMIT),
        ("Your API key has reached its spend limit.", None, FailureCode.USAGE_LIMIT),
        ("Your workspace is out of credits.", None, FailureCode.USAGE_LIMIT),
        ("Quota exceeded for input_tokens_per_minute_per_base_model", 429, FailureCode.RATE_LIMIT),
        (
            "You exceeded your current quota: GenerateRequestsPerMinutePerProject",
            None,
            FailureCode.RATE_LIMIT,
        ),
        ("Quota exceeded: GenerateRequestsPerMinute, GenerateRequestsPerDay", 429, FailureCode.USAGE_LIMIT),
        ("Invalid tool schema", 400, None),
    ],
)
def test_an_exhausted_quota_is_distinguished_from_a_transient_rate_limit(message, status, expected):
    assert classify_error(message, status) is expected


@pytest.mark.parametrize(
    ("message", "is_model_limit"),
    [
        ("You've hit your Sonnet limit · resets 4pm (UTC)", True),
        ("You've reached your Fable limit for this week.", True),
        ("Opus weekly limit reached \u2219 resets 4pm", True),
        ("Quota exceeded: GenerateRequestsPerDayPerProjectPerModel", True),
        ("You've hit your weekly limit · resets 4pm (UTC)", False),
        ("You've hit your usage limit. Upgrade to Pro or try again later.", False),
    ],
)
def test_a_limit_on_one_model_is_distinguished_from_an_account_limit(message, is_model_limit):
    assert (
        build_failure_result(classify_error(message, None), message, "end event", NOW).is_model_limit
        is is_model_limit
    )


@pytest.mark.parametrize(
    ("message", "status", "expected"),
    [
        ("Prompt is too long", 400, FailureCode.CONTEXT_OVERFLOW),
        ("Input is too long for requested model.", 400, FailureCode.CONTEXT_OVERFLOW),
        ("Autocompact is thrashing: the context refilled to the limit", None, FailureCode.CONTEXT_OVERFLOW),
        ("the request exceeds the available context size", 500, FailureCode.CONTEXT_OVERFLOW),
        (
            "The input token count (9000) exceeds the maximum number of tokens",
            400,
            FailureCode.CONTEXT_OVERFLOW,
        ),
        ("Payload Too Large", 413, FailureCode.CONTEXT_OVERFLOW),
        ("context deadline exceeded", 504, FailureCode.TIMEOUT),
    ],
)
def test_a_context_overflow_is_recognized_in_each_wording(message, status, expected):
    assert classify_error(message, status) is expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("API Error: API quota exhausted or not enabled.\nFix:", FailureCode.USAGE_LIMIT),
        ("OpenCode Go free usage exhausted", FailureCode.USAGE_LIMIT),
        ("OpenCode Go subscription limit reached", FailureCode.USAGE_LIMIT),
        ("The selected model (qwen3) is not available on this provider.", FailureCode.BAD_MODEL),
        ("There's an issue with the selected model (qwen3). It may not exist.", FailureCode.BAD_MODEL),
        ("The model opus is not available on your bedrock deployment.", FailureCode.BAD_MODEL),
        ("Provider endpoint at example.test returned 404.", FailureCode.BAD_MODEL),
        ("The conversation exceeded the provider context limit.", FailureCode.CONTEXT_OVERFLOW),
    ],
)
def test_openclaude_errors_are_classified_without_an_http_status(message, expected):
    assert classify_error(message, None) is expected
