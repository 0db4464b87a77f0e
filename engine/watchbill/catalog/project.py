"""Locates a project and loads its settings, agents and personas."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from watchbill import resources
from watchbill.catalog.abi import Abi, AbiViolation, find_abi_violations
from watchbill.catalog.compiler import AgentSource, compile_agents
from watchbill.catalog.definitions import has_agent_files, read_definitions
from watchbill.catalog.generation import Generation
from watchbill.catalog.live_settings import LiveSettings
from watchbill.catalog.references import check_agent_names, check_backends
from watchbill.catalog.settings import SETTINGS_FILE_NAMES, Settings
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import (
    Diagnostic,
    InvalidFilesError,
    build_file_error,
    format_path,
    sort_diagnostics,
)
from watchbill.parsing.document import SUFFIXES, Document
from watchbill.parsing.validation import validate_document


@dataclass(frozen=True, slots=True, kw_only=True)
class Project:
    root: Path | None
    """The project directory, or None if there is no project and the built-in agents and defaults apply."""
    generation: Generation
    live_settings: LiveSettings
    settings: Settings
    warnings: tuple[Diagnostic, ...] = ()
    document: Document
    """The parsed settings file."""
    sources: Mapping[str, AgentSource]
    """The source of each agent, by agent id."""
    published_abi: Abi = field(default_factory=Abi)
    """The ABI of the project's earlier generations. Empty unless the caller has read it from a ledger."""


def load_project(directory: Path | None = None, *, near: Path | None = None) -> Project:
    """Load the project that `find_project_root` finds for `directory` and `near`.

    Raise `InvalidFilesError` with the errors of all files.
    """
    root = find_project_root(directory, near=near)
    path = get_settings_path(root) if root else None
    try:
        document = (
            Document.from_file(path, limits.MAX_SETTINGS_BYTES)
            if path and os.path.lexists(path)
            else Document({})
        )
    except InvalidFilesError as error:
        document = Document({})
        document.errors += error.diagnostics
    return assemble_project(root, document)


def find_project_root(directory: Path | None = None, *, near: Path | None = None) -> Path | None:
    """Return `directory` if given, else the nearest ancestor of the file `near` or of the working directory
    that has a settings file, else None.
    """
    if directory is not None:
        if not os.path.isdir(directory):
            raise build_file_error(
                format_path(directory),
                None,
                "NO_PROJECT",
                "the project directory does not exist; correct --project",
            )
        return directory.resolve()
    working_directory = Path.cwd()
    if near and Path(os.path.realpath(near)).parent == resources.get_resource_directory("graphs"):
        # A built-in graph uses the user's project, wherever Watchbill is installed.
        near = None
    file_ancestors = Path(os.path.abspath(near)).parents if near else ()
    for candidate in (*file_ancestors, working_directory, *working_directory.parents):
        if has_settings_file(candidate):
            return candidate.resolve()
        if has_agent_files(candidate):
            raise build_missing_settings_error(candidate)
    return None


def has_settings_file(directory: Path) -> bool:
    return bool(_list_settings_files(directory))


def build_missing_settings_error(directory: Path) -> InvalidFilesError:
    """Return the `NO_PROJECT` error for a `directory` that has agent files but no settings file.

    Ignoring the agent files could re-grant a tool that those files remove from a built-in agent.
    """
    remediation = "create the file, which may be empty, or pass the parent directory as --project"
    message = (
        f"no {SETTINGS_FILE_NAMES[0]} exists in the parent directory, so the agent files would be ignored; "
        f"{remediation}"
    )
    return build_file_error(format_path(directory / "agents"), None, "NO_PROJECT", message)


def find_owning_project(file: Path) -> Path | None:
    """Return the root of the project whose settings or agent file is `file`, or None for any other file, such
    as a graph.
    """
    path = Path(os.path.abspath(file))
    if not os.path.isfile(path) or path.suffix.lower() not in SUFFIXES:
        return None
    if path.name.lower() in SETTINGS_FILE_NAMES:
        return path.parent
    return path.parent.parent if path.parent.name == "agents" else None


def get_settings_path(root: Path) -> Path:
    """Return the path of the settings file in `root`, or its default path if there is none."""
    settings_path, *duplicate_paths = _list_settings_files(root) or [root / SETTINGS_FILE_NAMES[0]]
    if duplicate_paths:
        message = f"{settings_path.name} exists in the same directory; remove one of the files"
        raise build_file_error(format_path(duplicate_paths[0]), 1, "DUPLICATE_SETTINGS", message)
    return settings_path


