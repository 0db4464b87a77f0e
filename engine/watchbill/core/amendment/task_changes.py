"""The direct changes that an edited plan makes to a run's tasks. A revision adds the dependants."""

from collections.abc import Collection, Iterable, Sequence

from watchbill.catalog.generation import Generation
from watchbill.core.amendment.member_tasks import build_member_tasks
from watchbill.core.model.dependency_graph import is_container
from watchbill.core.model.rework import TaskAction
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import ACTIVE, SKIPPED, Ticket
from watchbill.core.pipeline.expansion import list_items
from watchbill.core.revisions import work_status
from watchbill.core.revisions.changes import TaskChange
from watchbill.core.revisions.planning import get_pinned_task
from watchbill.formatting import format_list
from watchbill.graphs.plan import Plan, Task
from watchbill.graphs.plan_source import PlanSource
from watchbill.graphs.task_comparison import Impact, TaskComparator, TaskDifference, find_changed_agents
from watchbill.graphs.task_paths import get_local_id

_CONTAINER_KEYS = frozenset({"dependencies", "item"})
"""The keys with the impact WORK that a container does not merely pass on to its members."""
_RESTARTING_IMPACTS = {Impact.WORK, Impact.EXPANSION, Impact.LOOP, Impact.ASSIGNEE, Impact.GATE}
"""The impacts that can make a task run again."""


