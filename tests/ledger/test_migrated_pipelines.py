"""Tickets that release 0.1.0 left in the middle of their pipelines."""

import itertools
import json
from contextlib import closing

import pytest

from tests.ledger.record_comparison import list_differences
from tests.support.core_harness import RUN_ID, CoreHarness, build_completed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration.verdicts import record_verdict
from watchbill.core.model.events import RunProcessesKilled, StashSucceeded, StepResult
from watchbill.core.model.state_machine import Cause
from watchbill.core.model.ticket import Ticket, Verdict
from watchbill.core.pipeline.steps import compile_pipeline
from watchbill.graphs.plan import Task
from watchbill.ledger.codec import decode_record
from watchbill.ledger.database import Ledger
from watchbill.ledger.migrations.record_conversion import convert_ticket

SEED_COUNT = 40
MAX_ROUND_COUNT = 100
STEPS_AFTER_WORK = {"commit", "check", "review", "merge", "recheck", "land"}


def migrate_ticket(ticket_fields, task_fields=None):
    """Return the migrated ticket and the task that have these format 1 fields."""
    task = {"id": "a", "title": "a", "kind": "agent", "target": "x", **(task_fields or {})}
    task_body = json.dumps(task).encode()
    ticket = convert_ticket({"run": RUN_ID, "seq": 0, "id": "0", **ticket_fields}, task_body)
    return decode_record(Ticket, json.dumps(ticket).encode(), RUN_ID), decode_record(Task, task_body, RUN_ID)


def test_a_migrated_ticket_has_the_pipeline_of_a_new_one():
    task_options = {
        "kind": "run",
        "when": "x",
        "approval": True,
        "checks": [{"name": "x", "command": "x"}],
        "reviewer": "review",
        "for_each": {},
    }
    locations = [
        None,
        {"directory": "/x"},
        {"tree": "tree"},
        {"tree": "a"},
        {"tree": "a", "lands_in": "tree"},
    ]
    for location, kind, *selectors in itertools.product(
        locations, [None, "item", "lead", "goal check"], *[(False, True)] * len(task_options)
    ):
        if kind == "goal check" and location and "lands_in" in location:
            continue  # A goal check works where its lead does.
        task_fields = dict(itertools.compress(task_options.items(), selectors))
        if kind == "lead" and "kind" in task_fields:
            continue  # A lead is always an agent.
        ticket, task = migrate_ticket({"place": location, "link": kind and {"origin": kind}}, task_fields)
        migrated_steps = ticket.pipeline.steps
        compile_pipeline(ticket, task)
        assert migrated_steps == ticket.pipeline.steps, (location, kind, task_fields)


@pytest.mark.parametrize(
    ("state", "code", "message", "expected_cause"),
    [
        ("waiting", "CHILDREN", "", Cause.CHILDREN),
        ("waiting", "MESSAGES", "", Cause.MESSAGES),
        ("waiting", "ATTACHED", "", Cause.ATTACHMENT),
        ("ready", "ATTACHED", "", None),
        ("running", "WORKER", "", Cause.WORKER),
        ("needs_human", "GIT_FAILED", "", Cause.GIT_FAILURE),
        ("needs_human", "TAKEN_OVER", "", Cause.TAKEOVER),
        ("cancelled", "CANCEL_REQUESTED", "", Cause.DEADLINE),
        ("cancelled", "CLEANUP_DEFERRED", "", Cause.DEADLINE),
        ("cancelled", "PARENT_ENDED", "the ticket that asked for it has ended", Cause.PARENT_ENDED),
        ("cancelled", "PARENT_ENDED", "the ticket that asked for it was accepted", None),
        ("failed", "EXIT_STATUS", "", None),
    ],
)
def test_a_reason_gets_the_cause_that_its_code_implied(state, code, message, expected_cause):
    reason = {"code": code, "message": message}
    ticket, _ = migrate_ticket({"state": state, "reason": dict(reason), "ending": dict(reason)})
    assert (ticket.reason.cause, ticket.pending_cancellation.cause) == (expected_cause, expected_cause)


def read_run(harness):
    with harness.ledger.open_snapshot() as reader:
        return reader.get_run(RUN_ID), reader.list_tickets(RUN_ID), reader.list_turns(RUN_ID)


def finish_run(harness):
    """Complete every turn, and act as the operator whenever the run is quiescent, until it is done."""
    for _ in range(MAX_ROUND_COUNT):
        run, tickets, turns = read_run(harness)
        if run.state == "done":
            return
        if run.is_killing_processes:
            harness.post_events(RunProcessesKilled(RUN_ID))
        elif run.pending_stash:
            harness.post_events(StashSucceeded(RUN_ID, run.pending_stash.name))
        elif turn := next((turn for turn in turns if turn.outcome is None), None):
            complete_turn(harness, turn, tickets)
        elif run.quiesced_at is None:
            harness.advance_clock(3600)
        else:
            unblock_run(harness, run, tickets)
    pytest.fail(f"the run is {run.state} after {MAX_ROUND_COUNT} rounds: {tickets}")


def complete_turn(harness, turn, tickets):
    ticket = tickets[turn.ticket]
    if ticket.kind == "review" and turn.kind == "agent" and not (turn.kill_reason or ticket.verdict):
        action = "revise" if tickets[ticket.parent_seq].conversation.feedback else "accept"
        harness.call_tool(turn, record_verdict, Verdict(action, "as required"))
    harness.end_turn(
        build_completed_result(b"output"),
        turn,
        step_result=StepResult("commit", "target") if turn.kind == "chore" else None,
    )


def unblock_run(harness, run, tickets):
    if run.state in ("paused", "stopped"):
        harness.run_command(operator_commands.resume_run, max_cost=1000)
    elif (ticket := next((ticket for ticket in tickets if ticket.needs_operator), None)) is None:
        harness.run_command(operator_commands.retry_tickets, None)
    elif ticket.step == "approval":
        harness.run_command(operator_commands.approve_tickets, ticket.seq)
    elif ticket.conversation.question:
        harness.run_command(operator_commands.answer_ticket, ticket.seq, "continue")
    else:
        harness.run_command(operator_commands.resolve_tickets, ticket.seq, "retry")


@pytest.mark.slow
def test_simulated_runs_are_intact_and_finish_without_repeating_work(previous_release, tmp_path):
    dumps = previous_release.call_function("write_simulated_ledgers", tmp_path, SEED_COUNT)
    covered_steps = set()
    for path, old_tables in dumps.items():
        ledger = Ledger.open_for_writing(path)
        assert list_differences(old_tables, ledger) == []
        with closing(CoreHarness(path.with_suffix(".project"), ledger)) as harness:
            harness.now = max(row["at"] for row in old_tables["journal"].values())
            finish_run(harness)
        old_tickets = [row["record"] for row in old_tables["tickets"].values()]
        active_tickets = [
            ticket for ticket in old_tickets if ticket["state"] in ("running", "checking", "merging")
        ]
        covered_steps |= {ticket["step"] for ticket in active_tickets}
        completed_seqs = {
            ticket["seq"]
            for ticket in active_tickets
            if ticket["step"] in STEPS_AFTER_WORK and not ticket["feedback"]
        }
        repeated_turns = [
            turn for turn in harness.launched_turns if turn.step == "work" and turn.ticket in completed_seqs
        ]
        assert repeated_turns == [], path
    assert covered_steps >= {"when", "gather", "worktree", "work", *STEPS_AFTER_WORK}