def _list_settings_files(directory: Path) -> list[Path]:
    """Return the settings files in `directory`, matched case-insensitively so that Watchbill.yaml works on
    Linux as it does on macOS.
    """
    try:
        names = sorted(name for name in os.listdir(directory) if name.lower() in SETTINGS_FILE_NAMES)
    except OSError:  # The directory may be searchable without being readable.
        names = [name for name in SETTINGS_FILE_NAMES if os.path.lexists(directory / name)]
    return [
        directory / name
        for canonical_name in SETTINGS_FILE_NAMES
        for name in names
        if name.lower() == canonical_name
    ]


def assemble_project(root: Path | None, document: Document) -> Project:
    """Build the project at `root` with the settings in `document`."""
    settings = validate_document(document, Settings)
    definitions = read_definitions(root)
    generation, sources = compile_agents(definitions, root)
    # The backends are unknown if the settings are unreadable.
    if document.file or not document.errors:
        check_backends(settings, document, generation, sources)
    if not definitions.errors:
        check_agent_names(settings, document, _get_child_role_flags(generation))
    documents = [document, *(source.document for source in sources.values())]
    if errors := [
        *definitions.errors,
        *(error for source_document in documents for error in source_document.errors),
    ]:
        raise InvalidFilesError(errors)
    warnings = sort_diagnostics(
        warning for source_document in documents for warning in source_document.warnings
    )
    return replace(_build_project(root, document, settings, generation, sources), warnings=warnings)


def assemble_project_leniently(
    root: Path, document: Document, published_abi: Abi
) -> tuple[Project, list[Diagnostic]]:
    """Build the project at `root` with the settings in `document`, tolerating invalid agent files so that the
    settings stay editable.

    `published_abi` identifies the published and retired agents. Raise `InvalidFilesError` for errors in the
    settings. Errors in references to agents are returned with the project instead, because an invalid agent
    file can also cause such errors.
    """
    settings = validate_document(document, Settings)
    try:
        generation, sources = compile_agents(read_definitions(root), root)
    except InvalidFilesError:
        generation, sources = compile_agents(read_definitions(None), None)
    check_backends(settings, document, generation, sources)
    document.raise_errors()
    published_child_roles = {
        name: bool(agent.continuation) for name, agent in published_abi.agents.items() if not agent.retired
    }
    check_agent_names(settings, document, _get_child_role_flags(generation) | published_child_roles)
    for name in published_abi.retired_tool_names:
        if name in settings.agents and settings.agents[name].enabled:
            message = f"{name!r} is retired and cannot be enabled; restore its file and compile"
            document.add_error(("agents", name, "enabled"), "AGENT_RETIRED", message)
    return _build_project(root, document, settings, generation, sources), document.errors


def get_abi_diagnostics(
    project: Project, previous_abi: Abi, *, allow_breaking: bool = False
) -> list[Diagnostic]:
    """Return a diagnostic for each violation of `previous_abi` in `project`, located on the line that causes
    the violation.

    `allow_breaking` permits incompatible changes to an agent.
    """
    violations = find_abi_violations(
        previous_abi, project.generation, project.live_settings, allow_breaking=allow_breaking
    )
    return [_locate_violation(project, violation) for violation in violations]


def _locate_violation(project: Project, violation: AbiViolation) -> Diagnostic:
    source = project.sources.get(violation.agent)
    if source is None:
        return project.document.build_diagnostic(
            ("agents", violation.agent, "enabled"), violation.code, violation.message
        )
    if source.is_project_file:
        return source.document.build_diagnostic(violation.key_path, violation.code, violation.message)
    directory = format_path(project.root / "agents") if project.root else None
    return Diagnostic(
        directory, None, violation.code, f"without a project file, the built-in {violation.message}"
    )


def _get_child_role_flags(generation: Generation) -> dict[str, bool]:
    return {name: bool(agent.child) for name, agent in generation.agents.items()}


def _build_project(
    root: Path | None,
    document: Document,
    settings: Settings,
    generation: Generation,
    sources: Mapping[str, AgentSource],
) -> Project:
    return Project(
        root=root,
        generation=generation,
        live_settings=settings.to_live_settings(),
        settings=settings,
        document=document,
        sources=sources,
    )
