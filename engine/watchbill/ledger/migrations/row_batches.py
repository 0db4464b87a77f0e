"""Reading and updating a table of any size in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from msgspec import DecodeError, json

BATCH_ROW_COUNT = 500
DECODE_ERRORS = (DecodeError, UnicodeDecodeError, TypeError)
"""What decoding raises for a corrupt or missing `body`."""

Row = sa.Row[*tuple[Any, ...]]


def read_batches(
    connection: sa.Connection, query: sa.Select[*tuple[Any, ...]], key_length: int
) -> Iterator[Sequence[Row]]:
    """Execute `query` on `connection` and yield its rows in batches, ordered by the first `key_length`
    columns, which must be unique.

    No cursor is open between batches, so the caller may update the rows that it has received.
    """
    key_columns = list(query.selected_columns)[:key_length]
    first_page = page = query.order_by(*key_columns).limit(BATCH_ROW_COUNT)
    while rows := connection.execute(page).all():
        yield rows
        page = first_page.where(sa.tuple_(*key_columns) > tuple(rows[-1][:key_length]))


def update_rows(
    connection: sa.Connection,
    table_name: str,
    key_names: Sequence[str],
    updates: Sequence[tuple[Sequence[object], Mapping[str, object]]],
) -> None:
    """Apply `updates` to the table `table_name` through `connection`.

    Each update pairs the values of the columns `key_names` with the new values of other columns.
    """
    if not updates:
        return
    table = sa.table(table_name, *map(sa.column, (*key_names, *updates[0][1])))
    parameter_names = [f"key_{name}" for name in key_names]
    conditions = [table.c[name] == sa.bindparam(f"key_{name}") for name in key_names]
    parameters = [{**dict(zip(parameter_names, key, strict=True)), **values} for key, values in updates]
    connection.execute(table.update().where(*conditions), parameters)


def decode_object(body: Any) -> dict[str, Any] | None:
    """Return the JSON object in `body`, or None if `body` is missing or holds anything else."""
    with suppress(*DECODE_ERRORS):
        return json.decode(body, type=dict[str, Any])
    return None
