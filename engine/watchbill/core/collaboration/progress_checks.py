"""A mission's periodic progress checks, which compare each agent's progress with its previous checkpoint.

The engine restarts a stalled agent even if the lead takes no action.
"""

from math import inf

from watchbill.core.collaboration import message_delivery, mission_policy
from watchbill.core.model.change_set import SampleRunProgress
from watchbill.core.model.message import Message
from watchbill.core.model.mission import Mission, ProgressCheckpoint
from watchbill.core.model.run import BLOCKED, RUNNING
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.turn import KillReason, Turn, TurnProgress
from watchbill.core.pipeline import watchdog


def schedule_mission_timer(run_context: RunContext, mission_state: Mission) -> None:
    """Set the run's timer from `mission_state` and the current settings.

    A paused or ended run has no timer.
    """
    run, deadlines = run_context.run, [inf]
    previous_check_at = mission_state.last_progress_check_at
    has_working_agents = any(turn.session not in (None, run.lead) for turn in run_context.turns.values())
    mission_state.last_progress_check_at = (
        (previous_check_at or run_context.changes.now)
        if has_working_agents and run.state is RUNNING
        else None
    )
    if run.state in (RUNNING, BLOCKED):
        deadlines += [deadline for deadline, _ in mission_state.reminders.values()]
        deadlines += [
            question.asked_at + run_context.settings.question_wait
            for question in mission_state.questions.values()
        ]
        deadlines += (
            [mission_state.last_progress_check_at + _get_check_interval(run_context, mission_state)]
            if mission_state.last_progress_check_at
            else []
        )
    deadline = min(deadlines) if min(deadlines) < inf else None
    if (deadline, mission_state.last_progress_check_at) != (run.timer_deadline, previous_check_at):
        run.timer_deadline = deadline
        run_context.save_run()


def fire_mission_timer(run_context: RunContext) -> None:
    mission_state = mission_policy.get_mission_for_update(run_context)
    mission_policy.fire_expired_timers(run_context)
    if (
        mission_state.last_progress_check_at
        and mission_state.last_progress_check_at + _get_check_interval(run_context, mission_state)
        <= run_context.changes.now
    ):
        mission_state.last_progress_check_at = run_context.changes.now
        run_context.changes.effects.append(SampleRunProgress(run_context.run.id))


def check_progress(run_context: RunContext, progress_by_turn: dict[str, TurnProgress]) -> None:
    mission_state, lead = mission_policy.get_mission_for_update(run_context), run_context.run.lead
    assert lead
    agent_turns = [
        turn
        for turn in run_context.turns.values()
        if turn.session not in (None, lead) and turn.id in progress_by_turn and not turn.kill_reason
    ]
    mission_state.progress_checkpoints = {
        turn.ticket: mission_state.progress_checkpoints[turn.ticket]
        for turn in agent_turns
        if turn.ticket in mission_state.progress_checkpoints
    }
    findings = [
        (turn, _evaluate_progress(run_context, mission_state, turn, progress_by_turn[turn.id]))
        for turn in agent_turns
    ]
    if any(should_notify for _, (should_notify, _) in findings):
        lines = [
            f"{run_context.get_task(run_context.tickets[agent_turn.ticket]).id} (session "
            f"{agent_turn.session}): {description}"
            for agent_turn, (_, description) in findings
        ]
        mission_policy.log_mission_event(run_context, "check-in", "; ".join(lines))
        # The message id is constant, so each report replaces an unread earlier one.
        message_delivery.post_message(
            run_context, lead, Message("check-in", "engine", "check-in", "\n".join(lines))
        )


def _evaluate_progress(
    run_context: RunContext, mission_state: Mission, turn: Turn, progress: TurnProgress
) -> tuple[bool, str]:
    """Compare `progress` with the checkpoint of `turn` in `mission_state`, and probe or stall the turn if it
    has not advanced.

    Return whether to notify the lead, and a description of the progress.
    """
    ticket, checkpoint = run_context.tickets[turn.ticket], mission_state.progress_checkpoints.get(turn.ticket)
    if checkpoint is None or checkpoint.turn != turn.id:
        checkpoint = mission_state.progress_checkpoints[turn.ticket] = ProgressCheckpoint(turn.id)
    new_step_count, has_reported = progress.step_count - checkpoint.step_count, turn.has_reported
    checkpoint.step_count, turn.has_reported = progress.step_count, False
    run_context.changes.turns[turn] = None
    if new_step_count > 0 or has_reported:
        checkpoint.missed_check_count = 0
        return True, " and ".join(
            ["it reported"] * has_reported
            + [f"{new_step_count} more steps or changes to files"] * (new_step_count > 0)
        )
    if progress.runtime_seconds < _get_check_interval(run_context, mission_state) / 2:
        return False, "just started"
    checkpoint.missed_check_count += 1
    if checkpoint.missed_check_count == 1:
        message_delivery.post_message(
            run_context,
            run_context.get_mailbox_id(ticket),
            Message(f"{turn.id}-probe", "engine", "probe", "", wakes_recipient=False),
        )
        return True, "quiet: no evidence of work, so it was asked for its status"
    if progress.is_in_tool_call and progress.idle_seconds < (
        run_context.get_task(ticket).limits.tool_timeout or inf
    ):
        return False, "still in one tool call"
    watchdog.kill_stalled_turn(
        run_context, turn, KillReason.IDLE_TIMEOUT, "no progress at two consecutive progress checks"
    )
    return False, "stalled, and being restarted"


def _get_check_interval(run_context: RunContext, mission_state: Mission) -> float:
    return mission_state.wake_interval_seconds or run_context.settings.wake
