"""Maintenance commands for the home: `prune` and `backup`."""

from pathlib import Path
from typing import Annotated

import typer

from watchbill.cli.connection import execute_request, run_with_client
from watchbill.cli.options import JsonOption, parse_duration_option
from watchbill.cli.output import print_result


def prune_runs(
    older_than: Annotated[
        str, typer.Option(help="How long a run must have been inactive. 0 is any.", metavar="DURATION")
    ] = "7d",
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Also remove runs with unmerged work, ignored files or uncertain tickets."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Remove old runs and unused generations. A run with the only copy of something is kept and named."""
    from watchbill.runtime import requests

    min_age_seconds = (
        0 if older_than.strip() in ("0", "0s") else parse_duration_option("--older-than", older_than)
    )
    response = run_with_client(
        lambda client: client.send_request(requests.Prune(older_than=min_age_seconds, force=force))
    )
    print_result({"removed": int(response.id), "notes": response.notes}, "\n".join(response.notes), as_json)


def back_up_ledger(
    file: Annotated[Path, typer.Argument(metavar="FILE")], as_json: JsonOption = False
) -> None:
    """Copy the ledger, even while the engine is writing it."""
    from watchbill.commands.backup import BackUpLedger

    execute_request(BackUpLedger(file))
    print_result({"file": str(file)}, f"Copied the ledger to {file}.", as_json)
