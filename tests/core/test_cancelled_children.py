"""The sessions of children that are cancelled because an operator resolves their parent."""

import pytest

from tests.support.core_harness import LOST_RESULT
from watchbill.core import operator_commands
from watchbill.core.collaboration import delegation


@pytest.mark.parametrize("resolution", ["accept", "fail"])
@pytest.mark.parametrize("should_restart", [False, True])
def test_an_unread_message_does_not_wake_a_cancelled_child(core_harness, resolution, should_restart):
    core_harness.submit_run(
        [{"id": "parent", "assignee": "executor", "checks": "check"}, {"id": "other", "run": "true"}]
    )
    parent_turn = core_harness.launched_turns[0]
    request = delegation.DelegationRequest("implement", "Read")
    core_harness.call_tool(parent_turn, delegation.delegate_task, request, background=True)
    child_turn = core_harness.launched_turns[-1]
    core_harness.run_command(
        operator_commands.send_session_message, child_turn.session, "Reread", interrupt=False
    )
    core_harness.end_turn(LOST_RESULT, parent_turn)
    core_harness.run_command(operator_commands.resolve_tickets, 0, resolution)
    if should_restart:
        core_harness.restart_engine()
    core_harness.end_turn(LOST_RESULT, child_turn)
    core_harness.advance_clock(60)

    assert [turn for turn in core_harness.launched_turns if turn.session == child_turn.session] == [
        child_turn
    ]
    assert [ticket.state for ticket in core_harness.get_run_view().tickets[2:]] == ["cancelled"]
