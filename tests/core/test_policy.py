"""The core's scheduling, retry, timeout and budget policy, with a fake clock."""

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.core_harness import (
    LOST_RESULT,
    RUN_ID,
    UNSTARTED_RESULT,
    build_completed_result,
    build_failed_result,
)
from watchbill.core import operator_commands
from watchbill.core.model import events as e
from watchbill.core.model.change_set import AdoptTurn, InspectTurn, KillRunProcesses, KillTurn
from watchbill.core.model.outcome import FailureCode, Usage
from watchbill.core.model.turn import TurnProgress
from watchbill.errors import RequestError

AGENT_TASKS = [{"id": "a"}]
COMMAND_TASKS = [{"id": "a", "run": "x"}]


def list_effect_types(core_harness):
    return [type(effect) for effect in core_harness.effects]


def post_progress(core_harness, **progress_fields):
    core_harness.post_events(
        e.ProgressSampled(RUN_ID, core_harness.launched_turns[-1].id, TurnProgress(**progress_fields))
    )


def test_tasks_start_in_priority_order_up_to_the_concurrency_limit(core_harness):
    priorities = ["low", 1, "high", 1]
    core_harness.submit_run(
        {"maxConcurrency": 2, "tasks": [{"title": "x", "priority": priority} for priority in priorities]}
    )
    assert [turn.ticket for turn in core_harness.launched_turns] == [2, 1]
    core_harness.end_turn(build_completed_result())
    assert [turn.ticket for turn in core_harness.launched_turns] == [2, 1, 3]


def test_a_failure_blocks_only_its_dependants_until_it_is_retried(core_harness):
    core_harness.submit_run(
        [
            {"id": "a", "call": "work"},
            {"id": "b", "call": "work", "dependencies": "a"},
            {"id": "c", "call": "work"},
        ]
    )
    core_harness.end_turn(build_failed_result(FailureCode.EXCEPTION), core_harness.launched_turns[0])
    core_harness.end_turn(build_completed_result())
    assert (core_harness.get_run_view().state, get_ticket_states(core_harness.get_run_view())) == (
        "failed",
        {"a": "failed", "b": "pending", "c": "done"},
    )
    assert (
        index_tickets_by_task(core_harness.get_run_view())["b"].reason == "DEPENDENCIES: waits for a (failed)"
    )
    assert not core_harness.batch_processor.engine_state.runs
    core_harness.run_command(operator_commands.retry_tickets, None)
    core_harness.end_turn(build_completed_result())
    core_harness.end_turn(build_completed_result())
    assert (core_harness.get_run_view().state, len(core_harness.launched_turns)) == ("done", 4)


@pytest.mark.parametrize("failure", [FailureCode.EXIT_STATUS, FailureCode.EMPTY_ANSWER])
def test_retries_back_off_and_only_the_final_cause_is_reported(core_harness, failure):
    core_harness.submit_run(AGENT_TASKS)
    for turn_count, delay_seconds in enumerate([1, 2, 4], 1):
        core_harness.end_turn(build_failed_result(failure))
        core_harness.restart_engine()
        core_harness.advance_clock(delay_seconds - 0.1)
        assert len(core_harness.launched_turns) == turn_count
        core_harness.advance_clock(0.2)
    core_harness.end_turn(build_failed_result(FailureCode.AGENT_ERROR, "the last"))
    assert core_harness.get_run_view().tickets[0].reason == "AGENT_ERROR: the last"
    assert len({turn.session for turn in core_harness.launched_turns}) == 1


@pytest.mark.parametrize("failure", [FailureCode.BAD_MODEL, FailureCode.PROGRAM_MISSING])
def test_a_fatal_failure_is_not_retried(core_harness, failure):
    core_harness.submit_run(AGENT_TASKS)
    core_harness.end_turn(build_failed_result(failure))
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "failed"}


def test_a_late_result_from_an_earlier_turn_is_rejected_and_journaled(core_harness):
    core_harness.submit_run(AGENT_TASKS)
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(1)
    previous_view = core_harness.get_run_view()
    core_harness.end_turn(build_completed_result(b"late"), core_harness.launched_turns[0], Usage(5, 5))
    assert core_harness.get_run_view() == previous_view
    assert core_harness.read_journal()[-1][2:5] == ("turn", core_harness.launched_turns[0].id, "refuse")


