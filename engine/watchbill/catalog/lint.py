"""Persona lint rules: the standard sections are present, and every tool mentioned is granted to the agent."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import get_args

from watchbill.catalog.generation import Capability
from watchbill.catalog.project import Project
from watchbill.catalog.tool_grants import WATCHBILL_TOOLS, get_granted_tools
from watchbill.parsing.diagnostics import Diagnostic, sort_diagnostics

STANDARD_SECTIONS = (
    "Role",
    "Responsibilities",
    "Non-goals",
    "Tool Policy",
    "Delegation Policy",
    "Collaboration Protocol",
    "Output Contract",
    "Failure Policy",
)

_LintFinding = tuple[int, str, str]
"""A line number in the persona, a code and a message."""

# `report` and `edit` are also ordinary words, so a name without an underscore matches only in backticks.
_TOOL_MENTION = re.compile(r"`([a-z][\w-]*)[`(]|(?<![\w/.-])([a-z]+(?:_[a-z0-9]+)+)(?![\w/]|\.\w)", re.ASCII)


@dataclass(slots=True)
class _Heading:
    title: str
    level: int
    line: int
    has_content: bool = False


def lint_personas(project: Project) -> tuple[Diagnostic, ...]:
    generation = project.generation
    known_tools = {
        *WATCHBILL_TOOLS,
        *get_args(Capability),
        *(agent.tool_name for agent in generation.agents.values()),
    }
    diagnostics = []
    for agent in filter(project.live_settings.is_enabled, generation.agents.values()):
        source = project.sources[agent.id]
        for role_name, role_config in (("main", agent.main), ("child", agent.child)):
            if not role_config:
                continue
            granted_tools = {
                *get_granted_tools(agent, role_config, generation),
                *role_config.tools,
                *role_config.extra_tools,
            }
            mentions = _check_tool_mentions(
                role_config.persona, known_tools, granted_tools, f"the {role_name} form of {agent.id!r}"
            )
            for line, code, message in (*_check_sections(role_config.persona), *mentions):
                if file := source.persona_files[role_name]:
                    diagnostics.append(Diagnostic(file, line, code, message))
                else:
                    diagnostics.append(
                        source.document.build_diagnostic((role_name, "instructions"), code, message)
                    )
    return sort_diagnostics(diagnostics)


def _check_sections(persona: str) -> Iterator[_LintFinding]:
    seen_titles: list[str] = []
    for heading in _parse_headings(persona):
        title, line = heading.title, heading.line
        if title in seen_titles:
            yield line, "SECTION_REPEATED", f"{title} appears more than once; merge the sections"
            continue
        if later_titles := [
            seen_title
            for seen_title in seen_titles
            if STANDARD_SECTIONS.index(seen_title) > STANDARD_SECTIONS.index(title)
        ]:
            yield line, "SECTION_ORDER", f"{title} is out of order; move it above {later_titles[0]}"
        if not heading.has_content:
            yield line, "SECTION_EMPTY", f"{title} is empty; add text to the section"
        seen_titles.append(title)
    if missing_titles := [title for title in STANDARD_SECTIONS if title not in seen_titles]:
        yield (
            1,
            "SECTION_MISSING",
            f"the persona lacks {', '.join(missing_titles)}; add each as `# {missing_titles[0]}`",
        )


def _parse_headings(persona: str) -> list[_Heading]:
    """Return the standard headings in `persona`.

    A section ends at the next standard heading, or at any heading of the same or a higher level.
    """
    titles = {title.lower(): title for title in STANDARD_SECTIONS}
    headings: list[_Heading] = []
    current_heading, is_in_code_fence = None, False
    for line_number, line in enumerate(persona.split("\n"), start=1):
        is_in_code_fence ^= line.lstrip().startswith(("```", "~~~"))
        heading = None if is_in_code_fence else re.match(r" {0,3}(#{1,6})\s(.*)", line)
        if not heading:
            if current_heading and line.strip():
                current_heading.has_content = True
        elif title := titles.get(heading[2].strip(" \t#").lower()):
            headings.append(current_heading := _Heading(title, len(heading[1]), line_number))
        elif current_heading and len(heading[1]) <= current_heading.level:
            current_heading = None
    return headings


def _check_tool_mentions(
    persona: str, known_tools: Collection[str], granted_tools: Collection[str], role_description: str
) -> Iterator[_LintFinding]:
    for line_number, line in enumerate(persona.split("\n"), start=1):
        for code_name, plain_name in _TOOL_MENTION.findall(line):
            tool = code_name or plain_name
            if tool not in granted_tools and (tool in known_tools or code_name.startswith("agent_")):
                yield (
                    line_number,
                    "TOOL_NOT_GRANTED",
                    f"{role_description} has no {tool}; grant it, or remove the mention",
                )
