"""Loading a run from the ledger into memory."""

from watchbill.catalog.generation import Generation
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import ACTIVE, UNCERTAIN
from watchbill.graphs.plan import Plan
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader


def load_run(reader: LedgerReader, run_id: str) -> RunContext:
    """Load the run `run_id` with its resident tickets from `reader`.

    Raise `CorruptRecordError` if a record is missing or corrupt.
    """
    run, resident_tickets, sessions = (
        reader.get_run(run_id),
        reader.list_resident_tickets(run_id),
        reader.list_sessions(run_id),
    )
    if sum(reader.count_tickets_by_state(run_id).values()) != run.ticket_count:
        raise CorruptRecordError(
            run_id, f"at least one of {run.ticket_count} tickets is missing from the ledger"
        )
    edges = reader.get_resident_edges(run_id, {ticket.seq: task.id for ticket, task in resident_tickets})
    for ticket, task in resident_tickets:
        # A lost edge would let a ticket start too early.
        if task.item is None and tuple(edges.get(ticket.seq, ())) != task.dependencies:
            raise CorruptRecordError(run_id, f"the ledger's edges into task {task.id} are missing or corrupt")
    tickets = [ticket for ticket, _ in resident_tickets]
    for missing_session_id in {
        ticket.conversation.session_id for ticket in tickets if ticket.conversation.session_id
    } - {session.id for session in sessions}:
        # A finished lead's session is closed. Any other is missing, so this raises.
        reader.get_session(run_id, missing_session_id)
    latest_turns = [
        (ticket, reader.get_latest_turn(ticket))
        for ticket in tickets
        # An earlier turn's files cannot determine the outcome of a restored ticket.
        if ticket.turn_count and ticket.state in (*ACTIVE, UNCERTAIN) and not ticket.is_restored
    ]
    turns = [turn for ticket, turn in latest_turns if turn.outcome is None or ticket.state is UNCERTAIN]
    return RunContext(
        run,
        *load_plan_and_generation(reader, run_id),
        resident_tickets,
        edges,
        sessions,
        turns,
        reader.list_unread_messages(run_id),
    )


def load_plan_and_generation(reader: LedgerReader, run_id: str) -> tuple[Plan, Generation]:
    plan = reader.get_plan(run_id)
    generation = reader.get_generation(plan.generation)
    if generation is None:
        raise CorruptRecordError(
            run_id, f"the ledger's record of generation {plan.generation} is missing or corrupt"
        )
    return plan, generation
