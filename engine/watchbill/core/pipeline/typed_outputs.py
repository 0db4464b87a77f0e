"""Storing the output of a task that has an `output` schema.

`Ticket.output_state` is set exactly while the ticket's stored output is a valid value from its latest
attempt. A typed ticket passes WORK only in that state, whether through a turn or an operator's `accept`.
A published output is the exception: it is from the attempt that first landed, and no repair replaces it.
"""

from dataclasses import replace

from watchbill.core.model.events import TurnEnded
from watchbill.core.model.outcome import TRANSIENT_FAILURES, FailureCode, Outcome, TurnResult
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import OutputState, PipelineStep, Ticket
from watchbill.core.model.turn import Turn
from watchbill.core.pipeline.step_event import StepEvent
from watchbill.errors import RequestError
from watchbill.parsing.output_values import decode_nested_json, parse_output, serialize_output

_PROVIDER_FAILURES = TRANSIENT_FAILURES | {FailureCode.USAGE_LIMIT, FailureCode.BAD_KEY}
"""The failures after which a session continues the same attempt."""
_NOT_SUBMITTED = Reason(FailureCode.INVALID_OUTPUT, "the turn ended without a valid call of `submit_output`")


def get_output_schema(run_context: RunContext, ticket: Ticket) -> str | None:
    """Return the schema of the output of `ticket` in `run_context`, or None if its turns produce no typed
    output. The schema of a `forEach` task applies to its items.
    """
    task = run_context.get_task(ticket)
    return None if task.for_each else task.output_schema


def can_submit_output(run_context: RunContext, ticket: Ticket) -> bool:
    """Return whether `ticket` in `run_context` is typed, and its output is not being verified."""
    return ticket.step is PipelineStep.WORK and get_output_schema(run_context, ticket) is not None


def is_script_agent(run_context: RunContext, turn: Turn) -> bool:
    """Return whether the agent of `turn` in `run_context` is a program whose stdout is its output."""
    assert turn.session
    return run_context.plan.backends[run_context.sessions[turn.session].backend].type == "command"


def submit_output(run_context: RunContext, ticket: Ticket, value: object) -> None:
    """Store `value` as the output of `ticket` in `run_context`, replacing any earlier value.

    Raise `INVALID_OUTPUT`, and change nothing, if `value` violates the schema.
    """
    schema = _require_schema(run_context, ticket)
    content = serialize_output(schema, decode_nested_json(schema, value))
    store_output(run_context, ticket, content, OutputState.SUBMITTED)
    run_context.save_ticket(ticket, "output")


def publish_output(ticket: Ticket) -> None:
    """Make the stored output of `ticket` immutable."""
    ticket.output_state = OutputState.PUBLISHED


def discard_output(event: StepEvent) -> None:
    """Invalidate the stored output of the ticket of `event`, even if it is published."""
    event.ticket.output_state = None


def discard_stale_output(ticket: Ticket, turn: Turn) -> None:
    """Invalidate the stored output of `ticket` if the new `turn` begins another attempt or session."""
    is_same_attempt = turn.resumed and ticket.output_state is OutputState.SUBMITTED
    if turn.step is PipelineStep.WORK and not (is_same_attempt or ticket.has_published_output):
        ticket.output_state = None


def evaluate_work_turn(run_context: RunContext, ticket: Ticket, turn: Turn, report: TurnEnded) -> TurnEnded:
    """Return `report`, the end of `turn`, with the result that the output of `ticket` in `run_context`
    implies.

    A command or function with an invalid output has failed. An agent's output is required only by
    `finalize_agent_output`, since the agent may wait for children or messages first.
    """
    schema, result = get_output_schema(run_context, ticket), report.result
    if schema is None or turn.step is not PipelineStep.WORK:
        return report
    if turn.session and ticket.output_state and result.failure is FailureCode.EMPTY_ANSWER:
        return replace(report, result=TurnResult(Outcome.COMPLETED, result.source, blocker=result.blocker))
    if ticket.has_published_output:
        return report
    if result.outcome is Outcome.FAILED and result.failure not in _PROVIDER_FAILURES:
        ticket.output_state = None
    elif result.outcome is Outcome.COMPLETED and not (turn.session or ticket.output_state):
        try:
            content = serialize_output(schema, _decode_result(schema, turn, result))
        except RequestError as error:
            failure = FailureCode.INVALID_OUTPUT
            failed_result = replace(result, outcome=Outcome.FAILED, failure=failure, detail=error.message)
            return replace(report, result=failed_result)
        store_output(run_context, ticket, content, OutputState.FINAL)
    return report


