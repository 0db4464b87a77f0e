"""Outages, rejected keys, per-model limits and context overflows, on the fake clock."""

import pytest

from tests.core.test_missions import delegate_child, start_mission
from tests.support.cli_runner import get_ticket_states
from tests.support.core_harness import RUN_ID, build_completed_result, build_failed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration import messaging
from watchbill.core.model.change_set import SendAlert
from watchbill.core.model.conversation import Claim
from watchbill.core.model.events import RunProcessesKilled
from watchbill.core.model.outcome import TRANSIENT_FAILURES, FailureCode, Usage
from watchbill.ledger.reader import IdMatch
from watchbill.queries import inbox

OTHER_RUN_ID = "ba9876543210"
TASKS_WITHOUT_RETRIES = [{"id": "a", "retries": 0}]
BACKOFF_DELAYS_SECONDS = [2, 4, 8, 16, 32, 64, 128, 256, *[300] * 10, 90]
NOTIFY_URLS = ["json://127.0.0.1/alerts"]
OVERFLOW_RESULT = build_failed_result(FailureCode.CONTEXT_OVERFLOW, "Prompt is too long")


def start_task(core_harness):
    core_harness.submit_run(TASKS_WITHOUT_RETRIES)


def start_child(core_harness):
    delegate_child(core_harness, start_mission(core_harness))


def start_reviewer(core_harness):
    core_harness.submit_run([{"id": "a", "retries": 0, "reviewer": "review"}])
    core_harness.end_turn(build_completed_result())


def start_chat(core_harness):
    core_harness.submit_run(None)
    with core_harness.ledger.open_snapshot() as reader:
        session_id = reader.get_run(RUN_ID).lead
    core_harness.run_command(operator_commands.send_session_message, session_id, "Hello", interrupt=False)


for_each_role = pytest.mark.parametrize(
    "start", [start_task, start_mission, start_child, start_reviewer, start_chat]
)


def get_inbox(core_harness):
    with core_harness.ledger.open_snapshot() as reader:
        return inbox.list_inbox_items(reader)


def get_alerts(core_harness):
    return [effect.text for effect in core_harness.effects if isinstance(effect, SendAlert)]


def get_ticket(core_harness, turn):
    return core_harness.get_run_view(turn.run).tickets[turn.ticket]


def exhaust_back_off(core_harness, failure=FailureCode.TRANSPORT):
    for delay in BACKOFF_DELAYS_SECONDS:
        core_harness.end_turn(build_failed_result(failure))
        turn_count = len(core_harness.launched_turns)
        core_harness.restart_engine()
        core_harness.advance_clock(delay - 1)
        assert len(core_harness.launched_turns) == turn_count
        core_harness.advance_clock(1)
        assert len(core_harness.launched_turns) == turn_count + 1
    core_harness.end_turn(build_failed_result(failure))


@for_each_role
def test_an_outage_backs_off_for_an_hour_across_restarts_and_then_escalates(core_harness, start):
    start(core_harness)
    first_turn, started_at = core_harness.launched_turns[-1], core_harness.now
    exhaust_back_off(core_harness)
    ticket = get_ticket(core_harness, first_turn)
    assert (core_harness.now - started_at, ticket.state) == (3600, "needs_human")
    assert [item.command for item in get_inbox(core_harness)] == [
        f"watchbill resolve {ticket.id} resume|fail|retry"
    ]

    core_harness.run_command(operator_commands.resume_run)
    assert (core_harness.launched_turns[-1].session, core_harness.launched_turns[-1].resumed) == (
        first_turn.session,
        True,
    )
    core_harness.end_turn(build_failed_result(FailureCode.TRANSPORT))
    assert "backing off for 2s, and retrying for up to 60 min" in get_ticket(core_harness, first_turn).reason


@pytest.mark.parametrize("failure", sorted(TRANSIENT_FAILURES))
def test_a_transient_failure_consumes_no_retry_and_is_reported(core_harness, failure):
    core_harness.submit_run([{"id": "a", "retries": 1}])
    core_harness.end_turn(build_failed_result(failure, "no route"))
    expected = f"{failure}: backing off for 2s, and retrying for up to 60 min: no route"
    assert core_harness.get_run_view().tickets[0].reason.startswith("BACK_OFF: tries again at ")
    assert core_harness.get_run_view().tickets[0].reason.endswith(expected)
    assert core_harness.read_journal()[-1].detail == expected
    core_harness.advance_clock(2)
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(1)
    core_harness.end_turn(build_completed_result())
    assert core_harness.get_run_view().state == "done"


