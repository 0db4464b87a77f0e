"""Mission policy, with a fake clock."""

import gc
import tracemalloc

import pytest

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result, build_failed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration import delegation, messaging, mission_policy
from watchbill.core.model import events as e
from watchbill.core.model.change_set import KillRunProcesses, KillTurn, SampleRunProgress, SendAlert
from watchbill.core.model.mission import Goal
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.turn import TurnProgress
from watchbill.errors import RequestError

WAKE_INTERVAL_SECONDS = 300


def start_mission(core_harness, **options):
    core_harness.submit_run("Do it", **options)
    lead = core_harness.launched_turns[-1]
    core_harness.call_tool(
        lead,
        lambda caller: setattr(
            mission_policy.get_mission_for_update(caller.run_context), "goal_was_read", True
        ),
    )
    core_harness.call_tool(lead, mission_policy.start_goal, Goal(RUN_ID, "Objective"), None, None)
    return lead


def delegate_child(core_harness, lead, prompt="Work", agent="review"):
    core_harness.call_tool(
        lead, delegation.delegate_task, delegation.DelegationRequest(agent, prompt), background=True
    )
    return core_harness.launched_turns[-1]


def run_progress_check(core_harness, child_turn, **progress_fields):
    """Run one progress check on `child_turn`.

    Return "stalled" if it was killed, the lead's turn if the lead was woken, and otherwise None.
    """
    previous_turn_count = len(core_harness.launched_turns)
    core_harness.advance_clock(WAKE_INTERVAL_SECONDS)
    assert SampleRunProgress(RUN_ID) in core_harness.effects
    core_harness.post_events(
        e.RunProgressSampled(
            RUN_ID, {child_turn.id: TurnProgress(runtime_seconds=WAKE_INTERVAL_SECONDS, **progress_fields)}
        )
    )
    was_killed = any(isinstance(effect, KillTurn) for effect in core_harness.effects)
    core_harness.advance_clock(1)
    return (
        "stalled"
        if was_killed
        else core_harness.launched_turns[-1]
        if len(core_harness.launched_turns) > previous_turn_count
        else None
    )


def get_lead_ticket(core_harness):
    return core_harness.get_run_view().tickets[0]


def test_the_lead_is_read_only_until_a_goal_is_started(core_harness):
    core_harness.submit_run("Do it")
    (lead,) = core_harness.launched_turns
    with pytest.raises(RequestError, match=r"NO_GOAL.*start_goal"):
        delegate_child(core_harness, lead)
    with pytest.raises(RequestError, match="GOAL_NOT_READ"):
        core_harness.call_tool(lead, mission_policy.start_goal, Goal(RUN_ID, "Objective"), None, None)
    core_harness.call_tool(
        lead,
        lambda caller: setattr(
            mission_policy.get_mission_for_update(caller.run_context), "goal_was_read", True
        ),
    )
    core_harness.call_tool(lead, mission_policy.start_goal, Goal(RUN_ID, "Objective"), None, None)
    with pytest.raises(RequestError, match="GOAL_EXISTS"):
        core_harness.call_tool(lead, mission_policy.start_goal, Goal(RUN_ID, "Another"), None, None)
    core_harness.end_turn(build_completed_result(), lead)
    assert [turn.read_only for turn in core_harness.launched_turns] == [True, False]


def test_completing_a_goal_requires_the_revision_no_open_ticket_and_passing_checks(core_harness):
    lead = start_mission(core_harness, checks=["tests"])
    child_turn = delegate_child(core_harness, lead)
    for revision, code in ((2, "STALE_REVISION"), (1, "TICKETS_OPEN")):
        with pytest.raises(RequestError, match=code):
            core_harness.call_tool(lead, mission_policy.update_goal, "complete", revision, None)
    core_harness.end_turn(build_completed_result(), child_turn)
    for result, state in (
        (build_failed_result(FailureCode.EXIT_STATUS), "active"),
        (build_completed_result(), "complete"),
    ):
        core_harness.call_tool(lead, mission_policy.update_goal, "complete", 1, None)
        core_harness.end_turn(result)
        assert core_harness.batch_processor.engine_state.runs[RUN_ID].run.mission.goal.state == state
    core_harness.end_turn(build_completed_result(), lead)
    core_harness.advance_clock(1)
    core_harness.end_turn(build_completed_result(b"Too soon"))
    core_harness.end_turn(
        build_failed_result(FailureCode.EXIT_STATUS)
    )  # Something changed after the goal was complete.
    assert core_harness.batch_processor.engine_state.runs[RUN_ID].run.mission.goal.state == "active"
    core_harness.advance_clock(1)
    lead = core_harness.launched_turns[-1]
    core_harness.call_tool(lead, mission_policy.update_goal, "complete", 3, None)
    core_harness.end_turn(build_completed_result())
    core_harness.end_turn(build_completed_result(), lead)
    core_harness.advance_clock(1)
    core_harness.end_turn(build_completed_result(b"The report"))
    core_harness.end_turn(build_completed_result())
    assert (core_harness.get_run_view().state, get_lead_ticket(core_harness).output) == ("done", "The report")


