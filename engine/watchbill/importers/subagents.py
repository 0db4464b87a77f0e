"""Imports Claude Code sub-agents, one Markdown file each, as agents."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from watchbill.formatting import format_list, quote_value
from watchbill.importers.claude_tools import resolve_tool_grants
from watchbill.importers.draft import (
    AgentIdAllocator,
    Diagnostics,
    DraftAgent,
    ImportOptions,
    ProjectDraft,
    check_persona_size,
)
from watchbill.importers.front_matter import FrontMatterField, read_markdown, split_front_matter
from watchbill.importers.rendering import find_schema_errors
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError
from watchbill.parsing.key_matching import find_closest_match

_SUPPORTED_KEYS = ("name", "description", "tools", "disallowedtools", "model", "effort", "permissionmode")
_KEY_ALIASES = {"allowedtools": "tools"}
_TOOL_LIST_PATTERN = re.compile(r"(?im)^\W*(dis)?(allowed.?)?tools?\W*?([:=]|\s(?=(?-i:[A-Z])))")
_END_OF_SENTENCE = re.compile(r"(?<=[.!?]) (?=[A-Z])|(?<=。)|\n\n|<example>")
_PLACEHOLDER = re.compile(r"<.*>|\$?\{.*\}|\[.*\]")
_FRONT_MATTER_HINT = "start it with a line of ---, then `name:` and `description:`, then another line of ---"


def read_subagents(path: Path, options: ImportOptions, diagnostics: Diagnostics) -> ProjectDraft:
    """Return a draft of the sub-agents at `path`, a file or a directory, adding notes and errors to
    `diagnostics`. `options` is unused, and is part of the signature that all readers share.

    A file with an error is skipped entirely, because a partial import could grant more tools than intended.
    The file's errors fail the import only if no file yields an agent.
    """
    id_allocator = AgentIdAllocator()
    agents: list[DraftAgent] = []
    errors: list[Diagnostic] = []
    files = (
        sorted(candidate for candidate in path.rglob("*.[mM][dD]") if _is_visible_file(candidate))
        if path.is_dir()
        else [path]
    )
    for file in files:
        file_diagnostics = Diagnostics().bind_file(file)
        agent = _read_file(file, id_allocator, file_diagnostics, is_required=file == path)
        errors += file_diagnostics.errors
        if not file_diagnostics.errors:
            diagnostics.notes.extend(file_diagnostics.notes)
            agents += [agent] if agent else []
        elif agent:
            id_allocator.release_id(agent.id)
    if agents:
        diagnostics.notes.extend(
            replace(error, code="DROPPED", message=f"this file, for {error.code}: {error.message}")
            for error in errors
        )
    elif errors:
        diagnostics.errors.extend(errors)
    else:
        remediation = "give a directory of sub-agents, a crew's directory, a tasks.json or a tasks.md"
        diagnostics.add_error(
            None, "UNKNOWN_FORMAT", f"the directory contains nothing to import; {remediation}"
        )
    skipped_files = dict.fromkeys(error.file for error in errors if error.file)
    return ProjectDraft(agents=tuple(agents), skipped_files=tuple(skipped_files))


def _read_file(
    file: Path, id_allocator: AgentIdAllocator, diagnostics: Diagnostics, *, is_required: bool
) -> DraftAgent | None:
    """Return the agent defined in `file`, with an id from `id_allocator`, or None. Add notes and errors to
    `diagnostics`.

    Missing front matter is an error if `is_required`, and otherwise marks an unrelated document.
    """
    try:
        text = read_markdown(file)
    except InvalidFilesError as error:
        diagnostics.errors.extend(error.diagnostics)
        return None
    fields, body = split_front_matter(text)
    if any(field.name in ("name", "description") for field in fields):
        agent = _convert_agent(file, fields, body.strip(), id_allocator, diagnostics)
        for diagnostic in find_schema_errors(agent):
            diagnostics.add_error(None, diagnostic.code, diagnostic.message)
        return agent
    if is_required or re.match(r"\s*---\s+name:", text):
        diagnostics.add_error(
            1, "NO_FRONT_MATTER", f"the file is not a sub-agent definition; {_FRONT_MATTER_HINT}"
        )
    else:
        diagnostics.report_dropped(None, "this file, which has no front matter with a name or description")
    return None


def _is_visible_file(file: Path) -> bool:
    return file.is_file() and not file.name.startswith(".")


def _convert_agent(
    file: Path,
    parsed_fields: Sequence[FrontMatterField],
    body: str,
    id_allocator: AgentIdAllocator,
    diagnostics: Diagnostics,
) -> DraftAgent:
    fields = _index_fields(parsed_fields, diagnostics)
    name, model, effort, permission_mode = (
        _parse_scalar(fields.get(key), diagnostics) for key in ("name", "model", "effort", "permissionmode")
    )
    if _PLACEHOLDER.fullmatch(name):
        message = f"the name {quote_value(name)} is a template's placeholder; fill in the template"
        diagnostics.add_error(fields["name"].line, "UNFILLED_TEMPLATE", message)
    if not name:
        name = file.stem
        diagnostics.report_assumption(None, "the agent is named after its file")
    description = _parse_description(fields["description"]) if "description" in fields else ""
    if not description:
        diagnostics.report_assumption(None, "the agent's name is its description, since it has none")
    if not body:
        diagnostics.report_assumption(
            None, "the agent's description is its persona, since the file has no other text"
        )
    persona = body or description or name
    check_persona_size(persona, None, diagnostics)
    if "tools" not in fields:
        diagnostics.report_assumption(None, "the agent has the default tools, since `tools` is absent")
    tools, extra_tools = resolve_tool_grants(fields.get("tools"), fields.get("disallowedtools"), diagnostics)
    if permission_mode == "plan":
        tools = tuple(tool for tool in tools if tool not in ("write", "edit"))
        diagnostics.report_assumption(fields["permissionmode"].line, "plan mode revokes write and edit")
    elif permission_mode:
        diagnostics.report_dropped(
            fields["permissionmode"].line, f"the permission mode {quote_value(permission_mode)}"
        )
    summary = _END_OF_SENTENCE.split(description or name)[0] or description
    return DraftAgent(
        id=id_allocator.allocate_id(name, fields["name"].line if "name" in fields else None, diagnostics),
        description=" ".join(summary.split()),
        guidance=description if description != summary else None,
        persona=persona,
        tools=tools,
        extra_tools=extra_tools,
        claude_model=None if model.lower() in ("", "inherit", "default") else model,
        effort=effort or None,
    )


def _index_fields(
    parsed_fields: Sequence[FrontMatterField], diagnostics: Diagnostics
) -> dict[str, FrontMatterField]:
    fields: dict[str, FrontMatterField] = {}
    for field in parsed_fields:
        name = _KEY_ALIASES.get(field.name, field.name)
        if name in _SUPPORTED_KEYS and fields.setdefault(name, field) is not field:
            message = f"{quote_value(field.key)} is already set on line {fields[name].line}; keep one of them"
            diagnostics.add_error(field.line, "DUPLICATE_KEY", message)
    unknown_fields = [
        field for field in parsed_fields if _KEY_ALIASES.get(field.name, field.name) not in _SUPPORTED_KEYS
    ]
    if unknown_fields:
        diagnostics.report_dropped(
            unknown_fields[0].line,
            f"unsupported keys: "
            f"{format_list(dict.fromkeys(unknown_field.key for unknown_field in unknown_fields))}",
        )
    if "tools" not in fields:
        _check_misplaced_tools(parsed_fields, unknown_fields, diagnostics)
    return fields


def _check_misplaced_tools(
    fields: Sequence[FrontMatterField], unknown_fields: Sequence[FrontMatterField], diagnostics: Diagnostics
) -> None:
    """Add an error to `diagnostics` for a tool list that is misplaced in `fields` or misspelled in
    `unknown_fields`, because an absent list grants every tool.
    """
    for field in fields:
        first_line, _, remaining_lines = field.raw_value.partition("\n")
        is_misplaced = _TOOL_LIST_PATTERN.search(remaining_lines) and not first_line.startswith(("|", ">"))
        if is_misplaced or (
            field in unknown_fields
            and find_closest_match(field.name, ("tools", "disallowedtools"), min_similarity=0.8)
        ):
            remediation = "write `tools: Read, Grep` at the start of a line, or `tools: '*'` for all"
            diagnostics.add_error(
                field.line, "SYNTAX", f"tools seem to be listed under {quote_value(field.key)}; {remediation}"
            )


def _parse_scalar(field: FrontMatterField | None, diagnostics: Diagnostics) -> str:
    value = (field.value if field else None) or ""
    if isinstance(value, str) and "\n" not in value.strip():
        return value.strip()
    if field:
        diagnostics.add_error(
            field.line, "WRONG_TYPE", f"{field.key} is not a single value; write one, on one line"
        )
    return ""


def _parse_description(field: FrontMatterField) -> str:
    """Return the text of `field`. Unquoted text is not parsed as YAML, which would truncate it at a #."""
    value = field.value if field.raw_value.lstrip().startswith(("'", '"', "|", ">")) else None
    text = value if isinstance(value, str) else re.sub(r"(?m)^[ \t]+", "", field.raw_value)
    return re.sub(r"\\+n", "\n", text).strip()
