"""Mapping of a session handle to the thread id that Codex assigned.

The id is in the stdout of the session's first turn. That turn is recorded before it starts, so the id can be
found even if the engine crashes right after Codex assigns it.
"""

from pathlib import Path

from watchbill.backends.codex.events import ThreadStarted, parse_event
from watchbill.backends.jsonlines import FileTailer
from watchbill.backends.paths import get_session_directory
from watchbill.backends.protocol import TurnRequest


def record_first_turn(request: TurnRequest) -> None:
    get_session_directory(request).mkdir(parents=True, exist_ok=True)
    _get_first_turn_path(request).write_text(request.turn_directory.name)


def find_thread_id(request: TurnRequest) -> str | None:
    """Return the thread id of the session of `request`, or None if its first turn did not start a thread."""
    if not _get_first_turn_path(request).exists():
        return None
    stdout = FileTailer(request.turn_directory.parent / _get_first_turn_path(request).read_text() / "stdout")
    events = map(parse_event, stdout.read_new_lines())
    return next((event.thread_id for event in events if isinstance(event, ThreadStarted)), None)


def _get_first_turn_path(request: TurnRequest) -> Path:
    return get_session_directory(request) / "first-turn"
