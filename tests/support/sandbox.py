"""The precondition of tests that use Watchbill's own sandbox."""

import os

from tests.support.isolated_agent import skip_or_fail_test
from watchbill.backends.sandbox import require_builtin_sandbox
from watchbill.errors import RequestError


def require_sandbox_support():
    """Skip the test, or fail it in CI, if this host cannot sandbox a program."""
    try:
        require_builtin_sandbox(os.environ)
    except RequestError as error:
        skip_or_fail_test(error.message)
