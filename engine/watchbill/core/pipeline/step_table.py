"""The step table: for each step and outcome, the next step, the ticket's next state and the retry counter.

A row reads `Row(sources, outcome, target, action)`. For an outcome, the first matching row is taken.
An action that is itself an outcome is applied at the target. A recovery step (`StepSpec.insert_if`) does
not become the ticket's step, so its outcomes have the step that it precedes as their source.
"""

from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import POST_WORK_STEPS, Ticket
from watchbill.core.model.ticket import PipelineStep as Step
from watchbill.core.pipeline import (
    approvals,
    audit_results,
    control_flow,
    history_results,
    hook_results,
    merge_results,
    resolutions,
    retries,
    step_results,
    typed_outputs,
)
from watchbill.core.pipeline.step_event import StepEvent
from watchbill.core.pipeline.step_event import StepOutcome as On
from watchbill.core.pipeline.step_machine import END, NEXT, SAME, START, Position, Row, StepMachine
from watchbill.core.pipeline.steps import STEP_SPECS
from watchbill.core.pipeline.ticket_actions import (
    cancel_ticket,
    enqueue_step,
    escalate_ticket,
    fail_or_escalate_ticket,
    fail_ticket,
    finish_ticket,
    mark_ticket_uncertain,
    reopen_ticket,
    requeue_ticket,
    retry_ticket,
    skip_ticket,
)

STARTED = tuple(Step)
ANY: tuple[Position, ...] = (START, *STARTED)
WORK = (Step.WORK,)
FROM_WORK = (Step.WORK, *(step for step in Step if step in POST_WORK_STEPS))
SETUPS = (Step.RUN_SETUP, Step.SETUP)
COMMITS = (Step.INSPECT, Step.COMMIT)
CHECKS = (Step.CHECK, Step.RECHECK)
NEEDING_SETUP = tuple(step for step, spec in STEP_SPECS.items() if spec.needs_setup)
NEEDING_SETUP_AFTER_WORK = tuple(step for step in NEEDING_SETUP if step in POST_WORK_STEPS)
AFTER_MERGE = (Step.RECHECK, Step.LAND)
"""A ticket that pauses here leaves the merge queue, so it returns to MERGE."""

# fmt: off
_PROGRESS = (
    Row((START,), On.DISPATCHED, NEXT),
    Row((Step.RUN_SETUP,), On.DISPATCHED, NEXT, condition=step_results.can_skip_current_step),
    Row((Step.WORKTREE, Step.WORK), On.DISPATCHED, Step.APPROVAL, condition=approvals.is_approval_stale),
    # WORKTREE replaces the merge state. Otherwise the next attempt would merge the stashed changes.
    Row(FROM_WORK, On.DISPATCHED, Step.WORKTREE, condition=step_results.has_unadopted_stash),
    Row(STARTED, On.DISPATCHED, Step.WORKTREE, condition=audit_results.is_audit_interrupted),
    Row(AFTER_MERGE, On.DISPATCHED, Step.MERGE, condition=merge_results.is_outside_queue),
    Row(STARTED, On.DISPATCHED, SAME),

    Row((Step.GATHER,), On.SUCCEEDED, SAME, skip_ticket,
        condition=control_flow.has_skipped_final_members, callback=control_flow.record_members_skipped),
    Row(STARTED, On.SUCCEEDED, END, finish_ticket),
    Row(WORK, On.SUCCEEDED, Step.WORKTREE, enqueue_step,
        condition=step_results.has_stash, callback=step_results.adopt_stash),
    Row(STARTED, On.SUCCEEDED, SAME, On.CANCELLED, condition=step_results.can_cancel_before_next_step),
    Row(WORK, On.SUCCEEDED, NEXT, enqueue_step, callback=step_results.mark_work_complete),
    Row(STARTED, On.SUCCEEDED, NEXT, enqueue_step),

    Row((Step.WHEN,), On.CONDITION_FALSE, SAME, skip_ticket, callback=step_results.report_false_condition),
    Row((Step.EXPAND,), On.EXPANDED, Step.GATHER),
    Row((Step.WORKTREE,), On.COMPLETED, SAME, On.SUCCEEDED, callback=step_results.record_worktree),

    Row(COMMITS, On.COMPLETED, SAME, On.COMMITTED, callback=merge_results.record_commit),
    Row(COMMITS, On.COMMITTED, Step.WORK, requeue_ticket, counter=retries.EMPTY_DIFFS,
        condition=step_results.is_diff_missing, callback=step_results.report_empty_diff),
    Row(COMMITS, On.COMMITTED, Step.WORK, fail_or_escalate_ticket,
        condition=step_results.is_diff_missing, callback=step_results.report_empty_diff),
    Row(COMMITS, On.COMMITTED, SAME, On.SUCCEEDED),

    Row(CHECKS, On.COMPLETED, SAME, On.INTERRUPTED,
        condition=step_results.is_check_inconclusive, callback=retries.prepare_serial_checks),
    Row(CHECKS, On.COMPLETED, SAME, enqueue_step,
        condition=step_results.has_next_check, callback=step_results.select_next_check),
    Row((Step.CHECK,), On.COMPLETED, SAME, On.SUCCEEDED, callback=merge_results.record_passed_checks),
)

