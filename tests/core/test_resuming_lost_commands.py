"""Resuming a command whose worker was lost queries that worker and never relaunches the command."""

import pytest

from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result
from watchbill.core import operator_commands
from watchbill.core.model import events as e
from watchbill.core.model.change_set import AdoptTurn, KillTurn
from watchbill.core.model.outcome import SOURCE_OTHER_HOME, Outcome, TurnResult

WORKER_LOST_RESULT = TurnResult(Outcome.LOST, SOURCE_OTHER_HOME, detail="its worker is lost")


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.parametrize(
    ("result", "state"),
    [(build_completed_result(), "done"), (LOST_RESULT, "uncertain"), (WORKER_LOST_RESULT, "uncertain")],
)
def test_a_reopened_command_receives_its_workers_result_after_a_restart(core_harness, result, state, stopped):
    core_harness.submit_run([{"id": "publish", "run": "x", "runsOn": "far"}])
    (turn,) = core_harness.launched_turns
    core_harness.post_events(e.WorkerAssigned(RUN_ID, turn.id, "one"))
    core_harness.end_turn(WORKER_LOST_RESULT)
    if stopped:
        core_harness.run_command(operator_commands.stop_run)

    core_harness.run_command(operator_commands.resolve_tickets, 0, "resume")
    core_harness.restart_engine()
    assert [type(effect) for effect in core_harness.effects if type(effect) in (AdoptTurn, KillTurn)] == [
        AdoptTurn,
        KillTurn,
    ]
    core_harness.end_turn(result)
    assert (core_harness.get_run_view().tickets[0].state, len(core_harness.launched_turns)) == (state, 1)
