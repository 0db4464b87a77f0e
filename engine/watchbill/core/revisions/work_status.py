"""How far a ticket's work has progressed, which determines what a revision can keep and must not repeat."""

from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import (
    DONE,
    FAILED,
    POST_WORK_STEPS,
    QUEUE_STEPS,
    READY,
    SATISFYING,
    PipelineStep,
    Ticket,
)
from watchbill.graphs.plan import Task


def is_done(ticket: Ticket) -> bool:
    """Return whether `ticket` is done, or was done before its result was suspended."""
    return (ticket.suspended_result or ticket).state is DONE


def is_landing(ticket: Ticket) -> bool:
    """Return whether the commit of the unfinished `ticket` may be on its target's branch."""
    has_finished = ticket.state in SATISFYING or ticket.suspended_result is not None
    return bool(ticket.merge and ticket.merge.branch_update) and not has_finished


def has_complete_work(ticket: Ticket) -> bool:
    """Return whether the latest WORK step of `ticket` succeeded, and at most a check has rejected it."""
    if is_done(ticket):
        return ticket.turn_count > 0
    if ticket.is_restored or ticket.state in SATISFYING or ticket.suspended_result:
        return False
    if ticket.step is PipelineStep.WORK:
        is_idle = ticket.state is READY or ticket.state is FAILED or ticket.needs_operator
        if is_idle and _is_rejected_by_check(ticket):
            return True
    if ticket.step in (PipelineStep.CHECK, *QUEUE_STEPS):
        return True
    if ticket.step in POST_WORK_STEPS:  # A failed turn may be on its way to a reviewer.
        return ticket.conversation.feedback is None or ticket.pipeline.is_rejected_by_check
    return ticket.keeps_work or (ticket.has_adopted_stash and ticket.step is not PipelineStep.WORK)


def has_started_work(ticket: Ticket) -> bool:
    """Return whether the WORK step of `ticket` may have run, and is not about to run again in any case."""
    if is_done(ticket):
        return ticket.turn_count > 0
    if ticket.step is PipelineStep.WORK:
        return ticket.state is not READY or ticket.keeps_work
    return ticket.is_restored or ticket.step in POST_WORK_STEPS or has_complete_work(ticket)


def has_side_effects(run_context: RunContext, ticket: Ticket, new_task: Task) -> bool:
    """Return whether running `new_task` for `ticket` would repeat a command or function that is not
    idempotent. The current members of a container are not considered.
    """
    task = run_context.get_task(ticket)
    if ticket.is_removed:
        has_run = bool(ticket.rework and ticket.rework.has_side_effects)
    elif task.for_each or task.graph:
        has_run = ticket.previous_outputs is not None or ticket.is_restored
    else:
        has_run = task.kind != "agent" and has_started_work(ticket)
    return has_run and has_unrepeatable_work(new_task)


def has_unrepeatable_work(task: Task) -> bool:
    """Return whether `task`, or a task of its sub-graph at any depth, is unrepeatable."""
    return any(map(has_unrepeatable_work, task.graph.tasks)) if task.graph else is_unrepeatable(task)


def is_unrepeatable(task: Task) -> bool:
    return task.kind in ("run", "call") and not (task.idempotent or task.finished)


def _is_rejected_by_check(ticket: Ticket) -> bool:
    feedback = ticket.conversation.feedback
    # Format 1 did not store `is_rejected_by_check`. Its failed ticket has the check's failure as feedback.
    return ticket.pipeline.is_rejected_by_check or (
        ticket.state is FAILED
        and feedback is not None
        and feedback == ticket.reason
        and feedback.code == FailureCode.CHECK_FAILED
    )
