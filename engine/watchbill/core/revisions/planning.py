"""Computing the effect of a revision on every task, without changing anything.

A task that is resumed, rerun or removed invalidates its transitive dependants. They are rerun too, except
that a command or function that has run is kept unless it is idempotent or confirmed.
"""

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from watchbill.core.model.dependency_graph import is_container
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import CANCELLED, FAILED, PENDING, READY, STUCK, PipelineStep, Ticket
from watchbill.core.pipeline import expansion
from watchbill.core.revisions import work_status
from watchbill.core.revisions.changes import (
    REPLACING_ACTIONS,
    RESTARTING_ACTIONS,
    PlannedChange,
    Revision,
    TaskChange,
)
from watchbill.core.revisions.validation import validate_planned_changes, validate_revision
from watchbill.graphs.plan import Task, iterate_tasks
from watchbill.graphs.task_paths import get_local_id

KEEP, REGATHER, RECHECK, RESUME, RERUN, ADD, REMOVE = TaskAction


def plan_revision(run_context: RunContext, revision: Revision) -> list[PlannedChange]:
    """Return the effect of `revision` on each task of `run_context` that it affects, in ticket order.

    The members of a container that is rerun or removed are omitted. Raise `RequestError` if `revision`
    cannot be applied.
    """
    validate_revision(run_context, revision)
    changes = _Planner(run_context, revision).plan_changes()
    validate_planned_changes(run_context, changes)
    return changes


def get_pinned_task(run_context: RunContext, ticket: Ticket) -> Task:
    """Return the definition of `ticket`, including a change that waits for the ticket's turn to end."""
    return (ticket.pending_change and ticket.pending_change.task) or run_context.get_task(ticket)


def describe_verification(task: Task) -> list[object]:
    """Return the fields that determine how the work of `task` and of its sub-graph is verified."""
    return [(member.checks, member.criteria, member.reviewer) for member in iterate_tasks([task])]


