"""Random graphs with branches, sub-graphs and loops do what the reference interpreter predicts."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.control_flow.driver import FlowSimulation
from tests.support.control_flow.interpreter import Interpreter
from tests.support.core_harness import CoreHarness
from watchbill.core.model import branch_skips, run_context
from watchbill.core.model.change_set import LaunchTurn
from watchbill.core.pipeline import expansion

SEEDS = range(32)


def verify_seed(seed):
    """Simulate `seed`, compare it with the prediction, and return the run's view."""
    with tempfile.TemporaryDirectory() as directory, closing(CoreHarness(Path(directory))) as harness:
        simulation = FlowSimulation(harness, seed)
        run = simulation.run_to_end()
    scenario = simulation.scenario
    expected = Interpreter(scenario)
    assert sorted((ticket.task, ticket.state) for ticket in run.tickets) == sorted(expected.states.items())
    assert simulation.contexts == expected.contexts
    assert simulation.start_counts == {
        path: 1 + (scenario.retries_failures and scenario.has_failure(path)) for path in expected.contexts
    }
    assert run.state == ("failed" if "failed" in expected.states.values() else "done")
    return run


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 12)) for seed in SEEDS]
)
def test_the_predicted_tasks_run_once_each_despite_a_crash_at_every_commit(seed):
    verify_seed(seed)


@pytest.mark.slow
def test_the_seeds_reach_every_outcome_of_control_flow():
    missing = {
        *("IF", "WHEN", "UNTIL", "IF_FAILED", "EXPAND_FAILED", "UNTIL_FAILED", "ACCEPTED", "REJECTED"),
        *("item", "subgraph task", "past iteration", "done", "failed"),
    }
    for seed in SEEDS:
        run = verify_seed(seed)
        missing -= {run.state, *(ticket.origin for ticket in run.tickets)}
        missing -= {ticket.reason.partition(":")[0] for ticket in run.tickets if ticket.reason}
        if not missing:
            break
    assert not missing


def _count_iteration(_run_context, loop):
    loop.retries.iterations += 1


@pytest.mark.parametrize(
    ("module", "name", "bug"),
    [
        (branch_skips, "is_skipped_branch", lambda _ticket: False),
        (expansion, "_record_iteration", _count_iteration),
        (run_context, "AdoptTurn", LaunchTurn),
    ],
)
def test_the_simulation_detects_an_injected_bug(monkeypatch, module, name, bug):
    monkeypatch.setattr(module, name, bug)
    with pytest.raises(AssertionError):
        list(map(verify_seed, SEEDS))
