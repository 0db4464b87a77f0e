"""The tool with which an agent gives the output of a typed task."""

import json
from functools import lru_cache

from watchbill.agent_tools.registry import Arguments, ToolContext, register_tool
from watchbill.core.pipeline import typed_outputs
from watchbill.execution.tool_results import Reply
from watchbill.execution.tool_texts import get_advice
from watchbill.parsing.tool_schema import Schema, simplify_value_schema


class SubmitOutputArguments(Arguments):
    value: object


@register_tool("submit_output", SubmitOutputArguments)
async def submit_output(context: ToolContext, arguments: SubmitOutputArguments) -> Reply:
    """Validate `arguments.value`, and commit it as the output of the ticket of the caller in `context`."""
    await context.execute_action(
        lambda caller: typed_outputs.submit_output(caller.run_context, caller.ticket, arguments.value)
    )
    return {"status": "recorded", "next": get_advice("output_recorded")}


@lru_cache(maxsize=64)
def build_argument_schema(output_schema: str) -> Schema:
    """Return the portable argument schema of `submit_output` for the JSON text `output_schema`."""
    value_schema = simplify_value_schema(json.loads(output_schema))
    return {"type": "object", "properties": {"value": value_schema}, "required": ["value"]}