def finalize_agent_output(
    run_context: RunContext, ticket: Ticket, turn: Turn, result: TurnResult
) -> Reason | None:
    """Finalize the output of `ticket` in `run_context`, whose agent completed its work in `turn` with
    `result`.

    Return the reason for which the attempt fails, or None if the output is valid or untyped.
    """
    if (schema := get_output_schema(run_context, ticket)) is None or ticket.has_published_output:
        return None
    if ticket.output_state:
        ticket.output_state = OutputState.FINAL
        return None
    if not is_script_agent(run_context, turn):
        return _NOT_SUBMITTED
    try:
        content = serialize_output(schema, parse_output(result.output))
    except RequestError as error:
        return Reason(FailureCode.INVALID_OUTPUT, error.message)
    store_output(run_context, ticket, content, OutputState.FINAL)
    return None


def accept_outputs(run_context: RunContext, tickets: list[Ticket], output_json: str | None) -> None:
    """Finalize the outputs of the `tickets` of `run_context` that an operator accepts.

    `output_json` replaces the output of a single ticket. Raise `RequestError`, and change nothing, if it is
    invalid or if a typed ticket would have no valid output.
    """
    if output_json is not None:
        if len(tickets) > 1:
            message = f"an output applies to one ticket, but {len(tickets)} match; name one as RUN/TASK"
            raise RequestError("BAD_REQUEST", message)
        if tickets[0].has_published_output:
            message = f"dependants may have used the output of ticket {tickets[0].id}; omit the output"
            raise RequestError("BAD_REQUEST", message)
        schema = _require_schema(run_context, tickets[0])
        content = serialize_output(schema, parse_output(output_json.encode(errors="surrogatepass")))
        store_output(run_context, tickets[0], content, OutputState.FINAL)
        return
    typed_tickets = [
        ticket
        for ticket in tickets
        if get_output_schema(run_context, ticket) and not ticket.has_published_output
    ]
    for ticket in typed_tickets:
        # The accepted work of a restored ticket may be an attempt that ran after the backup.
        if not ticket.output_state or (ticket.is_restored and not ticket.is_past_work):
            raise RequestError(
                "OUTPUT_REQUIRED",
                f"task {run_context.get_task(ticket).id} has an `output` schema but no valid output; "
                f"supply one with `watchbill resolve {ticket.id} accept --output JSON`, or use retry or fail",
            )
    for ticket in typed_tickets:
        ticket.output_state = OutputState.FINAL


def _require_schema(run_context: RunContext, ticket: Ticket) -> str:
    if (schema := get_output_schema(run_context, ticket)) is None:
        message = f"ticket {ticket.id} has no `output` schema of its own; omit the output"
        raise RequestError("BAD_REQUEST", message)
    return schema


def _decode_result(schema: str, turn: Turn, result: TurnResult) -> object:
    """Return the value in the `result` of `turn`. A function's text is a string, if `schema` allows one."""
    if turn.kind == "call" and not result.is_json:
        return decode_nested_json(schema, result.output.decode(errors="surrogateescape"))
    return parse_output(result.output)


def store_output(run_context: RunContext, ticket: Ticket, content: bytes, state: OutputState) -> None:
    """Store the JSON `content` as the output of `ticket` in `run_context`, in `state`.

    A published output is not replaced.
    """
    if ticket.has_published_output:
        return
    ticket.output_state = state
    run_context.save_ticket(ticket)
    run_context.changes.outputs[ticket] = TurnResult(
        Outcome.COMPLETED, "engine", output=content, is_json=True
    )
