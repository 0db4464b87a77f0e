"""Run submission shared by the commands that start a run."""

from dataclasses import replace

import typer

from watchbill.cli.connection import run_with_client
from watchbill.cli.follow import follow_run
from watchbill.cli.output import is_interactive, print_json, print_stderr, print_stdout
from watchbill.client.daemon_client import DaemonClient
from watchbill.commands.preparation import PrepareSubmission
from watchbill.commands.submission import GraphSource, LeadRunSource, SubmitOptions
from watchbill.errors import RequestError
from watchbill.runtime.requests import Submit


def prepare_request(
    client: DaemonClient, source: GraphSource | LeadRunSource, options: SubmitOptions
) -> Submit:
    """Return the submit request that `client` prepares for `source` with `options`, printing notes about the
    defaults that were chosen.

    At a terminal, if the sandbox is missing, prompt once to run without a sandbox.
    """
    try:
        prepared_submission = client.execute(PrepareSubmission(source, options))
    except RequestError as error:
        if error.code != "SANDBOX_MISSING" or not is_interactive():
            raise
        print_stderr(error.message)
        if not typer.confirm(
            "Run this once with no sandbox, so that agents can change any file of yours?", err=True
        ):
            raise typer.Exit(error.exit_status) from None
        prepared_submission = client.execute(PrepareSubmission(source, replace(options, sandbox=False)))
    for line in prepared_submission.notes:
        print_stderr(line)
    return prepared_submission.request


def submit_and_follow_run(
    source: GraphSource | LeadRunSource, options: SubmitOptions, *, detach: bool, as_json: bool
) -> None:
    async def submit_run(client: DaemonClient) -> None:
        request = prepare_request(client, source, options)
        if not detach:
            await follow_run(client, request, as_json=as_json)
        run_id = await client.perform(request)
        if as_json:
            print_json(await client.status(run_id))
        else:
            print_stdout(run_id)

    run_with_client(submit_run)
