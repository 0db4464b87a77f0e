"""Commands that publish and inspect a project's generations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import execute_request, run_with_client
from watchbill.cli.options import JsonOption, ProjectOption
from watchbill.cli.output import print_json, print_result, print_stderr, print_stdout

if TYPE_CHECKING:
    from watchbill.catalog.generation import Generation

app = typer.Typer(help="List, show and compare a project's generations.", no_args_is_help=True)

HashArgument = Annotated[str | None, typer.Argument(help="A generation's hash or a prefix of it.")]


def compile_project(
    allow_breaking: Annotated[
        bool, typer.Option("--allow-breaking", help="Publish it even if it breaks the ABI.")
    ] = False,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Publish the project's files as its current generation. Its live settings are published too."""
    from watchbill.catalog.delegation_depth import find_unreachable_agents
    from watchbill.catalog.project import load_project

    loaded_project = load_project(project)
    warnings = (*loaded_project.warnings, *find_unreachable_agents(loaded_project))
    generation_hash = run_with_client(
        lambda client: client.publish(loaded_project, allow_breaking=allow_breaking)
    )
    for warning in warnings:
        print_stderr(f"warning: {warning}")
    print_result({"generation": generation_hash}, f"Generation {generation_hash} is current.", as_json)


@app.command("list")
def list_generations(project: ProjectOption = None, as_json: JsonOption = False) -> None:
    """List the generations, newest first."""
    from watchbill.catalog.project import find_project_root

    generations = run_with_client(lambda client: client.list_generations(find_project_root(project)))
    lines = [
        f"{generation_view.generation[:12]}  "
        f"{generation_view.published.astimezone():%Y-%m-%d %H:%M:%S}{'  current' * generation_view.current}"
        for generation_view in generations
    ]
    print_result(generations, "\n".join(lines) or "None yet. `watchbill compile` publishes one.", as_json)


@app.command("show")
def show_generation(
    generation: HashArgument = None, project: ProjectOption = None, as_json: JsonOption = False
) -> None:
    """Show one generation's agents. Default: the current one."""
    from watchbill.catalog.diff import serialize_agent
    from watchbill.cli import formatting

    selected_generation = _load_generation(project, generation, offset=0)
    if as_json:
        print_json(
            {
                "generation": selected_generation.hash,
                "agents": {
                    name: serialize_agent(agent) for name, agent in selected_generation.agents.items()
                },
            }
        )
        return
    rows = [
        (agent.id, role, ",".join(role_config.tools), ",".join(agent.allowed_children))
        for agent in selected_generation.agents.values()
        for role, role_config in (("main", agent.main), ("child", agent.child))
        if role_config
    ]
    print_stdout(
        "\n".join(
            [
                f"Generation {selected_generation.hash}",
                *formatting.format_table([("AGENT", "FORM", "TOOLS", "MAY CALL"), *rows]),
            ]
        )
    )


@app.command("diff")
def compare_generations(
    before: HashArgument = None,
    after: HashArgument = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two generations. Default: the previous one and the current one."""
    from watchbill.catalog.diff import diff_generations

    changes = diff_generations(
        _load_generation(project, before, offset=1), _load_generation(project, after, offset=0)
    )
    print_result(changes.to_dict(), changes.to_text(), as_json)


def _load_generation(project: Path | None, prefix: str | None, *, offset: int) -> "Generation":
    """Return the generation whose hash starts with `prefix`.

    If `prefix` is None, return the generation of `project` that was published `offset` generations before the
    current one.
    """
    from watchbill.catalog.project import find_project_root
    from watchbill.queries.generation_queries import GetGeneration, GetRecentGeneration

    return execute_request(
        GetRecentGeneration(find_project_root(project), offset) if prefix is None else GetGeneration(prefix)
    )
