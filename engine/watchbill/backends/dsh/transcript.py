"""dsh's transcript of a session, stored uncompressed in the session directory.

The directory contains a single transcript, whose path includes the session id that dsh assigned.
"""

from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from watchbill.backends.dsh.events import EndReason
from watchbill.backends.jsonlines import EventModel, FileTailer, Utf8Text, parse_json_line
from watchbill.backends.paths import get_session_directory
from watchbill.backends.prices import TokenCounts, TokenUsage
from watchbill.backends.protocol import TurnRequest


class _Block(EventModel):
    type: str
    text: Utf8Text = ""


class _Source(EventModel):
    model: str = ""


class _Message(EventModel):
    content: list[_Block]
    source: _Source = _Source()

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if block.type == "text")


class _Prompt(EventModel):
    type: Literal["user/message"]
    data: _Message


class _UsageCounts(EventModel):
    input_tokens: int
    """The input token count, excluding cached tokens."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int

    def to_token_counts(self) -> TokenCounts:
        return TokenCounts(
            input=self.input_tokens + self.cache_read_tokens + self.cache_write_tokens,
            cache_read=self.cache_read_tokens,
            cache_write=self.cache_write_tokens,
            output=self.output_tokens,
        )


class _Step(EventModel):
    message: _Message
    usage: _UsageCounts | None = None


class _Reply(EventModel):
    type: Literal["assistant/message"]
    data: _Step


class _EndData(EventModel):
    reason: EndReason


class _TurnEnd(EventModel):
    type: Literal["turn/end"]
    data: _EndData


_RECORD_ADAPTER: TypeAdapter[_Prompt | _Reply | _TurnEnd] = TypeAdapter(_Prompt | _Reply | _TurnEnd)


def get_transcripts_directory(request: TurnRequest) -> Path:
    return get_session_directory(request) / "dsh"


def find_session_id(request: TurnRequest) -> str | None:
    path = _find_transcript(request)
    return path.parent.name if path else None


def _find_transcript(request: TurnRequest) -> Path | None:
    return max(get_transcripts_directory(request).glob("*/*/session*.jsonl"), default=None)


class Transcript:
    """The records of one turn: from the first prompt that contains the turn id to the next end record."""

    def __init__(self, request: TurnRequest) -> None:
        self._request = request
        self._file: FileTailer | None = None
        self._has_started = False
        self.usage: TokenUsage | None = None
        """The turn's usage. stdout also has the token counts, but not the model name."""
        self.answer = ""
        self.reason: EndReason | None = None

    def read_new_records(self) -> None:
        if self._file is None and (path := _find_transcript(self._request)):
            self._file = FileTailer(path)
        for line in self._file.read_new_lines() if self._file else ():
            if self.reason is None:
                self._apply_record(parse_json_line(_RECORD_ADAPTER, line))

    def _apply_record(self, record: _Prompt | _Reply | _TurnEnd | None) -> None:
        match record:
            case _Prompt(data=message) if self._request.turn in message.text:
                self._has_started = True
            case _Reply(data=step) if self._has_started:
                self.answer = step.message.text
                if step.usage:
                    step_usage = TokenUsage.from_counts(
                        step.message.source.model, step.usage.to_token_counts()
                    )
                    self.usage = (self.usage or TokenUsage()) + step_usage
            case _TurnEnd(data=end_data) if self._has_started:
                self.reason = end_data.reason
