"""The inbox including paused backends, whose pauses expire automatically but can be lifted earlier."""

from contextlib import suppress

from watchbill.core.model.change_set import BackendPause
from watchbill.core.model.run import RUNNING
from watchbill.core.scheduling import backend_pauses
from watchbill.home import Home
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader
from watchbill.queries import inbox
from watchbill.queries.disk_inbox import list_disk_items
from watchbill.queries.views import InboxItem, to_datetime


def list_all_items(home: Home, records: LedgerReader, run_id: str | None) -> list[InboxItem]:
    ledger_items = inbox.list_run_items(records, run_id) if run_id else inbox.list_inbox_items(records)
    pause_items = (
        _build_pause_item(records, pause, run_id) for pause in records.list_readable_records(BackendPause)
    )
    return [*list_disk_items(home), *ledger_items, *filter(None, pause_items)]


def _build_pause_item(records: LedgerReader, pause: BackendPause, run_filter: str | None) -> InboxItem | None:
    """Return an inbox item for `pause` if it affects a running run in `records`, otherwise None.

    If `run_filter` is given, only the run with that ID is considered. The item suggests `resume`, which for a
    running run only lifts its backends' pauses.
    """
    for run_id in [run_filter] if run_filter else records.list_unfinished_run_ids():
        with suppress(CorruptRecordError):
            if (
                backend_pauses.is_run_affected(pause, records.get_plan(run_id), run_id)
                and records.get_run_state(run_id) == RUNNING
            ):
                until = f"{to_datetime(pause.until).astimezone():%a %H:%M}"
                reason = f"{pause.cause} ({backend_pauses.describe_scope(pause)} is paused until {until})"
                resume_command = f"watchbill resume {run_id}"
                return InboxItem("backend", pause.backend, run_id, None, "paused", reason, resume_command)
    return None
