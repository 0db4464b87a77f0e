"""Tickets that still have open children after their WORK step."""

from functools import partial

import pytest
from msgspec.structs import replace

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result, build_failed_result
from watchbill.core import operator_commands, run_restoration
from watchbill.core.collaboration import attachment as attachment_module
from watchbill.core.collaboration import delegation
from watchbill.core.model.change_set import KillTurn
from watchbill.core.model.events import StepResult
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.run import RunRepository
from watchbill.core.model.ticket import PipelineStep
from watchbill.errors import RequestError
from watchbill.graphs.plan import Limits, Task


def delegate_child(core_harness, parent):
    core_harness.call_tool(
        parent, delegation.delegate_task, delegation.DelegationRequest("implement", "Look"), background=True
    )
    return core_harness.launched_turns[-1]


def test_checks_continue_after_a_restart_while_a_child_is_being_killed(core_harness):
    core_harness.submit_run([{"id": "a", "assignee": "executor", "checks": ["first", "second"]}])
    (parent,) = core_harness.launched_turns
    child = delegate_child(core_harness, parent)
    core_harness.end_turn(LOST_RESULT, parent)
    core_harness.run_command(operator_commands.resolve_tickets, 0, "accept")
    assert [effect.turn for effect in core_harness.effects if isinstance(effect, KillTurn)] == [child]
    # The ticket then waits between its checks, with no open turn.
    core_harness.run_command(operator_commands.stop_run)
    core_harness.end_turn(build_completed_result())
    assert [ticket.state for ticket in core_harness.get_run_view().tickets] == ["checking", "running"]

    core_harness.restart_engine()
    core_harness.run_command(operator_commands.resume_run)
    core_harness.end_turn(LOST_RESULT, child)
    assert [turn.check_index for turn in core_harness.launched_turns if turn.step is PipelineStep.CHECK] == [
        0,
        1,
    ]
    core_harness.end_turn(build_completed_result())
    assert core_harness.get_run_view().state == "done"


def test_a_child_is_not_woken_while_its_parent_is_being_checked(core_harness):
    repository = RunRepository(git_dir="/repository/.git", root="/repository", prefix="", base="base")
    core_harness.submit_run([{"id": "a", "assignee": "executor", "checks": "x"}], repository=repository)
    core_harness.end_turn(build_completed_result(), step_result=StepResult("base"))
    parent = core_harness.launched_turns[-1]
    child = delegate_child(core_harness, parent)
    core_harness.run_command(
        operator_commands.send_session_message, child.session, "Look again", interrupt=False
    )
    core_harness.end_turn(build_completed_result(), child)
    core_harness.end_turn(build_failed_result(FailureCode.BAD_MODEL))  # The message stays unread.
    core_harness.end_turn(build_completed_result(), parent)
    core_harness.advance_clock(60)
    core_harness.end_turn(build_completed_result())
    core_harness.end_turn(build_completed_result(), step_result=StepResult("work"))
    check = core_harness.launched_turns[-1]
    assert check.step is PipelineStep.CHECK

    def is_woken():
        core_harness.run_command(attachment_module.set_session_archived, child.session, archived=False)
        return core_harness.launched_turns[-1].session == child.session

    assert (is_woken(), len(core_harness.get_run_view().tickets)) == (False, 2)
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS), check)
    assert is_woken()


def test_an_attached_session_cannot_delegate_once_its_work_is_being_checked(core_harness):
    core_harness.submit_run([{"id": "a", "assignee": "executor", "checks": "x"}])
    (work,) = core_harness.launched_turns
    core_harness.end_turn(build_completed_result())
    core_harness.run_command(attachment_module.attach_session, work.session)
    attachment = replace(
        work, id=core_harness.batch_processor.engine_state.runs[RUN_ID].sessions[work.session].attachment_id
    )
    with pytest.raises(RequestError, match=r"SESSION_BUSY.*cannot delegate"):
        delegate_child(core_harness, attachment)
    assert len(core_harness.get_run_view().tickets) == 1


def submit_graph(core_harness, turn):
    """Submit two tasks as the agent of `turn`, the second depending on the first, and return their `seq`
    values.
    """
    build_task = partial(Task, title="Read", kind="agent", target="explorer", limits=Limits())
    tasks = [build_task(id="first"), build_task(id="second", dependencies=("first",))]
    return core_harness.call_tool(turn, delegation.submit_graph, tasks)


def test_a_reviewer_cannot_submit_a_graph_that_would_wait_for_the_reviewed_tasks_slot(core_harness):
    core_harness.submit_run(
        {"maxConcurrency": 1, "tasks": [{"id": "a", "assignee": "executor", "reviewer": "review"}]}
    )
    core_harness.end_turn(build_completed_result())
    with pytest.raises(RequestError, match=r"NOT_ALLOWED.*use delegate_batch"):
        submit_graph(core_harness, core_harness.launched_turns[-1])
    assert len(core_harness.get_run_view().tickets) == 2


def test_failing_a_restored_submitted_task_cancels_its_restored_dependants(core_harness):
    core_harness.submit_run([{"id": "a", "assignee": "executor"}])
    first, second = submit_graph(core_harness, core_harness.launched_turns[-1])
    core_harness.run_command(run_restoration.mark_tickets_uncertain)
    core_harness.run_command(operator_commands.resolve_tickets, first, "fail")
    dependant = core_harness.get_run_view().tickets[second]
    assert (dependant.state, dependant.reason) == ("cancelled", "DEPENDENCY_FAILED: first has failed")