class _Planner:
    def __init__(self, run_context: RunContext, revision: Revision) -> None:
        self._run_context = run_context
        self._confirmed_ids = frozenset(revision.confirmed_ids)
        self._requests: dict[int, TaskChange] = {}
        self._additions: list[PlannedChange] = []
        self._planned: dict[int, PlannedChange] = {}
        self._invalidated: list[Ticket] = []
        """The tickets whose result is replaced, and whose dependants are not yet planned."""
        self._invalidated_seqs: set[int] = set()
        """The tickets that have been taken from `_invalidated`."""
        for change in revision.changes:
            if change.seq is not None:
                self._requests[change.seq] = change
                continue
            assert change.task
            if removed_ticket := self._removed_tickets.get(change.task.id):
                self._requests[removed_ticket.seq] = change
            else:
                self._additions.append(
                    PlannedChange(ADD, None, change.task, change.reason, scope_seq=change.scope_seq)
                )

    def plan_changes(self) -> list[PlannedChange]:
        tickets = self._run_context.tickets
        for seq in list(self._requests):
            self._request_member_changes(tickets[seq])
        for seq, request in self._requests.items():
            self._plan_request(tickets[seq], request)
        self._plan_dependants()
        for seq, change in list(self._planned.items()):
            if tickets[seq].provenance and (change.action is not KEEP or change.has_new_inputs):
                self._plan_containers(tickets[seq])
        changes = (
            self._planned[seq]
            for seq in sorted(self._planned)
            if not self._is_evicted(tickets[seq].parent_seq)
        )
        return [*changes, *(change for change in self._additions if not self._is_evicted(change.scope_seq))]

    @cached_property
    def _removed_tickets(self) -> dict[str, Ticket]:
        return {
            self._run_context.get_task(ticket).id: ticket
            for ticket in self._run_context.tickets.values()
            if ticket.is_removed and ticket.provenance is None
        }

    def _get_new_task(self, ticket: Ticket) -> Task:
        request = self._requests.get(ticket.seq)
        return (request and request.task) or get_pinned_task(self._run_context, ticket)

    def _request_member_changes(self, container: Ticket) -> None:
        """Derive the new definitions of the descendants of `container`, if it keeps its members."""
        run_context, request = self._run_context, self._requests[container.seq]
        if request.task is None or request.action in RESTARTING_ACTIONS:
            return
        for member, task in expansion.rebuild_member_tasks(run_context, container, request.task):
            old_task = get_pinned_task(run_context, member)
            if task == old_task or member.is_removed:
                continue
            action = KEEP if describe_verification(task) == describe_verification(old_task) else RECHECK
            explicit = self._requests.get(member.seq) or TaskChange(action, member.seq, reason=request.reason)
            self._requests[member.seq] = replace(explicit, task=explicit.task or task)
            self._request_member_changes(member)

    def _plan_request(self, ticket: Ticket, request: TaskChange) -> None:
        task, action = self._get_new_task(ticket), request.action
        if action in (RERUN, ADD):
            self._plan_rerun(ticket, request)
            return
        if action in (KEEP, RECHECK) and self._has_new_exit_test(ticket, task):
            action = REGATHER
        elif action is RECHECK and (is_container(task) or not work_status.has_complete_work(ticket)):
            action = KEEP
        self._planned[ticket.seq] = PlannedChange(
            action,
            ticket.seq,
            task,
            request.reason,
            request.feedback,
            self._has_started(ticket),
            has_new_result=action is REGATHER,
            is_dropped=request.is_dropped,
        )
        if action in (REGATHER, RESUME, REMOVE):
            self._invalidated.append(ticket)

    def _has_new_exit_test(self, ticket: Ticket, task: Task) -> bool:
        """Return whether `task` changes the `until` of the loop `ticket`, or a limit at which it stopped."""
        old_loop, new_loop = get_pinned_task(self._run_context, ticket).loop, task.loop
        if (
            not (old_loop and new_loop and self._run_context.dependencies.list_members(ticket))
            or task.for_each
        ):
            return False
        has_new_test = (old_loop.condition, old_loop.command) != (new_loop.condition, new_loop.command)
        return has_new_test or (ticket.state in STUCK and new_loop.max_iterations > old_loop.max_iterations)

    def _plan_rerun(self, ticket: Ticket, request: TaskChange) -> None:
        """Plan to rerun `ticket` for `request`, or to keep it if that would repeat a side effect."""
        task, has_started = self._get_new_task(ticket), self._has_started(ticket)
        if not self._needs_confirmation(ticket, task):
            self._planned[ticket.seq] = PlannedChange(
                request.action, ticket.seq, task, request.reason, request.feedback, has_started
            )
            self._invalidated.append(ticket)
        elif ticket.seq not in self._planned:
            # A result must not appear to come from a definition that has not run. `retry` uses the new one.
            has_ended = ticket.step is PipelineStep.WORK and ticket.state in (FAILED, *STUCK)
            old_task = get_pinned_task(self._run_context, ticket)
            if not (has_ended and task.kind == old_task.kind and not is_container(task)):
                task = replace(old_task, dependencies=task.dependencies)
            self._planned[ticket.seq] = PlannedChange(
                KEEP, ticket.seq, task, request.reason, has_started=has_started, is_unconfirmed=True
            )
        else:
            self._planned[ticket.seq] = replace(self._planned[ticket.seq], is_unconfirmed=True)

    def _plan_dependants(self) -> None:
        """Plan every transitive dependant of the invalidated tickets, and of their containers."""
        run_context, visited, reached = self._run_context, self._invalidated_seqs, set[int]()
        while self._invalidated:
            source = self._invalidated.pop()
            if source.seq in visited:
                continue
            visited.add(source.seq)
            if source.policy.is_member and (container := run_context.get_parent(source)):
                self._invalidated.append(container)
            source_id = run_context.get_task(source).id
            for ticket in self._dependants[source.parent_seq].get(get_local_id(source_id), ()):
                if ticket.seq not in reached:
                    reached.add(ticket.seq)
                    self._plan_dependant(ticket, f"it depends on {source_id}")
                    self._invalidated.append(ticket)

    def _plan_dependant(self, ticket: Ticket, reason: str) -> None:
        planned, task = self._planned.get(ticket.seq), self._get_new_task(ticket)
        if ticket.state is PENDING and ticket.step is None and not self._has_started(ticket):
            return
        if task.finished:
            self._planned.setdefault(ticket.seq, PlannedChange(KEEP, ticket.seq, task, reason))
        elif not (planned and planned.action in REPLACING_ACTIONS):
            self._plan_rerun(ticket, TaskChange(RERUN, ticket.seq, reason=reason))
        self._planned[ticket.seq] = replace(self._planned[ticket.seq], has_new_inputs=True)

    def _plan_containers(self, member: Ticket) -> None:
        """Make each container around `member` wait for its members again."""
        run_context = self._run_context
        while member.policy.is_member and (container := run_context.get_parent(member)):
            planned = self._planned.get(container.seq)
            if planned and planned.action is not KEEP:
                return
            reason = f"it contains {run_context.get_task(member).id}"
            planned = planned or PlannedChange(KEEP, container.seq, self._get_new_task(container), reason)
            self._planned[container.seq] = replace(
                planned,
                action=REGATHER,
                has_started=True,
                has_new_result=container.seq in self._invalidated_seqs,
            )
            member = container

    @cached_property
    def _dependants(self) -> dict[int | None, dict[str, list[Ticket]]]:
        """The tickets that depend on each task after the revision, by scope and then by local task id."""
        dependants: dict[int | None, dict[str, list[Ticket]]] = defaultdict(lambda: defaultdict(list))
        for ticket in self._run_context.tickets.values():
            is_present = ticket.seq in self._planned or not (ticket.is_removed or ticket.state is CANCELLED)
            if is_present and ticket.policy.has_task_location:
                task, scope_dependants = self._get_new_task(ticket), dependants[ticket.parent_seq]
                for task_id in task.dependencies if task.item is None else ():
                    scope_dependants[task_id].append(ticket)
        return dependants

    def _has_started(self, ticket: Ticket) -> bool:
        if ticket.is_removed:
            return False
        return (
            work_status.has_started_work(ticket)
            or ticket.conversation.session_id is not None
            or (ticket.state in (PENDING, READY) and bool(ticket.rework and ticket.rework.action is RESUME))
            or bool(self._run_context.dependencies.list_members(ticket))
        )

    def _needs_confirmation(self, ticket: Ticket, task: Task) -> bool:
        """Return whether rerunning `ticket` as `task` would repeat a side effect that is not confirmed."""
        run_context = self._run_context
        if not work_status.has_unrepeatable_work(task):
            return False
        members = run_context.dependencies.list_descendants(ticket)
        return any(
            work_status.has_side_effects(run_context, candidate, new_task)
            and not self._is_confirmed(candidate)
            for candidate, new_task in (
                (ticket, task),
                *((each, self._get_new_task(each)) for each in members),
            )
        )

    def _is_confirmed(self, ticket: Ticket | None) -> bool:
        while ticket:
            pending = ticket.pending_change
            if self._run_context.get_task(ticket).id in self._confirmed_ids or (
                pending and pending.action in (RERUN, ADD)
            ):
                return True
            ticket = self._run_context.get_parent(ticket)
        return False

    def _is_evicted(self, scope_seq: int | None) -> bool:
        """Return whether this revision or an earlier one discards the members of `scope_seq`."""
        while scope_seq is not None:
            container = self._run_context.tickets[scope_seq]
            for change in (self._planned.get(container.seq), container.pending_change):
                if change and change.action in RESTARTING_ACTIONS:
                    return True
            scope_seq = container.parent_seq
        return False
