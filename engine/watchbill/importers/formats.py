"""Detects the source format of a path. A new format needs one reader and one entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from watchbill.errors import RequestError
from watchbill.formatting import format_list
from watchbill.importers import crewai, speckit, subagents, taskmaster
from watchbill.importers.draft import Diagnostics, ImportOptions, ProjectDraft
from watchbill.importers.front_matter import read_markdown, split_front_matter
from watchbill.importers.speckit_parser import has_tasks
from watchbill.parsing.diagnostics import build_file_error, format_path


@dataclass(frozen=True, slots=True)
class SourceFormat:
    name: str
    reader: Callable[[Path, ImportOptions, Diagnostics], ProjectDraft]
    option: str | None = None
    """The command-line option that only this format accepts."""


SUBAGENTS = SourceFormat("Claude Code sub-agents", subagents.read_subagents)
CREWAI = SourceFormat("CrewAI", crewai.read_crew, "--assign")
TASKMASTER = SourceFormat("Task Master", taskmaster.read_taskmaster_tasks, "--tag")
SPECKIT = SourceFormat("spec-kit", speckit.read_speckit_tasks, "--group")

_TOP_LEVEL_PATTERNS = ("agents.y*ml", "tasks.y*ml", "tasks.json", "tasks.md")
_REPOSITORY_PATTERNS = (
    ".claude/agents",
    "config/agents.y*ml",
    "src/*/config/agents.y*ml",
    ".taskmaster/tasks/tasks.json",
    "tasks/tasks.json",
    "specs/*/tasks.md",
)


def detect_format(path: Path, options: ImportOptions) -> tuple[SourceFormat, Path]:
    """Return the format of `path`, and the file or directory to pass to the format's reader.

    Raise `RequestError` if `options` sets an option that does not apply to the format.
    """
    source_format, source = _detect_directory_format(path) if path.is_dir() else _detect_file_format(path)
    for option, value in (
        ("--tag", options.tag),
        ("--group", options.by_phase),
        ("--assign", options.assignments),
    ):
        if value and option != source_format.option:
            raise RequestError("UNUSED_OPTION", f"{option} does not apply to {source_format.name}; remove it")
    return source_format, source


def _detect_directory_format(directory: Path) -> tuple[SourceFormat, Path]:
    for patterns in (_TOP_LEVEL_PATTERNS, _REPOSITORY_PATTERNS):
        paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
        candidates = dict.fromkeys(
            (SUBAGENTS, path) if path.is_dir() else _detect_file_format(path) for path in paths
        )
        if len(candidates) > 1:
            names = format_list([format_path(source) for _, source in candidates])
            message = f"the directory contains multiple sources; specify one of {names}"
            raise build_file_error(format_path(directory), None, "AMBIGUOUS_SOURCE", message)
        # A sub-agent file named tasks.md is imported with the rest of its directory.
        if candidates and (SUBAGENTS, directory / "tasks.md") not in candidates:
            return next(iter(candidates))
    return SUBAGENTS, directory


def _detect_file_format(path: Path) -> tuple[SourceFormat, Path]:
    suffix = path.suffix.lower()
    if not path.exists():
        raise build_file_error(
            format_path(path), None, "UNREADABLE", "there is no such file or directory; check the path"
        )
    if suffix == ".json":
        return TASKMASTER, path
    if suffix in (".yaml", ".yml") and path.stem in ("agents", "tasks"):
        return CREWAI, path.parent
    if suffix in (".md", ".markdown"):
        text = read_markdown(path)
        names = {field.name for field in split_front_matter(text)[0]}
        is_task_list = "name" not in names and (has_tasks(text) or path.stem.lower().startswith("tasks"))
        return SPECKIT if is_task_list else SUBAGENTS, path
    remediation = "give a sub-agent's .md, a crew's agents.yaml, a tasks.json or a tasks.md"
    raise build_file_error(
        format_path(path), None, "UNKNOWN_FORMAT", f"the file name matches no known format; {remediation}"
    )
