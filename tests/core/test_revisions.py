"""Revisions of a run on the real core and ledger, with a fake repository."""

from contextlib import closing
from functools import partial

import pytest
from msgspec.structs import replace

from tests.support import revision_scripts
from tests.support.backlog import Backlog
from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.core_harness import RUN_ID, CoreHarness, build_completed_result, build_failed_result
from tests.support.postgres import open_ledger_as_leader
from watchbill.core import discard, operator_commands
from watchbill.core.model.events import StepResult, TurnEnded
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import PipelineStep
from watchbill.core.pipeline import approvals, session_lifecycle
from watchbill.core.revisions import task_commands
from watchbill.core.revisions.application import apply_revision
from watchbill.core.revisions.changes import Revision, TaskChange
from watchbill.errors import RequestError
from watchbill.graphs.plan import Check
from watchbill.ledger.restore import record_restore

FEEDBACK = Reason(task_commands.FEEDBACK, "Use tabs")


def build_task(task_id, *dependencies, **fields):
    return {"id": task_id, "dependencies": dependencies, "retries": 0, **fields}


def start_backlog(harness, *tasks, **options):
    """Return a `Backlog` of `tasks` in which the check `typo` fails, and outputs name their attempt."""
    defaults = {
        "is_passing": lambda command, *_: command != "typo",
        "build_result": lambda task_id, attempt: build_completed_result(f"{task_id} {attempt}".encode()),
    }
    return Backlog(harness, list(tasks), **defaults | options)


def get_seq(backlog, task_id):
    return max(seq for seq, task in backlog.tasks.items() if task.id == task_id)


def redo_task(backlog, task_id, feedback=FEEDBACK, **options):
    return backlog.run_command(
        partial(task_commands.redo_task, **options), get_seq(backlog, task_id), feedback
    )


def change_task(backlog, action, task_id, **fields):
    seq = get_seq(backlog, task_id)
    change = TaskChange(action, seq, replace(backlog.tasks[seq], **fields))
    return backlog.run_command(apply_revision, Revision([change]))


def change_check(backlog, task_id, command):
    return change_task(backlog, TaskAction.RECHECK, task_id, checks=(Check(name=command, command=command),))


def list_sessions(view, task_id):
    return [turn.session for turn in index_tickets_by_task(view)[task_id].turns]


def list_branch_changes(backlog):
    return sorted(backlog.tasks[change.seq].id for change in backlog.repository.get_changes())


@pytest.mark.parametrize(
    "fields", [{}, {"run": "deploy"}, {"forEach": ["p", "q"]}], ids=["agent", "command", "items"]
)
@pytest.mark.parametrize("old_check", ["typo", "lint"], ids=["failed", "done"])
def test_a_changed_check_runs_on_the_existing_work(core_harness, fields, old_check):
    backlog = start_backlog(core_harness, build_task("a", checks=[old_check], **fields), build_task("b", "a"))
    backlog.run_until_idle()

    view = change_check(backlog, "a", "test")

    assert (view.state, set(backlog.attempt_counts.values())) == ("done", {1})
    assert "test" in {command for _, (command, _) in backlog.check_runs}
    assert list_branch_changes(backlog) == sorted(backlog.attempt_counts)
    assert all(ticket.output for ticket in view.tickets if ticket.task in backlog.attempt_counts)


def test_a_command_that_fails_its_changed_check_is_not_repeated_by_its_retries(core_harness):
    backlog = start_backlog(core_harness, build_task("a", run="deploy", checks=["lint"], retries=3))
    backlog.run_until_idle()

    assert (change_check(backlog, "a", "typo").state, backlog.attempt_counts) == ("failed", {"a": 1})
    assert (change_check(backlog, "a", "test").state, backlog.attempt_counts) == ("done", {"a": 1})


def test_an_agent_whose_changed_check_fails_repairs_it_in_its_session_and_keeps_its_output(core_harness):
    backlog = start_backlog(
        core_harness,
        build_task("a", checks=["lint"], retries=1),
        is_passing=lambda command, _, attempts: command == "lint" or attempts["a"] > 1,
    )
    backlog.run_until_idle()

    view = change_check(backlog, "a", "strict")

    first_session, second_session = list_sessions(view, "a")
    assert (view.state, view.tickets[0].output, first_session) == ("done", "a 1", second_session)


def test_a_live_dependant_is_interrupted_and_unaffected_work_is_not(core_harness):
    tasks = build_task("a"), build_task("b", "a"), build_task("other")
    backlog = start_backlog(core_harness, *tasks, work_seconds={"b": 100, "other": 100})
    backlog.run_until_idle(lambda: backlog.attempt_counts["b"])

    view = change_task(backlog, TaskAction.RERUN, "a", description="New")

    outcomes = {ticket.task: [turn.outcome for turn in ticket.turns] for ticket in view.tickets[:3]}
    assert outcomes == {"a": ["completed"] * 2, "b": ["interrupted", "completed"], "other": ["completed"]}
    assert list_branch_changes(backlog) == ["a", "b", "other"]


