"""Query views of generations, sessions, groups and lead mode."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

from watchbill.core.model.generation_history import GenerationChange
from watchbill.core.model.group import Group, LeadMode
from watchbill.core.model.session import CLOSED, Session
from watchbill.core.model.ticket import TERMINAL_STATES
from watchbill.home import Home
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader
from watchbill.queries.views import GenerationView, View, to_datetime


@dataclass(slots=True)
class SessionView(View):
    id: str
    run: str
    agent: str
    title: str | None
    state: str
    quiet: bool
    archived: bool
    leads: bool
    """Whether the session is in lead mode."""
    depth: int
    backend: str
    model: str | None
    effort: str | None
    directory: str
    created: datetime
    ticket: str | None
    """The ID of the session's latest ticket."""
    ticket_state: str | None
    can_interrupt: bool
    """Whether the session has a ticket that its run does not require, which `interrupt` may cancel."""
    can_lead: bool
    """Whether lead mode can be turned on, which requires the open root session of a chat or mission."""


@dataclass(slots=True)
class GroupView(View):
    id: str
    name: str
    lead: str
    members: list[str]
    counts: dict[str, int]
    open: list[dict[str, Any]]


@dataclass(slots=True)
class LeadView(View):
    session: str
    on: bool
    damaged: bool
    watched: list[str]
    running: int
    """The number of watched sessions with a turn in progress."""
    notifications: list[dict[str, Any]]


@dataclass(slots=True)
class GenerationChangeView(View):
    generation: str
    previous: str | None
    """The generation that it replaced."""
    published: datetime


def list_generations(records: LedgerReader, project: str) -> list[GenerationView]:
    """Return the published generations of `project` in `records`, newest first."""
    published_project = records.get_project(project)
    return [
        GenerationView(
            generation_hash,
            to_datetime(published_at),
            bool(published_project and published_project.generation == generation_hash),
        )
        for generation_hash, published_at in records.list_publications(project)
    ]


def list_generation_changes(records: LedgerReader, project: str) -> list[GenerationChangeView]:
    """Return each change of the current generation of `project` in `records`, newest first.

    A pruned generation is omitted, and is None as another one's `previous`.
    """
    stored_hashes = {generation_hash for generation_hash, _ in records.list_publications(project)}
    return [
        GenerationChangeView(
            change.generation,
            change.previous if change.previous in stored_hashes else None,
            to_datetime(change.at),
        )
        for change in sorted(records.list_readable_records(GenerationChange), key=lambda change: -change.at)
        if change.project == project and change.generation in stored_hashes
    ]


def list_session_views(records: LedgerReader, home: Home, sessions: Sequence[Session]) -> list[SessionView]:
    """Return views of `sessions`, omitting the sessions of runs that are corrupt in `records`.

    `home` is used to compute each session's working directory.
    """
    from watchbill.execution import worktree_paths  # Slow to import, and few queries need git.

    get_run, get_plan = cache(records.get_run), cache(records.get_plan)
    lead_addresses = {mode.session for mode in records.list_readable_records(LeadMode) if mode.on}
    views = []
    for session in sessions:
        with suppress(CorruptRecordError):
            (ticket,) = (
                [None]
                if session.last_ticket is None
                else records.list_tickets(session.run, session.last_ticket)
            )
            directory = worktree_paths.get_working_directory(
                home, get_run(session.run), get_plan(session.run).workspace, session.work_location
            )
            views.append(
                SessionView(
                    id=session.id,
                    run=session.run,
                    agent=session.agent,
                    title=session.title,
                    state=session.state.value,
                    quiet=session.has_idle_warning,
                    archived=session.archived,
                    leads=session.address in lead_addresses,
                    depth=session.depth,
                    backend=session.backend,
                    model=session.model.model or session.reported_model,
                    effort=session.model.reasoning_effort,
                    directory=str(directory),
                    created=to_datetime(session.created),
                    ticket=ticket.id if ticket else None,
                    ticket_state=ticket.state.value if ticket else None,
                    can_interrupt=bool(ticket and session.ticket is not None and not ticket.is_required),
                    can_lead=session.is_persistent and session.depth == 0 and session.state is not CLOSED,
                )
            )
    return views


def list_groups_by_name(records: LedgerReader) -> list[Group]:
    return sorted(records.list_readable_records(Group), key=lambda group: group.name)


def build_group_view(records: LedgerReader, group: Group) -> GroupView:
    tickets = records.list_group_tickets(group.id)
    open_tickets = [
        {"ticket": ticket.id, "session": ticket.conversation.session_id, "state": ticket.state.value}
        for ticket in tickets
        if ticket.state not in TERMINAL_STATES
    ]
    counts = dict(Counter(ticket.state.value for ticket in tickets))
    return GroupView(
        group.id,
        group.name,
        group.lead.mailbox_id,
        [member.mailbox_id for member in group.members],
        counts,
        open_tickets,
    )


def build_lead_view(records: LedgerReader, session: Session, limit: int = 64) -> LeadView:
    from watchbill.execution import tool_results  # Slow to import, and few queries need the step pipeline.

    stored_modes = records.get_shared_records(LeadMode, session.id)
    mode = stored_modes.get(session.id) or LeadMode(session.address)
    watched_addresses = [address for address in mode.watching if records.get_run_state(address.run)]
    running_count = sum(
        records.get_session(address.run, address.mailbox_id).state in ("running", "stalled")
        for address in watched_addresses
    )
    notifications = [
        tool_results.build_notification(message)
        for message in records.list_recent_messages(session.address, limit)
    ]
    return LeadView(
        session.id,
        mode.on,
        None in stored_modes.values(),
        [address.mailbox_id for address in watched_addresses],
        running_count,
        notifications,
    )
