"""One scripted run that reaches the steps, rows and transitions that the other simulation never generates."""

from contextlib import closing

from tests.support.control_flow.stepper import GraphStepper, build_task, build_test
from tests.support.core_harness import RUN_ID, CoreHarness
from tests.support.simulation.coverage import Coverage
from tests.support.simulation.state import LedgerSnapshot
from watchbill.core import operator_commands


def run_control_flow_script(directory):
    """Run a graph with each kind of branch and loop in `directory`, and return its `Coverage`."""
    oversized = {"forEach": ["x" * 100_000], "with": {"x": "{{ item }}{{ item }}"}}
    tasks = [
        build_task("a", until=build_test("a")),
        build_task("b", until="x", maxIterations=1, **{"if": build_test("a")}),
        build_task("c"),
        build_task("skipped", **{"if": build_test("c")}),
        build_task("dependant", "skipped"),
        {"id": "oversized", "tasks": [build_task("d")], **oversized},
        {"id": "gated", "tasks": [build_task("e"), build_task("f", **{"if": build_test("e")})]},
    ]
    with closing(CoreHarness(directory)) as harness:
        stepper = GraphStepper(harness, tasks, inputs={"x": ""})
        stepper.complete_task("a@1/a")
        stepper.run_command(operator_commands.retry_tickets, 0)
        for path, is_ok in (("a@2/a", False), ("a@3/a", True), ("b@1/b", True), ("c", False)):
            stepper.complete_task(path, ok=is_ok)
        stepper.complete_task("gated/e", ok=False)
        stepper.fail_task("b")
        stepper.run_command(operator_commands.resolve_tickets, 1, "accept")
        coverage = Coverage()
        for entry in harness.read_journal():
            coverage.record_journal_entry(entry)
        with harness.ledger.open_snapshot() as reader:
            assert reader.get_run_state(RUN_ID) == "failed"
            coverage.record_snapshot(LedgerSnapshot(reader))
    return coverage
