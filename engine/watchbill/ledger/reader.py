"""Ledger queries. Each uses an index, so its cost does not grow with the history.

The most frequent statements, by key and by ticket, are cached: building one takes longer than executing it.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeVar

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Executable,
    Result,
    Table,
    and_,
    bindparam,
    func,
    or_,
    select,
    text,
    true,
)

from watchbill.catalog.generation import Generation
from watchbill.core.model.change_set import JournalEntry, PublishedProject
from watchbill.core.model.message import MailboxAddress, Message
from watchbill.core.model.run import ENDED, Run, RunState
from watchbill.core.model.session import Session
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.turn import Turn
from watchbill.graphs.plan import Plan, Task
from watchbill.graphs.task_paths import get_local_id
from watchbill.ledger import schema as s
from watchbill.ledger.codec import CorruptRecordError, decode_record, decode_records, try_decode_record

T = TypeVar("T")
SeqFilter = int | list[int] | range | None
"""A selection of a run's tickets: one sequence number, several, or None for all."""
Columns = tuple[Column[Any], *tuple[ColumnElement[Any], ...]]
"""The columns of a query, of which the first determines the table."""
IS_RUN_UNFINISHED = s.runs.c.state.in_([state.value for state in RunState if state not in ENDED])
_IS_RUN_ENDED = s.runs.c.state.in_([state.value for state in RunState if state in ENDED])
_ROWS_PER_FETCH = 128
_EDGE_COLUMNS = (
    s.edges.c.target,
    s.edges.c.source,
    select(s.tasks.c.name)
    .where(s.tasks.c.run == s.edges.c.run, s.tasks.c.seq == s.edges.c.source)
    .scalar_subquery(),
)


class TaskKey(NamedTuple):
    """The key that identifies a task within its run."""

    scope: int | None
    iteration: int
    task_id: str


class Output(NamedTuple):
    is_json: bool
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    @property
    def value(self) -> Any:
        """The value that a function returned, or the text of any other output."""
        return json.loads(self.content) if self.is_json else self.text


@dataclass(frozen=True, slots=True)
class IdMatch:
    """A record that an id or an id prefix may refer to."""

    kind: Literal["run", "ticket", "session", "turn", "question"]
    id: str
    run: str
    ticket: int | None = None

    def includes_turn(self, turn: Turn) -> bool:
        """Return whether the matched record includes `turn`.

        `turn` must belong to the same run and, for a ticket match, to the same ticket.
        """
        return self.kind in ("run", "ticket") or self.id in (turn.id, turn.session)