def test_a_timer_from_a_previous_state_is_ignored(core_harness):
    core_harness.submit_run(AGENT_TASKS)
    stale_event = e.TicketTimerFired(
        RUN_ID, 0, core_harness.batch_processor.engine_state.runs[RUN_ID].tickets[0].revision
    )
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.post_events(stale_event)
    assert core_harness.effects == []


def test_repeated_stalls_resume_then_respawn_once_then_escalate(core_harness):
    core_harness.submit_run(
        {"idleTimeout": "100s", "maxStalledRestarts": 2, "maxRetriesPerTask": 0, "tasks": AGENT_TASKS}
    )
    for _ in range(4):
        core_harness.advance_clock(50)
        assert list_effect_types(core_harness) == [InspectTurn]
        post_progress(core_harness, runtime_seconds=50, idle_seconds=50)
        assert core_harness.get_run_view().tickets[0].reason.startswith("QUIET")
        post_progress(core_harness, runtime_seconds=100, idle_seconds=100)
        assert list_effect_types(core_harness) == [KillTurn]
        core_harness.end_turn(LOST_RESULT)
    first, _, _, respawned = core_harness.launched_turns
    assert [turn.session for turn in core_harness.launched_turns] == [first.session] * 3 + [respawned.session]
    assert [turn.resumed for turn in core_harness.launched_turns] == [False, True, True, False]
    assert (core_harness.get_run_view().state, get_ticket_states(core_harness.get_run_view())) == (
        "blocked",
        {"a": "needs_human"},
    )
    core_harness.run_command(operator_commands.resolve_tickets, 0, "resume")
    assert core_harness.launched_turns[-1].session == respawned.session != first.session


def test_time_spent_queued_or_suspended_does_not_count_as_a_stall(core_harness):
    core_harness.submit_run({"idleTimeout": "100s", "maxConcurrency": 1, "tasks": [{"id": "a"}, {"id": "b"}]})
    core_harness.advance_clock(8 * 3600)
    post_progress(core_harness, runtime_seconds=3, idle_seconds=3)
    assert KillTurn not in list_effect_types(core_harness)
    core_harness.end_turn(build_completed_result())
    core_harness.advance_clock(49)
    assert core_harness.effects == []


def test_a_tool_call_uses_the_tool_timeout_and_a_busy_turn_the_runtime_limit(core_harness):
    core_harness.submit_run(
        {"idleTimeout": "10s", "toolTimeout": "60s", "maxRuntime": "100s", "tasks": AGENT_TASKS}
    )
    post_progress(core_harness, runtime_seconds=59, idle_seconds=59, is_in_tool_call=True)
    assert core_harness.effects == []
    post_progress(core_harness, runtime_seconds=100, idle_seconds=0)
    core_harness.end_turn(LOST_RESULT)
    assert core_harness.get_run_view().tickets[0].turns[0].reason.startswith("RUNTIME_EXCEEDED")


def test_a_command_has_no_idle_timeout_and_is_uncertain_once_interrupted(core_harness):
    core_harness.submit_run([{"id": "a", "run": "x", "retries": 5}])
    post_progress(core_harness, runtime_seconds=7199, idle_seconds=7199)
    assert core_harness.effects == []
    post_progress(core_harness, runtime_seconds=7200, idle_seconds=7200)
    core_harness.end_turn(LOST_RESULT)
    assert (get_ticket_states(core_harness.get_run_view()), len(core_harness.launched_turns)) == (
        {"a": "uncertain"},
        1,
    )


def test_a_kill_request_survives_a_restart(core_harness):
    core_harness.submit_run(AGENT_TASKS)
    core_harness.run_command(operator_commands.stop_run)
    core_harness.restart_engine()
    assert list_effect_types(core_harness) == [AdoptTurn, KillTurn]
    core_harness.end_turn(LOST_RESULT)
    assert (list_effect_types(core_harness), core_harness.get_run_view().rested) == ([KillRunProcesses], None)
    core_harness.run_command(operator_commands.resume_run)
    # Killing the run's processes would also kill a turn that started now.
    assert core_harness.effects == []
    core_harness.post_events(e.RunProcessesKilled(RUN_ID))
    assert core_harness.launched_turns[-1].resumed


