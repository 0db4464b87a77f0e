"""Commands that create and validate project files. None of them starts the engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import execute_request
from watchbill.cli.options import JsonOption, ProjectOption
from watchbill.cli.output import print_json, print_result, print_stderr, print_stdout
from watchbill.errors import UnavailableError

if TYPE_CHECKING:
    from watchbill.commands.validation import ValidationResult


def init_project(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Default: the current directory.")] = Path(),
    as_json: JsonOption = False,
) -> None:
    """Create settings, a sample agent and a sample graph. Existing files are not overwritten."""
    from watchbill.catalog.project import get_settings_path
    from watchbill.graphs.scaffold import render_scaffold_files

    files = dict(render_scaffold_files())
    files[get_settings_path(folder).name] = files.pop("watchbill.yaml")
    existing_names = [name for name in files if os.path.lexists(folder / name)]
    created_paths = _write_files(
        folder, {name: text for name, text in files.items() if name not in existing_names}
    )
    if as_json:
        print_json({"created": created_paths, "kept": [str(folder / name) for name in existing_names]})
        return
    for name in sorted(files):
        print_stdout(f"{'kept' if name in existing_names else 'created':8}{folder / name}")
    print_stderr(f"Next: watchbill run {folder / 'graph.yaml'}")


def write_schemas(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write them. Default: the project's schemas/.")
    ] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write JSON Schemas for editors. They describe the settings, an agent and a graph."""
    from watchbill.catalog.project import find_project_root
    from watchbill.graphs.scaffold import SCHEMA_DIRECTORY, render_schema_files

    written_paths = _write_files(
        out or (find_project_root(project) or Path()) / SCHEMA_DIRECTORY, render_schema_files()
    )
    print_result({"written": written_paths}, "\n".join(written_paths), as_json)


def validate_project(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A graph to check as well.")] = None,
    mermaid: Annotated[
        bool, typer.Option("--mermaid", help="Draw the graph as a Mermaid flowchart.")
    ] = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Validate the project, and optionally a graph against it. No task is executed."""
    from watchbill.commands.validation import Validate

    result = execute_request(Validate(file, project, mermaid=mermaid))
    if mermaid and not (result.mermaid or result.errors):
        raise typer.BadParameter("there is no graph to draw; pass a graph as FILE", param_hint="--mermaid")
    counts = [_format_count(result.agent_count, "agent")]
    if result.task_count is not None:
        counts.append(_format_count(result.task_count, "task"))
    _report_diagnostics(result, result.mermaid or f"Valid: {', '.join(counts)}.", as_json)


def lint_personas(project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """Check the personas. Each needs the standard sections, and may mention only tools that it has."""
    from watchbill.catalog import lint as personas
    from watchbill.catalog.project import load_project
    from watchbill.commands.validation import ValidationResult

    _report_diagnostics(
        ValidationResult(tuple(personas.lint_personas(load_project(project)))),
        "Every persona passes.",
        as_json,
    )


def show_team(
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Draw it as a Mermaid flowchart.")] = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the delegation graph and its depth limits."""
    from watchbill.catalog.project import load_project
    from watchbill.catalog.team_rendering import TeamRenderer
    from watchbill.commands.validation import GetPublishedAbi

    loaded_project = load_project(project)
    renderer, retired_tool_names = (
        TeamRenderer(loaded_project),
        list(execute_request(GetPublishedAbi(loaded_project.root)).retired_tool_names),
    )
    if as_json:
        extra_fields = {
            "generation": loaded_project.generation.hash,
            "retired": retired_tool_names,
            "mermaid": renderer.to_mermaid(),
        }
        print_json(renderer.to_dict() | extra_fields)
    elif mermaid:
        print_stdout(renderer.to_mermaid())
    else:
        print_stdout(
            renderer.to_text()
            + (f"\n\nRetired: {', '.join(retired_tool_names)}" if retired_tool_names else "")
        )


def _report_diagnostics(result: "ValidationResult", success_message: str, as_json: bool) -> None:
    from watchbill.parsing.diagnostics import InvalidFilesError

    if as_json:
        print_json(result.to_document())
    else:
        for warning in result.warnings:
            print_stderr(f"warning: {warning}")
        if result.errors:
            print_stderr("\n".join(map(str, result.errors)))
        else:
            print_stdout(success_message)
    if result.errors:
        raise typer.Exit(InvalidFilesError.exit_status)


def _write_files(directory: Path, files: Mapping[str, str]) -> list[str]:
    try:
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UnavailableError(
            "UNWRITABLE", f"{error.filename}: {error.strerror}; choose another directory"
        ) from None
    return [str(directory / name) for name in files]


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
