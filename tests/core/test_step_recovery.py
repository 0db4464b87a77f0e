import pytest

from tests.support.core_harness import build_completed_result
from tests.support.step_scripts import GIT_FAILED, SCRIPTS, accept_restored_child, run_script
from watchbill.core import operator_commands
from watchbill.core.collaboration import mission_policy
from watchbill.core.model.mission import Goal
from watchbill.core.model.ticket import PipelineStep


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rare_failure_produces_the_expected_state_step_and_reason(core_harness, name):
    assert run_script(core_harness, SCRIPTS[name]) == SCRIPTS[name].expected


def test_accepting_a_restored_child_without_a_worktree_finishes_it(core_harness):
    assert accept_restored_child(core_harness) == "done"


def test_accepting_a_goal_check_that_git_interrupted_runs_its_checks_again(core_harness):
    core_harness.submit_run("Do it", checks=("test",))
    (lead,) = core_harness.launched_turns
    core_harness.call_tool(
        lead, lambda caller: setattr(caller.run_context.run.mission, "goal_was_read", True)
    )
    goal = core_harness.call_tool(lead, mission_policy.start_goal, Goal(lead.run, "Objective"), None, None)
    goal_check = core_harness.call_tool(lead, mission_policy.update_goal, "complete", goal.revision, None)
    core_harness.end_turn(GIT_FAILED)
    core_harness.run_command(operator_commands.resolve_tickets, goal_check.seq, "accept")
    assert [turn.step for turn in core_harness.launched_turns] == [
        PipelineStep.WORK,
        PipelineStep.CHECK,
        PipelineStep.CHECK,
    ]
    core_harness.end_turn(build_completed_result())
    assert core_harness.get_run_view().tickets[goal_check.seq].state == "done"
