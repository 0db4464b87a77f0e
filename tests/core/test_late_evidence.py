"""A lost turn's result that arrives after its ticket became uncertain."""

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result, build_failed_result
from watchbill.core.model.events import StashSucceeded, StepResult
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.run import RunRepository
from watchbill.core.model.ticket import PipelineStep


def test_the_retry_after_a_late_failure_commits_its_own_changes_and_not_the_stashed_ones(core_harness):
    repository = RunRepository(git_dir="/repository/.git", root="/repository", prefix="", base="base")
    core_harness.submit_run([{"id": "a", "run": "x", "retries": 1}], repository=repository)
    core_harness.end_turn(build_completed_result(), step_result=StepResult("base"))
    lost_turn = core_harness.launched_turns[-1]
    core_harness.end_turn(LOST_RESULT)
    core_harness.post_events(StashSucceeded(RUN_ID, lost_turn.id))
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS), lost_turn)
    core_harness.advance_clock(60)
    for _ in range(3):
        core_harness.end_turn(build_completed_result(), step_result=StepResult("tip"))
    assert [turn.step for turn in core_harness.launched_turns[2:]] == [
        PipelineStep.WORKTREE,
        PipelineStep.WORK,
        PipelineStep.COMMIT,
    ]
    assert core_harness.get_run_view().state == "done"
