"""A task's `maxCost`."""

from tests.support.core_harness import LOST_RESULT, build_completed_result, build_failed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration import delegation
from watchbill.core.model.change_set import KillTurn
from watchbill.core.model.events import StepResult, UsageReported
from watchbill.core.model.outcome import FailureCode, Usage


def report_cost(core_harness, turn, cost):
    """Report the cumulative `cost` of `turn` to `core_harness`, and return the turns that are killed."""
    core_harness.post_events(UsageReported(turn.run, turn.id, Usage(cost=cost)))
    return [effect.turn.id for effect in core_harness.effects if isinstance(effect, KillTurn)]


def list_states(core_harness):
    return [ticket.state for ticket in core_harness.get_run_view().tickets]


def test_the_limit_covers_retries_spares_other_tasks_and_is_renewed_by_resume(core_harness):
    core_harness.submit_run([{"id": "limited", "maxCost": 2, "retries": 1}, {"id": "other"}])
    first_turn, other_turn = core_harness.launched_turns
    assert report_cost(core_harness, other_turn, 5) == []
    core_harness.end_turn(build_failed_result(FailureCode.AGENT_ERROR), first_turn, Usage(cost=1.5))
    core_harness.restart_engine()
    core_harness.advance_clock(5)
    second_turn = core_harness.launched_turns[-1]
    assert report_cost(core_harness, second_turn, 0.25) == report_cost(core_harness, second_turn, 0.25) == []
    assert report_cost(core_harness, second_turn, 0.5) == [second_turn.id]
    core_harness.end_turn(LOST_RESULT, second_turn)
    assert list_states(core_harness) == ["needs_human", "running"]
    assert "limited spent $2 of its $2 `maxCost`" in core_harness.get_run_view().tickets[0].reason

    core_harness.run_command(operator_commands.resolve_tickets, 0, "resume")
    third_turn = core_harness.launched_turns[-1]
    assert (third_turn.session, third_turn.resumed) == (first_turn.session, True)
    assert report_cost(core_harness, third_turn, 1.9) == []
    assert report_cost(core_harness, third_turn, 2) == [third_turn.id]


def test_the_limit_covers_delegations(core_harness):
    core_harness.submit_run([{"id": "parent", "assignee": "executor", "maxCost": 2}])
    (parent,) = core_harness.launched_turns
    request = delegation.DelegationRequest("implement", "Look")
    core_harness.call_tool(parent, delegation.delegate_task, request, background=True)
    child = core_harness.launched_turns[-1]
    assert report_cost(core_harness, parent, 1) == []
    assert report_cost(core_harness, child, 1) == [parent.id, child.id]


def test_work_that_completes_at_the_limit_is_checked_but_starts_no_review(core_harness):
    core_harness.submit_run([{"id": "work", "maxCost": 1, "checks": "check", "reviewer": "review"}])
    core_harness.end_turn(build_completed_result(), usage=Usage(cost=1))
    core_harness.end_turn(build_completed_result())
    assert [turn.step for turn in core_harness.launched_turns] == ["work", "check"]
    assert list_states(core_harness) == ["checking", "needs_human"]
    core_harness.run_command(operator_commands.resolve_tickets, 1, "resume")
    assert list_states(core_harness) == ["checking", "running"]


def test_each_item_has_its_own_limit(core_harness):
    core_harness.submit_run([{"id": "each", "forEach": ["a", "b"], "maxCost": 2}])
    first_turn, second_turn = core_harness.launched_turns
    assert report_cost(core_harness, first_turn, 1.5) == report_cost(core_harness, second_turn, 1.5) == []
    assert report_cost(core_harness, second_turn, 2) == [second_turn.id]


def test_the_limit_of_a_loop_covers_all_iterations(core_harness):
    output = {"type": "object", "required": ["clean"], "properties": {"clean": {"type": "boolean"}}}
    until = {"task": "audit", "field": "clean", "equals": True}
    core_harness.submit_run(
        [{"id": "polish", "maxCost": 2, "until": until, "tasks": [{"id": "audit", "output": output}]}]
    )
    for _ in range(2):
        core_harness.end_turn(build_completed_result(b'{"clean": false}'), usage=Usage(cost=1))
        while (turn := core_harness.launched_turns[-1]).kind == "chore" and not turn.outcome:
            core_harness.end_turn(build_completed_result(), step_result=StepResult(is_condition_false=True))
    ticket = core_harness.get_run_view().tickets[-1]
    assert (ticket.task, ticket.state, ticket.turns) == ("polish@3/audit", "needs_human", [])
