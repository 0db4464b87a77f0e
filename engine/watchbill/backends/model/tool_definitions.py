"""The tool definitions in each request of the model loop: portable schemas, in as few tokens as possible."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mcp import types
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import ToolDefinition

from watchbill import resources
from watchbill.catalog.tool_grants import DEFERRED_META_KEY, is_delegation_tool
from watchbill.parsing.tool_schema import Schema, simplify_schema


class CompactToolDefinitions(AbstractCapability[None]):
    """A capability that compacts the tool definitions sent.

    Validation is unchanged, and deferred tools stay callable.
    """

    def __init__(self, engine_tools: Sequence[types.Tool], *, defers_tools: bool) -> None:
        """Initialize the capability for `engine_tools`.

        With `defers_tools`, tools marked with `DEFERRED_META_KEY` are sent only after a delegation.
        """
        self._engine_names = {tool.name for tool in engine_tools}
        self._deferred_names = {
            tool.name for tool in engine_tools if defers_tools and DEFERRED_META_KEY in (tool.meta or {})
        }
        path = resources.get_resource_directory("prompts") / "model-tools.toml"
        self._texts = tomllib.loads(path.read_text(encoding="utf-8"))

    async def before_model_request(
        self, ctx: RunContext[None], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        has_delegated = any(
            is_delegation_tool(call.tool_name)
            for message in request_context.messages
            if isinstance(message, ModelResponse)
            for call in message.tool_calls
        )
        parameters = request_context.model_request_parameters
        definitions = [
            self._compact_definition(definition)
            for definition in parameters.function_tools
            if has_delegated or definition.name not in self._deferred_names
        ]
        return replace(
            request_context, model_request_parameters=replace(parameters, function_tools=definitions)
        )

    def _compact_definition(self, definition: ToolDefinition) -> ToolDefinition:
        texts = self._texts.get(definition.name, {})
        schema = definition.parameters_json_schema
        if definition.name not in self._engine_names:  # The engine's schemas are portable already.
            schema = simplify_schema(schema, describes_constraints=not texts)
        return replace(
            definition,
            description=texts.get("description", definition.description),
            parameters_json_schema=_replace_descriptions(schema, texts) if texts else schema,
            strict=False,  # Otherwise pydantic-ai adds keywords for OpenAI's strict mode.
        )


def _replace_descriptions(schema: Schema, texts: Mapping[str, Any]) -> Schema:
    """Return `schema` with only the descriptions in `texts`, and without its `omitted` properties."""
    result = {key: value for key, value in schema.items() if key != "description"}
    if "items" in schema:
        result["items"] = _replace_descriptions(schema["items"], texts)
    if "properties" in schema:
        result["properties"] = {
            name: _replace_descriptions(property_schema, texts)
            | ({"description": texts[name]} if name in texts else {})
            for name, property_schema in schema["properties"].items()
            if name not in texts.get("omitted", ())
        }
    return result
