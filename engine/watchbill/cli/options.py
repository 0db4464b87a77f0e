"""Options and arguments shared by several commands."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from watchbill.errors import RequestError

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
ProjectOption = Annotated[
    Path | None,
    typer.Option(
        "--project", help="The project directory. Default: the nearest watchbill.yaml upward.", metavar="DIR"
    ),
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a unique prefix of it.")]
AnyId = Annotated[
    str, typer.Argument(metavar="ID", help="The id of a run, ticket, session or turn; a prefix; or RUN/TASK.")
]
WorkspaceOption = Annotated[
    Path | None,
    typer.Option("--workspace", help="The working directory. Default: the project directory.", metavar="DIR"),
]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", help="Set one of the graph's inputs.", metavar="K=V")
]
LeadAgent = Annotated[
    str | None, typer.Option("--lead", help="The mission's lead. Default: supervisor.", metavar="AGENT")
]
Checks = Annotated[
    list[str] | None, typer.Option("--check", help="A named check or command that must pass.", metavar="CMD")
]
ModelName = Annotated[
    str | None,
    typer.Option("--model", help="backend/model, or a model's name. Default: the agent's.", metavar="MODEL"),
]
IsolationMode = Annotated[
    Literal["none", "worktree"] | None,
    typer.Option("--isolation", help="none works in the checkout itself. Default: worktree, in git."),
]
SessionId = Annotated[
    str, typer.Argument(metavar="SESSION", help="A session's id; or its ticket's, or its mission's.")
]


def parse_inputs(assignments: list[str] | None) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for assignment in assignments or ():
        name, separator, value = assignment.partition("=")
        if not separator or name in inputs:
            raise RequestError("USAGE", f"invalid --input {assignment}; pass each input once, as NAME=VALUE")
        inputs[name] = value
    return inputs


def parse_duration_option(option: str, text: str) -> float:
    from watchbill.parsing import scalar_types

    try:
        return scalar_types.parse_duration(text)
    except scalar_types.InvalidValueError as error:
        raise RequestError(error.code, f"{option}: {error}") from None