class TaskChangeFinder:
    def __init__(
        self, run_context: RunContext, plan: Plan, generation: Generation, *, keeps_work: bool
    ) -> None:
        """Create a finder of the changes that `plan` and `generation` make to `run_context`.

        With `keeps_work`, finished and running work is kept if only its agent or model changed.
        """
        self._run_context, self._plan, self._keeps_work = run_context, plan, keeps_work
        old_source, new_source = run_context.plan.source or PlanSource(), plan.source or PlanSource()
        is_upgrade = old_source.version != new_source.version
        changed_agents = find_changed_agents(run_context.generation, generation, is_upgrade=is_upgrade)
        changed_files = new_source.find_changed_context(old_source)
        self._comparator = TaskComparator(run_context.plan.inputs, plan.inputs, changed_agents, changed_files)
        self._has_global_changes = (
            bool(changed_agents or changed_files) or run_context.plan.inputs != plan.inputs
        )

    def list_changes(self) -> list[TaskChange]:
        """Return a change for each task that was added, removed or edited, or whose agent or inputs were."""
        tickets = [ticket for ticket in self._run_context.tickets.values() if ticket.policy.is_in_plan]
        return self._compare_scope(None, tickets, self._plan.tasks)

    def _compare_scope(
        self, scope: Ticket | None, tickets: Iterable[Ticket], tasks: Sequence[Task]
    ) -> list[TaskChange]:
        """Return the changes that make `tasks` the contents of `scope`, which now contains `tickets`."""
        tickets_by_id = {self._run_context.get_task(ticket).id: ticket for ticket in tickets}
        dropped_ids, changes = self._find_dropped_ids(tickets_by_id, tasks), list[TaskChange]()
        for task in tasks:
            ticket = tickets_by_id.pop(task.id, None)
            if ticket and not _is_removed(ticket):
                changes += self._compare_ticket(ticket, task)
            elif task.id not in dropped_ids:
                seq, scope_seq = ticket.seq if ticket else None, scope.seq if scope else None
                changes.append(TaskChange(TaskAction.ADD, seq, task, "new in the graph", scope_seq=scope_seq))
        return changes + [
            TaskChange(TaskAction.REMOVE, ticket.seq, reason="no longer in the graph")
            for ticket in tickets_by_id.values()
            if not _is_removed(ticket)
        ]

    def _find_dropped_ids(self, tickets_by_id: dict[str, Ticket], tasks: Sequence[Task]) -> set[str]:
        """Return the ids of the `tasks` that stay removed: an operator dropped their tickets, which are in
        `tickets_by_id`, and has neither edited them nor made another task depend on them.
        """
        dropped_tasks = {
            get_local_id(task.id): task
            for task in tasks
            if (ticket := tickets_by_id.get(task.id))
            and _is_removed(ticket)
            and (removal := ticket.pending_change or ticket.rework)
            and removal.is_dropped
            and not self._comparator.compare_tasks(get_pinned_task(self._run_context, ticket), task).get(
                Impact.WORK
            )
        }
        if not dropped_tasks:
            return set()
        required_tasks = [
            task for task in tasks if get_local_id(task.id) not in dropped_tasks and task.item is None
        ]
        for task in required_tasks:  # The list grows.
            required_tasks += [dropped_tasks.pop(name) for name in task.dependencies if name in dropped_tasks]
        return {task.id for task in dropped_tasks.values()}

    def _compare_ticket(self, ticket: Ticket, task: Task) -> list[TaskChange]:
        """Return the changes to `ticket` and its members that make `task` its definition."""
        old_task = get_pinned_task(self._run_context, ticket)
        # A member of an unchanged container may have kept its old definition, for lack of confirmation.
        if old_task == task and not (self._has_global_changes or is_container(task)):
            return []
        difference = self._comparator.compare_tasks(old_task, task)
        is_restarting = ticket.pending_change and ticket.pending_change.action is TaskAction.RERUN
        if not is_restarting and (members := self._run_context.dependencies.list_members(ticket)):
            return self._compare_container(ticket, members, task, difference)
        if not difference:
            return []
        action, impacts = self._choose_action(ticket, old_task, task, difference)
        return [TaskChange(action, ticket.seq, task, _describe_keys(difference, impacts))]

    def _choose_action(
        self, ticket: Ticket, old_task: Task, task: Task, difference: TaskDifference
    ) -> tuple[TaskAction, set[Impact]]:
        """Return the action for `ticket`, which has no members and whose `old_task` has the `difference` from
        `task`, and the impacts that cause the action.
        """
        impacts, is_done = {*difference}, work_status.is_done(ticket)
        if (task.finished and is_done) or ticket.policy.is_mission_lead:
            return TaskAction.KEEP, impacts
        if ticket.state is SKIPPED:  # Only a change to the decision can make it run.
            is_decided = Impact.GATE not in impacts and "dependencies" not in difference.get(Impact.WORK, ())
            return (TaskAction.KEEP if is_decided else TaskAction.RERUN), impacts
        causes = impacts & _RESTARTING_IMPACTS
        if self._keeps_work and (is_done or ticket.state in ACTIVE):
            causes.discard(Impact.ASSIGNEE)
        if Impact.GATE in causes and not task.finished and _has_passed_gates(ticket):
            causes.remove(Impact.GATE)
        if causes:
            return TaskAction.RERUN, causes
        causes = impacts & {Impact.CHECKS, Impact.REVIEW, Impact.COMMIT}
        if is_done:  # Landed work has nothing to prove to fewer checks, or to no reviewer.
            causes -= {Impact.COMMIT} if task.reviewer else {Impact.COMMIT, Impact.REVIEW}
            passed_commands = {(check.command, check.once) for check in old_task.checks}
            if difference.get(Impact.CHECKS) == ["checks"] and all(
                (check.command, check.once) in passed_commands for check in task.checks
            ):
                causes.remove(Impact.CHECKS)
        return (TaskAction.RECHECK, causes) if causes else (TaskAction.KEEP, impacts)

    def _compare_container(
        self, ticket: Ticket, members: list[Ticket], task: Task, difference: TaskDifference
    ) -> list[TaskChange]:
        """Return the changes to the container `ticket` and its `members`, given the `difference` between its
        pinned definition and `task`.
        """
        run_context = self._run_context
        old_members = [get_pinned_task(run_context, member) for member in members]
        removed_ids = {run_context.get_task(member).id for member in members if _is_removed(member)}
        old_task = get_pinned_task(run_context, ticket)
        member_tasks = build_member_tasks(self._plan, old_task, task, old_members, removed_ids)
        reason = _describe_keys(difference, difference)
        if member_tasks is None or not _CONTAINER_KEYS.isdisjoint(difference.get(Impact.WORK, ())):
            return [TaskChange(TaskAction.RERUN, ticket.seq, task, reason)]
        changes = self._compare_scope(ticket, members, member_tasks)
        has_new_member = any(
            change.action is TaskAction.ADD and change.scope_seq == ticket.seq for change in changes
        )
        # The output lists the items in their order. An edit of an item is a change of its member.
        is_reordered = task.for_each != old_task.for_each and any(
            new.id != run_context.get_task(member).id
            for new, member in zip(member_tasks, list_items(run_context, ticket), strict=False)
        )
        if has_new_member or is_reordered:
            return [TaskChange(TaskAction.REGATHER, ticket.seq, task, reason), *changes]
        return [TaskChange(TaskAction.KEEP, ticket.seq, task, reason), *changes] if difference else changes


def _has_passed_gates(ticket: Ticket) -> bool:
    return work_status.has_started_work(ticket) or bool(ticket.conversation.session_id)


def _is_removed(ticket: Ticket) -> bool:
    """Return whether `ticket` is removed, or will be when its turn ends."""
    pending_change = ticket.pending_change
    if pending_change and pending_change.action is not TaskAction.KEEP:
        return pending_change.action is TaskAction.REMOVE
    return ticket.is_removed


def _describe_keys(difference: TaskDifference, impacts: Collection[Impact]) -> str:
    """Return the reason that names the keys of `difference` that have one of `impacts`."""
    keys = {key: None for impact, keys in difference.items() if impact in impacts for key in keys}
    return f"{format_list(keys)} changed"
