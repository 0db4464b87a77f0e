"""The query that prepares a session to be opened in its backend's native interface."""

from msgspec import structs

from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.session import Session
from watchbill.errors import RequestError
from watchbill.execution.turn_spec_builder import TurnSpecBuilder
from watchbill.ledger.run_loader import load_run
from watchbill.runtime.registry import LocalContext, Query, register_handler


class PrepareAttachment(Query[TurnRequest], frozen=True):
    """A query for the backend request that resumes `session` after its last turn."""

    session: Session


@register_handler(PrepareAttachment)
def prepare_attachment(context: LocalContext, request: PrepareAttachment) -> TurnRequest:
    session = request.session
    with context.ledger.open_snapshot() as records:
        run_context = load_run(records, session.run)
        turns = [turn for turn in records.list_turns(session.run) if turn.session == session.id]
    if not turns:
        raise RequestError(
            "NO_HISTORY", f"session {session.id} has taken no turn yet; `watchbill send` starts it"
        )
    last_turn = structs.replace(turns[-1], resumed=True)
    return TurnSpecBuilder(context.home, context.ledger, None).build_turn_request(
        run_context, last_turn, session
    )
