"""Converts a sub-agent's `tools` and `disallowedTools` to capabilities.

An unrecognized entry grants nothing.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from watchbill.catalog.generation import Capability
from watchbill.catalog.tool_grants import is_delegation_tool
from watchbill.formatting import format_list, quote_value
from watchbill.importers.draft import Diagnostics
from watchbill.importers.front_matter import FrontMatterField

_TOOLS_BY_CAPABILITY: Mapping[Capability, tuple[str, ...]] = {
    "read": ("read", "notebookread"),
    "search": ("glob", "grep", "ls"),
    "web": ("webfetch", "websearch"),
    "exec": ("bash",),
    "write": ("write",),
    "edit": ("edit", "multiedit", "notebookedit"),
    "skill": ("skill",),
    "todo": ("todowrite", "todoread", "taskcreate", "taskget", "tasklist", "taskupdate"),
    "jobs": ("bashoutput", "killbash", "killshell", "taskoutput", "taskstop"),
}
"""The lower-case Claude Code tool names of each capability, including those of earlier versions."""
_CAPABILITY_BY_TOOL = {
    name: capability for capability, names in _TOOLS_BY_CAPABILITY.items() for name in names
}
_ALL_TOOLS_ALIASES = ("*", "all", "all tools")

# An unclosed parenthesis consumes the remaining text, so that no part of a rule is parsed as a tool.
_ENTRY = re.compile(r"(?:[^,;\n(]|\([^)]*\)?)+")
_TOOL = re.compile(r"[\w*-]+(\([^()]*\))?")
# Other rules are dropped, because the backend could not restrict a file tool to the rule's paths.
_PASSTHROUGH_TOOL = re.compile(r"mcp__[\w*-]+|(Bash|WebFetch|Skill)\([^()]*\)")


def resolve_tool_grants(
    allowed_field: FrontMatterField | None, denied_field: FrontMatterField | None, diagnostics: Diagnostics
) -> tuple[tuple[Capability, ...], tuple[str, ...]]:
    """Return the capabilities and extra tools that `allowed_field` grants and `denied_field` does not revoke,
    and add errors and assumptions to `diagnostics`.
    """
    capabilities, extra_tools = (
        _parse_allowed_tools(allowed_field, diagnostics) if allowed_field else (set(_TOOLS_BY_CAPABILITY), [])
    )
    for entry in _split_entries(denied_field, diagnostics) if denied_field else ():
        line = denied_field.line if denied_field else None
        if not _TOOL.fullmatch(entry):
            message = f"{quote_value(entry)} is not a single tool name; list each disallowed tool separately"
            diagnostics.add_error(line, "BAD_TOOL_NAME", message)
        pattern = _get_base_name(entry)
        revoked_capabilities = capabilities & {
            capability for name, capability in _CAPABILITY_BY_TOOL.items() if fnmatchcase(name, pattern)
        }
        if revoked_capabilities:
            diagnostics.report_assumption(
                line,
                f"forbidding {quote_value(entry)} revokes all of {format_list(sorted(revoked_capabilities))}",
            )
        capabilities -= revoked_capabilities
        extra_tools = [tool for tool in extra_tools if not _has_overlap(_get_base_name(tool), pattern)]
    return tuple(capability for capability in _TOOLS_BY_CAPABILITY if capability in capabilities), tuple(
        dict.fromkeys(extra_tools)
    )


def _parse_allowed_tools(
    field: FrontMatterField, diagnostics: Diagnostics
) -> tuple[set[Capability], list[str]]:
    capabilities: set[Capability] = set()
    extra_tools, delegation_tools = [], []
    unknown_entries: list[str] = []
    for entry in _split_entries(field, diagnostics):
        if any(" " in unknown_entry.partition("(")[0].strip() for unknown_entry in unknown_entries):
            # After free text, as in "all but Write, Edit", a name may be a denial.
            unknown_entries.append(entry)
        elif entry.lower() in _ALL_TOOLS_ALIASES:
            capabilities.update(_TOOLS_BY_CAPABILITY)
        elif entry.lower() in _CAPABILITY_BY_TOOL:
            capabilities.add(_CAPABILITY_BY_TOOL[entry.lower()])
        elif is_delegation_tool(entry):
            delegation_tools.append(entry)
        elif _PASSTHROUGH_TOOL.fullmatch(entry):
            extra_tools.append(entry)
        else:
            unknown_entries.append(entry)
    if delegation_tools:
        diagnostics.report_dropped(
            field.line, f"delegation tools, which allowedChildren replaces: {format_list(delegation_tools)}"
        )
    if unknown_entries:
        diagnostics.report_dropped(
            field.line,
            f"unrecognized tools: "
            f"{format_list([quote_value(unknown_entry) for unknown_entry in unknown_entries])}",
        )
    if not capabilities and not extra_tools:
        diagnostics.report_assumption(
            field.line, "the agent has no tools, since no recognized tool is listed"
        )
    return capabilities, extra_tools


def _split_entries(field: FrontMatterField, diagnostics: Diagnostics) -> list[str]:
    value = field.value or []
    items = value if isinstance(value, list) else [value]
    names = [item for item in items if isinstance(item, str)]
    if names != items:
        diagnostics.add_error(
            field.line, "WRONG_TYPE", f"{field.key} is not a list of names; write it as `Read, Grep`"
        )
        return []
    entries: list[str] = []
    for raw_entry in _ENTRY.findall(re.sub(r"(?m)(^|\s)#.*", "", "\n".join(names))):
        entry = raw_entry.strip().strip("-[]\"'` \t")
        tokens = entry.split()
        entries += tokens if all(token.lower() in _CAPABILITY_BY_TOOL for token in tokens) else [entry]
    return entries


def _get_base_name(tool: str) -> str:
    return tool.partition("(")[0].lower()


def _has_overlap(first_pattern: str, second_pattern: str) -> bool:
    """Return whether `first_pattern` matches `second_pattern` or vice versa.

    `mcp__server` matches every tool of that server.
    """
    return any(
        fnmatchcase(name, pattern) or name.startswith(f"{pattern}__")
        for name, pattern in ((first_pattern, second_pattern), (second_pattern, first_pattern))
    )
