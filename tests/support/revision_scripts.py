"""Scripted revisions that lead to rows of the step table that the simulation rarely reaches.

Each script takes a core harness, and returns its `Backlog` and the run's final view.
"""

from msgspec.structs import replace

from tests.support.backlog import Backlog
from tests.support.core_harness import build_failed_result
from watchbill.core import operator_commands
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.ticket import PipelineStep
from watchbill.core.revisions.application import apply_revision
from watchbill.core.revisions.changes import Revision, TaskChange
from watchbill.graphs.plan import Check

_DROP_FIRST_TASK = Revision([TaskChange(TaskAction.REMOVE, 0)])


def repair_after_approval(harness):
    """Repair a task after its commit was approved, and retry the command that the approval was for."""
    command = {"id": "deploy", "run": "deploy", "approval": True, "checks": ["typo"], "retries": 0}
    backlog = Backlog(
        harness,
        [{"id": "a", "retries": 1}, command | {"dependencies": ["a"]}],
        is_passing=lambda command, _, attempts: command != "typo" and attempts["a"] > 1,
    )
    backlog.run_until_idle()
    backlog.run_command(operator_commands.approve_tickets, 1)
    task = replace(backlog.tasks[0], checks=(Check(name="strict", command="strict"),))
    backlog.run_command(apply_revision, Revision([TaskChange(TaskAction.RECHECK, 0, task)]))
    return backlog, backlog.run_command(operator_commands.retry_tickets, 1)


def redo_item(harness):
    """Rerun one item of a finished `forEach`."""
    backlog = Backlog(harness, [{"id": "each", "forEach": ["p"]}])
    backlog.run_until_idle()
    return backlog, backlog.run_command(apply_revision, Revision([TaskChange(TaskAction.RERUN, 1)]))


def accept_failed_revert(harness, step=PipelineStep.REWRITE):
    """Drop a task, let git fail at `step` of its revert, and accept that ticket."""
    backlog = _drop_task(harness, lambda turn, _: turn.step is step)
    turn = harness.launched_turns[-1]
    harness.end_turn(build_failed_result(FailureCode.GIT_FAILED), turn)
    return backlog, backlog.run_command(operator_commands.resolve_tickets, turn.ticket, "accept")


def accept_failed_branch_update(harness):
    return accept_failed_revert(harness, PipelineStep.UPDATE_BRANCH)


def publish_during_squash(harness):
    """Drop a task, and publish the branch after its squash is built and before the branch moves."""
    backlog = _drop_task(
        harness, lambda turn, task: turn.step is PipelineStep.UPDATE_BRANCH and task.id.startswith("squash")
    )
    backlog.repository.publish_tip()
    return backlog, backlog.run_until_idle()


def retry_dropped_task(harness):
    return _resolve_dropped_landing(harness, operator_commands.resolve_tickets, "retry")


def accept_dropped_task(harness):
    return _resolve_dropped_landing(harness, operator_commands.resolve_tickets, "accept")


def answer_dropped_task(harness):
    return _resolve_dropped_landing(harness, operator_commands.answer_ticket, "Try again")


def _resolve_dropped_landing(harness, command, argument):
    """Drop a task during its landing, let git fail, and apply `command` with `argument` to its ticket."""
    backlog = Backlog(harness, [{"id": "a", "checks": ["test"]}])
    backlog.run_until_idle(lambda: harness.launched_turns[-1].step is PipelineStep.LAND)
    backlog.apply_command(apply_revision, _DROP_FIRST_TASK)
    harness.end_turn(build_failed_result(FailureCode.GIT_FAILED), harness.launched_turns[-1])
    return backlog, backlog.run_command(command, 0, argument)


def _drop_task(harness, should_stop):
    """Finish and drop a task, and return its `Backlog` once `should_stop(turn, task)` for the latest turn."""
    backlog = Backlog(harness, [{"id": "a"}])
    backlog.run_until_idle()
    backlog.apply_command(apply_revision, _DROP_FIRST_TASK)
    backlog.run_until_idle(
        lambda: should_stop(turn := harness.launched_turns[-1], backlog.tasks[turn.ticket])
    )
    return backlog


REVISION_SCRIPTS = (
    repair_after_approval,
    redo_item,
    accept_failed_revert,
    accept_failed_branch_update,
    publish_during_squash,
    retry_dropped_task,
    accept_dropped_task,
    answer_dropped_task,
)
