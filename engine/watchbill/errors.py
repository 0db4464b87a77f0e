"""Errors, classified by who must act. Each carries a stable code and the exit status of the CLI.

Errors in files are `watchbill.parsing.diagnostics.InvalidFilesError`, which adds their source locations.
"""

import sys
from typing import ClassVar


class WatchbillError(Exception):
    """The base error, with a stable `code` and a `message` that states the problem and then the
    remediation.
    """

    exit_status: ClassVar[int] = 1

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def to_json_entries(self) -> list[dict[str, object]]:
        """Return the error as the list of entries that `--json` prints."""
        return [{"file": None, "line": None, "code": self.code, "message": self.message}]


class RequestError(WatchbillError):
    """An invalid request, which the caller must change. No state was modified."""

    exit_status = 2


class UnavailableError(WatchbillError):
    """A failure of the environment, which the operator must repair: the disk, a program, the ledger or the
    engine.
    """


def require_supported_platform() -> None:
    """Raise UNSUPPORTED_PLATFORM on Windows.

    Call this function before importing any module that needs `fcntl` or `pwd`.
    """
    if sys.platform == "win32":
        raise UnavailableError(
            "UNSUPPORTED_PLATFORM",
            "Watchbill does not run on Windows itself; run `wsl --install`, and install Watchbill inside WSL",
        )