# Files that hooks change are committed. If the hooks failed, they also run again.
_HOOKS = (
    Row((Step.HOOKS,), On.COMPLETED, Step.COMMIT, enqueue_step,
        condition=hook_results.has_outdated_commit, callback=hook_results.record_approval),
    Row((Step.HOOKS,), On.COMPLETED, SAME, On.SUCCEEDED, callback=hook_results.record_approval),
    Row((Step.HOOKS,), On.HOOK_FAILED, Step.COMMIT, enqueue_step,
        condition=hook_results.has_outdated_commit, callback=hook_results.record_fix),
    Row((Step.HOOKS,), On.HOOK_FAILED, SAME, enqueue_step,
        condition=hook_results.has_changed_files, callback=hook_results.record_fix),
    Row((Step.HOOKS,), On.HOOK_FAILED, SAME, On.CHANGES_REJECTED, callback=hook_results.report_failure),
)

# A member of the merge queue waits at MERGE and at LAND, and runs each of its probes at RECHECK.
_MERGE_QUEUE = (
    Row((Step.MERGE, Step.LAND), On.ADMITTED, SAME, enqueue_step),
    Row((Step.MERGE,), On.COMPLETED, SAME, enqueue_step,
        condition=merge_results.is_merge_discarded, callback=merge_results.discard_merge),
    Row((Step.MERGE,), On.COMPLETED, SAME, On.SUCCEEDED, callback=merge_results.record_merge),

    Row((Step.LAND,), On.PROBE_ASSIGNED, Step.RECHECK, enqueue_step),
    Row(STARTED, On.CHECKED_OUT, SAME, On.CANCELLED,
        condition=step_results.is_cancellation_pending, callback=merge_results.record_checkout),
    Row((Step.RECHECK,), On.CHECKED_OUT, Step.COMMIT, requeue_ticket,
        condition=merge_results.has_outdated_lock_file, callback=merge_results.adopt_candidate),
    Row((Step.RECHECK,), On.CHECKED_OUT, SAME, On.CONFLICTED,
        condition=merge_results.is_rejected, callback=merge_results.report_rejection),
    Row(STARTED, On.CHECKED_OUT, SAME, enqueue_step, callback=merge_results.record_checkout),
    Row((Step.RECHECK,), On.COMPLETED, Step.LAND, enqueue_step, callback=merge_results.record_passed_probe),
    Row(AFTER_MERGE, On.SUPERSEDED, Step.LAND, enqueue_step, callback=merge_results.discard_probe),

    Row((Step.LAND,), On.COMPLETED, Step.MERGE, enqueue_step, condition=step_results.has_target_moved),
    Row((Step.LAND,), On.COMPLETED, SAME, On.SUCCEEDED, callback=merge_results.record_landing),

    Row(STARTED, On.REGRESSED, Step.WORKTREE, reopen_ticket, callback=audit_results.prepare_repair),
    Row((Step.LAND,), On.AUDIT_ESCALATED, SAME, escalate_ticket),
)

