"""Reads agent files, and merges the project's definitions into the built-in ones."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from watchbill import resources
from watchbill.catalog.schema import AgentFile, MainEntry, RoleEntry
from watchbill.parsing import limits
from watchbill.parsing.decoding import read_text
from watchbill.parsing.diagnostics import Diagnostic, InvalidFilesError, build_file_error, format_path
from watchbill.parsing.document import SUFFIXES, Document
from watchbill.parsing.strict_model import StrictModel
from watchbill.parsing.validation import validate_document

S = TypeVar("S", bound=StrictModel)

_AGENT_KEY_PATTERNS = ("id", "child|main|backend|allowedChildren|allowed_children")
"""The key patterns that identify an agent file. A file must match all of them, but need not be parsable."""


@dataclass(frozen=True, slots=True)
class Definition:
    entry: AgentFile
    document: Document
    """The document that receives the agent's diagnostics: the project's file, if there is one."""
    is_project_file: bool
    """Whether the project has a file for this agent."""
    built_in: bool


@dataclass(frozen=True, slots=True)
class Definitions:
    by_id: dict[str, Definition]
    """The definitions by agent id, built-in agents first."""
    errors: list[Diagnostic]
    """The errors of the files that were excluded from `by_id`."""


def read_definitions(root: Path | None) -> Definitions:
    errors: list[Diagnostic] = []
    by_id = _read_agent_files(
        _list_agent_files(resources.get_resource_directory("agents")), errors, is_project_file=False
    )
    files = _list_agent_files(root / "agents") if root else []
    for agent_id, override in _read_agent_files(files, errors, is_project_file=True).items():
        if base := by_id.get(agent_id):
            override = replace(
                override,
                entry=_merge_entries(base.entry, override.entry),
                built_in=not _is_complete_definition(override.entry),
            )
        by_id[agent_id] = override
    return Definitions(by_id, errors)


def has_agent_files(root: Path) -> bool:
    """Return whether the `agents` directory in `root` contains agent files, valid or not.

    The file contents are inspected, because other tools use the same directory name.
    """
    directory = root / "agents"
    with suppress(InvalidFilesError):
        if os.path.isdir(directory) and directory.resolve() != resources.get_resource_directory("agents"):
            return any(map(_is_agent_file, _list_agent_files(directory)))
    return False


def _is_agent_file(path: Path) -> bool:
    try:
        text = read_text(path, limits.MAX_AGENT_BYTES)
    except InvalidFilesError:
        return False
    return all(re.search(rf"""(?m)(^|[{{,]\s*)["']?({keys})["']? *:""", text) for keys in _AGENT_KEY_PATTERNS)


def _list_agent_files(directory: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(directory)) if os.path.lexists(directory) else []
    except OSError as error:
        message = f"{error.strerror}; make it a readable directory of agent files"
        raise build_file_error(format_path(directory), None, "UNREADABLE", message) from None
    files = [
        directory / name for name in names if name.lower().endswith(SUFFIXES) and not name.startswith(".")
    ]
    if len(files) > limits.MAX_AGENT_COUNT:
        message = (
            f"{len(files):,} agents exceed the limit of {limits.MAX_AGENT_COUNT:,}; remove unused agent files"
        )
        raise build_file_error(format_path(directory), None, "TOO_MANY_AGENTS", message)
    return files


def _read_agent_files(
    files: Iterable[Path], errors: list[Diagnostic], *, is_project_file: bool
) -> dict[str, Definition]:
    definitions: dict[str, Definition] = {}
    for path in files:
        try:
            document = Document.from_file(path, limits.MAX_AGENT_BYTES)
            entry = validate_document(document, AgentFile)
        except InvalidFilesError as error:
            errors += error.diagnostics
            continue
        if entry.id is None:
            if not document.has_error(("id",)) and isinstance(document.data, dict):
                document.add_error((), "MISSING_KEY", "the agent has no id; add a line such as `id: tester`")
        elif entry.id in definitions:
            duplicate_file = definitions[entry.id].document.file
            document.add_error(
                ("id",), "DUPLICATE_ID", f"{duplicate_file} also defines {entry.id!r}; rename or remove one"
            )
        else:
            definitions[entry.id] = Definition(
                entry, document, is_project_file=is_project_file, built_in=not is_project_file
            )
            continue
        errors += document.errors
    return definitions


def _merge_entries(base: S, override: S) -> S:
    """Return `base` updated with `override`.

    Scalars, lists and the model are replaced; roles and the budget are merged by key.
    """
    changes = override.get_explicit_fields()
    if isinstance(override, RoleEntry) and (override.persona or override.instructions):
        changes |= {"persona": override.persona, "instructions": override.instructions}
    nested_fields = {AgentFile: ("child", "main"), MainEntry: ("budget",)}.get(type(override), ())
    for name in nested_fields:
        if name in changes and getattr(base, name):
            changes[name] = _merge_entries(getattr(base, name), changes[name])
    return base.model_copy(update=changes)


def _is_complete_definition(entry: AgentFile) -> bool:
    """Return whether `entry` has a description, at least one role, and a persona for each role.

    Such an agent is not treated as built-in, even if its id is.
    """
    roles = [role for role in (entry.child, entry.main) if role]
    return bool(entry.description and roles and all(role.persona or role.instructions for role in roles))
