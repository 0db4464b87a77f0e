"""Routes for the journal: paginated queries and event streams."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Header
from fastapi.sse import EventSourceResponse, ServerSentEvent

from watchbill.queries.journal_queries import GetJournalEnd
from watchbill.queries.page_queries import Event, GetEventPage, Page
from watchbill.queries.run_queries import FindRunId
from watchbill.queries.views import to_document
from watchbill.web.routes.dependencies import AppDependency, Limit, Offset, QueryAppDependency

router = APIRouter(tags=["events"])
_EVENT_BATCH_SIZE = 200


@dataclass(slots=True)
class EventCursor:
    cursor: int
    run: str | None


def _resolve_event_cursor(
    operator_app: QueryAppDependency,
    run: str | None = None,
    cursor: Offset | None = None,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None,
) -> EventCursor:
    """Return the stream's start position from `last_event_id` or `cursor`, or else the end of the journal.

    It runs before the stream begins, while an error response can still be sent.
    """
    start_cursor = cursor if last_event_id is None else last_event_id
    run_id = run and operator_app.execute(FindRunId(run))
    return EventCursor(
        operator_app.execute(GetJournalEnd()) if start_cursor is None else start_cursor, run_id
    )


@router.get("/journal", name="list_events")
def list_events(
    operator_app: QueryAppDependency, run: str | None = None, cursor: Offset = 0, limit: Limit = 50
) -> Page[Event]:
    """List journal events, oldest first."""
    run_id = run and operator_app.execute(FindRunId(run))
    return operator_app.execute(GetEventPage(run_id, cursor, limit))


@router.get("/events", name="follow_events", response_class=EventSourceResponse)
async def follow_events(
    operator_app: AppDependency, event_cursor: Annotated[EventCursor, Depends(_resolve_event_cursor)]
) -> AsyncIterator[ServerSentEvent]:
    """Stream every event after `Last-Event-ID` or `cursor`, once and in order.

    With neither, start from now.
    """

    def read_batch() -> list[ServerSentEvent]:
        events = operator_app.execute(
            GetEventPage(event_cursor.run, event_cursor.cursor, _EVENT_BATCH_SIZE)
        ).items
        event_cursor.cursor = events[-1].cursor if events else event_cursor.cursor
        return [
            ServerSentEvent(id=str(journal_event.cursor), data=to_document(journal_event))
            for journal_event in events
        ]

    # Lets a client resume even if it has received no event.
    yield ServerSentEvent(id=str(event_cursor.cursor))
    async for _ in operator_app.subscribers.watch_commits():
        while batch := await asyncio.to_thread(read_batch):
            for event in batch:
                yield event


@router.get("/changes", name="follow_changes", response_class=EventSourceResponse)
async def follow_changes(operator_app: AppDependency) -> AsyncIterator[ServerSentEvent]:
    """Stream a notification, without details, after each change, so that a client can repeat its queries."""
    async for _ in operator_app.subscribers.watch_commits():
        yield ServerSentEvent(raw_data="changed")
