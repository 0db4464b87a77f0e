"""The registry of agent tools, and the context that their functions receive."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints
from pydantic.alias_generators import to_camel

from watchbill.core.collaboration import authorization, message_delivery, mission_policy
from watchbill.core.collaboration.authorization import Caller
from watchbill.core.model.digests import compute_digest
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.message import Message, make_excerpt
from watchbill.core.model.session import Session
from watchbill.execution.tool_results import Reply
from watchbill.ledger.reader import LedgerReader
from watchbill.queries.id_resolution import find_session
from watchbill.runtime.commit_loop import CommitLoop

ResultT = TypeVar("ResultT")
MAX_WAIT_SECONDS = 24.0
"""The maximum time that a tool call blocks. Agent programs time out a call after about 30 seconds."""

NonBlankText = Annotated[str, StringConstraints(max_length=2**20, pattern=r"\S")]
Name = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class Arguments(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, extra="forbid", frozen=True, defer_build=True
    )


@dataclass(slots=True)
class ToolContext:
    loop: CommitLoop
    run_id: str
    turn_id: str
    tool_name: str
    arguments_json: str
    """The call's arguments, for the mission log."""
    is_logged: bool = False
    """Whether the call is recorded in the mission log, which has one entry per call regardless of the action
    count.
    """

    @property
    def caller(self) -> Caller:
        """The caller as of the last commit. It is read-only; `execute_action` identifies the caller again."""
        return authorization.identify_caller(self.loop.engine_state, self.run_id, self.turn_id)

    def open_snapshot(self) -> AbstractContextManager[LedgerReader]:
        return self.loop.ledger.open_snapshot()

    def find_session(self, name: str) -> Session:
        with self.open_snapshot() as records:
            return find_session(records, name)

    def hash_request_id(self, request_id: str | None) -> str | None:
        """Return the hash of `request_id`, scoped to the calling session, or None if there is no ID."""
        return compute_digest(self.caller.address, request_id) if request_id else None

    async def execute_action(self, action: Callable[[Caller], ResultT]) -> ResultT:
        """Authorize the call again inside the transaction, run `action`, and return its result after the
        commit.
        """

        def run_authorized_action(engine_state: EngineState) -> ResultT:
            caller = authorization.identify_caller(engine_state, self.run_id, self.turn_id)
            authorization.require_tool(caller, self.tool_name)
            engine_state.activate_run(self.run_id)
            result = action(caller)
            if caller.ticket.policy.is_mission_lead and not self.is_logged:
                mission_policy.log_mission_event(
                    caller.run_context, "action", f"{self.tool_name} {make_excerpt(self.arguments_json)}"
                )
            return result

        result = await self.loop.execute_action(run_authorized_action)
        self.is_logged = True
        return result

    async def receive_messages(self, predicate: Callable[[Message], bool], *, wait: bool) -> list[Message]:
        """Return the caller's unread messages that match `predicate`, and mark them as received by its turn.

        The messages are not delivered again if the turn completes. With `wait`, wait up to `MAX_WAIT_SECONDS`
        for a match.
        """

        def find_messages(caller: Caller) -> list[Message]:
            return [
                message
                for message in message_delivery.list_unread_messages(
                    caller.run_context, caller.address.mailbox_id
                )
                if message.turn != self.turn_id and predicate(message)
            ]

        def consume_messages(engine_state: EngineState) -> list[Message]:
            caller = authorization.identify_caller(engine_state, self.run_id, self.turn_id)
            messages = find_messages(caller)
            for message in messages:
                message_delivery.mark_message_received(caller.run_context, message, caller.turn)
            return messages

        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                while wait and not find_messages(self.caller) and not self.loop.is_closing:
                    await self.loop.wait_for_change(self.run_id)
        return await self.loop.execute_action(consume_messages) if find_messages(self.caller) else []


ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)
ToolFunction = Callable[[ToolContext, ArgumentsT], Awaitable[Reply]]


@dataclass(frozen=True, slots=True)
class Tool:
    arguments: type[Arguments]
    function: ToolFunction[Any]


TOOLS: dict[str, Tool] = {}


def register_tool(
    name: str, arguments_type: type[ArgumentsT]
) -> Callable[[ToolFunction[ArgumentsT]], ToolFunction[ArgumentsT]]:
    """Register the decorated function as the tool `name`, whose input schema is `arguments_type`."""

    def register_function(function: ToolFunction[ArgumentsT]) -> ToolFunction[ArgumentsT]:
        TOOLS[name] = Tool(arguments_type, function)
        return function

    return register_function
