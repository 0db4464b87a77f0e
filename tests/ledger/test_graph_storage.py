"""Edges and task keys in SQLite and PostgreSQL: after patches, after corruption, and from format 1."""

import json
from contextlib import closing

import pytest
from sqlalchemy import MetaData, create_engine

from tests.support.core_harness import RUN_ID, CoreHarness, build_completed_result, build_failed_result
from tests.support.postgres import open_ledger_as_leader
from watchbill.core import operator_commands
from watchbill.core.collaboration import delegation
from watchbill.core.model.events import RunProcessesKilled
from watchbill.core.model.outcome import FailureCode
from watchbill.graphs.plan import Task
from watchbill.ledger import pruning
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.database import Ledger
from watchbill.ledger.postgres.ledger import PostgresLedger
from watchbill.ledger.restore import record_restore
from watchbill.queries.status import list_ticket_views

FAN_IN = [
    {"id": "c", "run": "x", "dependencies": ["b", "a"]},
    {"id": "a", "run": "x"},
    {"id": "b", "run": "x"},
]
FOR_EACH = [{"id": "a", "run": "x"}, {"id": "map", "run": "x", "dependencies": "a", "forEach": ["p", "q"]}]


@pytest.fixture(params=["sqlite", "postgresql"])
def harness(request, tmp_path):
    ledger = (
        open_ledger_as_leader(request.getfixturevalue("database")) if request.param == "postgresql" else None
    )
    with closing(CoreHarness(tmp_path, ledger)) as harness:
        yield harness


def read_graph(ledger, run_id=RUN_ID):
    """Return the run's task keys, and its edges as (task id, seq) lists by target."""
    with ledger.open_snapshot() as reader:
        edges = {target: list(sources.items()) for target, sources in reader.get_edges(run_id).items()}
        return reader.list_task_keys(run_id), edges


def execute_sql(ledger, statement):
    with ledger.begin_transaction() as connection:
        connection.exec_driver_sql(statement)


def repair_run(harness):
    """Assert that the run is corrupt, and repair it."""
    assert harness.batch_processor.quarantine_if_corrupt(RUN_ID)
    with pytest.raises(CorruptRecordError):
        harness.batch_processor.load_run(RUN_ID)
    harness.batch_processor.repair_run(RUN_ID, harness.now)


def test_edges_keep_their_declared_order_and_are_pruned_with_their_run(harness):
    harness.submit_run(FAN_IN)
    harness.submit_run(FAN_IN, "f" * 12)
    expected = ([(None, 0, task_id) for task_id in "cab"], {0: [("b", 2), ("a", 1)]})
    assert read_graph(harness.ledger) == expected
    ticket = harness.get_run_view().tickets[0]
    assert ticket.dependencies == ("b", "a")
    assert ticket.reason == "DEPENDENCIES: waits for b (running), a (running)"
    pruning.delete_run(harness.ledger, RUN_ID)
    assert (read_graph(harness.ledger), read_graph(harness.ledger, "f" * 12)) == (([], {}), expected)


def test_items_share_the_edges_of_their_scope(harness):
    harness.submit_run(FOR_EACH)
    harness.end_turn(build_completed_result())
    assert read_graph(harness.ledger) == (
        [(None, 0, "a"), (None, 0, "map"), (1, 1, "map[1]"), (1, 1, "map[2]")],
        {1: [("a", 0)]},
    )
    harness.restart_engine()
    run_context = harness.batch_processor.engine_state.runs[RUN_ID]
    assert run_context.dependencies.get_dependency_seqs(run_context.tickets[3]) == {"a": 0}
    with harness.ledger.open_snapshot() as reader:
        assert [view.dependencies for view in list_ticket_views(reader, run_context.run, 3)] == [("a",)]


