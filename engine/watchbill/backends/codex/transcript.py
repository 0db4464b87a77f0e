"""Codex's transcript of a thread.

The transcript is evidence of a turn's outcome, and the only source of per-turn usage: stdout reports usage
only at the end, for the whole thread, and without the model name.
"""

from collections.abc import Mapping
from typing import Literal

from pydantic import TypeAdapter

from watchbill.backends.codex.events import ErrorInfo, UsageCounts
from watchbill.backends.codex_user_config import get_codex_home
from watchbill.backends.jsonlines import EventModel, FileTailer, Utf8Text, parse_json_line
from watchbill.backends.prices import TokenCounts, TokenUsage


class _TurnContext(EventModel):
    model: str


class _TaskStarted(EventModel):
    type: Literal["task_started"]


class _ContentPart(EventModel):
    text: Utf8Text = ""


class _Prompt(EventModel):
    role: Literal["user"]
    content: list[_ContentPart]


class _Usage(EventModel):
    total_token_usage: UsageCounts
    last_token_usage: UsageCounts


class _TokenCount(EventModel):
    type: Literal["token_count"]
    info: _Usage


class Completion(EventModel):
    type: Literal["task_complete"]
    last_agent_message: Utf8Text | None = None
    error: ErrorInfo | None = None


class _Record(EventModel):
    payload: _TaskStarted | _Prompt | _TokenCount | Completion | _TurnContext


_RECORD_ADAPTER = TypeAdapter(_Record)


class Transcript:
    """The records of one turn: from the first prompt that contains the turn id to the start of the next
    turn.
    """

    def __init__(self, env: Mapping[str, str], thread_id: str, turn_id: str) -> None:
        self._env = env
        self._thread_id = thread_id
        self._turn_id = turn_id
        self._file: FileTailer | None = None
        self._position: Literal["before", "within", "after"] = "before"
        self._model = ""
        self._thread_total: UsageCounts | None = None
        self.usage: TokenUsage | None = None
        self.completion: Completion | None = None

    def read_new_records(self) -> None:
        if self._file is None:
            paths = get_codex_home(self._env).glob(f"sessions/*/*/*/rollout-*-{self._thread_id}.jsonl")
            self._file = next(map(FileTailer, paths), None)
        for line in self._file.read_new_lines() if self._file else ():
            if self._position != "after" and (record := parse_json_line(_RECORD_ADAPTER, line)):
                self._apply_record(record)

    def _apply_record(self, record: _Record) -> None:
        is_within_turn = self._position == "within"
        match record.payload:
            case _TurnContext(model=model):
                self._model = model
            case _Prompt(content=parts) if any(self._turn_id in part.text for part in parts):
                self._position = "within"
            case _TaskStarted() if is_within_turn:
                self._position = "after"
            # The same count is repeated with each update of the account's rate limits.
            case _TokenCount(info=usage) if usage.total_token_usage != self._thread_total:
                self._thread_total = usage.total_token_usage
                if is_within_turn:
                    self.usage = (self.usage or TokenUsage()) + compute_usage(
                        self._model, usage.last_token_usage
                    )
            case Completion() as completion if is_within_turn:
                self.completion = completion


def compute_usage(model: str, counts: UsageCounts) -> TokenUsage:
    tokens = TokenCounts(
        input=counts.input_tokens,
        cache_read=counts.cached_input_tokens,
        cache_write=counts.cache_write_input_tokens,
        output=counts.output_tokens,
    )
    return TokenUsage.from_counts(model, tokens)
