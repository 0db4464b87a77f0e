"""Models of the events that `codex exec --json` prints, limited to the fields in use."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter

from watchbill.backends.jsonlines import EventModel, Utf8Text, parse_json_line


class ThreadStarted(EventModel):
    type: Literal["thread.started"]
    thread_id: str = Field(pattern=r"^\w[\w-]*$")


class ErrorInfo(EventModel):
    message: Utf8Text


class AssistantMessage(EventModel):
    type: Literal["agent_message", "reasoning"]
    text: Utf8Text


class ToolCall(EventModel):
    """A tool call. `type` determines which other fields are set."""

    type: Literal["command_execution", "file_change", "mcp_tool_call", "web_search"]
    id: str
    status: str = ""
    command: JsonValue = None
    aggregated_output: JsonValue = None
    changes: JsonValue = None
    query: JsonValue = None
    server: Utf8Text = ""
    tool: Utf8Text = ""
    arguments: JsonValue = None
    result: JsonValue = None
    error: JsonValue = None

    @property
    def name(self) -> str:
        return f"{self.server}.{self.tool}" if self.server else self.type

    @property
    def tool_input(self) -> JsonValue:
        return self.command or self.changes or self.query or self.arguments

    @property
    def tool_output(self) -> JsonValue:
        return self.error or self.result or self.aggregated_output or self.status

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "declined")


class ItemEvent(EventModel):
    type: Literal["item.started", "item.completed"]
    item: AssistantMessage | ToolCall = Field(discriminator="type")


class UsageCounts(EventModel):
    input_tokens: int
    """The input token count, including cached tokens."""
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0
    output_tokens: int


class TurnEnded(EventModel):
    """The end event. An event of type `error` does not end the turn, since it may only announce a retry."""

    type: Literal["turn.completed", "turn.failed"]
    usage: UsageCounts | None = None
    """The cumulative usage of the whole thread."""
    error: ErrorInfo | None = None


Event = ThreadStarted | ItemEvent | TurnEnded

_EVENT_ADAPTER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(line: bytes) -> Event | None:
    return parse_json_line(_EVENT_ADAPTER, line)
