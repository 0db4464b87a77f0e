"""Renders a draft as Watchbill project files, formatted for manual editing."""

import io
import os
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.nodes import Node
from ruamel.yaml.representer import SafeRepresenter

from watchbill.catalog.schema import AgentFile
from watchbill.importers.draft import (
    BRACES_INPUT,
    DraftAgent,
    DraftTask,
    ProjectDraft,
    format_placeholder,
    to_slug,
)
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError
from watchbill.parsing.document import Document
from watchbill.parsing.validation import validate_document

SETTINGS_TEMPLATE = "# This file marks the project. Every setting has a default.\n"


def get_graph_path(draft: ProjectDraft) -> str | None:
    return f"graphs/{to_slug(draft.name) or 'imported'}.yaml" if draft.tasks else None


def has_escaped_braces(task: DraftTask) -> bool:
    return any(
        format_placeholder(BRACES_INPUT) in text for text in (task.title, task.description, *task.criteria)
    )


def render_files(draft: ProjectDraft, project_root: Path) -> dict[str, str]:
    """Return the content of each file for `draft`, by its path relative to `project_root`."""
    files = {}
    for agent in draft.agents:
        persona_path = f"prompts/{agent.id}-child.md"
        files[f"agents/{agent.id}.yaml"] = _dump_yaml(_serialize_agent(agent, persona_path))
        files[persona_path] = agent.persona + "\n"
    if name := get_graph_path(draft):
        inputs: dict[str, str | None] = dict.fromkeys(draft.inputs)
        if any(map(has_escaped_braces, draft.tasks)):
            inputs[BRACES_INPUT] = "{{"
        tasks = [_serialize_task(task, (project_root / name).parent) for task in draft.tasks]
        files[name] = _dump_yaml(_drop_empty_values({"name": draft.name, "inputs": inputs, "tasks": tasks}))
    return files


def find_schema_errors(agent: DraftAgent) -> list[Diagnostic]:
    """Return the catalog's validation errors for the file that `render_files` produces for `agent`."""
    text = _dump_yaml(_serialize_agent(agent, "persona.md"))
    if len(text.encode(errors="replace")) > limits.MAX_AGENT_BYTES:
        message = (
            f"the front matter is larger than its limit of "
            f"{limits.format_size(limits.MAX_AGENT_BYTES)}; shorten it"
        )
        return [Diagnostic(None, None, "TOO_LARGE", message)]
    try:
        document = Document.from_text(text, Path(f"{agent.id}.yaml"), limits.MAX_AGENT_BYTES)
        validate_document(document, AgentFile)
    except InvalidFilesError as error:
        return list(error.diagnostics)
    return document.errors


def _serialize_agent(agent: DraftAgent, persona_path: str) -> Mapping[str, object]:
    model = _drop_empty_values({"model": agent.claude_model, "reasoningEffort": agent.effort})
    optional_fields = {
        "extraTools": agent.extra_tools,
        "model": model and {"provider": "claude", **model},
        "guidance": agent.guidance,
    }
    # `tools` is written even when empty, since the default would grant some.
    child = {"persona": persona_path, "tools": agent.tools, **_drop_empty_values(optional_fields)}
    return {"id": agent.id, "description": agent.description, "child": child}


def _serialize_task(task: DraftTask, directory: Path) -> Mapping[str, object]:
    return _drop_empty_values(
        {
            "id": task.id,
            "title": task.title,
            "status": task.finished and "done",
            "assignee": task.assignee,
            "priority": task.priority,
            "approval": task.approval,
            "dependencies": tuple(dict.fromkeys(task.dependencies)),
            "context": [os.path.relpath(path, directory) for path in task.context],
            "description": task.description,
            "acceptanceCriteria": list(task.criteria),
        }
    )


def _drop_empty_values(mapping: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in mapping.items() if value}


class _DraftRepresenter(SafeRepresenter):
    """A YAML representer that uses flow style for tuples and block style for multi-line strings."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_names(self, names: tuple[str, ...]) -> Node:
        return self.represent_sequence("tag:yaml.org,2002:seq", names, flow_style=True)

    def represent_text(self, text: str) -> Node:
        # Only the double-quoted style can represent every character.
        is_plain = text.replace("\n", "").replace("\t", "").isprintable() and text == text.strip()
        style = '"' if not is_plain else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_DraftRepresenter.add_representer(tuple, _DraftRepresenter.represent_names)
_DraftRepresenter.add_representer(str, _DraftRepresenter.represent_text)


def _dump_yaml(data: Mapping[str, object]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _DraftRepresenter
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 2**30
    yaml.indent(mapping=2, sequence=4, offset=2)
    output = io.StringIO()
    yaml.dump(data, output)
    return output.getvalue()
