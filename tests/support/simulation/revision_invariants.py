"""Invariants of a revised run: no side effect repeats, and no stale result or approval is used.

The tasks that a revision invalidates are derived from the declared dependencies, not from the engine's plan.
"""

from collections import Counter, defaultdict

from watchbill.core.model.ticket import DONE, SATISFYING, PipelineStep
from watchbill.core.revisions.changes import REPLACING_ACTIONS, RESTARTING_ACTIONS


class RevisionInvariants:
    def __init__(self, state):
        self.state = state
        self.command_counts = Counter()
        """The number of revisions that each command made."""
        self.planned_seqs = set()
        """The tickets that a revision reported as affected, and their members."""
        self.approved_seqs = set()
        self._revisions = set()
        self._stale_turn_counts = {}
        """The number of turns of each ticket whose work a revision has made stale."""
        self._discarded_turn_counts = {}
        """The number of turns of each ticket whose changes must leave the run's branch."""
        self._confirmed_turn_counts = {}
        """The `turn_count` of each command when an operator last allowed it to run again."""
        self._completed_turn_counts = {}
        """The `turn_count` of each ticket when it was last done."""
        self._awaited_seqs = defaultdict(set)
        """The revised tickets that must finish again before each ticket works."""

    def record_revision(self, command, expected_revision, changes, confirmed_ids):
        """Record that `command` made `changes` at `expected_revision`, and could repeat `confirmed_ids`."""
        state, snapshot = self.state, self.state.snapshot
        assert expected_revision not in self._revisions, "a revision was applied twice"
        self._revisions.add(expected_revision)
        self.command_counts[command] += 1
        changes = [
            change for change in changes if change.seq is not None and change.seq < len(snapshot.tasks)
        ]
        tasks = dict(enumerate(snapshot.tasks)) | {change.seq: change.task for change in changes}
        for task_id in confirmed_ids:
            for ticket in self._list_family(next(seq for seq in tasks if tasks[seq].id == task_id)):
                self._confirmed_turn_counts[ticket.seq] = ticket.turn_count
        for change in changes:
            for ticket in self._list_family(change.seq):
                self.planned_seqs.add(ticket.seq)
                if change.action in RESTARTING_ACTIONS:
                    self._discarded_turn_counts[ticket.seq] = ticket.turn_count
                    state.operator_messages.pop(ticket.seq, None)
                if change.action in REPLACING_ACTIONS:
                    self._stale_turn_counts[ticket.seq] = ticket.turn_count
                    state.repeat_permits[ticket.seq] += 1
            if change.action in RESTARTING_ACTIONS:
                self.approved_seqs.discard(change.seq)
            if change.action in REPLACING_ACTIONS:
                self._invalidate_dependants(change.seq, tasks)
        for seq, awaited_seqs in self._awaited_seqs.items():  # An amendment may have removed a dependency.
            awaited_seqs &= self._list_dependency_seqs(seq, tasks)

    def check_launch(self, turn):
        """Assert that the WORK `turn` repeats no side effect, and relies on nothing stale."""
        state, seq = self.state, turn.ticket
        ticket, task = state.snapshot.tickets[seq], state.snapshot.tasks[seq]
        assert not ticket.is_removed, "a removed task started"
        if task.kind != "agent" and not (task.idempotent or self._follows_retries(ticket)):
            completed_count = self._completed_turn_counts.get(seq, 0)
            is_confirmed = self._confirmed_turn_counts.get(seq, -1) >= self._get_last_work_number(
                seq, completed_count
            )
            assert not completed_count or is_confirmed or seq in state.retried_seqs, (
                "a side effect was repeated"
            )
        if seq in state.accepted_seqs or ticket.pending_change:
            return
        if awaited_seqs := self._awaited_seqs[seq]:
            # After a restore, an operator can accept a ticket whose own dependencies are unfinished.
            tasks = dict(enumerate(state.snapshot.tasks))
            awaited_seqs &= self._list_dependency_seqs(seq, tasks, state.accepted_seqs)
        assert not awaited_seqs, "a task started on a stale result"
        assert not task.approval or seq in self.approved_seqs, "a task started on a stale approval"

    def check_ledger(self):
        """Assert that no done task has stale work, and that a done run has no replaced or repeated commit."""
        state, snapshot = self.state, self.state.snapshot
        if snapshot.run.discard_state == "complete":
            assert not any(ticket.needs_operator for ticket in snapshot.tickets), (
                "discarded, but in the inbox"
            )
            assert not snapshot.sessions, "discarded, but with an open session"
            assert not state.list_live_processes(), "discarded, but with a running process"
        finished_seqs = set()
        for ticket, task in zip(snapshot.tickets, snapshot.tasks, strict=True):
            if ticket.has_published_output or (ticket.state in SATISFYING and not ticket.awaits_change):
                finished_seqs.add(ticket.seq)
            if ticket.state is not DONE or ticket.awaits_change or not ticket.policy.has_task_location:
                continue
            self._completed_turn_counts[ticket.seq] = ticket.turn_count
            if not (task.for_each or task.finished or ticket.seq in state.accepted_seqs):
                stale_count = self._stale_turn_counts.get(ticket.seq, -1)
                assert self._get_last_work_number(ticket.seq) > stale_count, "done with a stale result"
        for seqs in self._awaited_seqs.values():
            seqs -= finished_seqs
        if snapshot.run.state == "done" and snapshot.run.revision and state.scenario.is_isolated:
            self._check_branch()

    def _check_branch(self):
        state, repository = self.state, self.state.repository
        assert repository.has_published_history(), "published history was rewritten"
        if any(state.snapshot.tickets[seq].history_update for seq in state.accepted_seqs):
            return  # The operator chose to leave the branch as it was.
        for change in repository.get_changes():
            is_discarded = change.turn_number <= self._discarded_turn_counts.get(change.seq, 0)
            assert not is_discarded or change.seq in state.accepted_seqs, "a replaced change is on the branch"

    def _follows_retries(self, ticket):
        """Return whether a `retry` of another task may repeat `ticket`."""
        seq = ticket.seq if ticket.parent_seq is None else ticket.parent_seq
        return self.state.snapshot.tasks[seq].always

    def _get_last_work_number(self, seq, max_number=None):
        turns = (
            turn
            for turn in self.state.snapshot.turns
            if turn.ticket == seq and turn.step is PipelineStep.WORK
        )
        return max(
            (turn.number for turn in turns if max_number is None or turn.number <= max_number), default=0
        )

    def _list_family(self, seq):
        """Return the ticket `seq` and its items."""
        tickets = self.state.snapshot.tickets
        return [
            tickets[seq],
            *(ticket for ticket in tickets if ticket.parent_seq == seq and ticket.policy.is_member),
        ]

    def _list_dependency_seqs(self, seq, tasks, leaf_seqs=()):
        """Return the transitive dependencies of the ticket `seq` by `tasks`, and their items.

        The dependencies of the tickets `leaf_seqs` are not followed.
        """
        seqs_by_id, seqs = {task.id: task_seq for task_seq, task in tasks.items()}, set()
        unvisited_ids = list(tasks[seq].dependencies)
        while unvisited_ids:
            if (source_seq := seqs_by_id.pop(unvisited_ids.pop(), None)) is not None:
                seqs.update(ticket.seq for ticket in self._list_family(source_seq))
                unvisited_ids += () if source_seq in leaf_seqs else tasks[source_seq].dependencies
        return seqs

    def _invalidate_dependants(self, source_seq, tasks):
        """Record that the dependants of the ticket `source_seq`, by `tasks`, must use its next result."""
        tickets = self.state.snapshot.tickets
        root_seq = source_seq if tickets[source_seq].parent_seq is None else tickets[source_seq].parent_seq
        unvisited = [(tasks[root_seq].id, True)]
        for source_id, is_ordered in unvisited:
            for seq, task in tasks.items():
                if tickets[seq].provenance or tickets[seq].is_removed or source_id not in task.dependencies:
                    continue
                is_waiting = is_ordered and not (task.always or task.finished or tickets[seq].is_restored)
                unvisited.append((task.id, is_waiting))
                if task.kind == "agent" or task.idempotent:
                    self.approved_seqs.discard(seq)
                    self._awaited_seqs[seq] |= {source_seq} if is_waiting else set()
                    for ticket in self._list_family(seq):
                        self._stale_turn_counts[ticket.seq] = ticket.turn_count
