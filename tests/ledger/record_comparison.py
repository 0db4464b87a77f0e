"""Compares a migrated ledger with the dump that release 0.1.0 made of it, value by value.

Each side is decoded by its own release's classes, so a key that a class ignores counts as a lost value.
"""

import json
from pathlib import Path

from tests.ledger.format_1.ledger_dump import TYPE_KEY, decode_body, read_rows
from watchbill.catalog.generation import Generation
from watchbill.commands.workspace_registry import Workspace
from watchbill.core.model.change_set import BackendPause, PublishedProject
from watchbill.core.model.group import Group, LeadMode
from watchbill.core.model.message import Message
from watchbill.core.model.run import Run
from watchbill.core.model.session import Session
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.turn import Turn
from watchbill.graphs.plan import Plan, Task
from watchbill.schedules.schedule import Schedule

# By table name, or by `kind` in the table `shared`.
RECORD_TYPES = {
    "generations": Generation,
    "messages": Message,
    "plans": Plan,
    "projects": PublishedProject,
    "runs": Run,
    "sessions": Session,
    "tasks": Task,
    "tickets": Ticket,
    "turns": Turn,
    "BackendPause": BackendPause,
    "Group": Group,
    "LeadMode": LeadMode,
    "Schedule": Schedule,
    "Workspace": Workspace,
}
NEW_PATHS = dict(
    line.split()
    for line in (Path(__file__).parent / "format_1/moved_fields.txt").read_text().splitlines()
    if not line.startswith("#")
)
MISSING = "<missing>"


def list_differences(old_tables, ledger, ignored_fields=()):
    """Return a line for each value of the dump `old_tables` that `ledger` lacks, and for each unknown key.

    `ignored_fields` are format 1 names such as `Turn.vitals`. Rows that only `ledger` has are not compared.
    """
    new_tables, differences = read_rows(ledger.begin_transaction()), []
    for table_name, old_rows in old_tables.items():
        if table_name in ("alembic_version", "leader"):
            continue
        for key, old_row in old_rows.items():
            new_row = new_tables[table_name].get(key)
            lines = _compare_row(table_name, old_row, new_row, ignored_fields) if new_row else ["is missing"]
            differences += [f"{table_name} {key}: {line}" for line in lines]
    return differences + list(_compare_edges(old_tables, new_tables["edges"]))


def _compare_row(table_name, old_row, new_row, ignored_fields):
    for name in old_row.keys() - {"body", "record"}:
        if (new_value := new_row[NEW_PATHS.get(f"{table_name}.{name}", name)]) != old_row[name]:
            yield f"column {name} is {new_value!r}, expected {old_row[name]!r}"
    if "record" not in old_row:
        return
    record_type = RECORD_TYPES[old_row["kind"] if table_name == "shared" else table_name]
    actual = dict(_list_leaves(decode_body(record_type, new_row["body"])))
    expected = dict(_list_leaves(old_row["record"], new_paths=NEW_PATHS, ignored_fields=ignored_fields))
    if table_name == "tickets" and _is_stashed_uncertain_command(old_row["record"]):
        expected["pipeline.step"] = "work"
    for path, value in expected.items():
        if actual.get(path, MISSING) != value:
            yield f"{path} is {actual.get(path, MISSING)!r}, expected {value!r}"
    for path, _ in _list_leaves(json.loads(new_row["body"])):
        is_decoded = path in actual or any(name.startswith(f"{path}.") for name in actual)
        if not is_decoded:
            yield f"{path} is unknown to {record_type.__name__}"


def _list_leaves(value, path="", new_paths=None, ignored_fields=()):
    """Yield the dotted path and value of each scalar and empty collection, with `new_paths` applied."""
    if not (value and isinstance(value, dict | list)):
        yield path, value
        return
    children = dict(enumerate(value)) if isinstance(value, list) else dict(value)
    type_name = children.pop(TYPE_KEY, None)
    for key, child in children.items():
        field_name = f"{type_name}.{key}"
        if field_name not in ignored_fields and field_name != "Link.needs":  # See `_compare_edges`.
            child_path = f"{path}.{(new_paths or {}).get(field_name, key)}".removeprefix(".")
            yield from _list_leaves(child, child_path, new_paths, ignored_fields)


def _is_stashed_uncertain_command(ticket):
    is_stashed = ticket["landing"] and ticket["landing"]["set_aside"]
    has_own_worktree = ticket["place"] and ticket["place"]["lands_in"]
    return (
        is_stashed and not has_own_worktree and (ticket["state"], ticket["step"]) == ("uncertain", "worktree")
    )


def _compare_edges(old_tables, edge_rows):
    tasks, tickets = old_tables["tasks"], old_tables["tickets"]
    for (run_id, seq), row in tickets.items():
        link, task = row["record"]["link"], tasks[run_id, seq]["record"]
        top_level_seqs = {
            tasks[key]["name"]: key[1]
            for key in tickets
            if key[0] == run_id and not tickets[key]["record"]["link"]
        }
        seq_by_name = link["needs"] if link else top_level_seqs
        expected = [seq_by_name[name] for name in task["dependencies"] if name in seq_by_name]
        actual = [edge_rows[key]["source"] for key in sorted(edge_rows) if key[:2] == (run_id, seq)]
        if actual != expected:
            yield f"edges {run_id, seq}: the sources are {actual}, expected {expected}"