@pytest.mark.parametrize("task", [{"id": "a"}, {"id": "a", "run": "x"}, {"id": "a", "call": "work"}])
@pytest.mark.parametrize(
    ("idempotent", "result", "is_repeated"),
    [(False, LOST_RESULT, False), (True, LOST_RESULT, True), (False, UNSTARTED_RESULT, True)],
)
def test_work_is_repeated_only_if_it_never_ran_or_is_idempotent(
    core_harness, task, idempotent, result, is_repeated
):
    core_harness.submit_run([{**task, "idempotent": idempotent}])
    core_harness.end_turn(result)
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "running" if is_repeated else "uncertain"}


def test_accepting_an_uncertain_ticket_still_runs_its_checks(core_harness):
    core_harness.submit_run([{"id": "a", "run": "x", "checks": "y"}])
    core_harness.end_turn(LOST_RESULT)
    core_harness.run_command(operator_commands.resolve_tickets, None, "accept")
    assert core_harness.launched_turns[-1].step == "check"
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    assert core_harness.get_run_view().tickets[0].reason.startswith("CHECK_FAILED: `y`")


def test_resolving_a_run_is_rejected_atomically_if_a_command_cannot_be_resumed(core_harness):
    core_harness.submit_run([{"id": "agent"}, {"id": "publish", "run": "x"}])
    for turn in core_harness.launched_turns:
        core_harness.end_turn(LOST_RESULT, turn)
    with pytest.raises(RequestError, match=r"CANNOT_RESUME.*publish"):
        core_harness.run_command(operator_commands.resolve_tickets, None, "resume")
    assert set(get_ticket_states(core_harness.get_run_view()).values()) == {"uncertain"}
    core_harness.run_command(operator_commands.resolve_tickets, None, "fail")
    assert core_harness.get_run_view().state == "failed"


def test_a_lost_check_is_repeated_without_repeating_the_work(core_harness):
    core_harness.submit_run([{"id": "a", "run": "x", "checks": ["y", "z"]}])
    for result in (
        build_completed_result(b"result"),
        build_completed_result(),
        LOST_RESULT,
        build_completed_result(b"noise"),
    ):
        core_harness.end_turn(result)
    assert [(turn.kind, turn.check_index) for turn in core_harness.launched_turns] == [
        ("run", None),
        ("shell", 0),
        ("shell", 1),
        ("shell", 1),
    ]
    assert (core_harness.get_run_view().state, core_harness.get_run_view().tickets[0].output) == (
        "done",
        "result",
    )


def test_a_rejected_resume_gets_one_new_session_and_consumes_no_retry(core_harness):
    core_harness.submit_run([{"id": "a", "retries": 1}])
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(1)
    core_harness.end_turn(build_failed_result(FailureCode.RESUME_REFUSED))
    assert not core_harness.launched_turns[-1].resumed
    assert core_harness.launched_turns[-1].session != core_harness.launched_turns[0].session
    core_harness.end_turn(build_failed_result(FailureCode.RESUME_REFUSED))
    assert core_harness.get_run_view().state == "failed"


def test_a_usage_limit_pauses_that_backend_for_every_run_until_it_resets(core_harness):
    other_run_id = "ba9876543210"
    core_harness.submit_run([{"id": "a", "retries": 0}])
    core_harness.end_turn(build_failed_result(FailureCode.USAGE_LIMIT, resets_at=core_harness.now + 3600))
    core_harness.submit_run(
        {"maxConcurrency": 1, "tasks": [{"id": "same"}, {"id": "elsewhere", "assignee": "b"}]}, other_run_id
    )
    core_harness.restart_engine()
    core_harness.advance_clock(3599)
    assert get_ticket_states(core_harness.get_run_view(other_run_id)) == {
        "same": "ready",
        "elsewhere": "running",
    }
    assert (
        "backend a is paused until 2027-01-15 09:00:00 UTC" in core_harness.get_run_view().tickets[0].reason
    )
    core_harness.advance_clock(1)
    assert (get_ticket_states(core_harness.get_run_view()), core_harness.launched_turns[-1].resumed) == (
        {"a": "running"},
        True,
    )


def test_resume_retries_a_paused_backend_immediately(core_harness):
    core_harness.submit_run(AGENT_TASKS)
    core_harness.end_turn(build_failed_result(FailureCode.USAGE_LIMIT))
    core_harness.run_command(operator_commands.resume_run)
    assert len(core_harness.launched_turns) == 2


