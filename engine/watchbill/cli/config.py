"""Commands that read and change watchbill.yaml."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchbill.cli.connection import execute_request, run_with_client
from watchbill.cli.options import JsonOption, ProjectOption
from watchbill.cli.output import print_result, print_stderr
from watchbill.errors import RequestError

if TYPE_CHECKING:
    from watchbill.client.daemon_client import DaemonClient
    from watchbill.commands.settings import ChangeSettings, SetSetting

app = typer.Typer(help="Read and change watchbill.yaml, keeping its comments.", no_args_is_help=True)

KeyArgument = Annotated[str, typer.Argument(help="A dotted key, such as agents.planner.enabled.")]
RevisionOption = Annotated[
    str | None, typer.Option(help="Fail if the file has changed since this revision.", metavar="HASH")
]


@app.command("get")
def show_setting(
    key: Annotated[str | None, typer.Argument(help="A dotted key. Default: all of them.")] = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a setting. It warns if active runs use a different published value; --json adds the revision."""
    from watchbill.commands.settings import GetSetting

    setting = execute_request(GetSetting(_require_project_root(project), key))
    for name, value in setting.published.items():
        value_text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
        print_stderr(
            f"{name} is still {value_text} for live runs; "
            f"`watchbill compile` or `config set` publishes the file."
        )
    text = (
        setting.value
        if isinstance(setting.value, str)
        else json.dumps(setting.value, indent=2, ensure_ascii=False)
    )
    print_result(
        {"key": key, "value": setting.value, "revision": setting.revision, "published": setting.published},
        text,
        as_json,
    )


@app.command("set")
def set_key(
    key: KeyArgument,
    value: Annotated[str, typer.Argument(help="As YAML.")],
    revision: RevisionOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change a setting, and publish the live settings. The published agents do not change."""
    from watchbill.commands.settings import SetSetting

    _edit_settings(SetSetting(_require_project_root(project), key, value, revision), as_json)


@app.command("unset")
def unset_key(
    key: KeyArgument,
    revision: RevisionOption = None,
    project: ProjectOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reset a setting to its default, and publish the live settings."""
    from watchbill.commands.settings import ChangeSettings

    _edit_settings(ChangeSettings(_require_project_root(project), {key: None}, revision), as_json)


def _edit_settings(request: "SetSetting | ChangeSettings", as_json: bool) -> None:
    """Apply the edit in `request` to watchbill.yaml, publish the resulting live settings, and print the
    result, as JSON if `as_json`.
    """
    from watchbill.runtime.requests import Configure

    root = request.project_root

    async def edit_and_publish_settings(client: "DaemonClient") -> str:
        client.home.require_outside_turn()
        edit_result = client.execute(request)
        await client.perform(Configure(project=str(root), live=edit_result.live_settings))
        return edit_result.revision

    revision = run_with_client(edit_and_publish_settings)
    print_result({"revision": revision}, "Saved. Live settings apply to new sessions.", as_json)
    if any((directory / ".git").exists() for directory in (root, *root.parents)):
        print_stderr("If git tracks the file, commit it: a run in worktrees rejects uncommitted changes.")


def _require_project_root(project: Path | None) -> Path:
    from watchbill.catalog.project import find_project_root

    if root := find_project_root(project):
        return root
    raise RequestError(
        "NO_PROJECT",
        "there is no watchbill.yaml in the working directory or any parent; "
        "run `watchbill init`, or pass --project",
    )
