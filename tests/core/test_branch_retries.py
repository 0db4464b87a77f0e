"""A skip by `if` across the boundary of a sub-graph, and across a retry."""

import pytest

from tests.support.control_flow.stepper import GraphStepper, build_task, build_test
from watchbill.core import operator_commands
from watchbill.errors import RequestError

GATED_TASKS = [build_task("test"), build_task("gate", **{"if": build_test("test")})]
BRANCHES = [
    build_task("work"),
    build_task("probe", "work", always=True),
    build_task("rollback", **{"if": build_test("probe", False)}),
    build_task("publish", **{"if": build_test("probe")}),
]
ANNOUNCE = build_task("announce", "rollback", "publish", join="any")
JOIN_CONTAINER = {"id": "announce", "dependencies": ["rollback", "publish"], "join": "any"}


def complete_tasks(stepper, *paths, ok=True):
    for path in paths:
        assert list(stepper.index_open_turns()) == [path]
        stepper.complete_task(path, ok=ok)


def start_rollback(harness, *tasks):
    stepper = GraphStepper(harness, [*BRANCHES, *tasks])
    stepper.fail_task("work")
    complete_tasks(stepper, "probe", "rollback", ok=False)
    return stepper


def resolve_stale_result(stepper, path, action):
    assert stepper.get_ticket_view(path).reason.startswith("STALE_RESULT")
    assert (stepper.harness.get_run_view().state, stepper.index_open_turns()) == ("blocked", {})
    stepper.run_command(operator_commands.resolve_tickets, stepper.find_seq(path), action)


@pytest.mark.parametrize(
    ("keys", "path", "state"),
    [
        ({"tasks": GATED_TASKS}, "sub/test", "skipped"),
        ({"tasks": [{"id": "inner", "tasks": GATED_TASKS}]}, "sub/inner/test", "skipped"),
        ({"tasks": GATED_TASKS, "forEach": ["a"]}, "sub[1]/test", "skipped"),
        ({"tasks": [*GATED_TASKS, build_task("other", status="done")]}, "sub/test", "running"),
        ({"tasks": GATED_TASKS, "until": build_test("test", False)}, "sub@1/test", "running"),
    ],
)
def test_a_container_passes_on_the_skip_of_all_its_final_tasks(core_harness, keys, path, state):
    stepper = GraphStepper(core_harness, [{"id": "sub", **keys}, build_task("deploy", "sub")])
    stepper.complete_task(path, ok=False)
    assert stepper.get_ticket_view("deploy").state == state


def test_a_skipped_container_has_no_output(core_harness):
    stepper = GraphStepper(core_harness, [{"id": "sub", "tasks": GATED_TASKS, "forEach": ["a"]}])
    stepper.complete_task("sub[1]/test", ok=False)
    container = stepper.get_ticket_view("sub")
    assert (container.state, container.output or None) == ("skipped", None)


def test_a_retry_does_not_repeat_the_tasks_of_a_skipped_subgraph(core_harness):
    stepper = GraphStepper(
        core_harness, [*BRANCHES[:2], {"id": "sub", "dependencies": "probe", "tasks": GATED_TASKS}]
    )
    stepper.fail_task("work")
    complete_tasks(stepper, "probe", "sub/test", ok=False)
    stepper.run_command(operator_commands.retry_tickets, None)
    complete_tasks(stepper, "work", "probe")
    assert core_harness.get_run_view().state == "done"


@pytest.mark.parametrize("action", ["accept", "retry", "fail"])
@pytest.mark.parametrize(
    ("join", "path"), [(ANNOUNCE, "announce"), (JOIN_CONTAINER | {"tasks": [build_task("a")]}, "announce/a")]
)
def test_a_finished_join_needs_an_operator_after_its_skipped_branch_runs(core_harness, join, path, action):
    stepper = start_rollback(core_harness, join, build_task("archive", "announce"))
    complete_tasks(stepper, path, "archive", ok=False)
    stepper.run_command(operator_commands.retry_tickets, None)
    core_harness.restart_engine()
    complete_tasks(stepper, "work", "probe", "publish")
    resolve_stale_result(stepper, "announce", action)
    if action == "fail":
        assert core_harness.get_run_view().state == "failed"
        stepper.run_command(operator_commands.retry_tickets, None)
    if action != "accept":
        complete_tasks(stepper, path)
        resolve_stale_result(stepper, "archive", "accept")
    assert core_harness.get_run_view().state == "done"
    assert stepper.get_ticket_view("announce").output == {"ok": action != "accept"}


def test_a_finished_join_keeps_its_result_if_the_branch_is_skipped_again(core_harness):
    stepper = start_rollback(core_harness, ANNOUNCE, build_task("archive", "announce"))
    complete_tasks(stepper, "announce", "archive")
    stepper.run_command(operator_commands.retry_tickets, None)
    complete_tasks(stepper, "work", "probe", ok=False)
    run = core_harness.get_run_view()
    assert (run.state, run.counts) == ("done", {"done": 5, "skipped": 1})


def test_a_partly_finished_join_needs_an_operator_after_its_skipped_branch_runs(core_harness):
    stepper = start_rollback(core_harness, JOIN_CONTAINER | {"tasks": [build_task("a")]})
    stepper.run_command(operator_commands.retry_tickets, None)
    for path in ("announce/a", "work", "probe", "publish"):
        stepper.complete_task(path, ok=True)
    resolve_stale_result(stepper, "announce", "accept")
    assert core_harness.get_run_view().state == "done"


def test_a_retry_is_rejected_while_a_join_runs_or_if_it_omits_a_failed_join(core_harness):
    stepper = start_rollback(core_harness, ANNOUNCE)
    with pytest.raises(RequestError, match="announce is running"):
        stepper.run_command(operator_commands.retry_tickets, 0)
    stepper.fail_task("announce")
    with pytest.raises(RequestError, match="retry both"):
        stepper.run_command(operator_commands.retry_tickets, 0)
    stepper.run_command(operator_commands.retry_tickets, None)
    complete_tasks(stepper, "work", "probe", "publish", "announce")


def test_a_join_that_awaits_approval_waits_for_the_branch_again(core_harness):
    stepper = start_rollback(core_harness, ANNOUNCE | {"approval": True})
    stepper.run_command(operator_commands.retry_tickets, None)
    assert stepper.get_ticket_view("announce").state == "pending"