def test_the_cost_limit_interrupts_agents_but_not_commands_and_pauses_until_raised(core_harness):
    core_harness.submit_run({"maxCost": 1, "tasks": [{"id": "command", "run": "x"}, {"id": "agent"}]})
    agent, command = core_harness.launched_turns
    core_harness.post_events(*[e.UsageReported(RUN_ID, agent.id, Usage(10, 0.6))] * 2)
    core_harness.restart_engine()
    assert (core_harness.get_run_view().state, core_harness.get_run_view().cost) == ("running", 0.6)
    core_harness.post_events(e.UsageReported(RUN_ID, agent.id, Usage(20, 1.0)))
    assert core_harness.effects == [KillTurn(core_harness.effects[0].turn)]
    assert core_harness.effects[0].turn.id == agent.id
    core_harness.end_turn(LOST_RESULT, agent, Usage(25, 1.25))
    core_harness.end_turn(build_completed_result(), command)
    view = core_harness.get_run_view()
    assert (view.state, view.cost, view.cost_is_partial, view.tokens) == ("paused", 1.25, True, 25)
    with pytest.raises(RequestError, match="MAX_COST"):
        core_harness.run_command(operator_commands.resume_run, max_cost=1.25)
    core_harness.run_command(operator_commands.resume_run, max_cost=2)
    core_harness.end_turn(build_completed_result(), usage=Usage(5, 0.25))
    assert (core_harness.get_run_view().state, core_harness.get_run_view().cost) == ("done", 1.5)


def test_the_token_limit_applies_to_a_model_with_no_price(core_harness):
    core_harness.submit_run({"maxTokens": 100, "tasks": [{"id": "a"}, {"id": "b", "dependencies": "a"}]})
    core_harness.end_turn(build_completed_result(), usage=Usage(100, None))
    assert (
        core_harness.get_run_view().state,
        core_harness.get_run_view().cost,
        len(core_harness.launched_turns),
    ) == ("paused", None, 1)


def test_pause_lets_the_current_turn_finish_and_starts_no_other(core_harness):
    core_harness.submit_run([*COMMAND_TASKS, {"id": "b", "run": "x", "dependencies": "a"}])
    core_harness.run_command(operator_commands.pause_run)
    assert (core_harness.effects, core_harness.get_run_view().rested) == ([], None)
    core_harness.end_turn(build_completed_result())
    assert get_ticket_states(core_harness.get_run_view()) == {"a": "done", "b": "ready"}
    assert core_harness.get_run_view().rested


def test_live_settings_apply_to_new_sessions_only(core_harness):
    graph = {
        "maxConcurrency": 1,
        "tasks": [{"id": "a"}, {"id": "b", "dependencies": "a"}, {"id": "c", "dependencies": "b"}],
    }

    def override_agent(**override):
        core_harness.configure_project(agents={"implement": override})
        core_harness.restart_engine()

    def get_backend():
        return (
            core_harness.batch_processor.engine_state.runs[RUN_ID]
            .sessions[core_harness.launched_turns[-1].session]
            .backend
        )

    core_harness.submit_run(graph)
    override_agent(model={"provider": "b", "model": "m"})
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(1)
    assert get_backend() == "a"
    core_harness.end_turn(build_completed_result())
    assert get_backend() == "b"
    override_agent(enabled=False)
    core_harness.end_turn(build_completed_result())
    assert index_tickets_by_task(core_harness.get_run_view())["c"].reason.startswith("AGENT_DISABLED")


def test_a_repeatedly_lost_turn_is_escalated(core_harness):
    core_harness.submit_run([{"id": "a", "run": "kill 0", "idempotent": True}])
    for _ in range(6):
        core_harness.end_turn(LOST_RESULT)
        core_harness.advance_clock(300)
    assert (get_ticket_states(core_harness.get_run_view()), len(core_harness.launched_turns)) == (
        {"a": "needs_human"},
        6,
    )


def test_accepting_a_stuck_review_does_not_pass_a_failed_check(core_harness):
    core_harness.submit_run(
        {
            "maxStalledRestarts": 0,
            "tasks": [{"id": "a", "checks": "x", "acceptanceCriteria": "Good", "retries": 0}],
        }
    )
    core_harness.end_turn(build_completed_result())
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    for _ in range(2):
        post_progress(core_harness, runtime_seconds=600, idle_seconds=600)
        core_harness.end_turn(LOST_RESULT)
    core_harness.run_command(operator_commands.resolve_tickets, 1, "accept")
    assert get_ticket_states(core_harness.get_run_view())["a"] == "needs_human"
