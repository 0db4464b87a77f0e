"""The types that all importers share: options, draft agents and tasks, and diagnostics."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from watchbill.catalog.definitions import read_definitions
from watchbill.catalog.generation import Capability
from watchbill.formatting import quote_value
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError, format_path

BRACES_INPUT = "open-braces"
"""The name of the input whose default is `{{`.

Inputs are substituted in one pass, so its value stays literal.
"""

_PLACEHOLDER_START = re.compile(r"\{\{(?=\s*(?:inputs\.|item\s*\}\}))")
_MAX_SLUG_LENGTH = 48  # Leaves room in an agent id for a prefix and a numeric suffix.


@dataclass(frozen=True, slots=True, kw_only=True)
class ImportOptions:
    tag: str | None = None
    by_phase: bool = False
    assignments: Mapping[str, str] = field(default_factory=dict)
    """The agent for each task, both named as in the source files."""
    prompt_for_agent: Callable[[str, Sequence[str]], str] | None = None
    """A callback that asks the user to choose a task's agent. None in a non-interactive import."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftAgent:
    id: str
    description: str
    persona: str
    tools: tuple[Capability, ...]
    extra_tools: tuple[str, ...] = ()
    guidance: str | None = None
    claude_model: str | None = None
    effort: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftTask:
    """An imported task. `title`, `description` and `criteria` are interpolated, so pass source text through
    `escape_placeholders`.
    """

    id: str
    line: int | None
    """The line number in the source file."""
    title: str = ""
    description: str = ""
    criteria: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()
    assignee: str | None = None
    priority: str | None = None
    context: tuple[Path, ...] = ()
    approval: bool = False
    finished: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ProjectDraft:
    agents: tuple[DraftAgent, ...] = ()
    name: str = ""
    """The graph's name. A graph is written only if there are tasks."""
    tasks: tuple[DraftTask, ...] = ()
    inputs: tuple[str, ...] = ()
    skipped_files: tuple[str, ...] = ()
    """The source files that were skipped because of an error."""


@dataclass(frozen=True, slots=True)
class Diagnostics:
    """The notes and errors of one import. New entries are attributed to `file`."""

    file: str | None = None
    notes: list[Diagnostic] = field(default_factory=list)
    errors: list[Diagnostic] = field(default_factory=list)

    def bind_file(self, path: Path) -> "Diagnostics":
        """Return a `Diagnostics` that attributes entries to `path` and appends to the same lists."""
        return Diagnostics(format_path(path), self.notes, self.errors)

    def report_assumption(self, line: int | None, message: str) -> None:
        self.notes.append(Diagnostic(self.file, line, "ASSUMED", message))

    def report_dropped(self, line: int | None, message: str) -> None:
        self.notes.append(Diagnostic(self.file, line, "DROPPED", message))

    def add_error(self, line: int | None, code: str, message: str) -> None:
        self.errors.append(Diagnostic(self.file, line, code, message))

    def raise_errors(self) -> None:
        if self.errors:
            raise InvalidFilesError(self.errors)


class AgentIdAllocator:
    """An allocator of unique agent ids.

    Built-in ids are never allocated, because the imported agent would inherit the built-in agent's edges and
    callers.
    """

    def __init__(self) -> None:
        self._built_in = frozenset(read_definitions(None).by_id)
        self._allocated_ids: set[str] = set()

    def allocate_id(self, name: str, line: int | None, diagnostics: Diagnostics) -> str:
        preferred_id = agent_id = to_slug(name) or "agent"
        if preferred_id in self._built_in or not preferred_id[0].isalpha():
            agent_id = f"imported-{preferred_id}"
        agent_id = make_unique_name(agent_id, self._allocated_ids)
        self._allocated_ids.add(agent_id)
        if agent_id != name:
            reason = "" if agent_id == preferred_id else f", since {preferred_id!r} is not available"
            diagnostics.report_assumption(
                line, f"the agent {quote_value(name)} has the id {agent_id!r}{reason}"
            )
        return agent_id

    def release_id(self, agent_id: str) -> None:
        self._allocated_ids.discard(agent_id)


def check_persona_size(persona: str, line: int | None, diagnostics: Diagnostics) -> None:
    if len(persona.encode()) >= limits.MAX_PERSONA_BYTES:
        message = (
            f"the persona is larger than its limit of "
            f"{limits.format_size(limits.MAX_PERSONA_BYTES)}; shorten it"
        )
        diagnostics.add_error(line, "TOO_LARGE", message)


def to_slug(name: str) -> str:
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return "-".join(re.findall("[a-z0-9]+", ascii_name.lower()))[:_MAX_SLUG_LENGTH].rstrip("-")


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    candidates = (f"{name}-{number}" for number in count(2))
    return (
        next(candidate for candidate in candidates if candidate not in used_names)
        if name in used_names
        else name
    )


def escape_placeholders(text: str) -> str:
    """Escape `text` so that interpolation leaves any `{{ item }}` or `{{ inputs.x }}` in it unchanged."""
    return _PLACEHOLDER_START.sub(format_placeholder(BRACES_INPUT), text)


def format_placeholder(name: str) -> str:
    return f"{{{{ inputs.{name} }}}}"


def join_paragraphs(*parts: str) -> str:
    return "\n\n".join(part.strip() for part in parts if part.strip())


def format_section(heading: str, text: str) -> str:
    """Return `text` under `heading`, or an empty string if `text` is blank."""
    return join_paragraphs(heading, text) if text.strip() else ""
