"""Ledger behaviour that is the same in SQLite and in PostgreSQL."""

from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from tests.support.core_harness import RUN_ID, CoreHarness, build_completed_result
from tests.support.postgres import open_ledger_as_leader
from watchbill.core.model.change_set import BackendPause, ChangeSet, PublishedProject
from watchbill.errors import UnavailableError
from watchbill.ledger import pruning, schema
from watchbill.ledger.database import Ledger
from watchbill.ledger.postgres import store

GRAPH = {"tasks": [{"id": "a", "run": "x"}, {"id": "b", "run": "x"}]}
SPECIAL_STRINGS = [
    "\0",
    "a\0b",
    "\x01\x01",
    "\x01\x02\0",
    'a "b", {c}',
    "\\",
    "\\x00",
    "NULL",
    " é🙂\n",
    "%s $1 '",
]
# In this collation 10 sorts after 9a, so ids with a common prefix are not contiguous.
NUMERIC_COLLATION = "LOCALE_PROVIDER icu ICU_LOCALE 'en-u-kn'"


@pytest.fixture(params=["sqlite", "postgresql"])
def core_harness(request, tmp_path):
    is_postgres = request.param == "postgresql"
    ledger = (
        open_ledger_as_leader(request.getfixturevalue("postgres").reset_database(NUMERIC_COLLATION))
        if is_postgres
        else None
    )
    with closing(CoreHarness(tmp_path, ledger)) as core_harness:
        yield core_harness


def dump_tables(ledger):
    with ledger.begin_transaction() as connection:
        tables = set(schema.metadata.tables.values()) - {schema.leader}
        return {table.name: rows for table in tables if (rows := set(connection.execute(select(table))))}


def test_migrations_build_the_schema_and_a_newer_format_is_rejected(core_harness):
    with core_harness.ledger.begin_transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UnavailableError, match="LEDGER_TOO_NEW"):
        core_harness.ledger.read_format_version()


def test_any_text_round_trips_and_matches_only_itself(core_harness):
    changes = ChangeSet(0.1 + 0.2)
    for text in SPECIAL_STRINGS:
        changes.append_journal(RUN_ID, "run", text, "note", "", text)
        changes.shared[BackendPause, text] = BackendPause(text, "a", 1, "")
    changes.append_journal(RUN_ID, "run", "", "note", "")
    core_harness.batch_processor.writer.commit_changes(changes)
    assert core_harness.read_journal() == changes.journal

    core_harness.batch_processor.writer.commit_changes(ChangeSet(0, shared={(BackendPause, "\0"): None}))
    with core_harness.ledger.open_snapshot() as reader:
        assert list(reader.get_shared_records(BackendPause)) == sorted(SPECIAL_STRINGS[1:])
        assert [len(reader.list_journal_entries(RUN_ID, subjects=[text])) for text in SPECIAL_STRINGS] == [
            1
        ] * len(SPECIAL_STRINGS)
        assert reader.find_ids_by_prefix("\0", 5) == []


def test_prefix_search_is_independent_of_the_database_collation(core_harness):
    for run_id in ("123456789abc", "12a456789abc", "2aaaaaaaaaaa"):
        core_harness.submit_run(GRAPH, run_id)
    with core_harness.ledger.open_snapshot() as reader:
        run_ids = {match.id for match in reader.find_ids_by_prefix("12", 10) if match.kind == "run"}
    assert run_ids == {"123456789abc", "12a456789abc"}


def test_a_split_commit_is_complete_and_the_last_row_with_a_duplicate_key_wins(core_harness, monkeypatch):
    monkeypatch.setattr(store, "_MAX_STATEMENT_BYTES", 100)
    core_harness.submit_run(GRAPH)
    core_harness.end_turn(build_completed_result(bytes(range(256))), core_harness.launched_turns[0])
    core_harness.end_turn(build_completed_result(b""), core_harness.launched_turns[1])
    core_harness.batch_processor.writer.commit_changes(
        ChangeSet(0, published_projects=[(PublishedProject("p", name), None) for name in "xy"])
    )
    assert [core_harness.ledger.read_output(RUN_ID, seq).content for seq in (0, 1)] == [
        bytes(range(256)),
        b"",
    ]
    with core_harness.ledger.open_snapshot() as reader:
        assert reader.get_project("p").generation == "y"


