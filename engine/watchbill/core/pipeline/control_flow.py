"""The step table's conditions and callbacks for `if`, `until` and containers."""

from watchbill.core.model import dependency_graph
from watchbill.core.model.branch_skips import is_skipped_branch
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import FAILED, RESTORED, SKIPPED, PipelineStep, Ticket
from watchbill.core.pipeline import work_locations
from watchbill.core.pipeline.step_event import StepEvent
from watchbill.graphs.plan import Loop
from watchbill.graphs.subgraphs import list_final_tasks

FLOW_STEPS = (PipelineStep.IF, PipelineStep.EXPAND, PipelineStep.GATHER, PipelineStep.UNTIL)
"""The internal steps that only read outputs from the ledger."""
UNTIL_STEPS = (PipelineStep.UNTIL, PipelineStep.UNTIL_COMMAND)
MAX_ITERATIONS = "MAX_ITERATIONS"


def get_container_lock(run_context: RunContext, ticket: Ticket) -> str | None:
    """Return the run worktree's lock key if `ticket` is a container in that worktree, otherwise None.

    An `until` command must not test the incomplete edits of a command, or a merge in progress.
    """
    if ticket.location and dependency_graph.is_container(run_context.get_task(ticket)):
        return work_locations.get_run_worktree_lock(run_context, ticket)
    return None


def is_container(event: StepEvent) -> bool:
    return dependency_graph.is_container(event.task)


def is_condition_false(event: StepEvent) -> bool:
    return event.result.is_condition_false


def has_failed(event: StepEvent) -> bool:
    return event.ticket.state is FAILED


def report_branch_taken(event: StepEvent) -> None:
    event.reason = Reason("IF", _describe_test(event))


def report_branch_skipped(event: StepEvent) -> None:
    event.reason = Reason("IF", _describe_test(event), Cause.BRANCH)


def has_skipped_final_members(event: StepEvent) -> bool:
    """Return whether `if` skipped a final task or item of the container of `event`, and none of them ran."""
    task, dependencies = event.task, event.run_context.dependencies
    if task.loop or not event.run_context.state_counts[SKIPPED]:
        return False
    if task.graph and not task.for_each:
        members_by_id = dependencies.index_members(event.ticket)
        members = [members_by_id[final_task.id] for final_task in list_final_tasks(task.graph)]
    else:
        members = dependencies.list_members(event.ticket)
    return all(member.state is SKIPPED for member in members) and any(map(is_skipped_branch, members))


def record_members_skipped(event: StepEvent) -> None:
    """Set the skip reason of `event`, and discard its gathered output, since a skipped task has none."""
    event.run_context.changes.outputs.pop(event.ticket, None)
    member_name = "items" if event.task.for_each else "final tasks"
    event.reason = Reason("IF", f"its {member_name} are on branches not taken", Cause.BRANCH)


def can_iterate(event: StepEvent) -> bool:
    return event.ticket.retries.iterations < _get_loop(event).max_iterations


def report_iteration(event: StepEvent) -> None:
    event.reason = Reason("UNTIL", _describe_iteration(event))


def report_iteration_limit(event: StepEvent) -> None:
    """Set the reason for which the loop of `event` may not start another iteration."""
    conversation, max_iterations = event.ticket.conversation, _get_loop(event).max_iterations
    if conversation.previous_turn_reason and conversation.previous_turn_reason.cause is Cause.RESTORE:
        code, limit = RESTORED, conversation.previous_turn_reason.message
    else:
        code, limit = MAX_ITERATIONS, f"`maxIterations` is {max_iterations}"
    conversation.previous_turn_reason = None
    remediation = f"`resume` allows {max_iterations} more, and `accept` keeps this result"
    event.reason = Reason(code, f"{_describe_iteration(event)}, and {limit}; {remediation}")


def suspend_restored_loop(run_context: RunContext, ticket: Ticket, loop: Loop) -> None:
    """Make `ticket`, which waits for an iteration of `loop`, ask an operator before it starts another."""
    ticket.retries.iterations = loop.max_iterations
    ticket.conversation.previous_turn_reason = Reason(
        RESTORED, "later iterations may have run since the ledger's backup", Cause.RESTORE
    )
    run_context.save_ticket(ticket)


def _get_loop(event: StepEvent) -> Loop:
    assert event.task.loop
    return event.task.loop


def _describe_test(event: StepEvent) -> str:
    """Return the result of the condition or `until` command that the turn of `event` tested."""
    assert event.report
    if event.ended_turn.step is PipelineStep.UNTIL_COMMAND:
        return f"`until` exited with status {0 if event.ended_turn.reason is None else 1}"
    return event.report.result.detail


def _describe_iteration(event: StepEvent) -> str:
    first_member, *_ = event.run_context.dependencies.list_members(event.ticket)
    scope_values = event.run_context.get_task(first_member).scope_values
    assert scope_values
    return f"{_describe_test(event)} after iteration {scope_values.iteration}"
