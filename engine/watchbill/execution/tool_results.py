"""The JSON representation of tickets and messages for agents."""

from typing import Any

from watchbill.core.collaboration.suspension import format_outcome
from watchbill.core.model.message import Message
from watchbill.core.model.ticket import DONE, STUCK, TERMINAL_STATES, Ticket
from watchbill.core.pipeline.verification import list_verifiers
from watchbill.execution.tool_texts import get_advice
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader
from watchbill.ledger.ticket_sessions import find_latest_session_id

Reply = dict[str, Any]
MAX_RESULT_CHARACTERS = 12_000
"""The maximum length of the results in one message. `get_session` returns the remainder in pages."""
_MAX_CHANGED_FILES = 50
_EXPIRED_STATUSES = ("cancel_requested", "cleanup_deferred")


def build_ticket_result(
    records: LedgerReader, run_id: str, seq: int, *, limit: int = MAX_RESULT_CHARACTERS, offset: int = 0
) -> Reply:
    (ticket,), (task,) = records.list_tickets(run_id, seq), records.list_tasks(run_id, seq)
    has_ended = ticket.state in TERMINAL_STATES or ticket.state in STUCK
    status = (
        format_outcome(ticket) if has_ended else "question" if ticket.conversation.question else "pending"
    )
    document: Reply = {
        "ticket": ticket.id,
        "task": task.id,
        "status": status,
        **_describe_assignment(records, ticket),
    }
    if ticket.conversation.question:
        document["question"] = ticket.conversation.question.text
    if has_ended and ticket.reason:
        document["reason"] = str(ticket.reason)
    if ticket.state is DONE and ticket.result:
        document["changedFiles"] = ticket.result.changed_files[:_MAX_CHANGED_FILES]
        if not ticket.result.changed_files:
            document["note"] = get_advice("nothing_changed")
    if ticket.state is DONE:
        document["verifiedBy"] = list_verifiers(task, ticket)
    if has_ended and (output := records.get_outputs(run_id, seq).get(seq)):
        text = output.text
        document["output"] = text[offset : offset + limit]
        if len(text) > offset + limit:
            document["nextOffset"] = offset + limit
    return document


def build_batch_result(records: LedgerReader, run_id: str, seqs: tuple[int, ...]) -> Reply:
    items = [
        build_ticket_result(records, run_id, seq, limit=MAX_RESULT_CHARACTERS // len(seqs)) for seq in seqs
    ]
    statuses = {item["status"] for item in items}
    if statuses & {"pending", "question"}:
        status = "pending"
    elif statuses.intersection(_EXPIRED_STATUSES):
        status = "partial_timeout"
    else:
        status = "completed" if statuses == {"completed"} else "partial_failure"
    return {"status": status, "items": items}


def build_notification(message: Message) -> Reply:
    """Return the entry for `message` in a notification digest."""
    return {
        "id": message.id,
        "kind": message.kind,
        "outcome": message.outcome,
        "session": message.session,
        "excerpt": message.text,
    }


def build_message_result(
    records: LedgerReader, message: Message, limit: int = MAX_RESULT_CHARACTERS
) -> Reply:
    """Return the JSON representation of `message` with the results of its tickets from `records`, unless the
    tickets' run is pruned or corrupt.

    The output of a single ticket is truncated to `limit` characters.
    """
    document = {"id": message.id, "kind": message.kind}
    try:
        if message.source and message.tickets and records.get_run_state(message.source):
            if message.kind == "batch":
                return document | build_batch_result(records, message.source, message.tickets)
            return document | build_ticket_result(records, message.source, message.tickets[0], limit=limit)
    except CorruptRecordError:
        pass
    return document | {"status": message.outcome, "session": message.session, "text": message.text}


def _describe_assignment(records: LedgerReader, ticket: Ticket) -> Reply:
    session_id = find_latest_session_id(records, ticket)
    if session_id is None:
        return {}
    session = records.get_session(ticket.run, session_id)
    model = f"{session.backend}/{session.model.model or 'default'}"
    return {
        "session": session_id,
        "agent": session.agent,
        "model": model,
        "effort": session.model.reasoning_effort,
    }
