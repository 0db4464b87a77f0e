"""Lookup of the most recent session of a ticket."""

from watchbill.core.model.ticket import Ticket
from watchbill.ledger.reader import LedgerReader


def find_latest_session_id(reader: LedgerReader, ticket: Ticket) -> str | None:
    """Return the session id of `ticket`, or of its last agent turn in `reader` if the ticket has released its
    session.
    """
    if ticket.conversation.session_id:
        return ticket.conversation.session_id
    turns = reader.list_turns(ticket.run, ticket.seq)
    return next((turn.session for turn in reversed(turns) if turn.session), None)
