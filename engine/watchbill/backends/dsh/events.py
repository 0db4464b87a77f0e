"""Models of the events that dsh's headless profile prints with `--json`, limited to the fields in use."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter

from watchbill.backends.jsonlines import EventModel, Utf8Text, parse_json_line


class AssistantMessage(EventModel):
    """Text from the model. `final` has the complete answer, which `text` may truncate, and also follows a
    SIGTERM.
    """

    type: Literal["text", "thinking", "final"]
    text: Utf8Text


class ToolCall(EventModel):
    type: Literal["tool_call"]
    call_id: str
    tool: Utf8Text
    input: JsonValue = None


class ToolResult(EventModel):
    type: Literal["tool_result"]
    call_id: str
    status: str
    result: Utf8Text = ""


class ErrorInfo(EventModel):
    message: Utf8Text = ""
    code: str = ""
    status: int | None = None


class EndReason(EventModel):
    """The reason for which a turn ended."""

    kind: str
    error: ErrorInfo = ErrorInfo()


class StatusEvent(EventModel):
    """A status update of the turn. Only the final one has a `reason`."""

    type: Literal["status"]
    reason: EndReason | None = None


Event = AssistantMessage | ToolCall | ToolResult | StatusEvent

_EVENT_ADAPTER: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="type")])


def parse_event(line: bytes) -> Event | None:
    return parse_json_line(_EVENT_ADAPTER, line)
