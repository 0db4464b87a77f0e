"""Message delivery. A message is redelivered with the same id until a turn that received it completes."""

from collections.abc import Iterable
from dataclasses import replace

from watchbill.core.model.ids import derive_ticket_seq
from watchbill.core.model.message import MailboxAddress, Message
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.session import Session
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import MESSAGES, WAITING, Provenance, Ticket, TicketKind
from watchbill.core.model.turn import Turn
from watchbill.core.pipeline import steps, work_locations
from watchbill.graphs.plan import Task

MAX_MESSAGES_PER_TURN = 64
"""The maximum number of messages that one turn receives. The remainder is delivered to the next turn."""


def post_message(run_context: RunContext, mailbox_id: str, message: Message) -> None:
    message.run, message.mailbox_id, message.posted_at = (
        run_context.run.id,
        mailbox_id,
        run_context.changes.now,
    )
    run_context.changes.messages[message] = None
    run_context.changes.append_journal(
        run_context.run.id, "message", mailbox_id, message.kind, message.outcome, message.id
    )
    if not message.read:
        run_context.unread_messages.setdefault(mailbox_id, {})[message.id] = message
        schedule_delivery(run_context, mailbox_id)


def send_message(run_context: RunContext, recipient: MailboxAddress, message: Message) -> None:
    """Post `message` to `recipient` in any run.

    The message is discarded if that run is corrupt or missing.
    """
    if recipient_run := run_context.engine_state.try_activate_run(recipient.run):
        post_message(recipient_run, recipient.mailbox_id, message)


def list_unread_messages(run_context: RunContext, mailbox_id: str) -> Iterable[Message]:
    return (
        run_context.unread_messages[mailbox_id].values() if mailbox_id in run_context.unread_messages else ()
    )


def should_wake_recipient(run_context: RunContext, mailbox_id: str) -> bool:
    session = run_context.sessions.get(mailbox_id)
    if session is None:
        return any(message.wakes_recipient for message in list_unread_messages(run_context, mailbox_id))
    mode = run_context.engine_state.lead_modes.get(session.id)
    accepts_wake_ups = not session.archived and (
        session.depth > 0 or run_context.settings.lead.wake_cold_session
    )
    can_wake = accepts_wake_ups or _is_blocking_ticket(run_context, session)
    return any(
        message.kind == "steer"
        or (can_wake and message.wakes_recipient and (not message.is_from_watch or bool(mode and mode.on)))
        for message in list_unread_messages(run_context, mailbox_id)
    )


def _is_blocking_ticket(run_context: RunContext, session: Session) -> bool:
    """Return whether a ticket is waiting that only the next turn of `session` can wake."""
    current_ticket = run_context.get_current_ticket(session)
    ticket = (
        current_ticket
        if current_ticket and current_ticket.policy.is_mission_lead
        else work_locations.find_merging_ancestor(run_context, session)
    )
    return ticket is not None and ticket.cause is Cause.CHILDREN


def schedule_delivery(run_context: RunContext, mailbox_id: str) -> None:
    """Schedule a turn for the unread messages of `mailbox_id`.

    Notifications that arrive within `notification_batch` seconds share one turn.
    """
    if not should_wake_recipient(run_context, mailbox_id):
        return
    ticket = _resolve_receiving_ticket(run_context, mailbox_id)
    if ticket and ticket.state is WAITING:
        if any(
            message.kind in ("steer", "message") for message in list_unread_messages(run_context, mailbox_id)
        ):
            run_context.transition_ticket(ticket, "wake")
        elif ticket.timer_deadline is None:
            run_context.set_timer(
                ticket, run_context.changes.now + run_context.settings.lead.notification_batch
            )


def deliver_unread_messages(run_context: RunContext, ticket: Ticket, turn: Turn) -> None:
    for message in list(list_unread_messages(run_context, run_context.get_mailbox_id(ticket)))[
        :MAX_MESSAGES_PER_TURN
    ]:
        mark_message_received(run_context, message, turn)