_CONTROL_FLOW = (
    Row((Step.IF,), On.COMPLETED, SAME, skip_ticket,
        condition=control_flow.is_condition_false, callback=control_flow.report_branch_skipped),
    Row((Step.IF,), On.COMPLETED, SAME, On.SUCCEEDED, callback=control_flow.report_branch_taken),
    Row((Step.EXPAND,), On.FATAL_ERROR, SAME, fail_ticket),

    Row((Step.UNTIL,), On.COMPLETED, SAME, On.CONDITION_FALSE, condition=control_flow.is_condition_false),
    Row(control_flow.UNTIL_STEPS, On.COMPLETED, SAME, On.SUCCEEDED, callback=control_flow.report_iteration),
    Row(control_flow.UNTIL_STEPS, On.CONDITION_FALSE, Step.EXPAND, requeue_ticket,
        condition=control_flow.can_iterate, callback=control_flow.report_iteration),
    Row(control_flow.UNTIL_STEPS, On.CONDITION_FALSE, SAME, escalate_ticket,
        callback=control_flow.report_iteration_limit),
    # Only another iteration can supply the value that was missing.
    Row((Step.UNTIL,), On.RETRY, Step.EXPAND, retry_ticket,
        condition=control_flow.has_failed, callback=resolutions.prepare_new_attempt),
    Row(ANY, On.ACCEPT, SAME, finish_ticket, condition=control_flow.is_container),
)

_REVISIONS = (
    Row(STARTED, On.REGATHER, Step.GATHER),
    Row((Step.REWRITE,), On.COMPLETED, SAME, On.SUCCEEDED, callback=history_results.record_prepared_history),
    Row((Step.UPDATE_BRANCH,), On.COMPLETED, Step.REWRITE, enqueue_step,
        condition=step_results.has_target_moved, callback=history_results.record_prepared_history),
    Row((Step.UPDATE_BRANCH,), On.COMPLETED, SAME, On.SUCCEEDED,
        callback=history_results.record_branch_update),
    # Only MERGE can find out whether the replaced work has landed, and that needs no further attempt.
    Row(FROM_WORK, On.RETRY, Step.MERGE, retry_ticket,
        condition=resolutions.is_replaced_while_landing, callback=resolutions.reset_retry_counters),
    Row(FROM_WORK, On.ACCEPT, Step.MERGE, retry_ticket, condition=resolutions.is_replaced_while_landing),
    Row(FROM_WORK, On.ANSWER, Step.MERGE, condition=resolutions.is_replaced_while_landing),
    Row(STARTED, On.ACCEPT, SAME, retry_ticket, condition=history_results.may_have_moved_branch),
    Row(ANY, On.ACCEPT, SAME, finish_ticket,
        condition=history_results.is_history_update, callback=history_results.abandon_update),
)