def test_a_rejected_commit_writes_nothing(core_harness):
    core_harness.submit_run(GRAPH, key="taken")
    before = dump_tables(core_harness.ledger)
    with pytest.raises(Exception, match=r"(?i)unique"):
        core_harness.submit_run(GRAPH, "f" * 12, key="taken")
    assert dump_tables(core_harness.ledger) == before
    core_harness.submit_run(GRAPH, "f" * 12)


def test_a_snapshot_does_not_see_a_later_commit(core_harness):
    with core_harness.ledger.open_snapshot() as reader:
        assert reader.list_run_ids(5) == []
        core_harness.submit_run(GRAPH)
        assert reader.list_run_ids(5) == []


def test_a_backup_is_one_sqlite_file_with_everything_but_the_leaders_secrets(
    core_harness, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    core_harness.submit_run(GRAPH, key="a\0b")
    core_harness.end_turn(build_completed_result(b"\0\xff"))
    pruning.create_backup(core_harness.ledger, Path("copy.db"))
    assert [path.name for path in tmp_path.glob("*copy*")] == ["copy.db"]
    with (
        closing(Ledger.open_for_reading(tmp_path / "copy.db")) as copy,
        copy.begin_transaction() as connection,
    ):
        assert dump_tables(copy) == dump_tables(core_harness.ledger)
        assert connection.execute(select(schema.leader)).all() == []


def test_pruning_removes_all_of_one_run_and_only_unused_generations(core_harness):
    core_harness.submit_run(GRAPH, "f" * 12)
    (core_harness.directory / "agents/implement.yaml").write_text('{"id": "implement"}')
    core_harness.configure_project()
    before = dump_tables(core_harness.ledger)
    core_harness.submit_run(GRAPH)
    pruning.delete_run(core_harness.ledger, RUN_ID)
    assert dump_tables(core_harness.ledger).keys() == before.keys()
    assert RUN_ID not in str(dump_tables(core_harness.ledger))
    assert pruning.delete_unused_generations(core_harness.ledger) == 0
    pruning.delete_run(core_harness.ledger, "f" * 12)
    assert pruning.delete_unused_generations(core_harness.ledger) == 1
    assert len(dump_tables(core_harness.ledger)["generations"]) == 1


@pytest.mark.parametrize("row_count", [15, 16, 17, 50])
def test_a_commit_stores_any_number_of_rows_in_order(core_harness, row_count):
    core_harness.submit_run(
        {"maxConcurrency": row_count, "tasks": [{"id": f"t{n}", "run": "x"} for n in range(row_count)]}
    )
    with core_harness.ledger.open_snapshot() as reader:
        tickets = reader.list_tickets(RUN_ID)
        started = [
            entry.subject for _, entry in reader.list_journal_entries(RUN_ID) if entry.event == "start"
        ]
        assert [task.id for task in reader.list_tasks(RUN_ID)] == [f"t{n}" for n in range(row_count)]
        assert [turn.ticket for turn in reader.list_turns(RUN_ID)] == [*range(row_count)]
    assert started == [ticket.id for ticket in tickets if ticket.state == "running"]
    assert len(started) == row_count


def test_pruning_the_latest_run_does_not_reuse_journal_sequence_numbers(core_harness):
    core_harness.submit_run(GRAPH)
    with core_harness.ledger.open_snapshot() as reader:
        last_seq = reader.get_last_journal_seq()
    pruning.delete_run(core_harness.ledger, RUN_ID)
    with core_harness.ledger.open_snapshot() as reader:
        assert (reader.list_journal_entries(RUN_ID), reader.get_last_journal_seq() > last_seq) == ([], True)
