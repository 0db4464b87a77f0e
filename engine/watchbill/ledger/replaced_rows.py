"""Reading and deleting the rows that a revision of a run replaces."""

from collections import defaultdict

from sqlalchemy import Delete, TextClause, func, select, text

from watchbill.core.model.change_set import ChangeSet
from watchbill.core.model.session import Session
from watchbill.core.model.ticket import Ticket
from watchbill.ledger import schema
from watchbill.ledger.reader import LedgerReader


def find_latest_session(reader: LedgerReader, ticket: Ticket) -> Session | None:
    """Return the session of the latest agent turn of `ticket` in `reader`, or None if it had none."""
    turns = reversed(reader.list_turns(ticket.run, ticket.seq))
    session_id = next((turn.session for turn in turns if turn.session), None)
    return reader.get_session(ticket.run, session_id) if session_id else None


def read_output_prefixes(
    reader: LedgerReader, run_id: str, seqs: list[int], max_bytes: int
) -> dict[int, bytes]:
    """Return the first `max_bytes` of the output of each ticket of `run_id` in `seqs` that has one."""
    if not seqs:
        return {}
    columns = schema.outputs.c
    query = select(columns.ticket, func.substr(columns.content, 1, max_bytes)).where(
        columns.run == run_id, _build_seq_filter("ticket", seqs)
    )
    with reader.stream_rows(query) as rows:
        return {seq: bytes(content or b"") for seq, content in rows}


def build_replacement_deletions(changes: ChangeSet) -> list[Delete]:
    """Return the statements that delete the outputs and edges which `changes` replace with nothing.

    They run after the upserts, so an edge is deleted only if its position is past the new ones.
    """
    if not (changes.cleared_outputs or changes.reconnected_tickets):
        return []
    seqs_by_run, seqs_by_edge_count = defaultdict(list), defaultdict(list)
    for ticket in changes.cleared_outputs.keys() - changes.outputs.keys():
        seqs_by_run[ticket.run].append(ticket.seq)
    for ticket in changes.reconnected_tickets:
        seqs_by_edge_count[ticket.run, len(changes.edges[ticket])].append(ticket.seq)
    return [
        *(
            schema.outputs.delete().filter_by(run=run_id).where(_build_seq_filter("ticket", seqs))
            for run_id, seqs in seqs_by_run.items()
        ),
        *(
            schema.edges.delete()
            .filter_by(run=run_id)
            .where(text(f"position >= {edge_count:d}"), _build_seq_filter("target", seqs))
            for (run_id, edge_count), seqs in seqs_by_edge_count.items()
        ),
    ]


def _build_seq_filter(column_name: str, seqs: list[int]) -> TextClause:
    """Return the condition that `column_name` is in `seqs`, as literals, since parameters are limited."""
    return text(f"{column_name} IN ({', '.join(f'{seq:d}' for seq in seqs)})")