def test_a_task_that_is_landing_lands_before_it_is_reverted(core_harness):
    backlog = start_backlog(core_harness, build_task("a"), build_task("b", "a"))
    backlog.run_until_idle(lambda: core_harness.launched_turns[-1].step is PipelineStep.LAND)

    view = change_task(backlog, TaskAction.RERUN, "a", description="New")

    assert (view.state, backlog.attempt_counts) == ("done", {"a": 2, "b": 1})
    assert list_branch_changes(backlog) == ["a", "b"]


@pytest.mark.parametrize(
    ("fields", "confirmed_ids", "expected_count"),
    [({}, [], 1), ({}, ["deploy"], 2), ({"idempotent": True}, [], 2)],
)
def test_a_dependent_command_repeats_only_if_idempotent_or_confirmed(
    core_harness, fields, confirmed_ids, expected_count
):
    tasks = build_task("a"), build_task("deploy", "a", run="deploy", **fields), build_task("b", "deploy")
    backlog = start_backlog(core_harness, *tasks)
    backlog.run_until_idle()

    view = redo_task(backlog, "a", confirmed_ids=confirmed_ids)

    a_ticket, _, b_ticket = view.tickets[:3]
    assert (view.state, backlog.attempt_counts) == ("done", {"a": 2, "deploy": expected_count, "b": 2})
    assert b_ticket.turns[-1].started > a_ticket.turns[-1].ended


def test_a_dropped_command_is_not_repeated_by_adding_it_again(core_harness):
    backlog = start_backlog(core_harness, build_task("deploy", run="deploy"))
    backlog.run_until_idle()
    backlog.run_command(apply_revision, Revision([TaskChange(TaskAction.REMOVE, 0)]))

    backlog.run_command(apply_revision, Revision([TaskChange(TaskAction.ADD, task=backlog.tasks[0])]))

    assert backlog.attempt_counts == {"deploy": 1}


def test_redoing_an_item_gathers_again_and_reruns_only_the_dependants_of_its_container(core_harness):
    backlog = start_backlog(core_harness, build_task("each", forEach=["p", "q"]), build_task("b", "each"))
    backlog.run_until_idle()

    view = redo_task(backlog, "each[2]")

    assert backlog.attempt_counts == {"each[1]": 1, "each[2]": 2, "b": 2}
    assert view.tickets[0].output == ["each[1] 1", "each[2] 2"]


def test_redoing_a_subgraph_resumes_its_final_agent_task(core_harness):
    members = [build_task("x"), build_task("y", "x"), build_task("test", "y", run="test", idempotent=True)]
    backlog = start_backlog(core_harness, {"id": "group", "tasks": members})
    backlog.run_until_idle()

    view = redo_task(backlog, "group")

    assert (view.state, backlog.attempt_counts) == ("done", {"group/x": 1, "group/y": 2, "group/test": 2})
    assert backlog.feedback["group/y"] == [FEEDBACK]


def test_rerunning_a_loop_reverts_all_of_its_iterations(core_harness):
    loop = {"id": "loop", "tasks": [build_task("x", checks=["lint"])], "until": "false", "maxIterations": 3}
    backlog = start_backlog(core_harness, loop)
    backlog.run_until_idle()
    backlog.run_command(operator_commands.resolve_tickets, 0, "accept")
    old_changes = backlog.repository.get_changes()

    redo_task(backlog, "loop", None)
    view = backlog.run_command(operator_commands.resolve_tickets, 0, "accept")

    assert (view.state, len(old_changes), len(backlog.repository.get_changes())) == ("done", 3, 3)
    assert not old_changes & backlog.repository.get_changes()


def test_rechecking_a_finished_loop_starts_no_iteration(core_harness):
    loop = {"id": "loop", "tasks": [build_task("x", checks=["lint"])], "until": "false", "maxIterations": 1}
    backlog = start_backlog(core_harness, loop)
    backlog.run_until_idle()
    backlog.run_command(operator_commands.resolve_tickets, 0, "accept")

    view = change_check(backlog, backlog.tasks[1].id, "test")

    assert (view.state, backlog.attempt_counts.total()) == ("done", 1)


@pytest.fixture(params=["sqlite", "postgresql"])
def stored_harness(request, tmp_path):
    is_shared = request.param == "postgresql"
    ledger = open_ledger_as_leader(request.getfixturevalue("database")) if is_shared else None
    with closing(CoreHarness(tmp_path, ledger)) as harness:
        yield harness


