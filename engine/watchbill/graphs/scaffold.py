"""The scaffold files of a new project, and the JSON Schemas that they reference for editors."""

import json
from collections.abc import Mapping
from typing import Any

from watchbill.catalog.schema import AgentFile
from watchbill.catalog.settings import Settings
from watchbill.graphs.schema import Graph

SCHEMA_DIRECTORY = "schemas"

SETTINGS_TEMPLATE = """\
# yaml-language-server: $schema=schemas/settings.schema.json

# The program that takes agents' turns. Default: the first one found on PATH.
# backend: claude

# Commands that a task can name in its `checks`.
# checks:
#   tests: pytest -q

defaults:
  maxConcurrency: 2
  maxCost: 25  # US dollars for a whole run
"""

AGENT_TEMPLATE = """\
# yaml-language-server: $schema=../schemas/agent.schema.json

id: writer
description: Writes short, accurate documents about the project.

# As a child it takes tasks.
child: &form
  tools: [read, search, write, edit]
  instructions: |
    # Role
    You write documents about this project for people who are new to it.

    # Responsibilities
    Read the files that matter, then write what the task asks for.

    # Non-goals
    Do not change code.

    # Tool Policy
    Read and search freely. Write only the files that the task names.

    # Delegation Policy
    You work alone.

    # Collaboration Protocol
    Nobody can answer questions while you work, so state what you assumed.

    # Output Contract
    End with the path of each file that you wrote.

    # Failure Policy
    Say what you could not find out. Never invent a fact.

# With a main form it can lead, too.
main: *form
"""

GRAPH_TEMPLATE = """\
# yaml-language-server: $schema=schemas/graph.schema.json

name: overview
inputs:
  reader: a new colleague

tasks:
  - id: files
    run: ls

  - id: overview
    title: Write OVERVIEW.md, which explains this folder to {{ inputs.reader }}
    assignee: writer
    dependencies: [files]
    checks: [test -s OVERVIEW.md]
"""


def build_json_schemas() -> dict[str, dict[str, Any]]:
    graph = Graph.model_json_schema()
    definitions = graph.pop("$defs")
    task_list_schema = graph["properties"]["tasks"]
    graph_schema, task_keys = {**graph, "required": ["tasks"]}, definitions["GraphTask"]["properties"]
    task_keys["tasks"]["anyOf"][0] = {"type": "array", "items": task_list_schema["items"]}
    task_keys["graph"]["anyOf"][:1] = [{"type": "string"}, {"$ref": "#/$defs/Graph"}]
    definitions["Graph"] = graph_schema
    schemas = {
        "settings": Settings.model_json_schema(),
        "agent": {**AgentFile.model_json_schema(), "required": ["id"]},
        "graph": {"anyOf": [graph_schema, task_list_schema], "$defs": definitions},
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | schema for name, schema in schemas.items()}


def render_schema_files() -> Mapping[str, str]:
    return {
        f"{name}.schema.json": json.dumps(schema, indent=2) + "\n"
        for name, schema in build_json_schemas().items()
    }


def render_scaffold_files() -> Mapping[str, str]:
    """Return the content of each scaffold file, by its path relative to the project root."""
    schemas = {f"{SCHEMA_DIRECTORY}/{name}": text for name, text in render_schema_files().items()}
    return {
        "watchbill.yaml": SETTINGS_TEMPLATE,
        "agents/writer.yaml": AGENT_TEMPLATE,
        "graph.yaml": GRAPH_TEMPLATE,
        **schemas,
    }