def test_a_second_expansion_is_a_new_iteration_that_replaces_the_first(harness):
    harness.submit_run({"maxRetriesPerTask": 0, "tasks": [FOR_EACH[0], FOR_EACH[1] | {"always": True}]})
    harness.end_turn(build_failed_result(FailureCode.EXIT_STATUS))
    for turn in harness.launched_turns[1:]:
        harness.end_turn(build_completed_result(), turn)
    harness.end_turn(build_completed_result())
    harness.run_command(operator_commands.retry_tickets, None)
    harness.post_events(RunProcessesKilled(RUN_ID))
    harness.end_turn(build_completed_result())
    keys, _ = read_graph(harness.ledger)
    assert keys[2:] == [(1, iteration, f"map[{n}]") for iteration in (1, 2) for n in (1, 2)]
    run_context = harness.batch_processor.engine_state.runs[RUN_ID]
    assert [member.seq for member in run_context.dependencies.list_members(run_context.tickets[1])] == [4, 5]
    assert harness.get_run_view().tickets[1].reason == "ITEMS: waits for map[1] (running), map[2] (running)"


def test_each_request_of_an_agent_is_an_iteration_with_its_own_task_ids(harness):
    lead_session_id = harness.submit_run(None).run.lead
    harness.run_command(operator_commands.send_session_message, lead_session_id, "hello", interrupt=False)
    turn = harness.launched_turns[-1]
    for title in ("first", "second"):
        tasks = [
            Task(id="b", title=title, kind="agent", target="explorer", dependencies=("a",)),
            Task(id="a", title=title, kind="agent", target="explorer"),
        ]
        harness.call_tool(turn, delegation.submit_graph, tasks)
    harness.call_tool(
        turn,
        delegation.delegate_batch,
        [delegation.DelegationRequest("explorer", text) for text in "xy"],
        None,
    )
    keys, edges = read_graph(harness.ledger)
    assert keys[1:] == [
        (0, 1, "b"),
        (0, 1, "a"),
        (0, 2, "b"),
        (0, 2, "a"),
        (0, 3, "explorer-5"),
        (0, 3, "explorer-6"),
    ]
    assert edges == {1: [("a", 2)], 3: [("a", 4)]}
    harness.restart_engine()
    harness.end_turn(
        build_completed_result(b"done"), next(turn for turn in harness.launched_turns if turn.ticket == 4)
    )
    assert [harness.get_run_view().tickets[seq].state == "pending" for seq in (1, 3)] == [True, False]


@pytest.mark.parametrize(
    "corrupting_sql",
    ["DELETE FROM edges WHERE position = 1", "UPDATE edges SET source = 1", "UPDATE edges SET source = 99"],
)
def test_a_corrupt_edge_quarantines_its_run_and_is_rebuilt_by_a_reset(harness, corrupting_sql):
    harness.submit_run(FAN_IN)
    expected = read_graph(harness.ledger)
    execute_sql(harness.ledger, corrupting_sql)
    repair_run(harness)
    assert read_graph(harness.ledger) == expected
    assert not harness.batch_processor.quarantine_if_corrupt(RUN_ID)


def test_a_reset_restores_a_lost_item_to_its_scope(harness):
    harness.submit_run(FOR_EACH)
    harness.end_turn(build_completed_result())
    execute_sql(harness.ledger, "DELETE FROM tickets WHERE seq = 3")
    repair_run(harness)
    run_context = harness.batch_processor.load_run(RUN_ID)
    item = run_context.tickets[3]
    assert (item.state, item.parent_seq, run_context.dependencies.get_dependency_seqs(item)) == (
        "uncertain",
        1,
        {"a": 0},
    )
    assert item in run_context.dependencies.list_members(run_context.tickets[1])


def test_a_ticket_that_is_retried_after_a_restore_waits_for_its_edges(harness):
    harness.submit_run(FAN_IN)
    record_restore(harness.ledger)
    harness.restart_engine()
    harness.run_command(operator_commands.resolve_tickets, 0, "retry")
    assert harness.get_run_view().tickets[0].reason == "DEPENDENCIES: waits for b (uncertain), a (uncertain)"


