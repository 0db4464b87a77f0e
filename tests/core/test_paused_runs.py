"""A paused run still verifies completed work."""

from tests.support.core_harness import build_completed_result
from watchbill.core import operator_commands
from watchbill.core.collaboration import attachment


def test_a_check_that_starts_in_a_quiescent_paused_run_is_monitored_until_it_ends(core_harness):
    core_harness.submit_run([{"id": "a", "checks": "x"}, {"id": "b", "dependencies": "a"}])
    (work,) = core_harness.launched_turns
    core_harness.run_command(attachment.attach_session, work.session)
    core_harness.end_turn(build_completed_result())
    core_harness.run_command(operator_commands.pause_run)
    assert core_harness.get_run_view().rested

    core_harness.run_command(attachment.detach_session, work.session)
    assert (core_harness.launched_turns[-1].check_index, bool(core_harness.get_run_view().rested)) == (
        0,
        False,
    )
    core_harness.end_turn(build_completed_result())
    assert [ticket.state for ticket in core_harness.get_run_view().tickets] == ["done", "ready"]
    assert core_harness.get_run_view().rested
