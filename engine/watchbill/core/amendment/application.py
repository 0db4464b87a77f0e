"""Applying an amendment in one transaction."""

from watchbill.core.amendment import settings_changes
from watchbill.core.amendment.preview import Amendment
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.usage_accounting import record_intervention
from watchbill.core.revisions import task_reset
from watchbill.core.revisions.application import apply_planned_changes, replace_pinned_settings
from watchbill.errors import RequestError
from watchbill.formatting import format_list


def require_current_amendment(
    run_context: RunContext, amendment: Amendment, expected_digest: str | None, base_revision: int | None
) -> None:
    """Raise STALE_AMENDMENT if `amendment` differs from the preview with `expected_digest`, or if it would
    change `run_context` although its plan was compiled at an earlier `base_revision`. None omits a test.

    A plan inherits the inputs that the run pins, so an outdated one could undo another amendment.
    """
    is_outdated = amendment.has_changes and base_revision not in (None, run_context.run.revision)
    if is_outdated or (expected_digest and not amendment.matches_preview(expected_digest)):
        raise RequestError(
            "STALE_AMENDMENT",
            f"run {run_context.run.id} has progressed since the preview, which changes the effect; "
            "amend it again, or pause it first",
        )


def apply_amendment(run_context: RunContext, amendment: Amendment) -> None:
    """Apply `amendment`, which `plan_amendment` has just returned for `run_context`."""
    old_plan = run_context.plan
    if amendment.changes_tasks and run_context.run.kind == "graph":
        apply_planned_changes(run_context, amendment.revision, amendment.planned_changes)
    else:
        replace_pinned_settings(run_context, amendment.revision)
        for outcome in amendment.changed_outcomes if amendment.changes_tasks else ():
            task_reset.replace_task(run_context, run_context.tickets[outcome.seq or 0], outcome.task)
    settings_changes.apply_settings(run_context, old_plan)
    if amendment.has_changes:
        record_intervention(run_context, None)
    if keys := [*amendment.changed_settings, *(f"agent {agent}" for agent in amendment.changed_agents)]:
        run_context.save_run("amend", f"{format_list(keys)} changed")
