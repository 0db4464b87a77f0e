"""The message record: a result, a question or an operator's text, addressed to a session."""

from dataclasses import dataclass
from typing import Literal

EXCERPT_LENGTH = 240

MessageKind = Literal["result", "batch", "question", "progress", "quiet", "message", "steer", "engine"]
"""The kind of a message. `steer` comes from an operator and `engine` from the engine.

The other kinds carry agent output, which is untrusted data.
"""


@dataclass(frozen=True, slots=True)
class MailboxAddress:
    run: str
    mailbox_id: str
    """The session id for a persistent session.

    Otherwise the ticket id, so that messages survive a respawn.
    """


@dataclass(slots=True, eq=False)
class Message:
    id: str
    """The message id, which is stable across redeliveries."""
    kind: MessageKind
    outcome: str
    text: str
    session: str | None = None
    """The session that sent the message or is its subject."""
    source: str | None = None
    """The id of the run that contains `tickets`, whose results are attached to the message."""
    tickets: tuple[int, ...] = ()
    request_hash: str | None = None
    """The hash of the caller's request, so that repeating the request while this message is unread creates no
    ticket.
    """
    wakes_recipient: bool = True
    is_from_watch: bool = False
    """Whether a watch produced the message. Such a message wakes only a session that is in lead mode."""
    run: str = ""
    mailbox_id: str = ""
    posted_at: float = 0
    turn: str | None = None
    """The id of the last turn that received the message, which is marked as read when that turn completes."""
    read: bool = False


def make_excerpt(text: str) -> str:
    line = " ".join(text[: 8 * EXCERPT_LENGTH].split())
    return line if len(line) <= EXCERPT_LENGTH else line[: EXCERPT_LENGTH - 1] + "…"
