"""The effect of an edited plan and generation on a run. `--dry-run` and the application both compute it here.

Nothing in this module changes the run or needs an engine.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from watchbill.catalog.generation import Generation
from watchbill.core.amendment import settings_changes
from watchbill.core.amendment.renamed_commands import require_no_renamed_command
from watchbill.core.amendment.task_changes import TaskChangeFinder
from watchbill.core.model.digests import compute_digest
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run import DONE
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import FAILED, SKIPPED, Ticket
from watchbill.core.revisions import work_status
from watchbill.core.revisions.changes import RESTARTING_ACTIONS, PlannedChange, Revision, TaskChange
from watchbill.core.revisions.planning import get_pinned_task, plan_revision
from watchbill.core.run_creation import strip_secrets
from watchbill.errors import RequestError
from watchbill.graphs.plan import Plan, Task
from watchbill.graphs.structs import FrozenStruct


class Effect(StrEnum):
    KEPT = "kept"
    CHECKED_AGAIN = "checked again"
    RUN_AGAIN = "run again"
    ADDED = "added"
    REMOVED = "removed"


@dataclass(frozen=True, slots=True)
class AmendmentOptions:
    confirmed_ids: Collection[str] = ()
    """The tasks whose command or function may run a second time."""
    keeps_work: bool = False
    """Whether finished and running work is kept if only its agent or model changed."""


class TaskOutcome(FrozenStruct, frozen=True):
    task: Task
    seq: int | None
    effect: Effect
    reason: str = ""
    needs_confirmation: bool = False
    needs_review: bool = False


@dataclass(frozen=True, slots=True)
class Amendment:
    revision: Revision
    planned_changes: Sequence[PlannedChange]
    changed_outcomes: Sequence[TaskOutcome]
    """The outcome of each task that is affected. Every other task is kept."""
    changed_settings: Sequence[str]
    changed_agents: Sequence[str]
    changes_tasks: bool

    @property
    def has_changes(self) -> bool:
        return bool(self.changes_tasks or self.changed_settings or self.changed_agents)

    @property
    def removes_tasks(self) -> bool:
        return any(outcome.effect is Effect.REMOVED for outcome in self.changed_outcomes)

    @property
    def digest(self) -> str:
        """The digest of the work that the amendment repeats, adds, removes, or omits as unconfirmed."""
        lines = [
            f"{outcome.effect}:{outcome.task.id}"
            for outcome in self.changed_outcomes
            if outcome.effect is not Effect.KEPT or outcome.needs_confirmation
        ]
        return compute_digest("\n".join(lines))

    def matches_preview(self, digest: str) -> bool:
        """Return whether the amendment is what a preview with `digest` showed, or is applied already."""
        is_applied = not self.changes_tasks and digest != compute_digest("")
        return is_applied or digest == self.digest


def plan_amendment(
    run_context: RunContext, plan: Plan, generation: Generation, options: AmendmentOptions
) -> Amendment:
    """Return the effect on `run_context` of replacing what it pins with `plan` and `generation`, given
    `options`. Raise `RequestError` if that is not possible.
    """
    run, plan = run_context.run, strip_secrets(plan)
    run.require_not_discarded()
    _require_same_run(run_context.plan, plan, generation)
    settings_changes.require_changeable_settings(run_context, plan)
    settings_changes.require_same_abi(run_context.generation, generation)
    changes = TaskChangeFinder(run_context, plan, generation, keeps_work=options.keeps_work).list_changes()
    require_no_renamed_command(run_context, changes, options.confirmed_ids)
    revision = Revision(changes, None, options.confirmed_ids, plan, generation, "amend")
    if run.kind == "graph":
        planned_changes = plan_revision(run_context, revision)
    else:
        planned_changes = [_plan_lead_change(run_context, change) for change in changes]
    replaced_seqs = {
        ticket.seq
        for change in planned_changes
        if change.seq is not None and change.action in RESTARTING_ACTIONS
        for ticket in _list_with_descendants(run_context, change.seq)
    }
    settings_changes.require_sessions_supported(run_context, plan, generation, replaced_seqs)
    return Amendment(
        revision,
        planned_changes,
        [_build_outcome(run_context, change) for change in planned_changes],
        settings_changes.list_changed_settings(run_context.plan, plan),
        settings_changes.list_changed_agents(run_context.generation, generation),
        changes_tasks=any(_has_effect(run_context, change) for change in planned_changes),
    )


def iterate_outcomes(run_context: RunContext, amendment: Amendment) -> Iterator[TaskOutcome]:
    """Yield the outcome of `amendment` for every task of `run_context`, and then for the added tasks.

    The members of a container that runs again or is removed are omitted.
    """
    outcomes = {outcome.seq: outcome for outcome in amendment.changed_outcomes}
    omitted_seqs = set[int | None]()
    for seq, ticket in run_context.tickets.items():  # A container precedes its members.
        outcome = outcomes.get(seq)
        if ticket.parent_seq in omitted_seqs:
            omitted_seqs.add(seq)
        elif outcome:
            yield outcome
            if outcome.effect in (Effect.RUN_AGAIN, Effect.REMOVED):
                omitted_seqs.add(seq)
        elif (ticket.policy.is_in_plan or ticket.policy.is_member) and not ticket.is_removed:
            yield TaskOutcome(run_context.tasks[seq], seq, Effect.KEPT)
    yield from (outcome for outcome in amendment.changed_outcomes if outcome.seq is None)


def list_differences(run_context: RunContext, plan: Plan, generation: Generation) -> list[str]:
    """Return the tasks, settings and agents in which `plan` and `generation` differ from what `run_context`
    pins.
    """
    changes = TaskChangeFinder(run_context, plan, generation, keeps_work=False).list_changes()
    tasks = (change.task or run_context.tasks[change.seq or 0] for change in changes)
    agents = settings_changes.list_changed_agents(run_context.generation, generation)
    return [
        *(f"task {task.id}" for task in tasks),
        *settings_changes.list_changed_settings(run_context.plan, strip_secrets(plan)),
        *(f"agent {agent}" for agent in agents),
    ]


def _require_same_run(pinned_plan: Plan, plan: Plan, generation: Generation) -> None:
    """Raise BAD_REQUEST unless `plan` was compiled with `generation` for the run that has `pinned_plan`."""
    is_same_run = all(
        getattr(plan, name) == getattr(pinned_plan, name) for name in ("kind", "workspace", "isolation")
    )
    if not is_same_run or plan.generation != generation.hash:
        raise RequestError(
            "BAD_REQUEST", "the plan was compiled for another run or generation; use `watchbill amend`"
        )


def _plan_lead_change(run_context: RunContext, change: TaskChange) -> PlannedChange:
    """Return the effect of `change` on the lead of the mission in `run_context`, which is never restarted."""
    assert change.task and change.seq is not None
    lead = run_context.tickets[change.seq]
    if run_context.run.state is DONE or lead.is_past_work:
        raise RequestError(
            "WRONG_STATE",
            f"the lead of mission {lead.run} has completed its goal, so its task cannot change; "
            "amend the mission while its lead is working, or start a new one",
        )
    return PlannedChange(TaskAction.KEEP, change.seq, change.task, change.reason, has_started=True)


def _list_with_descendants(run_context: RunContext, seq: int) -> list[Ticket]:
    ticket = run_context.tickets[seq]
    return [ticket, *run_context.dependencies.list_descendants(ticket)]


def _has_effect(run_context: RunContext, change: PlannedChange) -> bool:
    """Return whether `change` alters a ticket or a task of `run_context`."""
    if change.seq is None or change.action is not TaskAction.KEEP:
        return True
    return change.task != get_pinned_task(run_context, run_context.tickets[change.seq])


def _build_outcome(run_context: RunContext, change: PlannedChange) -> TaskOutcome:
    """Return `change` to `run_context` as an operator sees it."""
    task, reason = change.task, change.reason
    if change.seq is None or change.action is TaskAction.ADD:
        return TaskOutcome(task, change.seq, Effect.ADDED, reason)
    ticket, effect, needs_review = run_context.tickets[change.seq], Effect.KEPT, False
    has_ended = work_status.is_done(ticket) or ticket.state in (FAILED, SKIPPED)
    if change.action is TaskAction.REMOVE:
        effect = Effect.REMOVED
    elif change.action is TaskAction.RERUN and (change.has_started or (has_ended and not task.finished)):
        effect = Effect.RUN_AGAIN
    elif change.action is TaskAction.RECHECK:
        old_task, effect = get_pinned_task(run_context, ticket), Effect.CHECKED_AGAIN
        is_reviewed = (task.criteria, task.reviewer) == (old_task.criteria, old_task.reviewer) and (
            ticket.verdict is not None or work_status.is_done(ticket)
        )
        needs_review = bool(task.reviewer or (task.default_reviewer and not task.checks)) and not is_reviewed
    elif change.action is TaskAction.REGATHER:
        effect = Effect.CHECKED_AGAIN if task.loop and not task.for_each else Effect.KEPT
    elif not change.is_unconfirmed:
        reason += _describe_kept_ticket(ticket, change)
    if change.is_unconfirmed:
        reason += ", but it has run and is not idempotent"
    return TaskOutcome(task, change.seq, effect, reason, change.is_unconfirmed, needs_review)


def _describe_kept_ticket(ticket: Ticket, change: PlannedChange) -> str:
    """Return the clause that says what the new definition in `change` means for the kept `ticket`."""
    if change.task.finished:
        return "; it has `status: done`"
    if ticket.state is FAILED:
        return "; `watchbill retry` runs it"
    if ticket.state is SKIPPED or work_status.is_done(ticket):
        return "; its result stands"
    return "; this applies to its next steps" if change.has_started else "; it has not started"