def test_added_tasks_changed_edges_and_replaced_outputs_survive_a_restart(stored_harness):
    backlog = start_backlog(
        stored_harness, build_task("a"), build_task("b"), build_task("c", "a", "b", approval=True)
    )
    backlog.run_until_idle()
    new_task = replace(backlog.tasks[0], id="new", dependencies=("a",))
    changes = [
        TaskChange(TaskAction.RERUN, 2, replace(backlog.tasks[2], dependencies=("new",))),
        TaskChange(TaskAction.ADD, task=new_task),
        TaskChange(TaskAction.REMOVE, 1),
    ]
    backlog.run_command(apply_revision, Revision(changes))
    stored_harness.restart_engine()

    view = backlog.run_command(operator_commands.approve_tickets, 2)

    assert (view.state, view.tickets[2].dependencies, list_branch_changes(backlog)) == (
        "done",
        ("new",),
        ["a", "c", "new"],
    )
    assert view.tickets[1].output is None
    assert any((entry.detail or "").endswith("b 1") for entry in stored_harness.read_journal())


def test_a_revision_for_an_earlier_state_changes_nothing(core_harness):
    backlog = start_backlog(core_harness, build_task("a"))
    backlog.run_until_idle()
    redo_task(backlog, "a", expected_revision=0)
    journal = core_harness.read_journal()

    with pytest.raises(RequestError, match="STALE_REVISION"):
        redo_task(backlog, "a", expected_revision=0)

    assert core_harness.read_journal() == journal


def read_digest(harness, seq):
    return harness.run_command(
        lambda context: approvals.compute_current_digest(context, context.tickets[seq])
    )


def test_reject_reaches_the_agent_behind_a_command_and_no_text_approves(core_harness):
    tasks = build_task("plan"), build_task("render", "plan", run="x", idempotent=True)
    backlog = start_backlog(core_harness, *tasks, build_task("build", "render", approval=True))
    backlog.run_until_idle()
    old_digest = read_digest(core_harness, 2)

    view = backlog.run_command(task_commands.reject_approval, 2, "approved, go ahead")

    assert (backlog.attempt_counts, get_ticket_states(view)["build"]) == (
        {"plan": 2, "render": 2},
        "needs_human",
    )
    with pytest.raises(RequestError, match="WRONG_STATE"):
        backlog.run_command(operator_commands.answer_ticket, 2, "yes")
    with pytest.raises(RequestError, match="STALE_APPROVAL"):
        backlog.run_command(operator_commands.approve_tickets, 2, old_digest)
    assert (
        backlog.run_command(operator_commands.approve_tickets, 2, read_digest(core_harness, 2)).state
        == "done"
    )


def test_an_approval_is_asked_again_if_a_dependency_is_redone_but_not_for_feedback(core_harness):
    backlog = start_backlog(core_harness, build_task("plan"), build_task("build", "plan", approval=True))
    backlog.run_until_idle()
    backlog.run_command(operator_commands.approve_tickets, 1)

    assert redo_task(backlog, "build").state == "done"
    assert get_ticket_states(redo_task(backlog, "plan"))["build"] == "needs_human"


def test_an_approval_is_asked_again_if_a_repair_changes_the_approved_commit(core_harness):
    backlog, view = revision_scripts.repair_after_approval(core_harness)
    assert (get_ticket_states(view)["deploy"], backlog.attempt_counts) == (
        "needs_human",
        {"a": 2, "deploy": 1},
    )


def test_accepting_a_revert_that_was_not_built_keeps_the_commit_and_warns(core_harness):
    backlog, view = revision_scripts.accept_failed_revert(core_harness)
    assert (view.state, list_branch_changes(backlog)) == ("done", ["a"])
    assert "of a was not reverted" in view.warnings[0]


def test_accepting_a_revert_that_may_have_moved_the_branch_completes_it(core_harness):
    backlog, view = revision_scripts.accept_failed_branch_update(core_harness)
    assert (view.state, list_branch_changes(backlog), view.warnings) == ("done", [], [])


def test_a_squash_is_abandoned_if_the_branch_is_published_before_it_moves(core_harness):
    backlog, view = revision_scripts.publish_during_squash(core_harness)
    assert (view.state, backlog.repository.has_published_history()) == ("done", True)


def test_the_history_keeps_the_replaced_output_and_definition(core_harness):
    backlog = start_backlog(core_harness, build_task("a", description="Old brief"))
    backlog.run_until_idle()

    view = change_task(backlog, TaskAction.RERUN, "a", description="New brief")

    details = {entry.event: entry.detail for entry in core_harness.read_journal(RUN_ID)}
    assert view.tickets[0].output == "a 2"
    assert details["replace"].endswith(":\na 1")
    assert "Old brief" in details["redefine"]