def test_idle_rounds_back_off_and_then_escalate(core_harness):
    start_mission(core_harness)
    core_harness.end_turn(build_completed_result())
    for delay_seconds in (2, 8, 32):
        core_harness.end_turn(build_completed_result())
        core_harness.restart_engine()
        turn_count = len(core_harness.launched_turns)
        core_harness.advance_clock(delay_seconds - 0.5)
        assert len(core_harness.launched_turns) == turn_count
        core_harness.advance_clock(0.5)
    core_harness.end_turn(build_completed_result())
    assert (core_harness.get_run_view().state, get_lead_ticket(core_harness).reason[:9]) == (
        "blocked",
        "NO_CHANGE",
    )
    core_harness.run_command(
        operator_commands.send_session_message,
        core_harness.launched_turns[0].session,
        "Try the other way",
        interrupt=False,
    )
    assert [
        message.text for message in core_harness.list_delivered_messages(core_harness.launched_turns[-1])
    ] == ["Try the other way"]


def test_a_lead_that_repeats_one_delegation_gets_one_ticket_and_its_rounds_are_capped(core_harness):
    core_harness.configure_project(defaults={"maxRounds": 3})
    lead = start_mission(core_harness)
    for _ in range(4):
        child_turn = delegate_child(core_harness, lead)
        assert delegate_child(core_harness, lead) is child_turn
        core_harness.end_turn(build_completed_result(), child_turn)
        core_harness.end_turn(build_completed_result(), lead)
        core_harness.advance_clock(1)
        lead = core_harness.launched_turns[-1]
    with pytest.raises(RequestError, match="MAX_ROUNDS"):
        delegate_child(core_harness, lead)
    core_harness.end_turn(build_completed_result(), lead)
    assert (core_harness.get_run_view().state, get_lead_ticket(core_harness).reason[:10]) == (
        "blocked",
        "MAX_ROUNDS",
    )


def test_a_leads_lost_turn_is_resumed_and_its_failure_is_escalated(core_harness):
    lead = start_mission(core_harness)
    child_turn = delegate_child(core_harness, lead)
    core_harness.end_turn(LOST_RESULT, lead)
    assert core_harness.launched_turns[-1].resumed
    core_harness.end_turn(build_failed_result(FailureCode.BAD_MODEL))
    assert [ticket.state for ticket in core_harness.get_run_view().tickets] == ["needs_human", "running"]
    core_harness.end_turn(build_completed_result(), child_turn)
    core_harness.run_command(operator_commands.resume_run)
    assert len(core_harness.list_delivered_messages(core_harness.launched_turns[-1])) == 1


def test_progress_checks_wake_the_lead_then_probe_an_idle_child_then_kill_it(core_harness):
    core_harness.configure_project(defaults={"idleTimeout": "1d"})
    lead = start_mission(core_harness)
    child_turn = delegate_child(core_harness, lead)
    core_harness.end_turn(build_completed_result(), lead)
    assert (
        "2 more steps"
        in core_harness.list_delivered_messages(run_progress_check(core_harness, child_turn, step_count=2))[
            0
        ].text
    )
    core_harness.end_turn(build_completed_result())
    core_harness.call_tool(child_turn, messaging.record_report, "progress", "Half way")
    assert run_progress_check(core_harness, child_turn, step_count=2)
    core_harness.end_turn(build_completed_result())
    assert (
        "quiet"
        in core_harness.list_delivered_messages(run_progress_check(core_harness, child_turn, step_count=2))[
            0
        ].text
    )
    core_harness.end_turn(build_completed_result())
    assert (
        run_progress_check(core_harness, child_turn, step_count=2, is_in_tool_call=True, idle_seconds=600)
        is None
    )
    core_harness.restart_engine()
    assert run_progress_check(core_harness, child_turn, step_count=2) == "stalled"
    core_harness.end_turn(LOST_RESULT, child_turn)
    resumed = core_harness.launched_turns[-1]
    assert (
        resumed.session,
        [message.outcome for message in core_harness.list_delivered_messages(resumed)],
    ) == (
        child_turn.session,
        ["probe"],
    )


