"""The part of migration 0002 that stores each run's graph as edges and task keys.

It reads and writes the field names of format 1, so it must run before any record is converted.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice

import sqlalchemy as sa
from alembic import op
from msgspec import json

from watchbill.ledger.migrations.row_batches import (
    BATCH_ROW_COUNT,
    DECODE_ERRORS,
    decode_object,
    read_batches,
    update_rows,
)

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_TASKS = sa.table("tasks", *map(sa.column, ("run", "seq", "name", "scope", "iteration", "body")))
_TICKETS = sa.table("tickets", sa.column("run"), sa.column("seq"), sa.column("body", sa.LargeBinary))
_PATCHED_ORIGINS = ("item", "submitted", "delegation")


@dataclass(slots=True)
class _Task:
    dependencies: tuple[str, ...] = ()


@dataclass(slots=True)
class _Link:
    origin: str
    parent: int | None = None
    request: str | None = None
    needs: dict[str, int] = field(default_factory=dict)
    batch: tuple[int, ...] = ()


@dataclass(slots=True)
class _Ticket:
    link: _Link | None = None


@dataclass(slots=True)
class _Node:
    seq: int
    name: str
    dependencies: tuple[str, ...]
    link: _Link | None
    has_ticket: bool
    """False if the ticket's row is missing or corrupt."""
    iteration: int = 0


def upgrade_graphs() -> None:
    """Create the `edges` table and the key columns of `tasks`, and fill them for every run."""
    edges = op.create_table(
        "edges",
        sa.Column("run", _TEXT, autoincrement=False, nullable=False),
        sa.Column("target", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("run", "target", "position"),
        sqlite_with_rowid=False,
    )
    op.add_column("tasks", sa.Column("scope", sa.Integer()))
    op.add_column("tasks", sa.Column("iteration", sa.Integer(), nullable=False, server_default="0"))
    has_scope = sa.text("scope IS NOT NULL")
    op.create_index(
        "tasks_by_key",
        "tasks",
        ["run", "scope", "iteration", "name"],
        sqlite_where=has_scope,
        postgresql_where=has_scope,
    )
    connection = op.get_bind()
    for run_id in connection.scalars(sa.select(_TASKS.c.run).distinct()).all():
        nodes = list(_read_nodes(connection, run_id))
        edge_rows = _build_edge_rows(run_id, nodes)
        while batch := list(islice(edge_rows, BATCH_ROW_COUNT)):
            connection.execute(edges.insert(), batch)
        if any(node.link for node in nodes):
            _write_scopes(connection, run_id, nodes, _number_iterations(nodes))


def _read_nodes(connection: sa.Connection, run_id: str) -> Iterator[_Node]:
    """Yield the tasks of the run `run_id` in sequence order, read through `connection`.

    A corrupt body is left unchanged, for `reset` to repair.
    """
    task, ticket = _TASKS.c, _TICKETS.c
    ticket_body = sa.select(ticket.body).where(ticket.run == task.run, ticket.seq == task.seq)
    query = sa.select(task.seq, task.name, task.body, ticket_body.scalar_subquery()).where(task.run == run_id)
    for seq, name, task_body, body in chain.from_iterable(read_batches(connection, query, 1)):
        node = _Node(seq, name, (), None, has_ticket=False)
        with suppress(*DECODE_ERRORS):
            node.dependencies = json.decode(task_body, type=_Task).dependencies
        with suppress(*DECODE_ERRORS):
            node.link, node.has_ticket = json.decode(body, type=_Ticket).link, True
        yield node


def _build_edge_rows(run_id: str, nodes: list[_Node]) -> Iterator[dict[str, object]]:
    top_level_seqs = {node.name: node.seq for node in reversed(nodes) if node.link is None}
    for node in nodes:
        if not node.has_ticket:  # Its scope is unknown, so its dependencies cannot be resolved.
            continue
        seq_by_name = node.link.needs if node.link else top_level_seqs
        for position, name in enumerate(node.dependencies):
            if name in seq_by_name:
                yield {"run": run_id, "target": node.seq, "position": position, "source": seq_by_name[name]}


def _number_iterations(nodes: list[_Node]) -> Counter[int]:
    """Set the `iteration` of each of `nodes`, and return the number of iterations of each scope.

    The tasks of one patch are consecutive, have distinct names, and came from the same request.
    """
    iteration_counts, names, previous_key = Counter[int](), set[str](), None
    for node in nodes:
        link = node.link
        if link is None or link.parent is None or link.origin not in _PATCHED_ORIGINS:
            continue
        batch = link.batch or (node.seq,) if link.origin == "delegation" else ()
        patch_key = (link.origin, link.parent, link.request, batch)
        if patch_key != previous_key or node.name in names:
            iteration_counts[link.parent] += 1
            names.clear()
        names.add(node.name)
        node.iteration, previous_key = iteration_counts[link.parent], patch_key
    return iteration_counts


def _write_scopes(
    connection: sa.Connection, run_id: str, nodes: list[_Node], iteration_counts: Counter[int]
) -> None:
    """Write the scope and iteration of each of `nodes`, and the `iteration_counts` of their scopes, to the
    rows of `run_id` through `connection`.
    """
    node_by_seq = {node.seq: node for node in nodes if node.has_ticket}
    query = sa.select(_TICKETS.c.seq, _TICKETS.c.body).where(_TICKETS.c.run == run_id)
    for rows in read_batches(connection, query, 1):
        task_updates, ticket_updates = [], []
        for seq, body in rows:
            if (node := node_by_seq.get(seq)) is None or not (ticket := decode_object(body)):
                continue
            if seq in iteration_counts:
                ticket["iteration_count"] = iteration_counts[seq]
            if node.link:
                ticket["link"].pop("needs", None)
                ticket["link"]["iteration"] = node.iteration
                task_updates.append(((run_id, seq), {"scope": node.link.parent, "iteration": node.iteration}))
            ticket_updates.append(((run_id, seq), {"body": json.encode(ticket)}))
        update_rows(connection, "tasks", ("run", "seq"), task_updates)
        update_rows(connection, "tickets", ("run", "seq"), ticket_updates)