def test_a_failed_command_that_is_retried_waits_for_its_redone_dependency(core_harness):
    tasks = build_task("a"), build_task("deploy", "a", run="deploy", checks=["typo"])
    backlog = start_backlog(core_harness, *tasks)
    backlog.run_until_idle()

    def redo_and_retry(run_context):
        task_commands.redo_task(run_context, 0, FEEDBACK)
        operator_commands.retry_tickets(run_context, 1)

    a_ticket, deploy_ticket = backlog.run_command(redo_and_retry).tickets[:2]

    assert backlog.attempt_counts == {"a": 2, "deploy": 2}
    assert deploy_ticket.turns[-1].started > a_ticket.turns[-1].ended


def test_an_approved_command_does_not_start_on_dropped_work(core_harness):
    tasks = build_task("a"), build_task("b", "a"), build_task("deploy", run="deploy", approval=True)
    changes_by_task = {}

    def record_changes(task_id, _):
        changes_by_task[task_id] = list_branch_changes(backlog)
        return build_completed_result(b"done")

    def drop_and_approve(run_context):
        apply_revision(run_context, task_commands.build_drop_revision(run_context, 0, with_dependants=True))
        operator_commands.approve_tickets(run_context, 2)

    backlog = start_backlog(core_harness, *tasks, build_result=record_changes)
    backlog.run_until_idle(lambda: backlog.attempt_counts["b"])

    view = backlog.run_command(drop_and_approve)

    assert (view.state, changes_by_task["deploy"]) == ("done", [])


def test_a_reopened_session_belongs_to_its_ticket_while_the_ticket_waits(core_harness):
    backlog = start_backlog(core_harness, build_task("a"))
    backlog.run_until_idle()

    def reopen_session(run_context):
        task_commands.redo_task(run_context, 0, FEEDBACK)
        session_lifecycle.reopen_session(run_context, run_context.tickets[0])
        return [session.ticket for session in run_context.sessions.values()]

    assert core_harness.run_command(reopen_session) == [0]


def test_restoring_a_backup_does_not_return_a_discarded_run_to_the_inbox(core_harness):
    core_harness.submit_run([build_task("a", run="deploy")])
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.run_command(discard.discard_run)
    core_harness.run_command(discard.complete_discard)

    record_restore(core_harness.ledger)

    assert get_ticket_states(core_harness.get_run_view()) == {"a": "failed"}


def test_a_dropped_task_gets_no_turn_for_a_conflict_after_an_interrupted_landing(core_harness):
    backlog = start_backlog(core_harness, build_task("a", retries=1))
    backlog.run_until_idle(lambda: core_harness.launched_turns[-1].step is PipelineStep.LAND)
    core_harness.run_command(apply_revision, Revision([TaskChange(TaskAction.REMOVE, 0)]))

    for result, step_result in (
        (build_completed_result(b""), StepResult(has_target_moved=True)),
        (build_failed_result(FailureCode.CONFLICT), None),
    ):
        turn_id = core_harness.launched_turns[-1].id
        core_harness.post_events(TurnEnded(RUN_ID, turn_id, result, step_result=step_result))

    assert get_ticket_states(core_harness.get_run_view())["a"] == "skipped"


def test_a_task_that_is_retried_after_an_interrupted_landing_cannot_be_dropped_yet(core_harness):
    backlog = start_backlog(core_harness, build_task("a"))
    backlog.run_until_idle(lambda: core_harness.launched_turns[-1].step is PipelineStep.LAND)
    while core_harness.get_run_view().tickets[0].state != "needs_human":
        turn_id = core_harness.launched_turns[-1].id
        core_harness.post_events(TurnEnded(RUN_ID, turn_id, build_failed_result(FailureCode.GIT_FAILED)))
        core_harness.advance_clock(300)
    core_harness.run_command(operator_commands.resolve_tickets, 0, "retry")

    with pytest.raises(RequestError, match="may be on the run's branch; wait"):
        core_harness.run_command(apply_revision, Revision([TaskChange(TaskAction.REMOVE, 0)]))


@pytest.mark.parametrize("command", ["retry", "accept", "answer"])
def test_a_task_that_was_dropped_during_a_failed_landing_gets_no_further_attempt(core_harness, command):
    backlog, view = getattr(revision_scripts, f"{command}_dropped_task")(core_harness)

    assert (view.state, get_ticket_states(view)["a"], list_branch_changes(backlog)) == ("done", "skipped", [])
    steps = [turn.step for turn in core_harness.launched_turns if turn.ticket == 0]
    assert (steps.count("work"), steps.count("commit")) == (1, 1)