_SETUP_AND_TIDY = (
    Row((Step.RECHECK,), On.SETUP_COMPLETED, Step.LAND, enqueue_step,
        condition=step_results.has_setup_changed_files, callback=merge_results.record_lock_file_update),
    Row((Step.MERGE,), On.SETUP_COMPLETED, Step.COMMIT, requeue_ticket,
        condition=merge_results.can_commit_lock_file, callback=step_results.record_setup),
    Row(NEEDING_SETUP_AFTER_WORK, On.SETUP_COMPLETED, Step.COMMIT, On.SETUP_FINISHED,
        condition=step_results.has_setup_changed_files, callback=step_results.record_setup),
    Row(STARTED, On.SETUP_COMPLETED, SAME, On.SETUP_FINISHED, callback=step_results.record_setup),
    Row(SETUPS, On.SETUP_FINISHED, SAME, On.SUCCEEDED),
    Row(STARTED, On.SETUP_FINISHED, SAME, On.CANCELLED, condition=step_results.is_cancellation_pending),
    Row(STARTED, On.SETUP_FINISHED, SAME, enqueue_step),

    Row(STARTED, On.SETUP_FAILED, SAME, requeue_ticket,
        condition=step_results.needs_unconfined_setup, callback=step_results.allow_unconfined_setup),
    Row(STARTED, On.SETUP_FAILED, SAME, On.SETUP_FINISHED,
        condition=step_results.is_setup_optional, callback=step_results.ignore_setup_failure),
    # An agent needs its turn in order to resolve a conflict in a manifest.
    Row(WORK, On.SETUP_FAILED, SAME, On.SETUP_FINISHED,
        condition=step_results.is_agent_task, callback=step_results.ignore_setup_failure),
    Row((Step.RECHECK,), On.SETUP_FAILED, Step.LAND, enqueue_step,
        callback=merge_results.record_failed_setup),
    Row(NEEDING_SETUP_AFTER_WORK, On.SETUP_FAILED, SAME, On.CHANGES_REJECTED,
        condition=step_results.is_agent_task, callback=step_results.report_failed_setup),
    Row(STARTED, On.SETUP_FAILED, SAME, On.STEP_FAILED),

    Row(STARTED, On.TIDIED, SAME, On.CANCELLED,
        condition=step_results.is_cancellation_pending, callback=step_results.record_worktree_cleanup),
    Row(STARTED, On.TIDIED, SAME, requeue_ticket, callback=step_results.record_worktree_cleanup),
)

_WORK_FAILURES = (
    Row(STARTED, On.FAILED, Step.WORK, requeue_ticket,
        counter=retries.FAILURES, callback=retries.prepare_delayed_retry),
    Row(STARTED, On.FAILED, Step.WORK, fail_or_escalate_ticket, callback=retries.discard_attempt),
    Row(FROM_WORK, On.REVISION_REQUESTED, Step.WORK, requeue_ticket,
        counter=retries.FAILURES, callback=retries.discard_attempt),
    Row(FROM_WORK, On.REVISION_REQUESTED, Step.WORK, fail_or_escalate_ticket,
        callback=retries.discard_attempt),
    Row(WORK, On.FAILED_BEFORE_REVIEW, SAME, On.SUCCEEDED, callback=step_results.forward_failure_to_reviewer),
    Row((Step.REVIEW,), On.VERDICT_ESCALATED, Step.WORK, escalate_ticket),

    Row(CHECKS, On.CHECK_FAILED, SAME, On.INTERRUPTED,
        condition=step_results.is_check_inconclusive, callback=retries.prepare_serial_checks),
    Row((Step.RECHECK,), On.CHECK_FAILED, Step.LAND, enqueue_step,
        callback=merge_results.record_failed_check),
    Row((Step.CHECK,), On.CHECK_FAILED, SAME, On.SUCCEEDED,
        condition=step_results.should_forward_to_reviewer, callback=step_results.forward_check_to_reviewer),
    Row((Step.CHECK,), On.CHECK_FAILED, SAME, On.CHANGES_REJECTED, callback=step_results.report_failed_check),

    Row(STARTED, On.CHANGES_REJECTED, SAME, On.STASH_FOUND,
        condition=step_results.is_stash_rejection, callback=step_results.reject_changes),
    Row(STARTED, On.CHANGES_REJECTED, SAME, On.FAILED, callback=step_results.reject_changes),
    Row(STARTED, On.STASH_FOUND, Step.WORK, requeue_ticket,
        counter=retries.STASH_REJECTIONS, callback=retries.prepare_stash_retry),
    Row(STARTED, On.STASH_FOUND, SAME, On.FAILED, callback=retries.prepare_stash_retry),

    Row(STARTED, On.CONFLICTED, Step.WORK, requeue_ticket,
        counter=retries.CONFLICTS, callback=merge_results.prepare_conflict_resolution),
    Row(STARTED, On.CONFLICTED, Step.WORK, escalate_ticket, callback=merge_results.report_conflicts),

    Row(WORK, On.BLOCKED, SAME, fail_ticket,
        condition=step_results.has_caller, callback=step_results.report_blocker),
    Row(WORK, On.BLOCKED, SAME, escalate_ticket, callback=step_results.report_blocker),
)

