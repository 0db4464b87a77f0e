"""Compiles merged definitions into a generation, reporting each error in the file that contains it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypedDict

from watchbill.catalog.definitions import Definition, Definitions
from watchbill.catalog.generation import (
    Agent,
    Budget,
    Capability,
    ChildRoleConfig,
    Generation,
    MainRoleConfig,
    Model,
)
from watchbill.catalog.personas import Persona, PersonaLoader
from watchbill.catalog.schema import RoleEntry
from watchbill.parsing import limits
from watchbill.parsing.cycles import find_cycles, format_cycle
from watchbill.parsing.diagnostics import InvalidFilesError
from watchbill.parsing.document import Document
from watchbill.parsing.scalar_types import InvalidValueError


@dataclass(frozen=True, slots=True)
class AgentSource:
    """The source files of an agent, which its generation does not record."""

    document: Document
    is_project_file: bool
    """Whether `document` is one of the project's files."""
    persona_files: dict[str, str | None]
    """The persona file of each role, by role name."""


class _RoleFields(TypedDict):
    """The fields that the main and child roles share."""

    persona: str
    tools: tuple[Capability, ...]
    extra_tools: tuple[str, ...]
    write_scope: str | None


def compile_agents(definitions: Definitions, root: Path | None) -> tuple[Generation, dict[str, AgentSource]]:
    """Compile `definitions` into a generation and its sources, loading personas from the project at `root`.

    The generation is valid only if no source document has errors afterwards.
    """
    personas = PersonaLoader(root)
    agents, sources = {}, {}
    for agent_id, definition in definitions.by_id.items():
        sources[agent_id] = AgentSource(definition.document, definition.is_project_file, {})
        agents[agent_id] = _compile_agent(agent_id, definition, personas, sources[agent_id])
        if personas.is_over_limit:
            limit = limits.format_size(limits.MAX_TOTAL_PERSONA_BYTES)
            message = (
                f"with the persona of {agent_id!r}, the personas exceed their total limit of {limit}; "
                f"shorten them"
            )
            raise InvalidFilesError([definition.document.build_diagnostic((), "PERSONAS_TOO_LARGE", message)])
    _check_presets(agents, sources)
    _check_delegation_edges(agents, sources, is_complete=not definitions.errors)
    agents = dict(sorted(agents.items()))
    return Generation(hash=_compute_generation_hash(agents), agents=agents), sources


def _compile_agent(
    agent_id: str, definition: Definition, personas: PersonaLoader, source: AgentSource
) -> Agent:
    entry, document = definition.entry, definition.document
    if not entry.description and not document.has_error(("description",)):
        document.add_error(
            (), "MISSING_KEY", f"agent {agent_id!r} has no description; add a one-line `description`"
        )
    if not (entry.child or entry.main or document.has_error(("child",)) or document.has_error(("main",))):
        document.add_error((), "NO_FORM", f"agent {agent_id!r} has no form; add `child:` or `main:`")
    child = main = None
    if entry.child:
        child = ChildRoleConfig(
            **_compile_role("child", entry.child, personas, source),
            guidance=entry.child.guidance or entry.description or "",
            model=entry.child.model.to_model() if entry.child.model else Model(),
            continuation=entry.child.continuation,
            prefer_background=entry.child.prefer_background,
        )
        if child.prefer_background and child.continuation == "one-shot":
            message = (
                "a one-shot agent cannot set `preferBackground`; "
                "set it to false, or set `continuation: optional`"
            )
            document.add_error(("child", "prefer_background"), "BACKGROUND_ONE_SHOT", message)
    if entry.main:
        main = MainRoleConfig(
            **_compile_role("main", entry.main, personas, source),
            preset_id=entry.main.preset_id or agent_id,
            max_depth=entry.main.max_depth,
            budget=Budget(**entry.main.budget.get_explicit_fields()) if entry.main.budget else Budget(),
        )
    return Agent(
        id=agent_id,
        description=entry.description or "",
        display_name=entry.display_name or agent_id,
        allowed_children=tuple(dict.fromkeys(entry.allowed_children)),
        backend=entry.backend,
        runs_on=entry.runs_on,
        built_in=definition.built_in,
        child=child,
        main=main,
    )


