"""Suspension of a ticket between turns, and notification of the sessions that wait for its result."""

from dataclasses import replace

from watchbill.core.collaboration import message_delivery
from watchbill.core.model.message import Message
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import CANCELLED, CHILDREN, DONE, MESSAGES, Ticket
from watchbill.formatting import format_list


def get_wait_reason(run_context: RunContext, ticket: Ticket) -> Reason | None:
    if ticket.conversation.question:
        recipient = "an operator" if ticket.conversation.question.is_for_operator else "its parent"
        return Reason("QUESTION", f"it asked {recipient}: {ticket.conversation.question.text}")
    if children := run_context.children.get(ticket.seq):
        return Reason(
            CHILDREN, f"waits for {format_list([child.id for child in children.values()])}", Cause.CHILDREN
        )
    if ticket.policy.is_mission_lead and (cross_run_tickets := run_context.list_cross_run_tickets()):
        return Reason(
            CHILDREN,
            f"waits for {format_list([cross_run_ticket.id for cross_run_ticket in cross_run_tickets])}",
            Cause.CHILDREN,
        )
    if run_context.unread_messages and message_delivery.should_wake_recipient(
        run_context, run_context.get_mailbox_id(ticket)
    ):
        return Reason(MESSAGES, "it has unread messages", Cause.MESSAGES)
    return None


def has_only_direct_messages(run_context: RunContext, ticket: Ticket) -> bool:
    """Return whether `ticket` is a child whose waking messages are all direct messages, with no result from
    its own children.
    """
    waking_kinds = {
        message.kind
        for message in message_delivery.list_unread_messages(run_context, run_context.get_mailbox_id(ticket))
        if message.wakes_recipient
    }
    return ticket.depth > 0 and waking_kinds <= {"steer", "message"}


def suspend_ticket(run_context: RunContext, ticket: Ticket, reason: Reason) -> None:
    run_context.transition_ticket(ticket, "wait", reason)
    message_delivery.schedule_delivery(run_context, run_context.get_mailbox_id(ticket))
    status_message = Message(
        f"{ticket.id}-{ticket.revision}",
        "result",
        "waiting",
        ticket.conversation.output_excerpt or "",
        ticket.conversation.session_id,
    )
    notify_requester_and_watchers(
        run_context, ticket, replace(status_message, read=True), watcher_message=status_message
    )


def format_outcome(ticket: Ticket) -> str:
    """Return the outcome of `ticket` as it is reported to agents.

    Only the `done` state is reported as `completed`.
    """
    if ticket.state is CANCELLED and ticket.reason and ticket.cause is Cause.DEADLINE:
        return ticket.reason.code.lower()
    if ticket.cause is Cause.BLOCKER:
        return "blocked"
    return "completed" if ticket.state is DONE else ticket.state.value


def notify_requester_and_watchers(
    run_context: RunContext, ticket: Ticket, message: Message, watcher_message: Message | None = None
) -> None:
    """Send `message` to the requester of `ticket`, and `watcher_message` or `message` to the other watchers
    of its session.
    """
    caller = ticket.reply_to
    # Disabling lead mode also suppresses the wake-ups from a dispatcher's sessions.
    if caller:
        is_from_watch = (
            ticket.policy.counts_as_child
            and ticket.parent_seq is None
            and caller.mailbox_id in run_context.engine_state.lead_modes
        )
        message_delivery.send_message(run_context, caller, replace(message, is_from_watch=is_from_watch))
    if ticket.conversation.session_id and run_context.engine_state.lead_modes:
        address = run_context.sessions[ticket.conversation.session_id].address
        for mode in list(run_context.engine_state.lead_modes.values()):
            if address in mode.watching and mode.session != caller:
                message_delivery.send_message(
                    run_context,
                    mode.session,
                    replace(watcher_message or message, is_from_watch=True, read=False),
                )
