"""`why` and `inbox` suggest exactly the commands that the engine accepts for a stuck ticket."""

import pytest

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration import verdicts
from watchbill.core.model import events as e
from watchbill.core.model.outcome import SOURCE_OTHER_HOME, Outcome, TurnResult
from watchbill.core.model.run import RunRepository
from watchbill.core.model.ticket import Verdict
from watchbill.errors import RequestError
from watchbill.queries import id_resolution, inbox

WORKER_LOST_RESULT = TurnResult(Outcome.LOST, SOURCE_OTHER_HOME, detail="its worker is lost")


def list_suggested_commands(core_harness):
    """Return the commands suggested for the only inbox item, without its id."""
    with core_harness.ledger.open_snapshot() as reader:
        (item,) = inbox.list_inbox_items(reader)
        commands = inbox.explain_state(reader, id_resolution.resolve_reference(reader, item.id)).commands
    assert commands == [item.command, *filter(None, [item.alternative])]
    return [command.removeprefix("watchbill ").replace(f" {item.id}", "") for command in commands]


def simulate_lost_command(core_harness, result, **options):
    core_harness.submit_run(
        {"isolation": "worktree", "tasks": [{"id": "a", "run": "x", "runsOn": "far"}]}, **options
    )
    while core_harness.launched_turns[-1].kind == "chore":
        core_harness.end_turn(build_completed_result(), step_result=e.StepResult("commit"))
    core_harness.post_events(e.WorkerAssigned(RUN_ID, core_harness.launched_turns[-1].id, "one"))
    core_harness.end_turn(result)


def test_accept_is_not_offered_while_the_changes_are_on_a_worker(core_harness):
    simulate_lost_command(core_harness, WORKER_LOST_RESULT, repository=RunRepository("", "", "", ""))
    assert list_suggested_commands(core_harness) == ["resolve fail|resume|retry"]
    with pytest.raises(RequestError, match="CHANGES_ON_WORKER"):
        core_harness.run_command(operator_commands.resolve_tickets, 0, "accept")


def test_every_resolution_is_offered_for_a_lost_remote_command_without_a_worktree(core_harness):
    simulate_lost_command(core_harness, WORKER_LOST_RESULT)
    assert list_suggested_commands(core_harness) == ["resolve accept|fail|resume|retry"]


def test_resume_is_not_offered_for_a_command_whose_worker_has_responded(core_harness):
    simulate_lost_command(core_harness, LOST_RESULT, repository=RunRepository("", "", "", ""))
    assert list_suggested_commands(core_harness) == ["resolve accept|fail|retry"]
    with pytest.raises(RequestError, match="CANNOT_RESUME"):
        core_harness.run_command(operator_commands.resolve_tickets, 0, "resume")


def test_accept_is_not_offered_for_a_task_that_never_ran(core_harness):
    core_harness.submit_run([{"id": "a", "run": "x"}, {"id": "b", "dependencies": "a"}])
    core_harness.configure_project(agents={"implement": {"enabled": False}})
    core_harness.end_turn(build_completed_result())
    assert list_suggested_commands(core_harness) == ["resolve fail|resume|retry"]
    with pytest.raises(RequestError, match="NOTHING_TO_ACCEPT"):
        core_harness.run_command(operator_commands.resolve_tickets, 1, "accept")


def test_a_ticket_that_a_reviewer_escalated_can_be_answered_or_resolved(core_harness):
    core_harness.submit_run([{"id": "a", "acceptanceCriteria": "Is correct"}])
    core_harness.end_turn(build_completed_result())
    core_harness.call_tool(
        core_harness.launched_turns[-1], verdicts.record_verdict, Verdict("escalate", "a matter of taste")
    )
    core_harness.end_turn(build_completed_result())
    assert list_suggested_commands(core_harness) == ["answer TEXT", "resolve accept|fail|resume|retry"]