def _compile_role(
    role_name: str, entry: RoleEntry, personas: PersonaLoader, source: AgentSource
) -> _RoleFields:
    document = source.document
    if entry.write_scope and "exec" in entry.tools and not document.has_error((role_name, "tools")):
        message = "`exec` can write outside `writeScope`; remove exec, or set writeScope to false"
        key = "write_scope" if document.has_path((role_name, "write_scope")) else "tools"
        document.add_error((role_name, key), "WRITE_SCOPE_WITH_EXEC", message)
    persona = _load_persona(role_name, entry, personas, document)
    source.persona_files[role_name] = persona.file
    return {
        "persona": persona.text,
        "tools": entry.tools,
        "extra_tools": entry.extra_tools,
        "write_scope": entry.write_scope,
    }


def _load_persona(role_name: str, entry: RoleEntry, personas: PersonaLoader, document: Document) -> Persona:
    try:
        if entry.persona and entry.instructions:
            raise InvalidValueError(
                "CONFLICTING_KEYS", "`persona` and `instructions` are both set; remove one of the keys"
            )
        if entry.persona:
            return personas.load_file(entry.persona)
        if entry.instructions:
            return personas.load_inline(entry.instructions)
        if not (
            document.has_error((role_name, "persona")) or document.has_error((role_name, "instructions"))
        ):
            message = (
                f"`{role_name}` has no persona; add `persona:` with a file, or `instructions:` with the text"
            )
            document.add_error((role_name,), "MISSING_KEY", message)
    except InvalidValueError as error:
        document.add_error(
            (role_name, "instructions" if entry.instructions else "persona"), error.code, str(error)
        )
    except InvalidFilesError as error:
        document.errors += error.diagnostics
    return Persona("")


def _check_presets(agents: Mapping[str, Agent], sources: Mapping[str, AgentSource]) -> None:
    owners: dict[str, str] = {}
    for agent in sorted(agents.values(), key=lambda agent: sources[agent.id].is_project_file):
        if agent.main and (owner := owners.setdefault(agent.main.preset_id, agent.id)) != agent.id:
            message = f"{owner!r} already has the presetId {agent.main.preset_id!r}; choose another presetId"
            sources[agent.id].document.add_error(("main", "preset_id"), "DUPLICATE_PRESET_ID", message)


def _check_delegation_edges(
    agents: Mapping[str, Agent], sources: Mapping[str, AgentSource], *, is_complete: bool
) -> None:
    """Report invalid `allowedChildren` entries and cycles in `agents` as errors in the documents of
    `sources`.

    Unknown children are reported only if `is_complete`, because they may be defined in an unreadable file.
    """
    child_agent_ids = [agent.id for agent in agents.values() if agent.child]
    for agent in agents.values():
        document = sources[agent.id].document
        for child in agent.allowed_children:
            if child not in agents:
                if is_complete:
                    document.report_unknown_name(
                        ("allowed_children", child), "UNKNOWN_CHILD", "agent", child, child_agent_ids
                    )
            elif not agents[child].child and not sources[child].document.has_error(("child",)):
                message = (
                    f"{child!r} has no child form; "
                    f"add `child:` to its file, or remove it from allowedChildren"
                )
                document.add_error(("allowed_children", child), "NO_CHILD_FORM", message)
    # The project's agents come first, so that a cycle is reported in a file that its author can edit.
    ordered_agents = sorted(agents.values(), key=lambda agent: not sources[agent.id].is_project_file)
    for cycle in find_cycles({agent.id: agent.allowed_children for agent in ordered_agents}):
        message = f"delegation has a cycle: {format_cycle(cycle)}; remove one of these edges"
        sources[cycle[0]].document.add_error(("allowed_children", cycle[1]), "CYCLE", message)


def _compute_generation_hash(agents: Mapping[str, Agent]) -> str:
    def serialize_dataclass(value: Any) -> dict[str, object]:
        field_values = {field.name: getattr(value, field.name) for field in fields(value)}
        # `30m` and the default 1800 are equal, so both must serialize as the same float.
        return (
            {name: float(item) for name, item in field_values.items()}
            if isinstance(value, Budget)
            else field_values
        )

    return hashlib.sha256(
        json.dumps(agents, default=serialize_dataclass, sort_keys=True).encode()
    ).hexdigest()