def test_the_outage_limit_counts_unanswered_turns_but_not_downtime_or_productive_turns(core_harness):
    start_task(core_harness)
    core_harness.end_turn(build_failed_result(FailureCode.TRANSPORT))
    core_harness.advance_clock(8 * 3600)
    core_harness.end_turn(
        build_failed_result(FailureCode.SERVER_ERROR), usage=Usage(1000), runtime_seconds=5000
    )
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "ready"}
    core_harness.advance_clock(4)
    core_harness.end_turn(build_failed_result(FailureCode.TIMEOUT), runtime_seconds=3600)
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "needs_human"}


def test_a_completed_turn_resets_the_back_off_and_a_rejected_resume_does_not(core_harness):
    core_harness.submit_run([{"id": "a", "checks": "x"}])
    core_harness.end_turn(build_failed_result(FailureCode.TOOLS_UNAVAILABLE))
    core_harness.advance_clock(2)
    core_harness.end_turn(build_failed_result(FailureCode.RESUME_REFUSED))
    core_harness.end_turn(build_failed_result(FailureCode.TOOLS_UNAVAILABLE))
    assert "backing off for 4s" in core_harness.get_run_view().tickets[0].reason
    core_harness.advance_clock(4)
    core_harness.end_turn(build_completed_result())
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(1)
    core_harness.end_turn(build_failed_result(FailureCode.TRANSPORT))
    assert "backing off for 2s" in core_harness.get_run_view().tickets[0].reason


def test_an_outage_of_several_tasks_sends_one_alert_and_one_resume_continues_them_all(core_harness):
    core_harness.configure_project(notify=NOTIFY_URLS)
    core_harness.submit_run(
        {"maxConcurrency": 3, "tasks": [{"id": name, "assignee": "explorer"} for name in "abc"]}
    )
    alerts = []
    for turn in list(core_harness.launched_turns):
        core_harness.end_turn(build_failed_result(FailureCode.TIMEOUT), turn, runtime_seconds=3600)
        alerts += get_alerts(core_harness)
    assert (len(alerts), core_harness.get_run_view().state) == (1, "blocked")
    core_harness.run_command(operator_commands.resume_run)
    assert get_ticket_states(core_harness.get_run_view()) == dict.fromkeys("abc", "running")


@for_each_role
def test_a_rejected_key_pauses_the_backend_until_an_operator_resumes(core_harness, start):
    start(core_harness)
    first_turn, turn_count = core_harness.launched_turns[-1], len(core_harness.launched_turns)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY, "expired; run `agent login`"))
    core_harness.restart_engine()
    core_harness.advance_clock(200)
    assert (len(core_harness.launched_turns), get_ticket(core_harness, first_turn).state) == (
        turn_count,
        "ready",
    )
    (item,) = get_inbox(core_harness)
    commands = [f"watchbill resume {RUN_ID}", f"watchbill resume {RUN_ID} --refresh-env"]
    assert (item.kind, item.id, [item.command, item.alternative]) == ("backend", "a", commands)
    assert "run `agent login`" in item.reason
    with core_harness.ledger.open_snapshot() as reader:
        assert inbox.explain_state(reader, IdMatch("run", RUN_ID, RUN_ID)).commands == commands

    core_harness.run_command(operator_commands.resume_run)
    assert (len(core_harness.launched_turns), core_harness.launched_turns[-1].session) == (
        turn_count + 1,
        first_turn.session,
    )
    assert get_inbox(core_harness) == []


def test_a_rejected_key_blocks_queued_tasks_but_no_other_backend_or_run(core_harness):
    core_harness.configure_project(notify=NOTIFY_URLS)
    tasks = [{"id": "a"}, {"id": "queued"}, {"id": "other-backend", "assignee": "b"}]
    core_harness.submit_run({"maxConcurrency": 1, "tasks": tasks})
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    assert ["--refresh-env" in alert for alert in get_alerts(core_harness)] == [True]
    core_harness.end_turn(build_completed_result())
    assert get_ticket_states(core_harness.get_run_view()) == {
        "a": "ready",
        "queued": "ready",
        "other-backend": "done",
    }
    assert (core_harness.get_run_view().state, get_alerts(core_harness)) == ("blocked", [])
    core_harness.submit_run(TASKS_WITHOUT_RETRIES, OTHER_RUN_ID)
    assert [turn.run for turn in core_harness.launched_turns] == [RUN_ID, RUN_ID, OTHER_RUN_ID]


def test_retry_or_a_message_clears_an_authentication_failure(core_harness):
    start_task(core_harness)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    core_harness.run_command(operator_commands.retry_tickets, None)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    core_harness.run_command(
        operator_commands.send_session_message,
        core_harness.launched_turns[-1].session,
        "I have signed in",
        interrupt=False,
    )
    assert (len(core_harness.launched_turns), get_ticket_states(core_harness.get_run_view())) == (
        3,
        {"a": "running"},
    )


