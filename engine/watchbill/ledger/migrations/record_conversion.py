"""The part of migration 0002 that converts the JSON in `body` columns from format 1.

It works on plain JSON, so later changes to the record classes cannot affect it. A body that is not valid
JSON is left as it is: it quarantines only its own run, until `reset`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec import json

from watchbill.ledger.migrations import renamed_keys, ticket_backfill
from watchbill.ledger.migrations.row_batches import decode_object, read_batches, update_rows

# A subquery is one index lookup per row, whereas a join could rescan `tasks` for each batch.
_TASK_BODY = "(SELECT body FROM tasks WHERE tasks.run = tickets.run AND tasks.seq = tickets.seq)"


def convert_records() -> None:
    """Rewrite every record whose keys differ between formats 1 and 2."""
    _convert_table("tickets", ("run", "seq"), convert_ticket, _TASK_BODY)
    _convert_table("turns", ("run", "ticket", "number"), renamed_keys.convert_turn)
    _convert_table("runs", ("id",), renamed_keys.convert_run)
    _convert_table("sessions", ("run", "id"), renamed_keys.convert_session)
    _convert_table("messages", ("run", "box", "id"), renamed_keys.convert_message)
    _convert_table("shared", ("kind", "key"), _convert_shared_record, "kind")


def _convert_table(
    table_name: str, key_names: Sequence[str], convert_record: Callable[..., Any], *sql_arguments: str
) -> None:
    """Replace each record of `table_name`, whose primary key columns are `key_names`, with the result of
    `convert_record`.

    `convert_record` receives the record, followed by the values of the SQL expressions in `sql_arguments`.
    """
    connection, key_length = op.get_bind(), len(key_names)
    table = sa.table(table_name, *map(sa.column, (*key_names, "body")))
    query = sa.select(table, *(sa.literal_column(sql).label(None) for sql in sql_arguments))
    for rows in read_batches(connection, query, key_length):
        updates = []
        for row in rows:
            body, *arguments = row[key_length:]
            if record := decode_object(body):
                updates.append((row[:key_length], {"body": json.encode(convert_record(record, *arguments))}))
        update_rows(connection, table_name, key_names, updates)


def convert_ticket(ticket: dict[str, Any], task_body: bytes | None) -> Any:
    """Return the format 2 form of `ticket`, whose task has the stored body `task_body`."""
    with suppress(AttributeError, TypeError):  # A field has the wrong type, so the ticket stays corrupt.
        ticket["steps"] = ticket_backfill.list_pipeline_steps(ticket, decode_object(task_body) or {})
        ticket_backfill.correct_stashed_step(ticket)
        ticket_backfill.add_causes(ticket)
    return renamed_keys.convert_ticket(ticket)


def _convert_shared_record(record: dict[str, Any], kind: str) -> Any:
    convert_record = renamed_keys.SHARED_CONVERTERS.get(kind)
    return convert_record(record) if convert_record else record
