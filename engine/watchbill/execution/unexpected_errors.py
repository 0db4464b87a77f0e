"""Converts an unexpected exception in a git step into a failure that the operator sees, since a retry would
raise the same exception.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from watchbill.errors import WatchbillError
from watchbill.git.command import build_git_error
from watchbill.ledger.errors import DatabaseUnreachableError


@contextmanager
def report_unexpected_errors() -> Iterator[None]:
    """Convert any exception that has no error code to GIT_FAILED."""
    try:
        yield
    except (WatchbillError, DatabaseUnreachableError):
        raise
    except Exception as error:
        logging.getLogger(__name__).exception("unexpected error in a worktree")
        raise build_git_error(
            f"unexpected {type(error).__name__}: {error}", "see the engine's log"
        ) from error
