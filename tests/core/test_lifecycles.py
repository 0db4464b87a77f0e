from dataclasses import dataclass
from enum import StrEnum

import networkx as nx
import pytest

from watchbill.core.model.mission import GOAL
from watchbill.core.model.run import RUN
from watchbill.core.model.session import SESSION
from watchbill.core.model.ticket import TICKET
from watchbill.errors import RequestError
from watchbill.formatting import format_state

STATE_MACHINES = [TICKET, SESSION, RUN, GOAL]
for_each_state_machine = pytest.mark.parametrize(
    "state_machine", STATE_MACHINES, ids=lambda machine: machine.kind
)


@dataclass
class FakeRecord:
    state: StrEnum
    id: str = "abc"


@for_each_state_machine
def test_an_event_follows_the_table_or_is_rejected_without_a_state_change(state_machine):
    for state in state_machine.states:
        for event, (sources, target) in state_machine.table.items():
            record = FakeRecord(state)
            if state in sources:
                state_machine.fire_event(record, event)
                assert record.state is target
            else:
                with pytest.raises(
                    RequestError, match=f"WRONG_STATE: {state_machine.kind} abc {format_state(state)}"
                ):
                    state_machine.fire_event(record, event)
                assert record == FakeRecord(state)


@for_each_state_machine
def test_every_state_is_reachable(state_machine):
    graph = nx.DiGraph(
        (source, target) for sources, target in state_machine.table.values() for source in sources
    )
    initial_state = next(iter(state_machine.states))
    assert nx.descendants(graph, initial_state) | {initial_state} == set(state_machine.states)