class LedgerReader:
    """The read queries on one connection. In every method, `seq=None` selects all tickets of the run."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _execute_query(self, query: Executable) -> Result[*tuple[Any, ...]]:
        """Execute `query` and buffer all rows: a cursor left half read by an error would keep an old snapshot
        open.
        """
        return self._connection.execute(query).freeze()()

    def get_project(self, path: str) -> PublishedProject | None:
        return try_decode_record(PublishedProject, self._fetch_scalar(s.projects.c.body, path=path))

    def get_generation(self, generation_hash: str) -> Generation | None:
        return try_decode_record(Generation, self._fetch_scalar(s.generations.c.body, hash=generation_hash))

    def list_publications(self, project: str) -> list[tuple[str, float]]:
        """Return each generation hash of `project` with its last publication time, newest first."""
        columns = s.publications.c
        query = (
            select(columns.generation, columns.at)
            .where(columns.project == project)
            .order_by(columns.at.desc())
        )
        return [
            (generation_hash, published_at) for generation_hash, published_at in self._execute_query(query)
        ]

    def get_shared_records(self, record_type: type[T], key: str | None = None) -> dict[str, T | None]:
        """Return the shared records of `record_type` by key, or only the one at `key`.

        A corrupt record maps to None.
        """
        columns = s.shared.c
        query = select(columns.key, columns.body).where(
            columns.kind == record_type.__name__, *([] if key is None else [columns.key == key])
        )
        return {
            record_key: try_decode_record(record_type, body)
            for record_key, body in self._execute_query(query.order_by(columns.key))
        }

    def list_readable_records(self, record_type: type[T]) -> list[T]:
        return [record for record in self.get_shared_records(record_type).values() if record is not None]

    def list_run_ids(self, limit: int) -> Sequence[str]:
        return (
            self._execute_query(select(s.runs.c.id).order_by(s.runs.c.created.desc()).limit(limit))
            .scalars()
            .all()
        )

    def list_active_run_ids(self) -> Sequence[str]:
        """Return the ids of the active runs, oldest first, which is their order in the wait queues after a
        restart.
        """
        query = select(s.runs.c.id).filter_by(active=True).order_by(s.runs.c.created)
        return self._execute_query(query).scalars().all()

    def list_unfinished_run_ids(self) -> Sequence[str]:
        query = select(s.runs.c.id).where(IS_RUN_UNFINISHED)
        return self._execute_query(query).scalars().all()

    def list_ended_run_ids(self) -> Sequence[str]:
        query = select(s.runs.c.id).where(_IS_RUN_ENDED)
        return self._execute_query(query.order_by(s.runs.c.created)).scalars().all()

    def find_run_by_key(self, key: str) -> str | None:
        return self._fetch_scalar(s.runs.c.id, key=key)

    def get_run_key(self, run_id: str) -> str | None:
        return self._fetch_scalar(s.runs.c.key, id=run_id)

    def get_run_state(self, run_id: str) -> str | None:
        return self._fetch_scalar(s.runs.c.state, id=run_id)

    def get_run(self, run_id: str) -> Run:
        return decode_record(Run, self._fetch_scalar(s.runs.c.body, id=run_id), run_id)

    def try_get_run(self, run_id: str) -> Run | None:
        return try_decode_record(Run, self._fetch_scalar(s.runs.c.body, id=run_id))

    def get_plan(self, run_id: str) -> Plan:
        """Return the plan of `run_id`, without its tasks."""
        return decode_record(Plan, self._fetch_scalar(s.plans.c.body, run=run_id), run_id)

    def has_plan_field(self, run_id: str, field_name: str) -> bool:
        """Return False if the plan of `run_id` was stored before plans had the field `field_name`."""
        return field_name in decode_record(dict, self._fetch_scalar(s.plans.c.body, run=run_id), run_id)

    def list_tasks(self, run_id: str, seq: SeqFilter = None) -> list[Task]:
        return self._fetch_records(Task, s.tasks, run_id, seq)

    def list_tickets(self, run_id: str, seq: SeqFilter = None) -> list[Ticket]:
        return self._fetch_records(Ticket, s.tickets, run_id, seq)

    def get_edges(self, run_id: str, seq: SeqFilter = None) -> dict[int, dict[str, int]]:
        """Return the incoming edges of the tickets of `run_id` that `seq` selects.

        The result maps each target's sequence number to the sequence numbers of its sources, by local id.
        """
        return _group_edges(self._query_ticket_rows(_EDGE_COLUMNS, run_id, seq).all())

    def get_resident_edges(self, run_id: str, task_ids: Mapping[int, str]) -> dict[int, dict[str, int]]:
        """Return the result of `get_edges` for the resident tickets of `run_id`.

        `task_ids` has the ids of their tasks by sequence number, which saves a lookup for each edge.
        """
        edge, ticket = s.edges.c, s.tickets.c
        query = select(edge.target, edge.source).where(
            edge.run == run_id, ticket.run == edge.run, ticket.seq == edge.target, ticket.is_resident
        )

        @cache
        def get_task_id(seq: int) -> str | None:
            return task_ids.get(seq) or self._fetch_scalar(s.tasks.c.name, run=run_id, seq=seq)

        with self.stream_rows(query.order_by(edge.target, edge.position)) as rows:
            return _group_edges((target, source, get_task_id(source)) for target, source in rows)

    def list_task_keys(self, run_id: str) -> list[TaskKey]:
        """Return the key of each task of the run `run_id`, ordered by sequence number."""
        task = s.tasks.c
        return [
            *map(
                TaskKey._make,
                self._query_ticket_rows((task.scope, task.iteration, task.name), run_id, None).all(),
            )
        ]

    def get_member_states(self, scope: Ticket) -> dict[str, str]:
        """Return the state of each ticket in the latest iteration of `scope`, by task id."""
        task, ticket = s.tasks.c, s.tickets.c
        query = select(task.seq, task.name, ticket.state).where(
            task.run == scope.run,
            task.scope == scope.seq,
            task.iteration == scope.iteration_count,
            ticket.run == task.run,
            ticket.seq == task.seq,
        )
        # With ORDER BY, SQLite would scan the run's tasks by primary key instead of using `tasks_by_key`.
        return {task_id: state for _, task_id, state in sorted(self.fetch_rows(query))}

    def get_ticket_states(self, run_id: str, seq: SeqFilter = None) -> dict[int, str]:
        """Return the state of each ticket of `run_id` that `seq` selects, by sequence number."""
        return dict(self._query_ticket_rows((s.tickets.c.seq, s.tickets.c.state), run_id, seq).all())

    def list_turns(self, run_id: str, seq: SeqFilter = None) -> list[Turn]:
        return self._fetch_records(Turn, s.turns, run_id, seq)

    def get_latest_turn(self, ticket: Ticket) -> Turn:
        """Return the latest turn of `ticket`."""
        body = self._fetch_scalar(s.turns.c.body, run=ticket.run, ticket=ticket.seq, number=ticket.turn_count)
        return decode_record(Turn, body, ticket.run)

    def get_latest_turn_numbers(self, run_id: str) -> dict[int, int]:
        """Return the latest turn number of each ticket of `run_id`, by sequence number."""
        columns = s.turns.c
        query = (
            select(columns.ticket, func.max(columns.number))
            .where(columns.run == run_id)
            .group_by(columns.ticket)
        )
        return dict(self._execute_query(query).all())

    def get_session(self, run_id: str, session_id: str) -> Session:
        return decode_record(
            Session, self._fetch_scalar(s.sessions.c.body, run=run_id, id=session_id), run_id
        )

    def list_sessions(
        self, run_id: str | None = None, *, include_closed: bool = False, limit: int | None = None
    ) -> list[Session]:
        """Return up to `limit` sessions of `run_id`, newest first, including closed sessions only if
        `include_closed` is true.

        If `run_id` is None, search all runs and skip corrupt records.
        """
        columns = s.sessions.c
        query = select(columns.body).where(
            *([columns.run == run_id] if run_id else []),
            *([] if include_closed else [columns.open == true()]),
        )
        bodies = self._execute_query(
            query.order_by(columns.created.desc(), columns.id).limit(limit)
        ).scalars()
        if run_id:
            return [decode_record(Session, body, run_id) for body in bodies]
        return [session for body in bodies if (session := try_decode_record(Session, body))]

    def list_resident_tickets(self, run_id: str) -> list[tuple[Ticket, Task]]:
        task_columns, ticket_columns = s.tasks.c, s.tickets.c
        join = s.tickets.outerjoin(
            s.tasks, and_(task_columns.run == ticket_columns.run, task_columns.seq == ticket_columns.seq)
        )
        query = (
            select(ticket_columns.body, task_columns.body)
            .select_from(join)
            .where(ticket_columns.run == run_id, ticket_columns.is_resident)
        )
        ticket_bodies, task_bodies = [], []
        with self.stream_rows(query.order_by(ticket_columns.seq)) as rows:
            for ticket_body, task_body in rows:
                ticket_bodies.append(ticket_body or b"")
                task_bodies.append(task_body or b"")
        tickets = decode_records(Ticket, ticket_bodies, run_id)
        return [*zip(tickets, decode_records(Task, task_bodies, run_id), strict=True)]

    def list_descendant_tickets(self, run_id: str, container_seq: int) -> list[Ticket]:
        """Return the current members, at any depth, of the ticket `container_seq` of `run_id`."""
        scope_seqs, descendants = {container_seq}, []
        for ticket, _ in self.list_resident_tickets(run_id):  # A container precedes its members.
            if ticket.parent_seq in scope_seqs and ticket.policy.is_member:
                scope_seqs.add(ticket.seq)
                descendants.append(ticket)
        return descendants

    def list_unread_messages(self, run_id: str) -> list[Message]:
        columns = s.messages.c
        query = (
            select(columns.body).where(columns.run == run_id, text("unread")).order_by(columns.at, columns.id)
        )
        return [decode_record(Message, body, run_id) for body in self._execute_query(query).scalars()]

    def list_recent_messages(self, address: MailboxAddress, limit: int) -> list[Message]:
        """Return the latest `limit` messages for `address`, read or unread, newest first."""
        columns = s.messages.c
        query = (
            select(columns.body)
            .where(columns.run == address.run, columns.mailbox_id == address.mailbox_id)
            .order_by(columns.at.desc())
            .limit(limit)
        )
        return [
            message
            for body in self._execute_query(query).scalars()
            if (message := try_decode_record(Message, body))
        ]

    def has_message(self, run_id: str, message_id: str) -> bool:
        return self._fetch_scalar(s.messages.c.id, run=run_id, id=message_id) is not None

    def find_ticket_by_request(self, request_id: str) -> IdMatch | None:
        columns = s.tasks.c
        row = self._execute_query(
            select(columns.ticket, columns.run, columns.seq).where(columns.request == request_id)
        ).first()
        return IdMatch("ticket", *row) if row else None

    def list_group_tickets(self, group_id: str) -> list[Ticket]:
        return self._select_tickets(s.tasks.c.group == group_id)

    def find_tickets(self, run_id: str, *infixes: str) -> list[Ticket]:
        """Return the decodable tickets of `run_id` whose task id contains one of `infixes`."""
        return self._select_tickets(s.tasks.c.run == run_id, or_(*map(s.tasks.c.name.contains, infixes)))

    def _select_tickets(self, *task_conditions: ColumnElement[bool]) -> list[Ticket]:
        task_columns, ticket_columns = s.tasks.c, s.tickets.c
        query = select(ticket_columns.body).where(
            *task_conditions, ticket_columns.run == task_columns.run, ticket_columns.seq == task_columns.seq
        )
        return [
            record
            for body in self._execute_query(query).scalars()
            if (record := try_decode_record(Ticket, body))
        ]

    def get_outputs(self, run_id: str, seq: SeqFilter = None) -> dict[int, Output]:
        columns = s.outputs.c
        rows = self._query_ticket_rows((columns.ticket, columns.is_json, columns.content), run_id, seq).all()
        return {ticket: Output(is_json, content) for ticket, is_json, content in rows}

    def count_tickets_by_state(self, run_id: str) -> dict[str, int]:
        columns = s.tickets.c
        query = select(columns.state, func.count()).where(columns.run == run_id).group_by(columns.state)
        return dict(self._execute_query(query).all())

    def list_inbox_tickets(self, run_id: str | None = None) -> list[tuple[str, int]]:
        """Return the run id and sequence number of each ticket that needs the operator, in `run_id` or in all
        runs.
        """
        columns = s.tickets.c
        query = select(columns.run, columns.seq).where(
            text("needs_operator"), *([columns.run == run_id] if run_id else [])
        )
        return [
            (ticket_run_id, seq)
            for ticket_run_id, seq in self._execute_query(query.order_by(columns.run, columns.seq))
        ]

    def list_ticket_states(self, run_id: str) -> list[tuple[str, str, str]]:
        """Return the id, task id and state of each ticket of `run_id`, ordered by sequence number."""
        task_columns, ticket_columns = s.tasks.c, s.tickets.c
        query = select(task_columns.ticket, task_columns.name, ticket_columns.state).where(
            task_columns.run == run_id, ticket_columns.run == run_id, ticket_columns.seq == task_columns.seq
        )
        return [
            (ticket_id, task_id, state)
            for ticket_id, task_id, state in self._execute_query(query.order_by(task_columns.seq))
        ]

    def list_journal_entries(
        self,
        run_id: str | None,
        *,
        after: int = 0,
        kind: str | None = None,
        subjects: Sequence[str] = (),
        limit: int | None = None,
    ) -> list[tuple[int, JournalEntry]]:
        """Return up to `limit` journal entries of `run_id` whose sequence number is greater than `after`,
        each with its sequence number.

        A `run_id` of None selects every run. `kind` and `subjects`, if given, restrict the result to entries
        of that kind and with one of those subjects.
        """
        columns = s.journal.c
        query = select(columns.seq, *(columns[field_name] for field_name in JournalEntry._fields)).where(
            columns.seq > after
        )
        if run_id is not None:
            query = query.where(columns.run == run_id)
        if kind:
            query = query.where(columns.kind == kind)
        if subjects:
            query = query.where(columns.subject.in_(subjects))
        rows = self._execute_query(query.order_by(columns.seq).limit(limit))
        return [(row[0], JournalEntry(*row[1:])) for row in rows]

    def require_not_quarantined(self, run_id: str) -> None:
        """Raise `CorruptRecordError` if `run_id` is quarantined.

        An engine journals the quarantine and then writes nothing more for the run, so only the last entry is
        checked.
        """
        columns = s.journal.c
        last_entry = self._execute_query(
            select(columns.event, columns.detail)
            .where(columns.run == run_id)
            .order_by(columns.seq.desc())
            .limit(1)
        ).first()
        if last_entry and last_entry.event == "freeze":
            raise CorruptRecordError(run_id, last_entry.detail)

    def get_last_journal_seq(self) -> int:
        return self._execute_query(select(func.max(s.journal.c.seq))).scalar() or 0

    def find_ids_by_prefix(self, prefix: str, limit: int) -> list[IdMatch]:
        task_columns, session_columns = s.tasks.c, s.sessions.c
        run_query = select(s.runs.c.id).where(_build_prefix_condition(s.runs.c.id, prefix)).limit(limit)
        ticket_query = (
            select(task_columns.ticket, task_columns.run, task_columns.seq)
            .where(_build_prefix_condition(task_columns.ticket, prefix))
            .limit(limit)
        )
        session_query = (
            select(session_columns.id, session_columns.run)
            .where(_build_prefix_condition(session_columns.id, prefix))
            .limit(limit)
        )
        return [
            *(IdMatch("run", run_id, run_id) for run_id in self._execute_query(run_query).scalars()),
            *(IdMatch("ticket", *row) for row in self._execute_query(ticket_query)),
            *(IdMatch("session", *row) for row in self._execute_query(session_query)),
        ]

    def find_generations_by_prefix(self, prefix: str, limit: int) -> Sequence[str]:
        column = s.generations.c.hash
        return (
            self._execute_query(select(column).where(_build_prefix_condition(column, prefix)).limit(limit))
            .scalars()
            .all()
        )

    def find_ticket_by_task(self, run_id: str, task_id: str) -> IdMatch | None:
        """Return the first ticket for `task_id` in `run_id`, or None.

        For a member of a container, return the latest ticket, which supersedes the others.
        """
        columns = s.tasks.c
        order = columns.seq.desc() if task_id.endswith("]") or "/" in task_id else columns.seq.asc()
        row = self._execute_query(
            select(columns.ticket, columns.run, columns.seq)
            .where(columns.run == run_id, columns.name == task_id)
            .order_by(order)
        ).first()
        return IdMatch("ticket", *row) if row else None

    def fetch_rows(self, query: Executable) -> Sequence[Any]:
        return self._connection.execute(query).all()

    @contextmanager
    def stream_rows(self, query: Executable) -> Iterator[Iterator[Any]]:
        """Provide an iterator over the rows of `query`, and close its cursor on exit.

        Unlike `fetch_rows`, it retains few rows, so a large result triggers no full garbage collection.
        """
        with self._connection.execute(query) as result:
            yield chain.from_iterable(result.partitions(_ROWS_PER_FETCH))

    def fetch_bodies(self, table: Table, run_id: str, seq: SeqFilter = None) -> Sequence[bytes]:
        return self._query_ticket_rows((table.c.body,), run_id, seq).scalars().all()

    def list_corrupt_ids(self, record_type: type, table: Table, run_id: str) -> list[str]:
        rows = self._execute_query(select(table.c.id, table.c.body).where(table.c.run == run_id))
        return [record_id for record_id, body in rows if try_decode_record(record_type, body) is None]

    def _fetch_records(self, record_type: type[T], table: Table, run_id: str, seq: SeqFilter) -> list[T]:
        return decode_records(record_type, self.fetch_bodies(table, run_id, seq), run_id)

    def _fetch_scalar(self, column: ColumnElement[T], **key: object) -> T | None:
        value: T | None = self._connection.scalar(_build_key_query(column, *key), key)
        return value

    def _query_ticket_rows(self, columns: Columns, run_id: str, seq: SeqFilter) -> Result[*tuple[Any, ...]]:
        filter_type: type = type(seq)
        parameters = {"start": seq.start, "stop": seq.stop} if isinstance(seq, range) else {"seq": seq}
        return self._connection.execute(
            _build_ticket_query(columns, filter_type), {"run": run_id, **parameters}
        )


def _group_edges(rows: Iterable[Any]) -> dict[int, dict[str, int]]:
    edges: dict[int, dict[str, int]] = {}
    for target, source, task_id in rows:
        if task_id is not None:
            edges.setdefault(target, {})[get_local_id(task_id)] = source
    return edges


@cache
def _build_key_query(column: ColumnElement[Any], *key: str) -> Executable:
    return select(column).filter_by(**{name: bindparam(name) for name in key})


@cache
def _build_ticket_query(columns: Columns, filter_type: type) -> Executable:
    """Build a query for `columns`, whose table's primary key begins with the run id and the ticket's sequence
    number.

    `filter_type` is one of the types in `SeqFilter`.
    """
    run_column, seq_column, *other_key_columns = columns[0].table.primary_key
    condition = {
        int: seq_column == bindparam("seq"),
        list: seq_column.in_(bindparam("seq")),
        range: and_(seq_column >= bindparam("start"), seq_column < bindparam("stop")),
        NoneType: true(),
    }[filter_type]
    return (
        select(*columns)
        .where(run_column == bindparam("run"), condition)
        .order_by(run_column, seq_column, *other_key_columns)
    )


def _build_prefix_condition(column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    return and_(column >= prefix, column < prefix + "g")  # Ids are hexadecimal.
