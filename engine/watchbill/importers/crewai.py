"""Imports a CrewAI crew's agents.yaml and tasks.yaml as agents and a graph."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic

from watchbill.formatting import format_list, quote_value
from watchbill.graphs.plan import get_input_variable_name
from watchbill.importers.draft import (
    AgentIdAllocator,
    Diagnostics,
    DraftAgent,
    DraftTask,
    ImportOptions,
    ProjectDraft,
    check_persona_size,
    escape_placeholders,
    format_placeholder,
    format_section,
    join_paragraphs,
)
from watchbill.importers.lenient_model import F, LenientModel, report_unused_keys, validate_fragment
from watchbill.importers.task_normalization import sort_topologically, validate_dependencies
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import build_file_error, format_path
from watchbill.parsing.document import Document
from watchbill.parsing.key_matching import suggest_correction
from watchbill.parsing.scalar_types import Name, OneOrMany, Text

# In a crew's files, doubled braces are an escape for literal braces.
_PLACEHOLDER = re.compile(r"\{\{[\w-]+\}\}|\{([A-Za-z_][A-Za-z0-9_-]*)\}")


class _Agent(LenientModel):
    role: Name = ""
    goal: OneOrMany[Text] = ()
    backstory: OneOrMany[Text] = ()

    @property
    def persona(self) -> str:
        return join_paragraphs(
            format_section("# Role", self.role),
            format_section("# Goal", join_paragraphs(*self.goal)),
            format_section("# Backstory", join_paragraphs(*self.backstory)),
        )


class _Task(LenientModel):
    description: Text = ""
    expected_output: OneOrMany[Name] = ()
    agent: Name | None = None
    context: OneOrMany[Name] | None = None
    output_file: Name | None = None


@dataclass(frozen=True, slots=True)
class _ParsedFile(Generic[F]):
    entries: Mapping[str, F]
    lines: Mapping[str, int | None]
    diagnostics: Diagnostics


class _InputCollector:
    """A collector that converts placeholders to graph inputs.

    Names that map to the same environment variable share one input.
    """

    def __init__(self) -> None:
        self.by_variable: dict[str, str] = {}

    def declare_input(self, name: str) -> str:
        return format_placeholder(self.by_variable.setdefault(get_input_variable_name(name), name))

    def convert_placeholders(self, text: str) -> str:
        return _PLACEHOLDER.sub(
            lambda match: self.declare_input(match[1]) if match[1] else match[0], escape_placeholders(text)
        )


def read_crew(directory: Path, options: ImportOptions, diagnostics: Diagnostics) -> ProjectDraft:
    agents, tasks = (
        _read_file(directory, "agents", _Agent, diagnostics),
        _read_file(directory, "tasks", _Task, diagnostics),
    )
    diagnostics.raise_errors()
    assignments = _assign_agents(tasks, agents.entries, options)
    writers = {assignments.get(name) for name, task in tasks.entries.items() if task.output_file}
    id_allocator = AgentIdAllocator()
    draft_agents = {
        name: _convert_agent(name, agents, id_allocator, can_write=name in writers) for name in agents.entries
    }
    agents.diagnostics.report_assumption(
        None, "agents may read and search, and write if they have an output_file; add other tools in agents/"
    )
    inputs = _InputCollector()
    draft_tasks = [
        _convert_task(name, tasks, draft_agents.get(assignments.get(name, "")), inputs)
        for name in tasks.entries
    ]
    ordered_tasks = sort_topologically(
        validate_dependencies(draft_tasks, tasks.diagnostics), tasks.diagnostics
    )
    crew_directory = Path(os.path.abspath(directory))
    return ProjectDraft(
        agents=tuple(draft_agents.values()),
        name=(crew_directory.parent if crew_directory.name == "config" else crew_directory).name,
        tasks=_chain_tasks(ordered_tasks, tasks.entries),
        inputs=tuple(inputs.by_variable.values()),
    )


def _read_file(directory: Path, stem: str, schema: type[F], diagnostics: Diagnostics) -> _ParsedFile[F]:
    path = min(directory.glob(f"{stem}.y*ml"), default=None)
    if path is None:
        message = f"there is no {stem}.yaml; put a crew's agents.yaml and tasks.yaml in one directory"
        raise build_file_error(format_path(directory), None, "UNREADABLE", message)
    document, diagnostics = Document.from_file(path, limits.MAX_GRAPH_BYTES), diagnostics.bind_file(path)
    diagnostics.errors.extend(document.errors)
    if not isinstance(document.data, dict) or not document.data:
        message = f"the file defines no {stem}; write each as `name:`, with its keys indented below"
        raise build_file_error(document.file, 1, "WRONG_TYPE", message)
    entries, lines = {}, {}
    for key, data in document.data.items():
        name = key.strip()
        lines[name] = document.get_line_number(key)
        if isinstance(data, dict):
            entries[name] = validate_fragment(document, data, schema, diagnostics)
        else:
            diagnostics.add_error(
                lines[name], "WRONG_TYPE", f"{quote_value(name)} has no keys; indent them below it"
            )
    report_unused_keys(document.data.values(), schema, stem, diagnostics)
    return _ParsedFile(entries, lines, diagnostics)


def _assign_agents(
    tasks: _ParsedFile[_Task], agents: Mapping[str, _Agent], options: ImportOptions
) -> dict[str, str]:
    """Return, by task name, the name in `agents` of the assignee of each of `tasks` whose agent can be
    determined.

    `options.assignments` overrides a task's own agent.
    """
    diagnostics, assignments, unassigned_tasks = tasks.diagnostics, {}, []
    agents_by_role = {agent.role: name for name, agent in agents.items() if agent.role}
    agents_by_alias = agents_by_role | {name: name for name in agents}
    for name in sorted(options.assignments.keys() - tasks.entries.keys()):
        message = f"--assign: there is no task {quote_value(name)}; {suggest_correction(name, tasks.entries)}"
        diagnostics.add_error(None, "UNKNOWN_TASK", message)
    for name, task in tasks.entries.items():
        requested_agent = options.assignments.get(name, task.agent)
        if requested_agent in agents_by_alias:
            assignments[name] = agents_by_alias[requested_agent]
        elif requested_agent is not None:
            description = f"task {quote_value(name)}: there is no agent {quote_value(requested_agent)}"
            diagnostics.add_error(
                tasks.lines[name],
                "UNKNOWN_ASSIGNEE",
                f"{description}; {suggest_correction(requested_agent, agents)}",
            )
        elif len(agents) == 1:
            (assignments[name],) = agents
            diagnostics.report_assumption(
                tasks.lines[name], f"task {quote_value(name)} is assigned to the only agent"
            )
        else:
            unassigned_tasks.append(name)
    if options.prompt_for_agent and not diagnostics.errors:
        assignments |= {name: options.prompt_for_agent(name, list(agents)) for name in unassigned_tasks}
    elif unassigned_tasks:
        remediation = f"pass --assign TASK=AGENT for each, where AGENT is one of {format_list(agents)}"
        message = f"tasks without an agent: {', '.join(unassigned_tasks)}; {remediation}"
        diagnostics.add_error(tasks.lines[unassigned_tasks[0]], "UNASSIGNED", message)
    return assignments


def _convert_agent(
    name: str, agents: _ParsedFile[_Agent], id_allocator: AgentIdAllocator, *, can_write: bool
) -> DraftAgent:
    entry, line, diagnostics = agents.entries[name], agents.lines[name], agents.diagnostics
    if not entry.persona:
        diagnostics.add_error(
            line, "MISSING_KEY", f"{quote_value(name)} has no role, goal or backstory; add at least one"
        )
    check_persona_size(entry.persona, line, diagnostics)
    if names := _find_placeholders(entry.persona):
        description = f"the persona of {quote_value(name)} keeps its placeholders ({format_list(names)})"
        diagnostics.report_assumption(line, f"{description}, and each of its prompts gives their values")
    return DraftAgent(
        id=id_allocator.allocate_id(name, line, diagnostics),
        description=" ".join(entry.role.split()) or name,
        persona=entry.persona,
        tools=("read", "search", "write") if can_write else ("read", "search"),
    )


def _convert_task(
    name: str, tasks: _ParsedFile[_Task], agent: DraftAgent | None, inputs: _InputCollector
) -> DraftTask:
    entry = tasks.entries[name]
    if not entry.description:
        tasks.diagnostics.add_error(
            tasks.lines[name], "MISSING_KEY", f"{quote_value(name)} has no description; add one"
        )
    prompt = inputs.convert_placeholders(
        join_paragraphs(entry.description, format_section("## Output file", entry.output_file or ""))
    )
    # A persona is compiled before any run, so input values can only be passed in the task's prompt.
    value_lines = [
        f"- {{{placeholder_name}}}: {inputs.declare_input(placeholder_name)}"
        for placeholder_name in _find_placeholders(agent.persona if agent else "")
    ]
    return DraftTask(
        id=name,
        line=tasks.lines[name],
        description=join_paragraphs(
            prompt, format_section("## Placeholders in your persona", "\n".join(value_lines))
        ),
        criteria=tuple(map(inputs.convert_placeholders, entry.expected_output)),
        dependencies=entry.context or (),
        assignee=agent.id if agent else None,
    )


def _find_placeholders(text: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _PLACEHOLDER.findall(text))))


def _chain_tasks(tasks: list[DraftTask], entries: Mapping[str, _Task]) -> tuple[DraftTask, ...]:
    """Return `tasks` with dependencies that make them sequential.

    As in CrewAI, a task whose definition in `entries` has no `context` depends on every earlier task.
    """
    chained_tasks: list[DraftTask] = []
    for task in tasks:
        predecessors = chained_tasks if entries[task.id].context is None else chained_tasks[-1:]
        chained_tasks.append(
            replace(
                task, dependencies=(*task.dependencies, *(predecessor.id for predecessor in predecessors))
            )
        )
    return tuple(chained_tasks)
