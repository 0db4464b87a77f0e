"""The public names of commands, file keys, tools and JSON fields, collected from their schemas."""

import json
import tempfile
from pathlib import Path

import typer
from pydantic import TypeAdapter

from docs.generate import iter_commands, list_choices
from tests.support.public_interface.field_paths import list_field_paths
from watchbill.agent_tools.dispatcher import TOOLS as AGENT_TOOLS
from watchbill.agent_tools.dispatcher import ToolDefinition
from watchbill.backends.diagnostics import Finding
from watchbill.catalog.compiler import _compute_generation_hash as hash_agents
from watchbill.catalog.diff import Diff, serialize_agent
from watchbill.catalog.project import load_project
from watchbill.cli.main import app
from watchbill.dry_run.driver import RehearsalView
from watchbill.dry_run.schema import ScriptFile
from watchbill.graphs.scaffold import build_json_schemas
from watchbill.mcp.operator_server import OPERATOR_TOOLS
from watchbill.parsing.diagnostics import Diagnostic
from watchbill.queries.logs import LogLine
from watchbill.queries.report import Report
from watchbill.queries.team_views import GroupView, LeadView, SessionView
from watchbill.queries.views import (
    Explanation,
    GenerationView,
    InboxItem,
    RunSummary,
    RunView,
    ScheduleView,
)
from watchbill.server.system_service import InstalledService

JSON_OUTPUT_TYPES = {
    "doctor": Finding,
    "engine install": InstalledService,
    "generations diff": Diff,
    "generations list": GenerationView,
    "group": GroupView,
    "inbox": InboxItem,
    "lead": LeadView,
    "logs": LogLine,
    "report": Report,
    "run --rehearse": RehearsalView,
    "schedule": ScheduleView,
    "sessions": SessionView,
    "status": RunSummary,
    "status RUN": RunView,
    "tool": ToolDefinition,
    "validate": Diagnostic,
    "why": Explanation,
}
"""By command: the type whose field names become keys of its `--json` output."""
_SAMPLE_AGENT = {
    "id": "sample",
    "description": "Sample",
    "main": {"instructions": "Lead"},
    "child": {"instructions": "Work", "model": {"provider": "claude", "model": "sample"}},
}


def list_names():
    yield from _list_commands()
    yield from _list_generation_names()
    for file_kind, schema in (build_json_schemas() | {"rehearsal": ScriptFile.model_json_schema()}).items():
        yield from (f"file {file_kind} {path}" for path in list_field_paths(schema))
    for command, output_type in JSON_OUTPUT_TYPES.items():
        schema = TypeAdapter(output_type).json_schema(mode="serialization")
        yield from (f"json {command} {path}" for path in list_field_paths(schema))
    for name, tool in AGENT_TOOLS.items():
        yield from _list_tool_names(f"agent-tool {name}", tool.arguments)
    for name, tool in OPERATOR_TOOLS.items():
        yield from _list_tool_names(f"operator-tool {name}", tool.arguments_type)


def _list_tool_names(prefix, arguments_type):
    return [prefix, *(f"{prefix} {path}" for path in list_field_paths(arguments_type.model_json_schema()))]


def _list_commands():
    """Yield every command, option and choice.

    An argument is listed by index, since users do not type its name.
    """
    root = typer.main.get_command(app)
    for path, command in [("watchbill", root), *iter_commands(root)]:
        yield f"command {path}"
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                spellings = [f"<{arguments.index(parameter) + 1}>"]
            else:
                spellings = [*parameter.opts, *parameter.secondary_opts]
            for spelling in spellings:
                yield f"command {path} {spelling}"
                for choice in list_choices(parameter.type_descriptor.annotation):
                    yield f"command {path} {spelling} = {choice}"


def _list_generation_names():
    """Yield the hash and the JSON keys of a sample generation.

    The hash covers the agents' field names, and the sample uses no built-in text.
    """
    with tempfile.TemporaryDirectory() as project_directory:
        Path(project_directory, "agents").mkdir()
        Path(project_directory, "agents/sample.yaml").write_text(json.dumps(_SAMPLE_AGENT))
        Path(project_directory, "watchbill.yaml").write_text("{}")
        agent = load_project(Path(project_directory)).generation.agents["sample"]
    yield f"generation-hash {hash_agents({'sample': agent})}"
    yield from (f"json generations show {path}" for path in _list_key_paths(serialize_agent(agent)))


def _list_key_paths(document, path=""):
    for key, value in document.items() if isinstance(document, dict) else ():
        yield f"{path}.{key}"
        yield from _list_key_paths(value, f"{path}.{key}")