def mark_message_received(run_context: RunContext, message: Message, turn: Turn) -> None:
    message.turn = turn.id
    run_context.changes.messages[message] = None


def mark_messages_read(run_context: RunContext, mailbox_id: str, turn_id: str | None = None) -> None:
    """Mark as read the messages of `mailbox_id` that `turn_id` received, or all of them if `turn_id` is
    None.
    """
    for message in [
        unread_message
        for unread_message in list_unread_messages(run_context, mailbox_id)
        if turn_id in (None, unread_message.turn)
    ]:
        remove_unread_message(run_context, message)


def remove_unread_message(run_context: RunContext, message: Message) -> None:
    message.read = True
    run_context.changes.messages[message] = None
    del run_context.unread_messages[message.mailbox_id][message.id]
    if not run_context.unread_messages[message.mailbox_id]:
        del run_context.unread_messages[message.mailbox_id]


def build_session_task(run_context: RunContext, session: Session, title: str, text: str) -> Task:
    task_id = f"{session.agent}-{run_context.run.ticket_count}"
    return Task(
        id=task_id,
        title=title,
        description=text,
        kind="agent",
        target=session.agent,
        limits=run_context.plan.agent_limits,
    )


def build_session_provenance(run_context: RunContext, session: Session, kind: TicketKind) -> Provenance:
    """Return the provenance for a new ticket of `kind` for `session`.

    If the session's changes merge into an ancestor's worktree, that ancestor's ticket is the parent and waits
    for the new ticket.
    """
    if not (session.owner and work_locations.is_in_child_worktree(session)):
        return Provenance(kind, depth=session.depth)
    parent = work_locations.find_merging_ancestor(run_context, session)
    return Provenance(
        kind, parent.seq if parent else None, MailboxAddress(run_context.run.id, session.owner), session.depth
    )


def _forward_messages(run_context: RunContext, mailbox_id: str, target_mailbox_id: str) -> None:
    for message in list(list_unread_messages(run_context, mailbox_id)):
        remove_unread_message(run_context, message)
        post_message(run_context, target_mailbox_id, replace(message, turn=None, read=False))


def _resolve_receiving_ticket(run_context: RunContext, mailbox_id: str) -> Ticket | None:
    """Return the ticket whose next turn receives the messages of `mailbox_id`, or None.

    A wake-up ticket is created for an idle persistent session.
    """
    session = run_context.sessions.get(mailbox_id)
    if session is None:
        return run_context.tickets.get(derive_ticket_seq(run_context.run.id, mailbox_id))
    if session.ticket is not None:
        return run_context.tickets[session.ticket]
    if run_context.has_work_for(mailbox_id):
        return None  # Another ticket of the session is about to start.
    if (
        merging_ancestor := work_locations.find_merging_ancestor(run_context, session)
    ) and merging_ancestor.is_past_work:
        return None
    if writer := work_locations.find_idle_worktree_owner(run_context, session):
        _forward_messages(run_context, mailbox_id, writer.id)  # This session has no worktree to wake in.
        return None
    return create_wake_up_ticket(
        run_context,
        session,
        "Read new messages",
        Reason(MESSAGES, "more may be about to arrive", Cause.MESSAGES),
    )


def create_wake_up_ticket(run_context: RunContext, session: Session, title: str, reason: Reason) -> Ticket:
    """Create and return a ticket with `title` for the idle `session`.

    The ticket waits with `reason`, and runs a turn when a message wakes it.
    """
    task = build_session_task(run_context, session, title, "")
    provenance = build_session_provenance(run_context, session, TicketKind.WAKE_UP)
    ticket = steps.create_ticket(
        run_context,
        task,
        provenance,
        work_locations.choose_follow_up_location(run_context, session),
        session.id,
    )
    session.ticket = ticket.seq
    run_context.save_session(session)
    run_context.transition_ticket(ticket, "wait", reason)
    return ticket
