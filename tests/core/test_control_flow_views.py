"""Branches, iterations and nesting in `status`, `why`, `report` and the dashboard's graph."""

import pytest

from tests.support.control_flow.stepper import GraphStepper, build_task, build_test
from tests.support.core_harness import RUN_ID
from watchbill.cli.formatting import format_run_report
from watchbill.queries import graph_layout, inbox, report
from watchbill.queries.id_resolution import resolve_reference


@pytest.fixture
def stepper(core_harness):
    """A run whose loop, on the branch that was taken, is in its second and last iteration."""
    body = [build_task("edit"), build_task("audit", "edit")]
    polish = {"id": "polish", "tasks": body, "until": build_test("audit"), "maxIterations": 2}
    tasks = [
        build_task("triage"),
        polish | {"if": build_test("triage")},
        build_task("close", **{"if": build_test("triage", False)}),
        build_task("notify", "polish", "close", join="any"),
    ]
    stepper = GraphStepper(core_harness, tasks)
    for path in ("triage", "polish@1/edit", "polish@1/audit", "polish@2/edit"):
        stepper.complete_task(path, ok=path == "triage")
    graph_layout._layout_cache.clear()  # Every run of the harness has the same id.
    return stepper


def explain_task(stepper, path):
    with stepper.harness.ledger.open_snapshot() as reader:
        return inbox.explain_state(reader, resolve_reference(reader, f"{RUN_ID}/{path}"))


def test_status_lists_members_under_their_container_and_states_each_condition(stepper):
    run = stepper.harness.get_run_view()
    lines = [" ".join(line.split()) for line in format_run_report(run)]
    iterations = [f"polish@{number}/{task_id}" for number in (1, 2) for task_id in ("edit", "audit")]
    assert [line.split()[0] for line in lines[1:9]] == ["triage", "polish", *iterations, "close", "notify"]
    assert lines[2].endswith("ITERATION: waits for polish@2/audit (running)")
    assert lines[7].endswith("IF: triage.ok = false is false (found true)")
    assert lines[10:12] == [
        "polish if triage.ok = true: taken; until audit.ok = true: 2 iterations",
        "close if triage.ok = false: not taken",
    ]
    assert [ticket.iteration for ticket in run.tickets] == [None] * 4 + [1, 1, 2, 2]


def test_why_on_a_container_shows_the_member_that_blocks_it(stepper):
    stepper.fail_task("polish@2/audit")
    explanation = explain_task(stepper, "polish")
    assert [ticket.task for ticket in explanation.tickets] == ["polish", "polish@2/audit"]
    assert explanation.commands == [f"watchbill retry {explanation.tickets[1].id}"]
    assert explain_task(stepper, "polish@1/audit").state == "done"


def test_the_report_lists_branches_and_a_loop_that_needs_the_operator(stepper):
    stepper.complete_task("polish@2/audit", ok=False)
    with stepper.harness.ledger.open_snapshot() as reader:
        run_report = report.build_report(reader, RUN_ID)
    (item,) = run_report.needs_you
    assert item.command == f"watchbill resolve {item.id} accept|fail|resume|retry"
    assert "- close: if triage.ok = false: not taken\n" in run_report.text
    assert "- polish: if triage.ok = true: taken; until audit.ok = true: 2 iterations\n" in run_report.text


def test_the_graph_places_iterations_in_sequence_before_the_dependants_of_their_loop(stepper):
    with stepper.harness.ledger.open_snapshot() as reader:
        nodes = {node.path or node.label: node for node in graph_layout.list_nodes(reader, RUN_ID)}
    chain = [
        "triage",
        "polish",
        "polish@1/edit",
        "polish@1/audit",
        "polish@2/edit",
        "polish@2/audit",
        "notify",
    ]
    assert [nodes[name].stage for name in chain] == list(range(7))
    assert nodes["polish@2/edit"].parents == [nodes["polish@1/audit"].id]
    assert nodes["polish"].condition == "if triage.ok = true, until audit.ok = true"
    assert nodes["close"].counts == {"skipped": 1}
