"""The `amend` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import run_with_client
from watchbill.cli.control_commands import RefreshEnvOption
from watchbill.cli.options import Inputs, JsonOption, RunId, parse_inputs
from watchbill.cli.output import (
    escape_control_characters,
    is_interactive,
    print_json,
    print_stderr,
    print_stdout,
)
from watchbill.errors import RequestError
from watchbill.formatting import format_list

if TYPE_CHECKING:
    from watchbill.client.daemon_client import DaemonClient
    from watchbill.commands.amendment_preparation import PrepareAmendment
    from watchbill.queries.amendment_views import AmendmentView

_MAX_ROWS = 100


def amend_run(
    run: RunId,
    graph: Annotated[
        str | None, typer.Argument(metavar="[GRAPH]", help="The edited graph. Default: the run's own file.")
    ] = None,
    is_dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would happen.")] = False,
    inputs: Inputs = None,
    checks: Annotated[
        list[str] | None,
        typer.Option("--check", help="Replace the checks of a mission or of `run --task`.", metavar="CMD"),
    ] = None,
    repeat: Annotated[
        list[str] | None,
        typer.Option("--repeat", help="Let a command or function run a second time.", metavar="TASK"),
    ] = None,
    keep_work: Annotated[
        bool, typer.Option("--keep-work", help="Keep work whose only change is its agent or model.")
    ] = False,
    refresh_env: RefreshEnvOption = False,
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask at a terminal.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Apply the edited graph, settings and team to a run.

    It shows what happens to each task, and keeps the work that the edits do not affect.
    """
    from watchbill.commands.amendment_preparation import PrepareAmendment
    from watchbill.commands.replanning import SourceEdits
    from watchbill.execution.environment_store import capture_shell_environment

    if is_interactive() and not (is_dry_run or is_confirmed or as_json):
        query = PrepareAmendment(
            id=run,
            env=capture_shell_environment(),
            edits=SourceEdits(graph=graph, inputs=parse_inputs(inputs), checks=checks),
            repeat=repeat or (),
            keep_work=keep_work,
            refresh_env=refresh_env,
        )
        view = run_with_client(lambda client: _amend_interactively(client, query))
    else:
        view = run_with_client(
            lambda client: client.amend(
                run,
                graph,
                inputs=parse_inputs(inputs),
                checks=checks,
                repeat=repeat or (),
                keep_work=keep_work,
                refresh_env=refresh_env,
                dry_run=is_dry_run,
            )
        )
        if as_json:
            print_json(view)
            return
        print_stdout("\n".join(_format_amendment(view)))
    if view.is_applied and view.has_changes:
        print_stdout(f"Run {view.run} is amended. `watchbill wait {view.run}` follows it.")


async def _amend_interactively(client: "DaemonClient", query: "PrepareAmendment") -> "AmendmentView":
    """Show the result of `query`, ask for the confirmations that it needs, and apply it through `client`."""
    from msgspec.structs import replace

    from watchbill.commands.amendment_preview import PreviewAmendment

    asked_ids: set[str] = set()
    while True:
        prepared = client.execute(query)
        view, confirmed_ids = client.execute(PreviewAmendment(prepared.request)), []
        for note in prepared.notes:
            print_stderr(note)
        print_stdout("\n".join(_format_amendment(view)))
        for task in view.tasks:
            if task.needs_confirmation and task.task not in asked_ids:
                asked_ids.add(task.task)
                question = f"{task.task} has already run, and is not idempotent. Run it again?"
                if typer.confirm(escape_control_characters(question)):
                    confirmed_ids.append(task.task)
        if confirmed_ids:
            query = replace(query, repeat=(*query.repeat, *confirmed_ids))
            continue
        if view.has_changes:
            typer.confirm(f"Amend run {view.run}?", abort=True)
        try:
            await client.perform(prepared.request.model_copy(update={"digest": view.digest}))
        except RequestError as error:
            if error.code != "STALE_AMENDMENT":
                raise
            print_stdout("The run has progressed, which changes the effect:")
        else:
            view.is_applied = True
            return view


def _format_amendment(view: "AmendmentView") -> Iterator[str]:
    """Yield the lines that describe `view`. In a large run, unchanged tasks are only counted."""
    from watchbill.cli import formatting
    from watchbill.queries.views import format_cost

    unconfirmed_ids = [task.task for task in view.tasks if task.needs_confirmation]
    if not (view.has_changes or unconfirmed_ids):
        yield f"The files match what run {view.run} pinned, so there is nothing to amend."
        return
    tasks = view.tasks
    if len(tasks) > _MAX_ROWS:
        tasks = sorted((task for task in tasks if task.reason), key=lambda task: task.action == "kept")
    rows = [
        (
            formatting.truncate_task_id(task.task),
            task.action,
            "" if task.estimated_cost == 0 else format_cost(task.estimated_cost, partial=False),
            formatting.truncate_line(task.reason),
        )
        for task in tasks[:_MAX_ROWS]
    ]
    if rows:
        yield from formatting.format_table([("TASK", "ACTION", "COST", "WHY"), *rows])
    if len(tasks) > _MAX_ROWS:
        yield f"and {len(tasks) - _MAX_ROWS:,} more; --json lists them all"
    yield ""
    if view.settings:
        yield f"Changed settings: {format_list(view.settings)}"
    if view.agents:
        yield f"Changed agents: {format_list(view.agents)}"
    if unconfirmed_ids:
        yield f"Not repeated without `--repeat TASK`: {format_list(unconfirmed_ids)}"
        yield f"Afterwards, `watchbill redo {view.run}/TASK --repeat TASK` repeats one."
    is_unknown = view.cost_is_partial and not view.estimated_cost
    cost = format_cost(None if is_unknown else view.estimated_cost, partial=view.cost_is_partial)
    is_free = not (view.estimated_cost or view.cost_is_partial)
    yield f"{formatting.format_counts(view.counts)}; estimated cost {'$0' if is_free else cost}"
