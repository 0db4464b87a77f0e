"""The step table's conditions and callbacks for audit tickets, and for the tickets that they reopen."""

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import PipelineStep, Ticket
from watchbill.core.pipeline import check_plan, retries, typed_outputs
from watchbill.core.pipeline.step_event import StepEvent


def is_audit(event: StepEvent) -> bool:
    return event.ticket.policy.is_audit


def is_audit_interrupted(event: StepEvent) -> bool:
    """Return whether the ticket of `event` is an audit that a recovery row sent to a step it does not have.

    The audit starts again, which repeats no check that passed.
    """
    ticket = event.ticket
    return ticket.policy.is_audit and not (
        ticket.probe or ticket.step in (PipelineStep.WORKTREE, PipelineStep.LAND)
    )


def waive_failed_check(event: StepEvent) -> None:
    """Waive the checks whose failure escalated the audit of `event`, if any."""
    bisection = event.ticket.merge.bisection if event.ticket.merge else None
    if bisection and (owner := event.run_context.tickets.get(bisection.failure.check.owner_seq)):
        waive_checks(event.run_context, owner, "an operator accepted their failure")


def waive_checks(run_context: RunContext, owner: Ticket, cause: str) -> None:
    """Exclude the checks of `owner` from later audits, and warn that `cause` is why."""
    if key := check_plan.get_check_state(owner).lasting_key:
        run_context.run.waived_check_keys.append(key)
        run_context.save_run()
        run_context.add_warning(
            f"the checks of {run_context.get_task(owner).id} are no longer repeated: {cause}"
        )


def prepare_repair(event: StepEvent) -> None:
    """Reset the done ticket of `event` for another attempt, whose feedback is the reason of `event`.

    In a graph, the repair's commit may be squashed into the ticket's first commit before the run is done.
    """
    ticket, run = event.ticket, event.run_context.run
    run.needs_squash = run.kind == "graph"
    event.run_context.save_run()
    check_plan.get_check_state(ticket).landed_files = ticket.result.changed_files if ticket.result else ()
    check_plan.get_check_state(ticket).repair_count += 1
    retries.reset_attempts(ticket)
    typed_outputs.publish_output(ticket)
    ticket.merge, ticket.conversation.feedback, ticket.conversation.has_answered = None, event.reason, False
