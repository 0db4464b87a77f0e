import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec import NODEFAULT, structs

from watchbill import Engine
from watchbill.core.model.ticket import DONE, Ticket
from watchbill.errors import UnavailableError
from watchbill.graphs.plan import Limits
from watchbill.graphs.structs import FrozenStruct, MutableStruct
from watchbill.ledger import schema
from watchbill.ledger.codec import encode_record, try_decode_record
from watchbill.ledger.database import Ledger


def test_the_migrations_build_the_schema_and_every_commit_is_synced(tmp_path):
    with (
        closing(Ledger.open_for_writing(tmp_path / "a ledger?.db")) as ledger,
        ledger.engine.connect() as connection,
    ):
        context = MigrationContext.configure(connection)
        assert (context.get_current_revision(), compare_metadata(context, schema.metadata)) == (
            schema.FORMAT_VERSION,
            [],
        )
        settings = [
            connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")
        ]
    assert settings == ["wal", 2]


@pytest.mark.parametrize("open_ledger", [Ledger.open_for_reading, Ledger.open_for_writing])
def test_a_ledger_from_a_newer_version_is_rejected_unmodified(tmp_path, open_ledger):
    path = tmp_path / "ledger.db"
    Ledger.open_for_writing(path).close()
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    before = path.read_bytes()
    with pytest.raises(UnavailableError, match="LEDGER_TOO_NEW"):
        open_ledger(path)
    assert path.read_bytes() == before


def test_a_file_that_is_not_a_ledger_is_rejected_unmodified(tmp_path):
    path = tmp_path / "ledger.db"
    path.write_text("someone's notes, " * 100)
    with pytest.raises(UnavailableError, match="LEDGER_UNAVAILABLE"):
        Ledger.open_for_writing(path)
    assert path.read_text() == "someone's notes, " * 100


def test_reading_a_home_with_no_ledger_creates_nothing(tmp_path):
    with closing(Ledger.open_for_reading(tmp_path / "ledger.db")) as ledger, ledger.open_snapshot() as reader:
        assert (reader.list_run_ids(10), list(tmp_path.iterdir())) == ([], [])


def test_defaults_omitted_from_stored_records_are_part_of_the_format():
    """Changing a default would change the meaning of every stored record, so it requires a migration."""

    def get_truthy_defaults(record_type):
        defaults = {
            field.name: field.default
            for field in structs.fields(record_type)
            if field.default is not NODEFAULT
        }
        return {name: value for name, value in defaults.items() if value}

    assert {
        record_type.__name__: defaults
        for record_type in (*FrozenStruct.__subclasses__(), *MutableStruct.__subclasses__())
        if (defaults := get_truthy_defaults(record_type))
    } == {
        "Limits": {"max_stalled_restarts": 2},
        "Loop": {"max_iterations": 5},
        "OutputReference": {"is_typed": True},
        "Task": {"priority": 1, "limits": Limits(), "join": "all"},
        "Ticket": {"state": "pending"},
        "Turn": {"step": "work"},
    }


def test_a_corrupt_key_does_not_decode_as_the_default():
    body = encode_record(Ticket("run", 0, "id", state=DONE))
    assert (
        try_decode_record(Ticket, body).state,
        try_decode_record(Ticket, body.replace(b"state", b"stbte")),
    ) == (DONE, None)


async def test_an_input_of_a_subclass_of_str_is_stored_as_its_text(cli_runner):
    class Version(str):
        pass

    async with Engine(functions={"echo": lambda task: task.inputs["version"]}) as engine:
        graph = {"inputs": {"version": None}, "tasks": [{"id": "a", "call": "echo"}]}
        run = await engine.run(graph, inputs={"version": Version("1.10")})
    assert run.tickets[0].output == "1.10"
