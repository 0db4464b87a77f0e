"""Recording the end of a turn, and classifying it as an outcome of the step table."""

from watchbill.core.model import usage_accounting
from watchbill.core.model.events import StepResult, TurnEnded
from watchbill.core.model.message import EXCERPT_LENGTH, make_excerpt
from watchbill.core.model.outcome import (
    FATAL_FAILURES,
    SOURCE_OTHER_HOME,
    TRANSIENT_FAILURES,
    FailureCode,
    Outcome,
)
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Cause, Reason
from watchbill.core.model.ticket import DONE, PipelineStep, Ticket
from watchbill.core.model.turn import KillReason, Turn
from watchbill.core.pipeline import check_lock, commit_messages, control_flow, step_results, worktree_setup
from watchbill.core.pipeline.step_event import StepEvent, StepOutcome
from watchbill.core.pipeline.steps import STEP_SPECS

_TIMEOUTS = (KillReason.IDLE_TIMEOUT, KillReason.RUNTIME_EXCEEDED)
_OUTCOME_BY_WORK_FAILURE = {
    **dict.fromkeys(TRANSIENT_FAILURES, StepOutcome.PROVIDER_FAILED),
    **dict.fromkeys(FATAL_FAILURES - {FailureCode.BAD_KEY}, StepOutcome.FATAL_ERROR),
    FailureCode.STASHED: StepOutcome.STASH_FOUND,
    FailureCode.CONTEXT_OVERFLOW: StepOutcome.CONTEXT_OVERFLOWED,
}
_OUTCOMES_WITHOUT_PREVIOUS_REASON = (
    StepOutcome.STASH_FOUND,
    StepOutcome.SESSION_REFUSED,
    StepOutcome.FATAL_ERROR,
    StepOutcome.FAILED_BEFORE_REVIEW,
)
"""The outcomes of a failed work turn whose reason is not stored as `previous_turn_reason` for the next turn's
prompt.
"""


def record_turn_end(run_context: RunContext, ticket: Ticket, turn: Turn, event: TurnEnded) -> None:
    """Close `turn`, end its session's turn, and store the results in `event` on `ticket` and its run."""
    result, was_open = event.result, run_context.turns.pop(turn.id, None) is not None
    outcome, turn.source, turn.ended_at = result.outcome, result.source, run_context.changes.now
    if result.outcome is Outcome.COMPLETED:
        turn.reason = None
    elif result.outcome is Outcome.LOST and turn.kill_reason and result.source != SOURCE_OTHER_HOME:
        outcome, turn.reason = Outcome.INTERRUPTED, turn.kill_reason
    else:
        cause = Cause.GIT_FAILURE if result.failure is FailureCode.GIT_FAILED else None
        turn.reason = Reason(result.failure or result.outcome.upper(), result.detail, cause)
    usage_accounting.set_turn_outcome(run_context, turn, outcome)
    run_context.changes.turns[turn] = None
    run_context.set_timer(ticket, None)
    has_run = turn.outcome is not Outcome.UNSTARTED
    if has_run and turn.outcome is not Outcome.LOST and not event.has_failed_tool_call:
        ticket.retries.consecutive_free_retries = ticket.retries.consecutive_lost_turns = 0
    if has_run and turn.step in (PipelineStep.WORK, PipelineStep.GATHER) and not ticket.output_state:
        run_context.changes.outputs[ticket] = result
    if has_run and turn.step is PipelineStep.WORK:
        ticket.pipeline.is_rejected_by_check = False
        if ticket.rework:
            ticket.rework.skips_review = False
            ticket.rework.repeats_prompt &= turn.reason is not None
    if turn.session:
        ticket.conversation.blocker = result.blocker or ticket.conversation.blocker
        ticket.conversation.output_excerpt = make_excerpt(
            result.output[: 8 * EXCERPT_LENGTH].decode(errors="replace")
        )
        if result.outcome is Outcome.COMPLETED:
            commit_messages.record_report(run_context, ticket, result.output)
        if was_open:
            _end_session_turn(run_context, ticket, turn, event)
    if event.step_result:
        _record_step_result(run_context, event.step_result)
    if turn.reason and turn.check_index is not None:
        run_context.release_check_lock(ticket)
    if turn.runs_on and turn.outcome in (Outcome.LOST, Outcome.UNSTARTED):
        _unpin_landed_checks(run_context, ticket)
    if turn.reason and has_run:
        _record_interrupted_verification(run_context, ticket, turn)
    if turn.reason is None and turn.step is PipelineStep.WORK:
        ticket.conversation.previous_turn_reason = None
        ticket.retries.reset_provider_failures()


