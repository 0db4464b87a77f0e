"""Classification of ACP errors.

The protocol has a code only for a missing login, so other errors are matched by message text.
"""

import json
import re

from acp import RequestError

from watchbill.backends.adapter.runner import TurnFailedError
from watchbill.backends.error_classification import classify_error
from watchbill.core.model.outcome import FailureCode

_LOGIN_REQUIRED_CODE = -32000
_HTTP_STATUS = re.compile(r"\b(?:status|code|error|http)\W{1,4}([45]\d\d)\b", re.IGNORECASE)

# The first matching pattern applies.
_FAILURES_BY_PATTERN = {
    r"\bmcp\b.*(?:connect|unavailable)": FailureCode.TOOLS_UNAVAILABLE,
    r"insufficient[ _](?:balance|quota|credits?)": FailureCode.USAGE_LIMIT,
    r"rate.?limit|too many requests|slow down": FailureCode.RATE_LIMIT,
    r"(?:api|invalid).?key|authenticat|unauthorized": FailureCode.BAD_KEY,
    r"overloaded|server error|service unavailable|bad gateway": FailureCode.SERVER_ERROR,
    r"timed out|timeout": FailureCode.TIMEOUT,
    r"(?:fetch|transport) failed|stream disconnected": FailureCode.TRANSPORT,
    r"connection (?:error|refused|reset)|ECONN|ENOTFOUND": FailureCode.TRANSPORT,
}


def convert_error(
    error: RequestError, default_failure: FailureCode = FailureCode.AGENT_ERROR
) -> TurnFailedError:
    message = f"{error} {json.dumps(error.data, ensure_ascii=False)}" if error.data else str(error)
    status_match = _HTTP_STATUS.search(message)
    status = error.code if 400 <= error.code < 600 else int(status_match[1]) if status_match else None
    matching_failures = (
        failure
        for pattern, failure in _FAILURES_BY_PATTERN.items()
        if re.search(pattern, message, re.IGNORECASE)
    )
    # Gemini CLI gives every error of its own, such as a dropped connection, the code 500.
    failure = classify_error(message, None if "fetch failed" in message else status) or next(
        matching_failures, None
    )
    failure = failure or (FailureCode.BAD_KEY if error.code == _LOGIN_REQUIRED_CODE else default_failure)
    return TurnFailedError(failure, message, quoted=True)