def test_a_change_to_wake_or_question_wait_applies_to_a_running_mission(core_harness):
    lead = start_mission(core_harness, wake_interval_seconds=9000)
    delegate_child(core_harness, lead)
    core_harness.call_tool(lead, mission_policy.ask_user, "Blue?", "Yes")
    core_harness.configure_project(defaults={"wake": "10s", "questionWait": "5s"})
    core_harness.advance_clock(5)
    assert "assumption" in [entry.event for entry in core_harness.read_journal()]
    core_harness.advance_clock(5)
    assert SampleRunProgress(RUN_ID) in core_harness.effects


def test_an_unanswered_question_uses_its_assumption_and_a_late_answer_is_delivered(core_harness):
    lead = start_mission(core_harness)
    question_id = core_harness.call_tool(lead, mission_policy.ask_user, "Which colour?", "Blue")
    core_harness.end_turn(build_completed_result())
    core_harness.restart_engine()
    core_harness.advance_clock(119)
    assert (len(core_harness.launched_turns), get_lead_ticket(core_harness).state) == (1, "waiting")
    core_harness.advance_clock(1)
    core_harness.advance_clock(1)
    assert [
        (message.outcome, message.text)
        for message in core_harness.list_delivered_messages(core_harness.launched_turns[-1])
    ] == [("assumed", "Blue")]
    core_harness.run_command(mission_policy.answer_question, question_id, "Green")
    core_harness.end_turn(build_completed_result())
    assert [
        (message.kind, message.outcome)
        for message in core_harness.list_delivered_messages(core_harness.launched_turns[-1])
    ] == [("steer", "late answer")]


def test_a_mission_idle_for_eight_hours_makes_no_model_call(core_harness):
    core_harness.call_tool(
        start_mission(core_harness), mission_policy.add_reminder, 8 * 3600 + 30, "Look again"
    )
    core_harness.end_turn(build_completed_result())
    for _ in range(8 * 60):
        core_harness.advance_clock(60)
    assert len(core_harness.launched_turns) == 1
    core_harness.advance_clock(30)
    core_harness.advance_clock(1)
    assert [
        message.text for message in core_harness.list_delivered_messages(core_harness.launched_turns[-1])
    ] == ["Look again"]


def test_one_incident_sends_one_alert_across_progress_checks_a_restart_and_a_stop(core_harness):
    def collect_alerts():
        for effect in core_harness.effects:
            if isinstance(effect, SendAlert):
                sent_alerts.append(effect.text)
                core_harness.post_events(e.AlertSent(RUN_ID, effect.text))

    sent_alerts = []
    core_harness.configure_project(
        notify=["json://localhost"],
        defaults={"maxStalledRestarts": 0, "idleTimeout": "1d", "maxRuntime": None, "toolTimeout": "9d"},
    )
    lead = start_mission(core_harness)
    busy_turn, _ = delegate_child(core_harness, lead, "Busy"), delegate_child(core_harness, lead, "Hangs")
    for _ in range(2):
        core_harness.post_events(
            e.ProgressSampled(
                RUN_ID,
                core_harness.launched_turns[-1].id,
                TurnProgress(runtime_seconds=86400, idle_seconds=86400),
            )
        )
        core_harness.end_turn(LOST_RESULT)
        collect_alerts()
    for number in range(100):
        core_harness.restart_engine() if number == 50 else core_harness.advance_clock(WAKE_INTERVAL_SECONDS)
        collect_alerts()
        core_harness.post_events(
            e.RunProgressSampled(
                RUN_ID,
                {busy_turn.id: TurnProgress(runtime_seconds=WAKE_INTERVAL_SECONDS, is_in_tool_call=True)},
            )
        )
        collect_alerts()
    core_harness.run_command(operator_commands.stop_run)
    for turn in (lead, busy_turn):
        core_harness.end_turn(LOST_RESULT, turn)
        collect_alerts()
    assert KillRunProcesses(RUN_ID) in core_harness.effects
    core_harness.post_events(e.RunProcessesKilled(RUN_ID))
    collect_alerts()
    assert len(sent_alerts) == 1
    assert "needs a person" in sent_alerts[0]


