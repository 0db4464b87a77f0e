"""The transitions, steps and states that a simulation has covered, as recorded in its ledger."""

from collections import Counter

from watchbill.core.model.ticket import PENDING, TICKET


class Coverage:
    def __init__(self):
        self.transitions = set()
        """Each pair of source state and event."""
        self.agent_states = set()
        """Each pair of state and reason code that an agent's ticket has had."""
        self.steps = set()
        self.ticket_kinds = set()
        self.attached_tool_calls = set()
        """The tools that an attached session has called successfully."""
        self.crashes = Counter()
        """The number of crashes at each crash point."""
        self._ticket_states = {}

    def record_journal_entry(self, entry):
        if entry.kind == "ticket" and entry.event in TICKET.table:
            self.transitions.add((self._ticket_states.get(entry.subject, PENDING.value), entry.event))
            self._ticket_states[entry.subject] = entry.state

    def record_attached_call(self, tool, _result):
        self.attached_tool_calls.add(tool)

    def record_snapshot(self, snapshot):
        self.steps.update(turn.step for turn in snapshot.turns)
        for ticket, task in zip(snapshot.tickets, snapshot.tasks, strict=True):
            self.ticket_kinds.add(ticket.kind)
            if task.kind == "agent":
                self.agent_states.add((ticket.state, ticket.reason and ticket.reason.code))
