"""Assignment of tools and unread messages to an agent's turn at launch."""

from watchbill.core.collaboration import authorization, message_delivery
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import Session
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.turn import Turn


def prepare_agent_turn(run_context: RunContext, turn: Turn, ticket: Ticket, session: Session) -> None:
    """Record whether `turn` of `session` is granted any tools, and assign the unread messages of `ticket` to
    `turn`.
    """
    turn.has_tools = bool(
        authorization.list_granted_tools(authorization.Caller(run_context, turn, ticket, session))
    )
    message_delivery.deliver_unread_messages(run_context, ticket, turn)