# The name, dependencies and `link` of each task of a format 1 run; then its expected scope and iteration.
FORMAT_1_TASKS = [
    ("map", ["lead", "a"], None, None, 0),
    ("a", [], None, None, 0),
    ("lead", [], None, None, 0),
    ("map[1]", ["lead", "a"], {"origin": "item", "parent": 0}, 0, 1),
    ("map[2]", ["lead", "a"], {"origin": "item", "parent": 0}, 0, 1),
    ("b", ["a"], {"origin": "submitted", "parent": 2, "request": "r", "needs": {"a": 6}}, 2, 1),
    ("a", [], {"origin": "submitted", "parent": 2, "request": "r"}, 2, 1),
    ("b", ["a"], {"origin": "submitted", "parent": 2, "request": "r", "needs": {"a": 8}}, 2, 2),
    ("a", [], {"origin": "submitted", "parent": 2, "request": "r"}, 2, 2),
    ("x-9", [], {"origin": "delegation", "parent": 2, "request": "s", "batch": [9, 10]}, 2, 3),
    ("x-10", [], {"origin": "delegation", "parent": 2, "request": "s", "batch": [9, 10]}, 2, 3),
    ("x-11", [], {"origin": "delegation", "parent": 2, "request": "t"}, 2, 4),
    ("x-12", [], {"origin": "delegation", "parent": 2, "request": "t"}, 2, 5),
    ("a-review-13", [], {"origin": "review", "parent": 1}, 1, 0),
]


def write_format_1_run(connection, run_id, corrupt_seq=None):
    (metadata := MetaData()).reflect(connection)
    for seq, (name, dependencies, link, *_) in enumerate(FORMAT_1_TASKS):
        task = {"id": name, "title": name, "kind": "run", "target": "x", "dependencies": dependencies}
        ticket = {"run": run_id, "seq": seq, "id": str(seq)} | ({"link": link} if link else {})
        ticket_body = b"{" if seq == corrupt_seq else json.dumps(ticket).encode()
        rows = {
            "tasks": {"ticket": str(seq), "name": name, "body": json.dumps(task).encode()},
            "tickets": {"state": "pending", "kept": True, "wants_person": False, "body": ticket_body},
        }
        for table_name, row in rows.items():
            connection.execute(metadata.tables[table_name].insert(), {"run": run_id, "seq": seq, **row})


@pytest.fixture(params=["sqlite", "postgresql"])
def empty_ledger(request, tmp_path):
    is_shared = request.param == "postgresql"
    url = request.getfixturevalue("postgres").create_database() if is_shared else None
    ledger = (
        PostgresLedger(url) if url else Ledger(create_engine(f"sqlite:///{tmp_path}/ledger.db"), tmp_path)
    )
    with closing(ledger):
        yield ledger


def test_the_migration_derives_edges_and_task_keys_from_format_1(empty_ledger):
    empty_ledger._run_migrations("0001")
    with empty_ledger.begin_transaction() as connection:
        write_format_1_run(connection, RUN_ID)
        write_format_1_run(connection, "corrupt", corrupt_seq=1)
    empty_ledger._run_migrations()
    expected_keys = [(scope, iteration, name) for name, _, _, scope, iteration in FORMAT_1_TASKS]
    expected_edges = {0: [("lead", 2), ("a", 1)], 5: [("a", 6)], 7: [("a", 8)]}
    assert read_graph(empty_ledger) == read_graph(empty_ledger, "corrupt") == (expected_keys, expected_edges)
    with empty_ledger.open_snapshot() as reader:
        tickets = reader.list_tickets(RUN_ID)
    assert [ticket.iteration_count for ticket in tickets[:4]] == [1, 0, 5, 0]
    assert [(ticket.parent_seq, ticket.provenance.iteration) for ticket in tickets[3:]] == [
        key[:2] for key in expected_keys[3:]
    ]