@pytest.mark.slow
def test_memory_use_is_constant_over_a_thirty_day_mission(core_harness):
    def simulate_day():
        for _ in range(12):
            lead = core_harness.launched_turns[-1]
            child_turn = delegate_child(core_harness, lead, f"At {core_harness.now}", "explorer")
            core_harness.end_turn(build_completed_result(), lead)
            core_harness.now += 7200
            core_harness.end_turn(build_completed_result(b"x" * 1000), child_turn)
            core_harness.advance_clock(1)
            del core_harness.launched_turns[:-1]

    def measure_memory():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    core_harness.configure_project(defaults={"maxRounds": 1000})
    start_mission(core_harness)
    tracemalloc.start()
    try:
        for _ in range(5):
            simulate_day()
        baseline_bytes = measure_memory()
        for _ in range(25):
            simulate_day()
        growth_bytes = measure_memory() - baseline_bytes
    finally:
        tracemalloc.stop()
    assert (get_lead_ticket(core_harness).state, len(core_harness.get_run_view().tickets)) == ("running", 361)
    assert growth_bytes < 30_000  # Each of those 300 tickets would take over 1,000 bytes.


def test_progress_checks_ignore_check_turns_and_repeated_reports(core_harness):
    core_harness.configure_project(defaults={"idleTimeout": "1d"})
    lead = start_mission(core_harness, checks=["tests"])
    core_harness.call_tool(lead, mission_policy.update_goal, "complete", 1, None)
    check, child_turn = core_harness.launched_turns[-1], delegate_child(core_harness, lead)
    for _ in range(3):
        core_harness.call_tool(child_turn, messaging.record_report, "progress", "Still running")
        core_harness.advance_clock(WAKE_INTERVAL_SECONDS)
        core_harness.post_events(
            e.RunProgressSampled(
                RUN_ID,
                {
                    turn.id: TurnProgress(runtime_seconds=WAKE_INTERVAL_SECONDS)
                    for turn in (check, child_turn)
                },
            )
        )
    assert [effect.turn.id for effect in core_harness.effects] == [child_turn.id]


def test_reminders_count_as_rounds_and_a_question_that_was_assumed_is_not_asked_again(core_harness):
    core_harness.configure_project(defaults={"maxRounds": 3})
    core_harness.call_tool(start_mission(core_harness), mission_policy.ask_user, "Blue?", "Yes")
    for _ in range(4):
        core_harness.call_tool(core_harness.launched_turns[-1], mission_policy.add_reminder, 200, "Again")
        core_harness.end_turn(build_completed_result())
        core_harness.advance_clock(200)
        core_harness.advance_clock(1)
    assert (core_harness.get_run_view().state, get_lead_ticket(core_harness).reason[:10]) == (
        "blocked",
        "MAX_ROUNDS",
    )
    core_harness.run_command(operator_commands.resume_run)
    with pytest.raises(RequestError, match=r"ASKED_ALREADY.*Yes"):
        core_harness.call_tool(core_harness.launched_turns[-1], mission_policy.ask_user, "Blue?", "Yes")


def test_a_blocked_goal_is_escalated_despite_a_reminder_and_a_late_answer_resumes_it(core_harness):
    lead = start_mission(core_harness)
    question = core_harness.call_tool(lead, mission_policy.ask_user, "Blue?", "Yes")
    core_harness.call_tool(lead, mission_policy.add_reminder, 7 * 86400, "Next week")
    core_harness.call_tool(lead, mission_policy.update_goal, "block", 1, "I need the colour")
    core_harness.end_turn(build_completed_result())
    assert (core_harness.get_run_view().state, get_lead_ticket(core_harness).reason) == (
        "blocked",
        "GOAL_BLOCKED: I need the colour",
    )
    core_harness.run_command(operator_commands.answer_lead, question, "Green")
    assert get_lead_ticket(core_harness).state == "running"


def test_a_blocked_run_sends_an_alert_despite_an_earlier_question(core_harness):
    core_harness.configure_project(notify=["json://localhost"])
    lead = start_mission(core_harness)
    core_harness.run_command(
        mission_policy.answer_question,
        core_harness.call_tool(lead, mission_policy.ask_user, "Blue?", "Yes"),
        "Yes",
    )
    core_harness.end_turn(LOST_RESULT, delegate_child(core_harness, lead))
    for _ in range(2):
        core_harness.end_turn(
            build_completed_result(),
            [turn for turn in core_harness.launched_turns if turn.session == lead.session][-1],
        )
    assert (core_harness.get_run_view().state, [type(effect) for effect in core_harness.effects]) == (
        "blocked",
        [SendAlert],
    )
