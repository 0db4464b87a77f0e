"""`watchbill import`: conversion of other tools' agents and tasks into a project.

The command never starts the engine.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from watchbill.cli.options import JsonOption
from watchbill.cli.output import is_interactive, print_json, print_stderr, print_stdout
from watchbill.errors import RequestError

if TYPE_CHECKING:
    from watchbill.importers.importer import ImportResult


def import_files(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The file or directory to read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The project to write into.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that are already there.")] = False,
    assign: Annotated[
        list[str] | None, typer.Option(metavar="TASK=AGENT", help="CrewAI: a task's agent. May be repeated.")
    ] = None,
    tag: Annotated[str | None, typer.Option(help="Task Master: the tag to read. Default: master.")] = None,
    group: Annotated[Literal["phase"] | None, typer.Option(help="spec-kit: one task for each phase.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Import another tool's agents or tasks. It reads Claude Code, CrewAI, Task Master and spec-kit files."""
    from watchbill.importers.draft import ImportOptions
    from watchbill.importers.importer import import_path

    options = ImportOptions(
        tag=tag,
        by_phase=group == "phase",
        assignments=dict(map(_parse_assignment, assign or ())),
        prompt_for_agent=_prompt_for_agent if is_interactive() and not as_json else None,
    )
    import_result = import_path(path, out, options, force=force)
    if as_json:
        print_json(_build_json_report(import_result))
    else:
        _print_report(import_result, out)


def _parse_assignment(text: str) -> tuple[str, str]:
    task, _, agent = (part.strip() for part in text.partition("="))
    if not (task and agent):
        raise RequestError(
            "BAD_ASSIGNMENT", f"{text!r} is not TASK=AGENT; write it like --assign draft=writer"
        )
    return task, agent


def _prompt_for_agent(task: str, agents: Sequence[str]) -> str:
    agents_by_number = {str(number): agent for number, agent in enumerate(agents, start=1)}
    print_stdout(f"Which agent does {task}?")
    print_stdout("\n".join(f"  {number}  {agent}" for number, agent in agents_by_number.items()))
    while True:
        response: str = typer.prompt("Its number or name").strip()
        if (agent := agents_by_number.get(response, response)) in agents:
            return agent


def _build_json_report(import_result: "ImportResult") -> dict[str, object]:
    draft = import_result.draft
    return {
        "ok": True,
        "format": import_result.format,
        "written": list(map(str, import_result.written)),
        "agents": [agent.id for agent in draft.agents],
        "graph": import_result.graph and str(import_result.graph),
        "tasks": len(draft.tasks),
        "finished": sum(task.finished for task in draft.tasks),
        "inputs": draft.inputs,
        "skipped": draft.skipped_files,
        "notes": [diagnostic.to_dict() for diagnostic in import_result.notes],
    }


def _print_report(import_result: "ImportResult", output_directory: Path) -> None:
    draft = import_result.draft
    for line in (*map(str, import_result.notes), *(f"wrote {file}" for file in import_result.written)):
        print_stdout(line)
    counts = [f"agents: {len(draft.agents):,}"] if draft.agents else []
    if import_result.graph:
        counts.append(
            f"tasks: {len(draft.tasks):,}, finished: {sum(task.finished for task in draft.tasks):,}"
        )
        inputs = "".join(f" --input {name}=VALUE" for name in draft.inputs)
        command = f"run {shlex.quote(str(import_result.graph))}{inputs} --rehearse"
    else:
        command = f"validate --project {shlex.quote(str(output_directory))}"
    print_stdout(f"Imported from {import_result.format} ({', '.join(counts)}).")
    if draft.skipped_files:
        print_stdout(f"Skipped because of errors: {', '.join(draft.skipped_files)}")
    print_stderr(f"Next: watchbill {command}")
