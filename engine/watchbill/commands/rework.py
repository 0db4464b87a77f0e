"""The engine commands `reject`, `redo` and `drop`."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from watchbill.catalog.project import load_project
from watchbill.commands.context import CommandContext
from watchbill.commands.rework_transaction import commit_with_environment
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.ticket import Ticket
from watchbill.core.model.usage_accounting import record_intervention
from watchbill.core.pipeline.landed_commits import list_landed_commits
from watchbill.core.revisions import task_commands
from watchbill.core.revisions.application import apply_revision
from watchbill.core.revisions.changes import RESTARTING_ACTIONS, PlannedChange, Revision
from watchbill.core.revisions.planning import plan_revision
from watchbill.errors import RequestError
from watchbill.execution import worktree_paths
from watchbill.execution.environment_store import Environment, capture_shell_environment
from watchbill.execution.history_steps import to_commit_range
from watchbill.formatting import format_list
from watchbill.git import history
from watchbill.git.replay import CommitRange
from watchbill.graphs.plan import Plan
from watchbill.home import Home
from watchbill.ledger.reader import IdMatch
from watchbill.ledger.run_loader import load_run
from watchbill.runtime.registry import register_handler
from watchbill.runtime.requests import Accepted
from watchbill.runtime.rework_requests import UNREPEATED_NOTE_PREFIX, Drop, Redo, Reject, TaskRevision
from watchbill.verification.diff import format_path, format_paths

_NOTE_PREFIXES = {
    TaskAction.RESUME: "Resumes with the feedback",
    TaskAction.RERUN: "Runs again",
    TaskAction.REMOVE: "Dropped",
}


@register_handler(Reject)
async def reject_approval(context: CommandContext, request: Reject) -> Accepted:
    target = context.find_target(request.id)
    action = partial(
        task_commands.reject_approval,
        seq=target.ticket,
        text=request.text,
        digest=request.digest,
        confirmed_ids=request.repeat,
        expected_revision=request.expected_revision,
    )
    return await _revise_run(context, target, request, action)


@register_handler(Redo)
async def redo_task(context: CommandContext, request: Redo) -> Accepted:
    target = context.find_target(request.id)
    action = partial(
        task_commands.redo_task,
        seq=_require_task(target),
        feedback=Reason(task_commands.FEEDBACK, request.text) if request.text else None,
        confirmed_ids=request.repeat,
        expected_revision=request.expected_revision,
    )
    return await _revise_run(context, target, request, action)


@register_handler(Drop)
async def drop_task(context: CommandContext, request: Drop) -> Accepted:
    target = context.find_target(request.id)
    build_revision = partial(
        task_commands.build_drop_revision,
        seq=_require_task(target),
        with_dependants=request.dependants,
        rerun_ids=request.rerun,
        confirmed_ids=request.repeat,
        expected_revision=request.expected_revision,
    )

    def validate_reverts() -> None:
        with context.open_snapshot() as records:
            run_context = load_run(records, target.run)
        require_clean_reverts(context.loop.home, run_context, build_revision(run_context))

    await asyncio.to_thread(validate_reverts)
    return await _revise_run(
        context,
        target,
        request,
        lambda run_context: apply_revision(run_context, build_revision(run_context)),
    )


def require_clean_reverts(home: Home, run_context: RunContext, revision: Revision) -> None:
    """Raise `DROP_CONFLICT` if a commit that `revision` removes from the run of `run_context` in `home`
    cannot be reverted at the run's tip.
    """
    run, actions, owners = run_context.run, dict[Ticket, TaskAction](), dict[CommitRange, Ticket]()
    for change in plan_revision(run_context, revision):
        if change.seq is not None and change.action in RESTARTING_ACTIONS:
            ticket = run_context.tickets[change.seq]
            for member in (ticket, *run_context.dependencies.list_descendants(ticket)):
                actions[member] = change.action
                owners |= dict.fromkeys(map(to_commit_range, list_landed_commits(member)), member)
    if not (owners and run.repository and run.tip):
        return
    git, messages = worktree_paths.get_worktree_ref(home, run).refs, dict.fromkeys(owners, "Revert")
    for commit_range, _, paths in history.revert_ranges(
        git, run.repository.base, run.tip, messages, is_signed=False
    ):
        if paths and actions[owner := owners[commit_range]] is TaskAction.REMOVE:
            position = min(landed.position for landed in list_landed_commits(owner))
            task_ids = [
                run_context.get_task(ticket).id
                for ticket in run_context.tickets.values()
                if ticket not in actions
                and ticket.result
                and not set(map(format_path, paths)).isdisjoint(ticket.result.changed_files)
                and any(landed.position > position for landed in list_landed_commits(ticket))
            ]
            options = " ".join(f"--rerun {task_id}" for task_id in task_ids or ["TASK"])
            raise RequestError(
                "DROP_CONFLICT",
                f"{format_list(task_ids) or 'a later commit'} changed the same lines of "
                f"{format_paths(paths)} as {run_context.get_task(owner).id}; drop that first, or give "
                f"`drop` the option `{options}`",
            )


def _require_task(target: IdMatch) -> int:
    if target.ticket is None:
        raise RequestError("NOT_A_TICKET", f"{target.run} is a run; name one of its tasks as RUN/TASK")
    return target.ticket


async def _revise_run(
    context: CommandContext,
    target: IdMatch,
    request: TaskRevision,
    action: Callable[[RunContext], list[PlannedChange]],
) -> Accepted:
    """Commit `action` on the run of `target`, and describe its changes.

    A run that has no stored environment gets the one of `request`.
    """
    run_id = target.run

    def revise_run(run_context: RunContext) -> list[PlannedChange]:
        changes = action(run_context)
        record_intervention(
            run_context, None if target.ticket is None else run_context.tickets.get(target.ticket)
        )
        return changes

    async with context.lock_runs(run_id):
        if (environment := context.loop.environment_store.load(run_id)) is None:
            with context.open_snapshot() as records:
                plan = records.get_plan(run_id)
            environment = await asyncio.to_thread(_build_environment, plan, request.env)
        changes = await commit_with_environment(context.loop, run_id, environment, revise_run)
    return Accepted(run_id, _describe_changes(run_id, changes))


def _build_environment(plan: Plan, shell: dict[str, str] | None) -> Environment:
    """Return an environment with `shell`, and with the secrets of `plan` as its project now has them."""
    shell = capture_shell_environment() if shell is None else shell
    if not (plan.project and (plan.notify or any(spec.env_names for spec in plan.backends.values()))):
        return Environment(shell, {})
    settings = load_project(Path(plan.project)).settings
    backends = {name: dict(entry.env) for name, entry in settings.backends.items()}
    return Environment(shell, backends, settings.notify)


def _describe_changes(run_id: str, changes: Sequence[PlannedChange]) -> tuple[str, ...]:
    notes = [
        f"{prefix}: {format_list(task_ids)}"
        for action, prefix in _NOTE_PREFIXES.items()
        if (
            task_ids := [
                change.task.id
                for change in changes
                if change.action is action and (change.has_started or not change.has_new_inputs)
            ]
        )
    ]
    if task_ids := [change.task.id for change in changes if change.is_unconfirmed]:
        notes.append(
            f"{UNREPEATED_NOTE_PREFIX}{format_list(task_ids)} already ran, and may now be out of date; "
            f"`watchbill redo {run_id}/{task_ids[0]} --repeat {task_ids[0]}` runs it again"
        )
    return tuple(notes)