def test_a_stopped_run_has_no_inbox_item_for_its_key_and_can_be_resumed(core_harness):
    start_task(core_harness)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    core_harness.run_command(operator_commands.stop_run)
    core_harness.post_events(RunProcessesKilled(RUN_ID))
    assert get_inbox(core_harness) == []
    core_harness.run_command(operator_commands.resume_run)
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "running"}


def test_a_turn_that_started_with_the_old_key_does_not_pause_the_backend_again(core_harness):
    core_harness.submit_run([{"id": name, "assignee": "explorer"} for name in "ab"])
    first, second = core_harness.launched_turns
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY), first)
    core_harness.advance_clock(1)
    core_harness.run_command(operator_commands.resume_run)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY), second)
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "running", "b": "running"}


@pytest.fixture
def two_models(core_harness):
    models = {"review": "opus", "explorer": "sonnet"}
    core_harness.configure_project(
        agents={agent: {"model": {"model": model}} for agent, model in models.items()}
    )
    return [{"id": model, "assignee": agent} for agent, model in models.items()]


def test_a_limit_on_one_model_pauses_only_that_model_in_every_run(core_harness, two_models):
    core_harness.submit_run(two_models[:1])
    core_harness.end_turn(
        build_failed_result(FailureCode.USAGE_LIMIT, resets_at=core_harness.now + 100, is_model_limit=True)
    )
    core_harness.restart_engine()
    core_harness.submit_run(two_models, OTHER_RUN_ID)
    assert get_ticket_states(core_harness.get_run_view(OTHER_RUN_ID)) == {
        "opus": "ready",
        "sonnet": "running",
    }
    assert (
        "model opus of backend a is paused until" in core_harness.get_run_view(OTHER_RUN_ID).tickets[0].reason
    )
    core_harness.advance_clock(100)
    assert (
        get_ticket_states(core_harness.get_run_view())["opus"]
        == get_ticket_states(core_harness.get_run_view(OTHER_RUN_ID))["opus"]
        == "running"
    )


def test_a_key_that_is_rejected_for_one_model_is_still_tried_with_another(core_harness, two_models):
    core_harness.submit_run({"maxConcurrency": 1, "tasks": two_models})
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    assert get_ticket_states(core_harness.get_run_view()) == {"opus": "ready", "sonnet": "running"}
    core_harness.end_turn(build_failed_result(FailureCode.BAD_KEY))
    assert len(get_inbox(core_harness)) == 1


def test_a_limit_on_the_default_model_pauses_only_the_run_that_reached_it(core_harness):
    start_task(core_harness)
    core_harness.end_turn(build_failed_result(FailureCode.USAGE_LIMIT, is_model_limit=True))
    core_harness.submit_run(TASKS_WITHOUT_RETRIES, OTHER_RUN_ID)
    assert (
        get_ticket_states(core_harness.get_run_view()),
        get_ticket_states(core_harness.get_run_view(OTHER_RUN_ID)),
    ) == ({"a": "ready"}, {"a": "running"})
    core_harness.run_command(operator_commands.resume_run)
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "running"}


@for_each_role
def test_a_context_overflow_respawns_the_session_and_the_third_fails_or_escalates(core_harness, start):
    start(core_harness)
    first_turn, turn_count = core_harness.launched_turns[-1], len(core_harness.launched_turns)
    for _ in range(3):
        core_harness.end_turn(OVERFLOW_RESULT)
        core_harness.restart_engine()
    assert [turn.resumed for turn in core_harness.launched_turns[turn_count:]] == [False, False]
    ticket = get_ticket(core_harness, first_turn)
    assert ticket.state == ("needs_human" if start is start_mission else "failed")
    assert "3 sessions in a row exceeded the model's context window; shorten the prompt" in ticket.reason


def test_a_session_that_overflows_after_reporting_a_blocker_is_respawned(core_harness):
    start_task(core_harness)
    first_turn = core_harness.launched_turns[-1]
    core_harness.call_tool(first_turn, messaging.record_claim, Claim("blocked", "no access"))
    core_harness.end_turn(OVERFLOW_RESULT)
    assert core_harness.launched_turns[-1].session != first_turn.session
    assert get_inbox(core_harness) == []


def test_a_completed_turn_resets_the_overflow_count(core_harness):
    start_mission(core_harness)
    for _ in range(2):
        core_harness.end_turn(OVERFLOW_RESULT)
        core_harness.end_turn(OVERFLOW_RESULT)
        core_harness.end_turn(build_completed_result())
        core_harness.advance_clock(60)
    assert core_harness.get_run_view().tickets[0].state == "running"
