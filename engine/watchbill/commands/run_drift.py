"""Detection of files that differ from what a run pinned, which `retry` and `resume` report."""

import asyncio
import os

from watchbill.errors import RequestError, WatchbillError
from watchbill.formatting import format_list
from watchbill.graphs.plan import Plan
from watchbill.ledger.database import Ledger
from watchbill.ledger.run_loader import load_run
from watchbill.parsing.diagnostics import InvalidFilesError

_MAX_LISTED_DIFFERENCES = 5


async def list_drift_notes(ledger: Ledger, run_id: str) -> tuple[str, ...]:
    """Return a note if the files of the run `run_id` in `ledger` exist and differ from what it pinned.

    No error is raised, since the caller has already committed its command.
    """
    try:
        with ledger.open_snapshot() as records:
            plan = records.get_plan(run_id)
        differences = await asyncio.to_thread(_list_differences, ledger, run_id) if _has_files(plan) else []
    except (InvalidFilesError, RequestError) as error:
        differences = [f"they have the error {error.code}"]
    except (WatchbillError, OSError):
        return ()
    if not differences:
        return ()
    summary = format_list(differences, _MAX_LISTED_DIFFERENCES)
    remediation = f"It uses the pinned version until you apply them with `watchbill amend {run_id}`."
    return (f"The files differ from what run {run_id} pinned: {summary}. {remediation}",)


def _has_files(plan: Plan) -> bool:
    """Return whether `plan` can be compiled again from files on this machine."""
    source = plan.source
    if plan.kind == "graph" and not (source and (source.graph_path or source.inline_graph)):
        return False
    paths = (plan.workspace, plan.project, source.graph_path if source else None)
    return all(os.path.exists(path) for path in paths if path and os.path.isabs(path))


def _list_differences(ledger: Ledger, run_id: str) -> list[str]:
    """Return the tasks, settings and agents whose files differ from the run `run_id` in `ledger`."""
    from watchbill.commands.replanning import SourceEdits, load_pinned_run, replan_run  # Slow to import.
    from watchbill.core.amendment import preview

    with ledger.open_snapshot() as records:
        run_context, pinned_run = load_run(records, run_id), load_pinned_run(records, run_id)
    replan = replan_run(pinned_run, SourceEdits(), {})
    return preview.list_differences(run_context, replan.plan, replan.project.generation)
