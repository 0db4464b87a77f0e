"""The actions of the step table. Each changes the state of the event's ticket, with the event's reason."""

from watchbill.core.model.ticket import ACTIVE, POST_WORK_STEPS
from watchbill.core.pipeline import steps, ticket_finalization
from watchbill.core.pipeline.step_event import StepEvent


def enqueue_step(event: StepEvent) -> None:
    """Enqueue the ticket of `event` for its current step, keeping its directory lock if that step requires
    it.
    """
    run_context, ticket = event.run_context, event.ticket
    if ticket.locked_directory and ticket.locked_directory != steps.get_required_lock(run_context, ticket):
        run_context.release_lock(ticket)
    if ticket.state in ACTIVE and ticket.step in POST_WORK_STEPS:
        run_context.save_ticket(ticket)
        run_context.enqueue_ticket(ticket)
    else:
        run_context.transition_ticket(ticket, "requeue", event.reason, keep_lock=True)


def requeue_ticket(event: StepEvent) -> None:
    event.run_context.transition_ticket(
        event.ticket, "requeue", event.reason, delay_seconds=event.delay_seconds, keep_lock=event.keeps_lock
    )


def retry_ticket(event: StepEvent) -> None:
    event.run_context.transition_ticket(event.ticket, "retry", event.reason)


def reopen_ticket(event: StepEvent) -> None:
    """Make the done ticket of `event` ready again."""
    event.run_context.transition_ticket(event.ticket, "rewind", event.reason)
    event.run_context.transition_ticket(event.ticket, "release", event.reason)


def escalate_ticket(event: StepEvent) -> None:
    event.run_context.transition_ticket(event.ticket, "escalate", event.reason)


def mark_ticket_uncertain(event: StepEvent) -> None:
    """Mark the ticket of `event` as uncertain, and retain its turn so that later evidence can resolve the
    ticket.
    """
    event.run_context.transition_ticket(event.ticket, "lose", event.reason)
    event.run_context.lost_turns[event.ended_turn.id] = event.ended_turn


def finish_ticket(event: StepEvent) -> None:
    ticket_finalization.finish_ticket(event.run_context, event.ticket, event.reason)


def skip_ticket(event: StepEvent) -> None:
    ticket_finalization.finalize_ticket(event.run_context, event.ticket, "skip", event.reason)


def fail_ticket(event: StepEvent) -> None:
    ticket_finalization.fail_ticket(event.run_context, event.ticket, event.failure)


def cancel_ticket(event: StepEvent) -> None:
    ticket_finalization.finalize_ticket(event.run_context, event.ticket, "cancel", event.reason)


def fail_or_escalate_ticket(event: StepEvent) -> None:
    """Fail or escalate the ticket of `event`, as its policy's `on_exhausted` specifies."""
    if event.ticket.policy.on_exhausted == "escalate":
        escalate_ticket(event)
    else:
        fail_ticket(event)
