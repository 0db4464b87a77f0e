"""The outputs and diffs that an approval is about."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from watchbill.core.model.dependency_graph import is_container
from watchbill.core.model.ticket import NEEDS_HUMAN, PipelineStep, Ticket
from watchbill.core.pipeline.approvals import compute_approval_digest
from watchbill.errors import WatchbillError
from watchbill.graphs.plan import Task
from watchbill.ledger.reader import IdMatch, LedgerReader
from watchbill.queries import status
from watchbill.queries.id_resolution import split_into_pages
from watchbill.queries.views import ApprovalSubject, InboxItem

_MAX_SUBJECT_COUNT = 20
_MAX_TEXT_CHARACTERS = 50_000


def add_approval_subjects(records: LedgerReader, items: Sequence[InboxItem]) -> list[InboxItem]:
    """Return `items`, with the subjects from `records` on each one that awaits approval."""
    run_ids = {item.run for item in items if item.run and item.kind == "ticket" and item.state == NEEDS_HUMAN}
    readers = {run_id: _SubjectReader(records, run_id) for run_id in run_ids}
    return [readers[item.run].complete_item(item) if item.run in readers else item for item in items]


class _SubjectReader:
    def __init__(self, records: LedgerReader, run_id: str) -> None:
        """Create a reader of the approvals of the run `run_id` in `records`. It reads each record once."""
        self._records, self._run_id = records, run_id
        self._tickets: dict[int, Ticket] = {}
        self._tasks: dict[int, Task] = {}
        self._edges: dict[int, dict[str, int]] = {}
        self._subjects: dict[int, ApprovalSubject] = {}
        self._load_tickets(seq for _, seq in records.list_inbox_tickets(run_id))
        self._approvals = {
            ticket.id: ticket
            for ticket in self._tickets.values()
            if ticket.state is NEEDS_HUMAN and ticket.step is PipelineStep.APPROVAL
        }
        self._load_tickets(
            seq for ticket in self._approvals.values() for seq in self._list_input_seqs(ticket)
        )

    def complete_item(self, item: InboxItem) -> InboxItem:
        """Return `item`. If it is an approval, add its subjects, and their digest to its commands."""
        if not (ticket := self._approvals.get(item.id)):
            return item
        seqs = [*islice(self._iterate_subject_seqs(ticket), _MAX_SUBJECT_COUNT + 1)]
        subjects = [self._get_subject(seq) for seq in sorted(seqs[:_MAX_SUBJECT_COUNT])]
        digest = compute_approval_digest(
            ticket, map(self._tickets.__getitem__, self._list_input_seqs(ticket))
        )
        has_author = any(self._tasks[seq].kind == "agent" for seq in seqs)
        return replace(
            item,
            command=f"{item.command} --digest {digest}",
            alternative=f"watchbill reject {ticket.id} TEXT --digest {digest}" if has_author else None,
            subjects=subjects,
            has_more_subjects=len(seqs) > _MAX_SUBJECT_COUNT,
        )

    @cached_property
    def _member_seqs(self) -> dict[int | None, list[int]]:
        """The `seq` of each current member, by that of its container."""
        member_seqs: dict[int | None, list[int]] = {}
        for ticket, _ in self._records.list_resident_tickets(self._run_id):
            if ticket.policy.is_member and not ticket.is_removed:
                member_seqs.setdefault(ticket.parent_seq, []).append(ticket.seq)
        return member_seqs

    def _load_tickets(self, seqs: Iterable[int]) -> None:
        """Read the ticket, task and incoming edges of each of `seqs` that has not been read."""
        records, run_id = self._records, self._run_id
        for page in split_into_pages(sorted({seq for seq in seqs if seq not in self._tickets})):
            for ticket, task in zip(
                records.list_tickets(run_id, page), records.list_tasks(run_id, page), strict=True
            ):
                self._tickets[ticket.seq], self._tasks[ticket.seq] = ticket, task
            self._edges |= records.get_edges(run_id, page)

    def _list_input_seqs(self, ticket: Ticket) -> list[int]:
        """Return the `seq` of each dependency of `ticket`, or of its container if it is a first member."""
        if ticket.seq in self._edges or not ticket.policy.is_member:
            return [*self._edges.get(ticket.seq, {}).values()]
        assert ticket.parent_seq is not None
        self._load_tickets([ticket.parent_seq])
        return self._list_input_seqs(self._tickets[ticket.parent_seq])

    def _iterate_subject_seqs(self, ticket: Ticket) -> Iterator[int]:
        """Yield the `seq` of each task whose result the approval of `ticket` is about, nearest first.

        They are its dependencies, a container's members, and whatever precedes a command or function, so that
        an approval after a test command also shows the tested change.
        """
        seqs = self._list_input_seqs(ticket)
        visited_seqs = set(seqs)
        for seq in seqs:  # The list grows.
            if is_container(task := self._tasks[seq]):
                next_seqs = self._member_seqs.get(seq, [])
            else:
                yield seq
                is_boundary = task.kind == "agent" or task.approval
                next_seqs = [] if is_boundary else self._list_input_seqs(self._tickets[seq])
            self._load_tickets(next_seqs)
            seqs += [next_seq for next_seq in next_seqs if next_seq not in visited_seqs]
            visited_seqs.update(next_seqs)

    def _get_subject(self, seq: int) -> ApprovalSubject:
        """Return the output and the diff of the ticket `seq`."""
        if seq not in self._subjects:
            ticket, output = self._tickets[seq], self._records.get_outputs(self._run_id, seq).get(seq)
            text, commit = output.text if output else "", status.get_commit(ticket)
            diff = self._read_diff(ticket) if commit else ""
            self._subjects[seq] = ApprovalSubject(
                task=self._tasks[seq].id,
                ticket=ticket.id,
                output=text[:_MAX_TEXT_CHARACTERS],
                commit=commit,
                diff=diff[:_MAX_TEXT_CHARACTERS],
                is_truncated=max(len(text), len(diff)) > _MAX_TEXT_CHARACTERS,
            )
        return self._subjects[seq]

    def _read_diff(self, ticket: Ticket) -> str:
        from watchbill.queries import ticket_detail  # Slow to import, and few queries need git.

        try:
            match = IdMatch("ticket", ticket.id, ticket.run, ticket.seq)
            return ticket_detail.get_diff_page(self._records, match, 0).text
        except WatchbillError as error:  # A deleted repository must not hide the inbox.
            return f"The diff is unavailable: {error}"