def classify_turn(event: StepEvent) -> StepOutcome:
    """Return the outcome of the turn of `event`, and update the ticket's `previous_turn_reason` and
    `feedback` for its next turn.

    A completed work turn of an agent is classified by `collaboration.agent_turns` instead.
    """
    ticket, turn, reason = event.ticket, event.ended_turn, event.reason
    if reason is None:
        if turn.step is PipelineStep.WORK:
            ticket.conversation.feedback = None
        return STEP_SPECS[turn.step].success_outcome
    if reason.code == KillReason.DEADLINE:
        return StepOutcome.DEADLINE_EXPIRED
    if ticket.pending_cancellation:
        return StepOutcome.CANCELLED
    if ticket.awaits_change and turn.kill_reason:  # The ticket is reset before it is dispatched again.
        return StepOutcome.INTERRUPTED
    if ticket.probe and ticket.probe.is_obsolete and reason.cause is not Cause.GIT_FAILURE:
        return StepOutcome.SUPERSEDED
    if turn.outcome is Outcome.UNSTARTED:
        return StepOutcome.NOT_STARTED
    if STEP_SPECS[turn.step].is_idempotent:
        return _classify_step_failure(event)
    # A session that has overflowed could not take an answer to its blocker.
    has_failed = turn.outcome is Outcome.FAILED and reason.code != FailureCode.CONTEXT_OVERFLOW
    if ticket.has_blocker_claim and (has_failed or reason.code in _TIMEOUTS):
        return StepOutcome.BLOCKED
    if turn.outcome is not Outcome.FAILED:
        ticket.conversation.previous_turn_reason = reason
        return _classify_incomplete_work(event)
    outcome = _classify_work_failure(event)
    if outcome not in _OUTCOMES_WITHOUT_PREVIOUS_REASON:
        ticket.conversation.previous_turn_reason = reason
    return outcome


def _classify_step_failure(event: StepEvent) -> StepOutcome:
    """Return the outcome of the failed turn of `event`, whose step is idempotent.

    A lost or stopped turn is inconclusive and consumes no retry.
    """
    assert event.report
    turn, code = event.ended_turn, event.failure.code
    if turn.outcome is Outcome.LOST:
        return StepOutcome.LOST
    if code == KillReason.STOPPED:
        return StepOutcome.INTERRUPTED
    is_condition = turn.step in (PipelineStep.WHEN, PipelineStep.UNTIL_COMMAND)
    if is_condition and turn.outcome is Outcome.FAILED and event.report.exit_status == 1:
        return StepOutcome.CONDITION_FALSE
    if code == FailureCode.GIT_FAILED:
        return StepOutcome.GIT_FAILED
    if turn.check_index is not None:
        event.set_message(
            f"`{turn.check_name or event.task.checks[turn.check_index].name}`: {event.failure.message}"
        )
        return StepOutcome.PROGRAM_MISSING if event.result.is_program_missing else StepOutcome.CHECK_FAILED
    if turn.step is PipelineStep.HOOKS:
        return StepOutcome.PROGRAM_MISSING if event.result.is_program_missing else StepOutcome.HOOK_FAILED
    if turn.step in (PipelineStep.SETUP, PipelineStep.RUN_SETUP):
        return StepOutcome.SETUP_FAILED
    if code == FailureCode.CONFLICT and step_results.has_own_worktree(event):
        return StepOutcome.CONFLICTED
    if code in (FailureCode.OUT_OF_SCOPE, FailureCode.PROTECTED, FailureCode.STASHED):
        return StepOutcome.CHANGES_REJECTED
    if STEP_SPECS[turn.step].executor == "internal" and turn.step not in control_flow.FLOW_STEPS:
        return StepOutcome.GIT_FAILED
    return StepOutcome.STEP_FAILED


