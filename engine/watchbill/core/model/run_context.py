"""The in-memory state of one run: its records, their indexes, and the only code that performs their state
transitions.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from watchbill.catalog.generation import Budget, Generation, MainRoleConfig, RoleConfig
from watchbill.catalog.live_settings import LiveSettings
from watchbill.core.model.agent_slots import build_slot_request
from watchbill.core.model.change_set import (
    AdoptTurn,
    ChangeSet,
    KillRunProcesses,
    KillTurn,
    SendAlert,
    StashChanges,
)
from watchbill.core.model.dependency_graph import DependencyTracker, Edges
from watchbill.core.model.ids import derive_ticket_id
from watchbill.core.model.merge_index import MergeIndex
from watchbill.core.model.message import Message
from watchbill.core.model.ready_queue import BlockingResource, QueueClass, ReadyQueue
from watchbill.core.model.resource_pool import RUN_WORKTREE, Resource, get_worktree_lock_key
from watchbill.core.model.revision_index import RevisionIndex
from watchbill.core.model.run import RUN, PendingStash, Run
from watchbill.core.model.session import SESSION, Session
from watchbill.core.model.shared_state import SharedState
from watchbill.core.model.state_machine import Reason
from watchbill.core.model.task_outcomes import count_task_outcome
from watchbill.core.model.ticket import (
    ACTIVE,
    READY,
    SATISFYING,
    STUCK,
    TERMINAL_STATES,
    TICKET,
    UNCERTAIN,
    Provenance,
    Ticket,
    TicketState,
)
from watchbill.core.model.ticket_timing import update_active_time
from watchbill.core.model.turn import Turn
from watchbill.graphs.plan import Plan, Task

DEFAULT_MAX_DEPTH = 2
"""The depth limit of a graph with no lead: its tasks can delegate, and their children cannot."""
_MAX_WARNINGS = 20


class RunContext:
    engine_state: SharedState["RunContext"]
    """The engine's shared state, which `attach_to_engine` sets."""

    def __init__(
        self,
        run: Run,
        plan: Plan,
        generation: Generation,
        tickets: Iterable[tuple[Ticket, Task]] = (),
        edges: Edges | None = None,
        sessions: Iterable[Session] = (),
        turns: Iterable[Turn] = (),
        unread_messages: Iterable[Message] = (),
    ) -> None:
        self.run = run
        self.plan = plan
        self.generation = generation
        self.tickets: dict[int, Ticket] = {}
        """The resident tickets, keyed by `seq`."""
        self.tasks: dict[int, Task] = {}
        self.sessions = {session.id: session for session in sessions}
        """The sessions that are not closed, keyed by id."""
        self.turns = {turn.id: turn for turn in turns if turn.outcome is None}
        self.lost_turns = {turn.id: turn for turn in turns if turn.outcome is not None}
        """The last turn of each uncertain ticket."""
        self.check_turns = {turn.ticket: turn for turn in self.turns.values() if turn.check_index is not None}
        """The latest check of each ticket that holds the `check_lock`."""
        self.branch_verified_in: ChangeSet | None = None
        """The change set of the batch in which the run's branch was last verified."""
        self.unread_messages: dict[str, dict[str, Message]] = {}
        """The unread messages, keyed by mailbox id and then by message id."""
        for message in unread_messages:
            self.unread_messages.setdefault(message.mailbox_id, {})[message.id] = message

        self.state_counts = dict.fromkeys(TicketState, 0)
        self.slot_resource: Resource = ("slot", run.id)
        self.unsatisfied_count = 0
        """The number of required tickets that are neither done nor skipped."""
        self.optional_tickets: dict[int, Ticket] = {}
        """The open tickets that are not required, keyed by `seq`."""
        self.children: dict[int, dict[int, Ticket]] = defaultdict(dict)
        """The entries of `optional_tickets`, grouped by their parent's `seq`."""
        self.uses_run_worktree: bool | None = None
        """The cached result of `has_turns_in_run_worktree`."""
        self.seqs_with_timers: set[int] = set()
        self.ready_queue = ReadyQueue(self.tickets, self.tasks)
        self.settled_ticket_queue: list[Ticket] = []
        """The tickets that have just become terminal or stuck, and whose notifications are not yet
        processed.
        """
        for ticket, task in tickets:
            self._index_ticket(ticket, task)
        self.dependencies = DependencyTracker(self.tickets, self.tasks, edges or {})
        self.merge_index = MergeIndex(self.tickets.values())
        self.revision_index = RevisionIndex(self.tickets.values())
        seqs_under_review = {
            child.parent_seq for child in self.optional_tickets.values() if child.policy.is_review
        }
        for ticket in self.tickets.values():
            is_busy = ticket.last_turn_id in self.turns or ticket.seq in seqs_under_review
            if (ticket.state is READY and ticket.timer_deadline is None) or (
                ticket.state in ACTIVE and not is_busy
            ):
                self.enqueue_ticket(ticket)

    @property
    def changes(self) -> ChangeSet:
        return self.engine_state.changes

    @property
    def settings(self) -> LiveSettings:
        return self.engine_state.get_project(self.plan.project).live

    @property
    def lead_role_config(self) -> MainRoleConfig | None:
        return self.generation.agents[self.plan.lead].main if self.plan.lead else None

    @property
    def budget(self) -> Budget:
        return role_config.budget if (role_config := self.lead_role_config) else Budget()

    @property
    def max_depth(self) -> int:
        return role_config.max_depth if (role_config := self.lead_role_config) else DEFAULT_MAX_DEPTH

    def attach_to_engine(self, engine_state: SharedState["RunContext"]) -> None:
        """Reacquire the run's resources in `engine_state` and resume its effects. No turn is relaunched."""
        self.engine_state = engine_state
        run, effects = self.run, engine_state.changes.effects
        self._reacquire_resources()
        for turn in self.turns.values():
            effects += [AdoptTurn(turn), KillTurn(turn)] if turn.kill_reason else [AdoptTurn(turn)]
        if run.pending_stash:
            effects.append(StashChanges(run.id))
        effects += [KillRunProcesses(run.id)] * run.is_killing_processes
        effects += [SendAlert(run.id, text) for text in run.alerts]

    def is_waiting_for(self, resource: Resource) -> bool:
        return resource in self.ready_queue.list_blocking_resources()

    def get_task(self, ticket: Ticket) -> Task:
        return self.tasks[ticket.seq]

    def get_session(self, ticket: Ticket) -> Session | None:
        return self.sessions[ticket.conversation.session_id] if ticket.conversation.session_id else None

    def get_current_ticket(self, session: Session) -> Ticket | None:
        return None if session.ticket is None else self.tickets[session.ticket]

    def get_parent(self, ticket: Ticket) -> Ticket | None:
        """Return the parent of `ticket`, or None if it has no parent or the parent was evicted."""
        return None if ticket.parent_seq is None else self.tickets.get(ticket.parent_seq)

    def get_reviewed_ticket(self, ticket: Ticket) -> Ticket | None:
        """Return the parent of `ticket` if `ticket` is a review, and otherwise None."""
        return self.get_parent(ticket) if ticket.policy.is_review else None

    def find_open_ticket(self, request_hash: str) -> Ticket | None:
        return next(
            (
                ticket
                for ticket in self.optional_tickets.values()
                if ticket.provenance and ticket.provenance.request_hash == request_hash
            ),
            None,
        )

    def has_work_for(self, session_id: str, excluded_ticket: Ticket | None = None) -> bool:
        """Return whether an open ticket other than `excluded_ticket` will give `session_id` a turn without
        operator action.
        """
        return any(
            ticket.conversation.session_id == session_id
            and not ticket.needs_operator
            and ticket is not excluded_ticket
            for ticket in self.optional_tickets.values()
        )

    def get_role_config(self, agent: str, depth: int) -> RoleConfig:
        definition = self.generation.agents[agent]
        role_config = (definition.main if depth == 0 else None) or definition.child or definition.main
        assert role_config
        return role_config

    def get_mailbox_id(self, ticket: Ticket) -> str:
        session = self.get_session(ticket)
        return session.id if session and session.is_persistent else ticket.id

    def list_cross_run_tickets(self) -> list[Ticket]:
        """Return the open tickets of other runs whose results are addressed to this run."""
        other_runs = (
            run_context for run_context in self.engine_state.runs.values() if run_context is not self
        )
        tickets = (ticket for run_context in other_runs for ticket in run_context.optional_tickets.values())
        return [
            candidate for candidate in tickets if candidate.reply_to and candidate.reply_to.run == self.run.id
        ]

    def add_tickets(self, tasks: Sequence[Task], provenance: Provenance | None, edges: Edges) -> list[Ticket]:
        """Create and return a pending ticket with `provenance` for each of `tasks`, with `edges` between the
        tickets. No ticket is released.
        """
        run, changes = self.run, self.changes
        seqs = range(run.ticket_count, run.ticket_count + len(tasks))
        tickets = [Ticket(run.id, seq, derive_ticket_id(run.id, seq), provenance) for seq in seqs]
        run.ticket_count = seqs.stop
        if run.mission and provenance and tickets[0].policy.result_target != "goal":
            run.mission.has_progress = True
        self.save_run()
        for ticket, task in zip(tickets, tasks, strict=True):
            self._index_ticket(ticket, task)
            changes.tasks[ticket], changes.tickets[ticket] = task, None
        changes.edges.update((self.tickets[target], sources) for target, sources in edges.items())
        self.dependencies.add_tickets(tickets, edges)
        return tickets

    def set_provenance(self, ticket: Ticket, provenance: Provenance) -> None:
        self._update_counts(ticket, ticket.state, -1)
        ticket.provenance = provenance
        self._update_counts(ticket, ticket.state, 1)
        self.save_ticket(ticket)

    def reload_ticket(self, ticket: Ticket, task: Task, edges: Edges) -> None:
        """Undo the eviction of `ticket`, which has `task` and whose incoming edges are among `edges`."""
        self._index_ticket(ticket, task)
        self.dependencies.add_tickets(
            [ticket], {ticket.seq: edges[ticket.seq]} if ticket.seq in edges else {}
        )

    def evict_ticket(self, ticket: Ticket) -> None:
        del self.tickets[ticket.seq], self.tasks[ticket.seq]
        self.state_counts[ticket.state] -= 1
        self.dependencies.remove_ticket(ticket)

    def enqueue_ticket(self, ticket: Ticket, blocked_by: BlockingResource | None = None) -> None:
        if ticket.state in ACTIVE:
            queue_class = QueueClass.FINISHING
        # A lock holder must not wait for a slot: every slot holder may be waiting for its lock.
        else:
            queue_class = (
                QueueClass.NEEDS_SLOT
                if ticket.requires_slot and not ticket.locked_directory
                else QueueClass.NEEDS_NO_SLOT
            )
        has_started = ticket.step is not None
        self.ready_queue.enqueue(
            ticket, queue_class, 2 * self.tasks[ticket.seq].priority - has_started, blocked_by
        )

    def transition_ticket(
        self,
        ticket: Ticket,
        event: str,
        reason: Reason | None = None,
        *,
        delay_seconds: float = 0,
        keep_lock: bool = False,
    ) -> None:
        """Apply `event` to `ticket`, record `reason`, and cancel the timer of the ticket's previous state.

        A ticket that becomes ready is enqueued after `delay_seconds`. A ticket that becomes inactive releases
        its directory lock unless `keep_lock` is set.
        """
        previous_state, changes = ticket.state, self.changes
        TICKET.fire_event(ticket, event)
        state = ticket.state
        if previous_state is UNCERTAIN:
            self.lost_turns.pop(ticket.last_turn_id, None)
        self._update_counts(ticket, previous_state, -1)
        self._update_counts(ticket, state, 1)
        if (state in ACTIVE) != (previous_state in ACTIVE) and ticket.requires_slot:
            self._update_slot(ticket)
        ticket.revision += 1
        update_active_time(ticket, changes.now)
        ticket.reason, ticket.is_blocked = reason, False
        self.set_timer(ticket, changes.now + delay_seconds if delay_seconds else None)
        if ticket.locked_directory and state not in ACTIVE and not keep_lock:
            self.release_lock(ticket)
        if self.check_turns and state not in ACTIVE:
            self.release_check_lock(ticket)
        if state is READY and not delay_seconds:
            self.enqueue_ticket(ticket)
        elif state in TERMINAL_STATES or state in STUCK:
            self.settled_ticket_queue.append(ticket)
        if ticket.usage:
            count_task_outcome(changes, ticket)
        changes.append_journal(ticket.run, "ticket", ticket.id, event, state, reason)

    def set_timer(self, ticket: Ticket, deadline: float | None) -> None:
        ticket.timer_deadline = deadline
        (self.seqs_with_timers.discard if deadline is None else self.seqs_with_timers.add)(ticket.seq)
        self.engine_state.changes.tickets[ticket] = None

    def save_ticket(self, ticket: Ticket, event: str | None = None, detail: object = None) -> None:
        self.changes.tickets[ticket] = None
        if event:
            self.changes.append_journal(ticket.run, "ticket", ticket.id, event, ticket.state, detail)

    def release_lock(self, ticket: Ticket) -> None:
        """Release the directory lock of `ticket`.

        If a command left uncommitted changes, the run keeps the lock until they are stashed.
        """
        directory, merge_state, ticket.locked_directory = ticket.locked_directory, ticket.merge, None
        if merge_state and merge_state.has_uncommitted_changes:
            merge_state.has_uncommitted_changes, merge_state.stash_name = False, ticket.last_turn_id
            self.run.pending_stash = PendingStash(merge_state.stash_name, merge_state.base_commit)
            self.save_run()
            self.changes.effects.append(StashChanges(self.run.id))
        elif directory:
            self.engine_state.release_directory_lock(directory)

    def release_check_lock(self, ticket: Ticket) -> None:
        if turn := self.check_turns.pop(ticket.seq, None):
            self.engine_state.release_resource(("checks", turn.runs_on or ""), (ticket.run, ticket.seq))

    def add_warning(self, message: str) -> None:
        message = message.encode(errors="replace").decode()
        if message not in self.run.warnings and len(self.run.warnings) < _MAX_WARNINGS:
            self.run.warnings.append(message)
            self.save_run("warning", message)

    def transition_session(self, session: Session, event: str) -> None:
        SESSION.fire_event(session, event)
        session.has_idle_warning = False
        self.save_session(session, event)

    def save_session(self, session: Session, event: str | None = None) -> None:
        self.changes.sessions[session] = None
        if event:
            self.changes.append_journal(session.run, "session", session.id, event, session.state)

    def transition_run(self, event: str, reason: Reason | None = None) -> None:
        RUN.fire_event(self.run, event)
        self.run.reason = reason
        self.run.quiesced_at = None
        self.save_run(event, reason)

    def save_run(self, event: str | None = None, detail: object = None) -> None:
        self.changes.runs[self.run] = None
        if event:
            self.changes.append_journal(self.run.id, "run", self.run.id, event, self.run.state, detail)

    def send_alert(
        self, alert_text: str, *, awaits_operator: bool = True, subject: str | None = None
    ) -> None:
        """Queue `alert_text` for the plan's `notify` targets, if any, and set the run's
        `is_operator_notified` if `awaits_operator` is set.

        The alert links to the record with the id `subject`, or else to the run. A chat sends no alerts, since
        its operator is present.
        """
        self.run.is_operator_notified |= awaits_operator
        self.save_run()
        if self.plan.notify and self.run.kind != "chat" and not self.run.is_discarded:
            text = f"Run {self.run.id} ({self.run.name}) {alert_text}"
            self.run.alerts.append(text)
            self.changes.effects.append(SendAlert(self.run.id, text, subject))

    def _reacquire_resources(self) -> None:
        """Rebuild the run's entries in the resource pool from its open tickets and turns."""
        run, pool = self.run, self.engine_state.resources
        pool.set_capacity(self.slot_resource, self.plan.max_concurrency)
        for ticket in self.tickets.values():
            if ticket.state in ACTIVE and ticket.requires_slot:
                self._update_slot(ticket)
            # Another run may have acquired the directory while this one was stopped.
            if ticket.locked_directory and pool.try_acquire(
                (run.id, ticket.seq), {("directory", ticket.locked_directory): False}
            ):
                ticket.locked_directory = None
                self.save_ticket(ticket)
        for turn in self.turns.values():
            if (session := self.sessions.get(turn.session or "")) and not turn.is_awaiting_worker:
                request = build_slot_request(self.plan, session.backend, turn.runs_on)
                self.engine_state.agent_slots.acquire_slot(run.id, turn.ticket, request)
        for lock_key in self.merge_index.queues:
            pool.add_holder(("directory", lock_key), (run.id, None))
        for seq, turn in self.check_turns.items():
            pool.add_holder(("checks", turn.runs_on or ""), (run.id, seq), is_exclusive=turn.is_exclusive)
        if run.pending_stash:
            pool.add_holder(("directory", get_worktree_lock_key(run.id, RUN_WORKTREE)), (run.id, None))

    def _update_slot(self, ticket: Ticket) -> None:
        """Make `ticket` hold a slot exactly while it is active. The ready queue enforces the capacity."""
        if ticket.state in ACTIVE:
            self.engine_state.resources.add_holder(self.slot_resource, (ticket.run, ticket.seq))
        else:
            self.engine_state.resources.remove_holder(self.slot_resource, (ticket.run, ticket.seq))

    def _index_ticket(self, ticket: Ticket, task: Task) -> None:
        self.tickets[ticket.seq], self.tasks[ticket.seq] = ticket, task
        self._update_counts(ticket, ticket.state, 1)
        if ticket.timer_deadline is not None:
            self.seqs_with_timers.add(ticket.seq)

    def _update_counts(self, ticket: Ticket, state: TicketState, delta: int) -> None:
        self.state_counts[state] += delta
        provenance = ticket.provenance
        if provenance is None or ticket.is_required:
            self.unsatisfied_count += delta * (state not in SATISFYING)
        elif delta > 0 and state not in TERMINAL_STATES:
            self.optional_tickets[ticket.seq] = ticket
            if provenance.parent_seq is not None:
                self.children[provenance.parent_seq][ticket.seq] = ticket
        elif delta > 0:
            self.optional_tickets.pop(ticket.seq, None)
            if provenance.parent_seq in self.children:
                self.children[provenance.parent_seq].pop(ticket.seq, None)
                if not self.children[provenance.parent_seq]:
                    del self.children[provenance.parent_seq]
