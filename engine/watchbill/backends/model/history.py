"""Persistence of a session's message history, which is saved at every step."""

from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, repair_messages

from watchbill.backends.adapter.runner import TurnFailedError
from watchbill.backends.adapter.session_store import SessionStore
from watchbill.backends.protocol import TurnRequest
from watchbill.core.model.outcome import FailureCode

_HISTORY_FILE = "history.json"


def load_history(request: TurnRequest) -> list[ModelMessage]:
    """Return the message history of the session of `request`, which is empty unless it is resumed.

    A tool call without a result is marked as interrupted, since it would otherwise run again.
    """
    if not request.resume:
        return []
    try:
        return repair_messages(
            ModelMessagesTypeAdapter.validate_json(SessionStore(request).read_file(_HISTORY_FILE) or b"")
        )
    except ValidationError:
        raise TurnFailedError(
            FailureCode.RESUME_REFUSED, f"the history of session {request.handle} is missing or unreadable"
        ) from None


def save_history(request: TurnRequest, messages: Sequence[ModelMessage]) -> None:
    SessionStore(request).write_file(_HISTORY_FILE, ModelMessagesTypeAdapter.dump_json(list(messages)))
