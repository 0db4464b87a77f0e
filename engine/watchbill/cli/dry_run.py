"""Output of a dry run (`--rehearse`)."""

import sys
import textwrap
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from watchbill.cli import formatting
from watchbill.cli.connection import execute_request
from watchbill.cli.output import print_json, print_stderr, print_stdout
from watchbill.commands.preparation import PlanDryRun
from watchbill.commands.submission import GraphSource, SubmitOptions
from watchbill.dry_run.driver import simulate_run
from watchbill.dry_run.script import DryRunScript, load_script


def show_dry_run(
    source: GraphSource, options: SubmitOptions, script: Path | None, *, as_json: bool
) -> NoReturn:
    project, plan_result = execute_request(PlanDryRun(source, options))
    for warning in (*project.warnings, *plan_result.warnings):
        print_stderr(str(warning))
    result = simulate_run(
        project, plan_result.plan, load_script(script, plan_result.plan) if script else DryRunScript()
    )
    if as_json:
        print_json(result)
    else:
        print_stdout(
            "Dry run: no model call, command or file change. "
            "Times are simulated, and approvals are granted.\n"
        )
        for entry in result.timeline:
            if line := formatting.format_event(entry.task, entry.event, entry.state, entry.detail):
                concurrency_suffix = (
                    f"  ({entry.running} at once)" if entry.event == "start" and entry.running > 1 else ""
                )
                print_stdout(f"{timedelta(seconds=round(entry.at))}  {line}{concurrency_suffix}")
            if entry.brief:
                print_stdout(textwrap.indent(entry.brief.rstrip(), "         │ ", lambda _: True))
        # The reason would suggest commands for a run that does not exist.
        result.reason = None
        print_stdout("\n".join(["", *formatting.format_run_report(result)]))
    sys.exit(formatting.EXIT_STATUS_BY_STATE.get(result.state, 3))