def _classify_work_failure(event: StepEvent) -> StepOutcome:
    assert event.report
    ticket, failure = event.ticket, event.report.result.failure
    if ticket.conversation.session_id and failure in (FailureCode.USAGE_LIMIT, FailureCode.BAD_KEY):
        return StepOutcome.BACKEND_PAUSED
    if failure in _OUTCOME_BY_WORK_FAILURE:
        return _OUTCOME_BY_WORK_FAILURE[failure]
    if event.ended_turn.resumed and failure is FailureCode.RESUME_REFUSED:
        return StepOutcome.SESSION_REFUSED
    if failure is FailureCode.BAD_KEY or (
        failure is FailureCode.GIT_FAILED and step_results.is_review(event)
    ):
        return StepOutcome.FATAL_ERROR
    has_children = ticket.seq in event.run_context.children
    if event.task.reviewer and failure is not FailureCode.EMPTY_ANSWER and not has_children:
        return StepOutcome.FAILED_BEFORE_REVIEW
    return StepOutcome.FAILED


def _classify_incomplete_work(event: StepEvent) -> StepOutcome:
    """Return the outcome of the lost or interrupted work turn of `event`, whose side effects are unknown."""
    turn, code, on_lost = event.ended_turn, event.failure.code, event.ticket.policy.on_lost
    session = event.run_context.get_session(event.ticket)
    is_root = session is not None and session.depth == 0
    is_repeatable = event.task.idempotent or on_lost == "repeat" or (on_lost == "repeat_if_root" and is_root)
    if (
        turn.source == SOURCE_OTHER_HOME
    ):  # It may still be running, and even repeatable work must not overlap itself.
        return StepOutcome.RESULT_UNKNOWN
    if code == KillReason.OUTPUT_LIMIT:
        return StepOutcome.FATAL_ERROR
    if code in _TIMEOUTS and (session or is_repeatable):
        return StepOutcome.STALLED if session else StepOutcome.FAILED
    if turn.kill_reason and (session or is_repeatable):
        return StepOutcome.POSTPONED
    return StepOutcome.LOST if is_repeatable else StepOutcome.RESULT_UNKNOWN


def _end_session_turn(run_context: RunContext, ticket: Ticket, turn: Turn, event: TurnEnded) -> None:
    assert turn.session
    session, has_run = run_context.sessions[turn.session], turn.outcome is not Outcome.UNSTARTED
    session.launched |= has_run
    run_context.engine_state.agent_slots.release_slot(turn.run, turn.ticket)
    ticket.runtime_seconds += event.runtime_seconds
    run_context.transition_session(session, "end")
    if turn.kill_reason and turn.kill_reason.code == KillReason.ATTACHED:
        run_context.transition_session(session, "attach")
    if has_run and (event.result.outcome is Outcome.LOST or turn.usage is None or turn.usage.cost is None):
        run_context.run.cost_is_partial = True
        run_context.save_run()


def _record_step_result(run_context: RunContext, result: StepResult) -> None:
    """Store the run-level fields of `result`, regardless of the turn's outcome."""
    for worktree_key in result.stale_worktrees:
        worktree_setup.mark_worktree_stale(run_context, worktree_key)
    for warning in result.warnings:
        run_context.add_warning(warning)
    if result.uses_fixed_port:
        check_lock.serialize_checks(run_context)
    if result.run_tip:
        run_context.run.tip, run_context.run.has_changes = result.run_tip, result.run_has_changes
        run_context.run.tip_tree = result.run_tree
        run_context.branch_verified_in = run_context.changes
        run_context.save_run()


def _unpin_landed_checks(run_context: RunContext, ticket: Ticket) -> None:
    """Let any worker run the checks of the probe of `ticket` if their task is done, since its worker may
    never return.
    """
    if (probe := ticket.probe) and probe.checks:
        owner = run_context.tickets.get(probe.checks[0].owner_seq)
        if owner and owner.state is DONE:
            owner.worker_id = None
            run_context.save_ticket(owner)


def _record_interrupted_verification(run_context: RunContext, ticket: Ticket, turn: Turn) -> None:
    """Reset the check index of `ticket`, or of the ticket that it reviews, after the failed check or review
    `turn`.

    The turn's new files are discarded. If git failed to discard those files, record the commit to which TIDY
    must reset the worktree.
    """
    owner = (
        run_context.get_parent(ticket)
        if ticket.policy.is_review
        else None
        if turn.check_index is None
        else ticket
    )
    if not (owner and owner.merge and owner.location and owner.location.merge_target):
        return
    owner.pipeline.check_index = 0  # A later check may need what an earlier one built.
    if turn.reason and turn.reason.cause is Cause.GIT_FAILURE:
        merge_state = owner.merge
        merge_state.tidy_commit = (
            (merge_state.probed_commit or merge_state.candidate_commit)
            if turn.step is PipelineStep.RECHECK
            else merge_state.verified_commit
        )
        run_context.save_ticket(owner)
