"""A typed task is done only with a valid value from its latest attempt."""

import json

import pytest

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result, build_failed_result
from watchbill.core import operator_commands, run_restoration
from watchbill.core.collaboration import authorization, delegation, verdicts
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.model.ticket import Verdict
from watchbill.core.pipeline import typed_outputs
from watchbill.errors import RequestError

SCHEMA = {"type": "object", "required": ["kind"], "properties": {"kind": {"enum": ["bug", "feature"]}}}
BUG, FEATURE = {"kind": "bug"}, {"kind": "feature"}


@pytest.fixture
def model_harness(core_harness):
    """The harness with a backend whose agents are models, which must call `submit_output`."""
    core_harness.configure_project(backend="claude")
    return core_harness


def start_typed_task(harness, **fields):
    harness.submit_run([{"id": "triage", "output": SCHEMA, "retries": 0, **fields}])
    return harness.launched_turns[-1]


def submit_output(harness, value):
    harness.call_tool(
        harness.launched_turns[-1],
        lambda caller: typed_outputs.submit_output(caller.run_context, caller.ticket, value),
    )


def get_ticket(harness):
    return harness.get_run_view().tickets[0]


def assert_done_with(harness, expected_output):
    assert (get_ticket(harness).state, get_ticket(harness).output) == ("done", expected_output)


def assert_output_missing(harness):
    """Complete the latest turn of `harness` with JSON in prose, and assert that the attempt fails."""
    harness.end_turn(build_completed_result(json.dumps(BUG).encode()))
    ticket = get_ticket(harness)
    assert (ticket.state, ticket.reason.partition(":")[0]) == ("failed", "INVALID_OUTPUT")


def resolve_ticket(harness, action, output_json=None):
    harness.run_command(operator_commands.resolve_tickets, 0, action, output_json=output_json)


def test_an_invalid_submission_is_refused_and_the_last_valid_one_is_the_output(model_harness):
    start_typed_task(model_harness)
    submit_output(model_harness, BUG)
    submit_output(model_harness, FEATURE)
    with pytest.raises(RequestError, match=r"\$\.kind: 'chore' is not one of \['bug', 'feature'\]"):
        submit_output(model_harness, {"kind": "chore"})
    model_harness.end_turn(build_completed_result(b"It is a feature."))
    assert_done_with(model_harness, FEATURE)


def test_a_models_answer_is_never_parsed_and_its_session_gets_another_attempt(model_harness):
    first_turn = start_typed_task(model_harness, retries=1)
    model_harness.end_turn(build_completed_result(json.dumps(BUG).encode()))
    second_turn = model_harness.launched_turns[-1]
    assert (second_turn.number, second_turn.session, second_turn.resumed) == (2, first_turn.session, True)
    assert_output_missing(model_harness)


def test_a_model_may_end_its_turn_silently_after_submitting(model_harness):
    start_typed_task(model_harness)
    submit_output(model_harness, BUG)
    model_harness.end_turn(build_failed_result(FailureCode.EMPTY_ANSWER))
    assert_done_with(model_harness, BUG)


@pytest.mark.parametrize("action", ["accept", "resume"])
def test_a_submitted_value_survives_the_loss_of_the_engine_and_the_turn(model_harness, action):
    start_typed_task(model_harness)
    submit_output(model_harness, BUG)
    model_harness.restart_engine()
    model_harness.end_turn(LOST_RESULT)
    model_harness.restart_engine()
    resolve_ticket(model_harness, action)
    if action == "resume":
        model_harness.end_turn(build_completed_result(b"Finished."))
    assert_done_with(model_harness, BUG)


def test_a_submitted_value_survives_a_provider_failure_and_a_wait_for_a_child(model_harness):
    start_typed_task(model_harness, assignee="executor", reviewer=False)
    submit_output(model_harness, BUG)
    model_harness.end_turn(build_failed_result(FailureCode.RATE_LIMIT))
    model_harness.advance_clock(60)
    parent = model_harness.launched_turns[-1]
    request = delegation.DelegationRequest("implement", "Look")
    model_harness.call_tool(parent, delegation.delegate_task, request, background=True)
    child = model_harness.launched_turns[-1]
    assert "submit_output" not in model_harness.call_tool(child, authorization.list_granted_tools)
    model_harness.end_turn(build_completed_result(b"Waiting."), parent)
    model_harness.end_turn(build_completed_result(b"Found."), child)
    model_harness.advance_clock(60)
    model_harness.end_turn(build_completed_result(b"Finished."))
    assert_done_with(model_harness, BUG)