_ENVIRONMENT_FAILURES = (
    Row(AFTER_MERGE, On.INTERRUPTED, Step.MERGE, requeue_ticket, callback=retries.prepare_free_retry),
    Row(STARTED, On.INTERRUPTED, SAME, requeue_ticket, callback=retries.prepare_free_retry),
    Row(STARTED, On.NOT_STARTED, SAME, On.INTERRUPTED, condition=retries.can_retry_launch),
    # The reviewed ticket is escalated instead of its review.
    Row(STARTED, On.NOT_STARTED, SAME, fail_or_escalate_ticket, condition=step_results.is_review),
    Row(STARTED, On.NOT_STARTED, SAME, On.GIT_FAILED),
    Row(STARTED, On.LOST, SAME, On.INTERRUPTED, counter=retries.LOST_TURNS),
    Row(STARTED, On.LOST, SAME, escalate_ticket, callback=retries.report_lost_turns),
    Row(WORK, On.RESULT_UNKNOWN, SAME, mark_ticket_uncertain),

    Row(WORK, On.POSTPONED, SAME, requeue_ticket),
    Row(WORK, On.BACKEND_PAUSED, SAME, requeue_ticket),
    Row(WORK, On.SESSION_REFUSED, SAME, requeue_ticket, callback=retries.respawn_session),
    Row(WORK, On.STALLED, SAME, requeue_ticket,
        counter=retries.STALLS, callback=retries.prepare_stall_restart),
    Row(WORK, On.STALLED, SAME, escalate_ticket, callback=retries.report_stalls),
    Row(WORK, On.PROVIDER_FAILED, SAME, requeue_ticket,
        counter=retries.OUTAGE_TIME, callback=retries.prepare_outage_retry),
    Row(WORK, On.PROVIDER_FAILED, SAME, escalate_ticket, callback=retries.report_outage),
    Row(WORK, On.CONTEXT_OVERFLOWED, SAME, requeue_ticket,
        counter=retries.CONTEXT_OVERFLOWS, callback=retries.prepare_overflow_restart),
    Row(WORK, On.CONTEXT_OVERFLOWED, SAME, fail_or_escalate_ticket, callback=retries.report_overflows),

    # No worker can install a check's program. Committing again updates the worktree's tools.
    Row((Step.HOOKS, *CHECKS), On.PROGRAM_MISSING, Step.COMMIT, escalate_ticket,
        condition=step_results.has_own_worktree, callback=retries.report_missing_program),
    Row((Step.HOOKS, *CHECKS), On.PROGRAM_MISSING, SAME, escalate_ticket,
        callback=retries.report_missing_program),
    Row(AFTER_MERGE, On.GIT_FAILED, Step.MERGE, escalate_ticket, callback=retries.report_git_failure),
    Row(STARTED, On.GIT_FAILED, SAME, escalate_ticket, callback=retries.report_git_failure),
    Row((Step.REVIEW,), On.VERDICT_MISSING, SAME, escalate_ticket),
    Row(STARTED, On.STEP_FAILED, SAME, fail_or_escalate_ticket, callback=step_results.report_failed_step),
    Row(WORK, On.FATAL_ERROR, SAME, fail_or_escalate_ticket),
)

