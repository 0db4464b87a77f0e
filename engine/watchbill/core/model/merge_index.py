"""The in-memory indexes of one run's merge queues and check results, which loading the run rebuilds."""

from collections.abc import Iterable

from watchbill.core.model.ticket import DONE, Ticket


class MergeIndex:
    def __init__(self, tickets: Iterable[Ticket]) -> None:
        self.queues: dict[str, dict[int, Ticket]] = {}
        """The members of each non-empty queue, keyed by the target's lock key and then by `seq`."""
        self.result_keys: set[str] = set()
        self.lasting_checks: dict[str, dict[int, None]] = {}
        """The `seq` of the landed tickets with each `CheckState.lasting_key`, as an ordered set."""
        self.retained_owners: dict[str, Ticket] = {}
        """The tickets with a `CheckState.retained`, keyed by its `member_path`."""
        self.repairs: dict[int, Ticket] = {}
        """The tickets that were reopened because they broke an earlier check, keyed by `seq`."""
        self.audit: Ticket | None = None
        """The audit ticket that is not done."""
        self.verified_tree: str | None = None
        """A git tree on which all of `lasting_checks` are known to pass."""
        for ticket in tickets:
            if ticket.location:
                self._add_ticket(ticket)

    def add_check_owner(self, lasting_key: str, seq: int) -> None:
        """Register the ticket `seq` as an owner of the checks that `lasting_key` identifies."""
        self.lasting_checks.setdefault(lasting_key, {})[seq] = None

    def remove_check_owner(self, lasting_key: str, seq: int) -> None:
        """Unregister the ticket `seq` as an owner of the checks that `lasting_key` identifies."""
        del self.lasting_checks[lasting_key][seq]
        if not self.lasting_checks[lasting_key]:
            del self.lasting_checks[lasting_key]

    def _add_ticket(self, ticket: Ticket) -> None:
        if ticket.merge and ticket.merge.entry:
            self.queues.setdefault(ticket.target_lock_key, {})[ticket.seq] = ticket
        if ticket.policy.is_audit and ticket.state is not DONE:
            self.audit = ticket
        if check_state := ticket.checks:
            self.result_keys.update(check_state.result_keys)
            if check_state.lasting_key:
                self.add_check_owner(check_state.lasting_key, ticket.seq)
            if check_state.retained:
                self.retained_owners[check_state.retained.member_path] = ticket
            if check_state.broken_seq is not None:
                self.repairs[ticket.seq] = ticket