def fail_turn(harness):
    harness.end_turn(build_failed_result(FailureCode.AGENT_ERROR))


def fail_check(harness):
    harness.end_turn(build_completed_result())
    harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))


def fail_check_after_accept(harness):
    harness.end_turn(LOST_RESULT)
    resolve_ticket(harness, "accept")
    harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))


def reject_in_review(harness):
    harness.end_turn(build_completed_result())
    harness.call_tool(harness.launched_turns[-1], verdicts.record_verdict, Verdict("revise", "Wrong"))
    harness.end_turn(build_completed_result())


def retry_lost_turn(harness):
    harness.end_turn(LOST_RESULT)
    resolve_ticket(harness, "retry")


@pytest.mark.parametrize(
    ("end_attempt", "fields"),
    [
        (fail_turn, {"retries": 1}),
        (fail_check, {"retries": 1, "checks": "check"}),
        (fail_check_after_accept, {"retries": 1, "checks": "check"}),
        (reject_in_review, {"retries": 1, "reviewer": "review"}),
        (retry_lost_turn, {}),
    ],
)
def test_a_value_from_an_earlier_attempt_is_never_used(model_harness, end_attempt, fields):
    start_typed_task(model_harness, **fields)
    submit_output(model_harness, BUG)
    end_attempt(model_harness)
    model_harness.advance_clock(60)
    assert_output_missing(model_harness)


@pytest.mark.parametrize("fields", [{"run": "classify"}, {}], ids=["command", "script agent"])
@pytest.mark.parametrize(
    ("stdout", "expected_message"),
    [
        (b"", "is empty"),
        (b'Here it is: {"kind": "bug"}', "is not JSON"),
        (b'{"kind": "bug"}\n{"kind": "bug"}', "is not JSON"),
        (b'{"kind": "chore"}', "'chore' is not one of"),
    ],
)
def test_invalid_stdout_is_a_failed_attempt(core_harness, fields, stdout, expected_message):
    start_typed_task(core_harness, retries=1, **fields)
    core_harness.end_turn(build_completed_result(stdout))
    (entry,) = [entry for entry in core_harness.read_journal() if entry.event == "requeue"]
    assert entry.detail.startswith("INVALID_OUTPUT")
    assert expected_message in entry.detail
    core_harness.advance_clock(60)
    core_harness.end_turn(build_completed_result(b' {"kind": "bug"}\n'))
    assert_done_with(core_harness, BUG)


def test_a_functions_text_is_a_string_value(core_harness):
    start_typed_task(core_harness, call="work", output={"type": "string"})
    core_harness.end_turn(TurnResult(Outcome.COMPLETED, "return value", output=b"[1]"))
    assert_done_with(core_harness, "[1]")


def test_accept_requires_a_valid_value_which_the_operator_can_supply(core_harness):
    start_typed_task(core_harness, run="deploy", checks="check", retries=1)
    core_harness.end_turn(build_completed_result(json.dumps(BUG).encode()))
    core_harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    core_harness.advance_clock(60)
    core_harness.end_turn(LOST_RESULT)
    for output_json, expected_code in [(None, "OUTPUT_REQUIRED"), ("{}", "INVALID_OUTPUT")]:
        with pytest.raises(RequestError) as raised:
            resolve_ticket(core_harness, "accept", output_json)
        assert (raised.value.code, get_ticket(core_harness).state) == (expected_code, "uncertain")
    resolve_ticket(core_harness, "accept", json.dumps(FEATURE))
    assert get_ticket(core_harness).state == "checking"
    core_harness.end_turn(build_completed_result())
    assert_done_with(core_harness, FEATURE)


def test_accept_refuses_an_output_for_an_untyped_task(core_harness):
    core_harness.submit_run([{"id": "deploy", "run": "deploy"}])
    core_harness.end_turn(LOST_RESULT)
    with pytest.raises(RequestError, match="has no `output` schema"):
        resolve_ticket(core_harness, "accept", "{}")


def test_accept_does_not_use_a_value_that_may_have_been_replaced_after_a_backup(model_harness):
    start_typed_task(model_harness)
    submit_output(model_harness, BUG)
    model_harness.run_command(run_restoration.mark_tickets_uncertain, run=RUN_ID)
    with pytest.raises(RequestError, match="no valid output"):
        resolve_ticket(model_harness, "accept")