_CANCELLATION = (
    Row(STARTED, On.DEADLINE_EXPIRED, SAME, cancel_ticket, callback=step_results.report_deadline),
    Row(ANY, On.CANCELLED, START, escalate_ticket,
        condition=step_results.is_worktree_takeover, callback=step_results.release_worktree),
    Row(ANY, On.CANCELLED, SAME, escalate_ticket,
        condition=step_results.is_takeover, callback=step_results.release_session),
    Row(ANY, On.CANCELLED, SAME, cancel_ticket, callback=step_results.consume_cancellation),
)

_OPERATOR_ACTIONS = (
    Row((Step.APPROVAL,), On.APPROVE, SAME, On.SUCCEEDED, callback=approvals.record_approval),
    Row(ANY, On.ACCEPT, Step.WORKTREE, retry_ticket,
        condition=audit_results.is_audit, callback=audit_results.waive_failed_check),
    Row(ANY, On.RETRY, Step.WORKTREE, retry_ticket, condition=audit_results.is_audit),
    Row(ANY, On.RESUME, Step.WORKTREE, retry_ticket, condition=audit_results.is_audit),
    Row(ANY, On.ACCEPT, SAME, finish_ticket, condition=resolutions.is_verified_elsewhere),
    Row(ANY, On.ACCEPT, Step.WORK, On.SUCCEEDED, callback=resolutions.rebuild_merge_state),
    Row(ANY, On.FAIL, SAME, fail_ticket),
    # A command that completed never runs again on `resume`.
    Row(STARTED, On.RESUME, Step.WORK, On.SUCCEEDED, condition=resolutions.has_stashed_complete_work),
    Row(STARTED, On.RESUME, SAME, retry_ticket, condition=resolutions.is_waiting_on_git),
    Row(ANY, On.RESUME, SAME, retry_ticket, callback=resolutions.reset_retry_counters),
    Row(STARTED, On.RETRY, Step.WORKTREE, retry_ticket,
        condition=resolutions.is_isolated_command, callback=resolutions.prepare_new_checkout),
    # A writer keeps its worktree, and an approval that was given remains valid.
    Row(FROM_WORK, On.RETRY, Step.WORK, retry_ticket, callback=resolutions.prepare_new_attempt),
    Row(ANY, On.RETRY, SAME, retry_ticket, callback=resolutions.prepare_new_attempt),
    Row(FROM_WORK, On.ANSWER, Step.WORK, callback=resolutions.discard_verdict),
    Row(ANY, On.RESET, START, callback=typed_outputs.discard_output),
    Row(ANY, On.REPAIR, Step.WORK),
)
# fmt: on

STEP_MACHINE = StepMachine(
    _CONTROL_FLOW
    + _PROGRESS
    + _HOOKS
    + _MERGE_QUEUE
    + _REVISIONS
    + _SETUP_AND_TIDY
    + _WORK_FAILURES
    + _ENVIRONMENT_FAILURES
    + _CANCELLATION
    + _OPERATOR_ACTIONS
)


def apply_event(event: StepEvent, outcome: On) -> None:
    """Execute the row for `outcome` at the current step of the ticket of `event`."""
    STEP_MACHINE.fire_outcome(outcome, event.ticket, event)


def apply_outcome(run_context: RunContext, ticket: Ticket, outcome: On, reason: Reason | None = None) -> None:
    """Execute the row for an `outcome` of `ticket` that no turn produced.

    `reason` is the reason of the ticket's next state.
    """
    STEP_MACHINE.fire_outcome(outcome, ticket, StepEvent(run_context, ticket, reason))


def repair_step(ticket: Ticket) -> None:
    """Set the step of `ticket` to WORK without a run context, since a run with corrupt records cannot be
    loaded.
    """
    STEP_MACHINE.fire_outcome(On.REPAIR, ticket, None)
