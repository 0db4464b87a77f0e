"""The edges and scopes of one run, and which pending tickets they release.

A ticket is pending in two situations. Before its first step it waits for the sources of its edges. After
it has expanded, it waits for its members: the required tickets whose scope it is.

A ticket has halted once it is in a terminal state, or is pending behind tickets that have all halted.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from watchbill.core.model.ticket import PENDING, SATISFYING, TERMINAL_STATES, PipelineStep, Ticket
from watchbill.graphs.plan import Task
from watchbill.graphs.task_paths import get_local_id

Edges = Mapping[int, Mapping[str, int]]
"""The local task id and `seq` of each source ticket in declared order, keyed by the target ticket's `seq`."""


def is_container(task: Task) -> bool:
    """Return whether the ticket of `task` does no work itself, and expands into members."""
    return task.for_each is not None or task.graph is not None


def get_input_seq(ticket: Ticket, task: Task) -> int:
    """Return the sequence number of the ticket whose edges supply the inputs of `ticket`.

    If `task` is an item of a `forEach`, `ticket` shares the edges of its scope, so the edge count is
    independent of the item count.
    """
    return ticket.seq if task.item is None or ticket.parent_seq is None else ticket.parent_seq


class DependencyTracker:
    def __init__(self, tickets: Mapping[int, Ticket], tasks: Mapping[int, Task], edges: Edges) -> None:
        self._tickets = tickets
        self._tasks = tasks
        self._edges = dict(edges)
        self._members: dict[int, dict[int, Ticket]] = defaultdict(dict)
        self._dependants: dict[int, list[int]] = defaultdict(list)
        self._unsatisfied_counts: dict[int, int] = defaultdict(int)
        self._unhalted_counts: dict[int, int] = defaultdict(int)
        self.rebuild_counts()

    def get_dependency_seqs(self, ticket: Ticket) -> Mapping[str, int]:
        """Return the sequence number of each ticket whose output `ticket` receives, keyed by output name.

        A member with no edges receives what its container does. A loop's members also receive the outputs of
        the previous iteration, whose tickets are evicted, and its `until` command those of the current one.
        """
        if ticket.checks and ticket.checks.retained:
            return ticket.checks.retained.dependency_seqs
        seqs = self._edges.get(ticket.seq, {})
        if ticket.provenance and ticket.policy.is_member:
            assert ticket.parent_seq is not None
            container = self._tickets[ticket.parent_seq]
            seqs = seqs or self.get_dependency_seqs(container)
            if container.previous_outputs:
                seqs = ChainMap(container.previous_outputs, seqs)  # type: ignore[arg-type]
        if ticket.pipeline.step is PipelineStep.UNTIL_COMMAND:
            return {**seqs, **{name: member.seq for name, member in self.index_members(ticket).items()}}
        return seqs

    def get_source_seqs(self, ticket: Ticket) -> Mapping[str, int]:
        """Return the sequence number of the source of each edge into `ticket`, keyed by local task id."""
        return self._edges.get(ticket.seq, {})

    def list_members(self, scope: Ticket) -> list[Ticket]:
        """Return the required tickets that `scope` contains, in creation order."""
        return [*members.values()] if (members := self._members.get(scope.seq)) else []

    def index_members(self, scope: Ticket) -> dict[str, Ticket]:
        """Return the members of `scope`, keyed by local task id."""
        return {get_local_id(self._tasks[member.seq].id): member for member in self.list_members(scope)}

    def list_descendants(self, scope: Ticket) -> list[Ticket]:
        """Return the members of `scope` at any depth, each container before its own members."""
        descendants = self.list_members(scope)
        for descendant in descendants:
            descendants += self.list_members(descendant)
        return descendants

    def add_tickets(self, tickets: Iterable[Ticket], edges: Edges) -> None:
        """Register the new `tickets`, and `edges` between them."""
        self._edges.update(edges)
        for ticket in tickets:
            self._register_ticket(ticket)

    def replace_edges(self, edges: Edges) -> None:
        """Replace the incoming edges of each target in `edges`. The caller must then rebuild the counts."""
        self._edges.update(edges)

    def rebuild_counts(self) -> None:
        """Recompute each pending ticket's dependency counts from the edges and the tickets' current
        states.
        """
        for index in (self._dependants, self._unsatisfied_counts, self._unhalted_counts):
            index.clear()
        for ticket in self._tickets.values():
            self._register_ticket(ticket)
        for seq in self._dependants:
            if (ticket := self._tickets[seq]).state in TERMINAL_STATES:
                self.mark_ticket_halted(ticket)

    def is_satisfied(self, ticket: Ticket) -> bool:
        return not self._unsatisfied_counts.get(ticket.seq)

    def mark_ticket_halted(self, ticket: Ticket) -> list[Ticket]:
        """Record that `ticket` is in a terminal state, and return the pending tickets that can now start."""
        if ticket.pending_change and ticket.awaits_change:
            return []
        released, halted = list[Ticket](), [ticket]
        while halted:
            ticket = halted.pop()
            for dependant in self.iterate_pending_dependants(ticket):
                seq = dependant.seq
                self._unsatisfied_counts[seq] -= ticket.state in SATISFYING
                self._unhalted_counts[seq] -= 1
                if not self._unhalted_counts[seq]:
                    (released if self._can_start(dependant) else halted).append(dependant)
        return released

    def list_unblocked_tickets(self) -> list[Ticket]:
        """Return the pending tickets that have no dependency left to wait for."""
        return [
            ticket
            for ticket in self._tickets.values()
            if ticket.state is PENDING
            and not self._unhalted_counts.get(ticket.seq)
            and self._can_start(ticket)
        ]

    def iterate_pending_dependants(self, ticket: Ticket) -> Iterator[Ticket]:
        """Yield the pending tickets that wait for `ticket`."""
        for seq in self._dependants.get(ticket.seq, ()):
            if (dependant := self._tickets.get(seq)) and dependant.state is PENDING:
                yield dependant

    def reset_counts(self, ticket: Ticket) -> None:
        """Reset the dependency counts of `ticket`, which now waits for its members and no longer for its
        edges.
        """
        self._unsatisfied_counts[ticket.seq] = self._unhalted_counts[ticket.seq] = 0

    def remove_ticket(self, ticket: Ticket) -> None:
        for index in (self._edges, self._dependants, self._unsatisfied_counts, self._unhalted_counts):
            index.pop(ticket.seq, None)
        self._members.pop(ticket.seq, None)
        if ticket.parent_seq in self._members:
            self._members[ticket.parent_seq].pop(ticket.seq, None)

    def _register_ticket(self, ticket: Ticket) -> None:
        if ticket.parent_seq is not None and ticket.is_required:
            self._members[ticket.parent_seq][ticket.seq] = ticket
            self._add_dependency(ticket.parent_seq, ticket.seq)
        if ticket.state is PENDING and (ticket.step is None or ticket.suspended_result):
            for source in self._edges.get(ticket.seq, {}).values():
                # A source that was evicted before its dependants has satisfied them.
                if source in self._tickets:
                    self._add_dependency(ticket.seq, source)

    def _can_start(self, ticket: Ticket) -> bool:
        """Return whether `ticket`, whose dependencies have all halted, can start."""
        return self.is_satisfied(ticket) or (self._tasks[ticket.seq].always and ticket.step is None)

    def _add_dependency(self, dependant: int, dependency: int) -> None:
        self._dependants[dependency].append(dependant)
        self._unsatisfied_counts[dependant] += 1
        self._unhalted_counts[dependant] += 1
