"""Error types for a ledger on a database server. Each type requires different handling."""

from watchbill.errors import UnavailableError


class DatabaseUnreachableError(UnavailableError):
    """A transient connection failure. The failed read or write changed nothing."""

    def __init__(self, location: object, cause: object) -> None:
        remediation = "check that the server is running and that WATCHBILL_DATABASE_URL is correct"
        super().__init__(
            "LEDGER_UNAVAILABLE", f"cannot use {location}: {' '.join(str(cause).split())}; {remediation}"
        )


class CommitUnknownError(UnavailableError):
    """A commit that was sent but not acknowledged.

    Only reading the ledger can show whether it was applied.
    """

    def __init__(self, location: object) -> None:
        remediation = "see `watchbill status` before you try again"
        super().__init__(
            "COMMIT_UNKNOWN",
            f"{location} did not reply, so the commit may or may not have been applied; {remediation}",
        )


class LeadershipLostError(UnavailableError):
    """A permanent loss of leadership: a later term has begun."""

    def __init__(self) -> None:
        remediation = "connect to the leader through the CLI or `watchbill.connect()`"
        super().__init__("NOT_LEADER", f"another engine is now the leader; {remediation}")
