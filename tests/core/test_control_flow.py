"""Branches, sub-graphs and loops on the core harness: errors, limits and the operator's commands."""

import pytest

from tests.support.control_flow.stepper import GraphStepper, build_task, build_test
from tests.support.core_harness import LOST_RESULT, RUN_ID, build_completed_result
from watchbill.core import operator_commands
from watchbill.core.model.events import StepResult
from watchbill.core.model.outcome import Outcome, TurnResult, Usage
from watchbill.core.model.resource_pool import RUN_WORKTREE
from watchbill.core.model.run import RunRepository
from watchbill.errors import RequestError
from watchbill.ledger import pruning, schema
from watchbill.ledger.restore import record_restore
from watchbill.parsing import limits
from watchbill.queries.status import list_unverified_tasks

BODY = [build_task("edit"), build_task("audit", "edit")]
LOOP = {"id": "polish", "tasks": BODY, "until": build_test("audit"), "maxIterations": 2}
REPOSITORY = RunRepository("", "", "", "base")


def complete_iteration(stepper, number, *, is_clean=False):
    stepper.complete_task(f"polish@{number}/edit")
    stepper.complete_task(f"polish@{number}/audit", ok=is_clean)


def delete_ticket(harness, seq):
    """Delete the record of the ticket `seq`, and reset the run."""
    with harness.ledger.begin_transaction() as connection:
        connection.execute(schema.tickets.delete().filter_by(seq=seq))
    assert harness.batch_processor.quarantine_if_corrupt(RUN_ID)
    harness.batch_processor.repair_run(RUN_ID, harness.now)


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"run": "x", "if": build_test("a")}, "IF_FAILED"),
        ({"run": "x", "forEach": {"task": "a", "field": "parts"}}, "EXPAND_FAILED"),
        ({"tasks": BODY, "with": {"x": {"task": "a", "field": "ok"}}}, "EXPAND_FAILED"),
    ],
)
def test_a_missing_value_fails_the_task(core_harness, keys, code):
    stepper = GraphStepper(core_harness, [build_task("a"), {"id": "b", **keys}], inputs={"x": ""})
    stepper.complete_task("a")
    assert core_harness.get_run_view().state == "failed"
    assert stepper.get_ticket_view("b").reason.startswith(f"{code}: a.")


def test_the_text_that_an_untyped_function_returns_is_an_input_without_quotes(core_harness):
    graph = {"id": "g", "tasks": BODY, "with": {"x": {"task": "a"}}}
    stepper = GraphStepper(core_harness, [{"id": "a", "call": "work"}, graph], inputs={"x": ""})
    stepper.end_turn("a", TurnResult(Outcome.COMPLETED, "return value", output=b'"api"', is_json=True))
    assert stepper.run_context.tasks[stepper.find_seq("g/edit")].scope_values.inputs == {"x": "api"}


def test_a_skip_by_if_passes_along_a_chain_that_is_longer_than_the_recursion_limit(core_harness):
    chain = [{"id": str(index + 1), "run": "x", "dependencies": str(index)} for index in range(1200)]
    stepper = GraphStepper(
        core_harness, [build_task("a"), build_task("0", **{"if": build_test("a")}), *chain]
    )
    stepper.complete_task("a", ok=False)
    run = core_harness.get_run_view()
    assert (run.state, run.counts) == ("done", {"done": 1, "skipped": 1201})


def test_a_loop_at_its_limit_waits_for_the_operator_who_can_allow_as_many_iterations_again(core_harness):
    stepper = GraphStepper(core_harness, [LOOP, build_task("next", "polish")])
    for first_number in (1, 3):
        complete_iteration(stepper, first_number)
        complete_iteration(stepper, first_number + 1)
        loop = stepper.get_ticket_view("polish")
        assert (core_harness.get_run_view().state, loop.state) == ("blocked", "needs_human")
        assert loop.reason.startswith("MAX_ITERATIONS")
        assert f"iteration {first_number + 1}" in loop.reason
        stepper.run_command(operator_commands.resolve_tickets, 0, "resume")
    complete_iteration(stepper, 5, is_clean=True)
    assert stepper.get_ticket_view("polish").output == {"ok": True}
    assert list(stepper.index_open_turns()) == ["next"]


def test_retrying_a_loop_whose_value_was_missing_runs_another_iteration(core_harness):
    stepper = GraphStepper(core_harness, [build_task("a", until=build_test("a"))])
    stepper.complete_task("a@1/a")
    assert stepper.get_ticket_view("a").reason.startswith("UNTIL_FAILED: a.ok is missing")
    stepper.run_command(operator_commands.retry_tickets, None)
    assert list(stepper.index_open_turns()) == ["a@2/a"]


def test_an_until_command_fails_the_loop_on_any_status_above_1_and_a_retry_tests_it_again(core_harness):
    stepper = GraphStepper(core_harness, [build_task("a", until="x")])
    stepper.complete_task("a@1/a")
    stepper.fail_task("a", exit_status=127)
    assert stepper.get_ticket_view("a").reason.startswith("UNTIL_COMMAND_FAILED")
    stepper.run_command(operator_commands.retry_tickets, None)
    assert stepper.index_open_turns()["a"].step == "until command"


def test_finished_iterations_leave_memory_and_are_not_loaded_again(core_harness):
    nested = {"id": "inner", "tasks": BODY, "forEach": ["p"]}
    stepper = GraphStepper(
        core_harness, [{"id": "loop", "tasks": [nested], "until": "x", "maxIterations": 9}]
    )
    sizes = []
    for number in range(1, 9):
        if number == 6:
            core_harness.restart_engine()
        run_context = stepper.run_context
        indexes = [*vars(run_context).values(), *vars(run_context.dependencies).values()]
        sizes.append(sum(len(index) for index in indexes if isinstance(index, dict | list | set)))
        assert len(run_context.tickets) == 5
        stepper.complete_task(f"loop@{number}/inner[1]/edit")
        stepper.complete_task(f"loop@{number}/inner[1]/audit")
        stepper.fail_task("loop")
    assert max(sizes[1:]) == sizes[1]


def test_an_unverified_task_of_a_finished_iteration_is_still_reported(core_harness):
    stepper = GraphStepper(core_harness, [{"id": "a", "until": "x"}])
    stepper.complete_task("a@1/a")
    stepper.fail_task("a")
    with core_harness.ledger.open_snapshot() as reader:
        assert list_unverified_tasks(reader, RUN_ID) == ["a@1/a"]


def test_an_expansion_past_the_limit_fails_before_it_creates_a_ticket(core_harness):
    body = [build_task(f"t{index}") for index in range(9)]
    each = {"id": "each", "tasks": body, "forEach": {"task": "a", "field": "parts"}}
    stepper = GraphStepper(core_harness, [build_task("a"), each])
    stepper.complete_task("a", parts=[0] * (limits.MAX_TASK_COUNT // 10))
    assert stepper.get_ticket_view("each").reason.startswith("TOO_MANY_TASKS")
    assert len(core_harness.get_run_view().tickets) == 2


def test_an_input_that_grows_past_the_limit_fails_its_subgraph(core_harness):
    graph = {"id": "g", "tasks": BODY, "with": {"x": "{{ item }}{{ item }}"}, "forEach": ["x" * 100_000]}
    stepper = GraphStepper(core_harness, [graph], inputs={"x": ""})
    assert stepper.get_ticket_view("g[1]").reason.startswith("TOO_LARGE")


def test_a_subgraph_whose_tasks_are_all_declared_done_is_done(core_harness):
    GraphStepper(core_harness, [{"id": "g", "tasks": [{"id": "a", "run": "x", "status": "done"}]}])
    assert core_harness.get_run_view().state == "done"


def test_the_budget_pauses_a_loop_between_iterations(core_harness):
    stepper = GraphStepper(core_harness, [{"id": "a", "until": "x"}], maxCost=1)
    stepper.end_turn("a@1/a", build_completed_result(b"ok"), usage=Usage(cost=0.6))
    stepper.fail_task("a")
    stepper.end_turn("a@2/a", build_completed_result(b"ok"), usage=Usage(cost=0.6))
    assert (core_harness.get_run_view().state, stepper.index_open_turns()) == ("paused", {})
    stepper.run_command(operator_commands.resume_run, 5)
    stepper.fail_task("a")
    assert list(stepper.index_open_turns()) == ["a@3/a"]


def test_stop_kills_a_nested_turn_and_resolving_its_container_applies_to_it(core_harness):
    stepper = GraphStepper(core_harness, [{"id": "outer", "tasks": [LOOP]}])
    stepper.run_command(operator_commands.stop_run)
    assert stepper.index_open_turns()["outer/polish@1/edit"].kill_reason.code == "STOPPED"
    stepper.end_turn("outer/polish@1/edit", LOST_RESULT)
    stepper.run_command(operator_commands.resume_run)
    assert stepper.get_ticket_view("outer/polish@1/edit").state == "uncertain"
    stepper.run_command(operator_commands.resolve_tickets, 0, "retry")
    assert list(stepper.index_open_turns()) == ["outer/polish@1/edit"]


def test_a_retry_repeats_the_always_tasks_downstream_in_every_enclosing_scope(core_harness):
    inner = {"id": "g", "tasks": [build_task("other"), build_task("a"), build_task("tidy", "a", always=True)]}
    stepper = GraphStepper(core_harness, [inner, LOOP | {"dependencies": "g", "always": True}])
    stepper.complete_task("g/other")
    stepper.fail_task("g/a")
    stepper.complete_task("g/tidy")
    with pytest.raises(RequestError, match="polish@1/edit is running"):
        stepper.run_command(operator_commands.retry_tickets, 0)
    complete_iteration(stepper, 1)
    complete_iteration(stepper, 2, is_clean=True)
    stepper.run_command(operator_commands.retry_tickets, 0)
    for path in ("g/a", "g/tidy"):
        assert list(stepper.index_open_turns()) == [path]
        stepper.complete_task(path)
    edit = stepper.run_context.tickets[stepper.find_seq("polish@1/edit")]
    assert list(stepper.run_context.dependencies.get_dependency_seqs(edit)) == ["g"]
    complete_iteration(stepper, 1)
    complete_iteration(stepper, 2, is_clean=True)
    assert core_harness.get_run_view().state == "done"


def test_a_retry_decides_again_a_branch_that_was_skipped_on_the_output_of_an_always_task(core_harness):
    branch = [build_task("deploy", **{"if": build_test("probe")}), build_task("announce", "deploy")]
    stepper = GraphStepper(core_harness, [build_task("a"), build_task("probe", "a", always=True), *branch])
    stepper.fail_task("a")
    stepper.complete_task("probe", ok=False)
    assert stepper.get_ticket_view("announce").state == "skipped"
    stepper.run_command(operator_commands.retry_tickets, None)
    for path in ("a", "probe", "deploy", "announce"):
        stepper.complete_task(path, ok=True)
    assert core_harness.get_run_view().counts == {"done": 4}


def test_a_restored_loop_starts_no_further_iteration_until_the_operator_allows_it(core_harness):
    stepper = GraphStepper(core_harness, [LOOP])
    stepper.complete_task("polish@1/edit")
    record_restore(core_harness.ledger)
    core_harness.restart_engine()
    assert core_harness.get_run_view().counts == {"pending": 1, "done": 1, "uncertain": 1}
    stepper.run_command(operator_commands.resolve_tickets, None, "retry")
    stepper.complete_task("polish@1/audit", ok=False)
    assert stepper.get_ticket_view("polish").reason.startswith("RESTORED")
    stepper.run_command(operator_commands.resolve_tickets, 0, "resume")
    assert list(stepper.index_open_turns()) == ["polish@2/edit"]


def test_a_restored_subgraph_that_is_accepted_unexpanded_has_no_value(core_harness):
    graph = {"id": "g", "tasks": BODY, "dependencies": "a"}
    stepper = GraphStepper(core_harness, [build_task("a"), graph, build_task("b", **{"if": build_test("g")})])
    record_restore(core_harness.ledger)
    core_harness.restart_engine()
    stepper.run_command(operator_commands.resolve_tickets, 1, "accept")
    stepper.run_command(operator_commands.resolve_tickets, 2, "retry")
    assert stepper.get_ticket_view("b").reason.startswith("IF_FAILED: task 'g' has no output")


@pytest.mark.parametrize(("path", "state"), [("polish@1/audit", "cancelled"), ("polish@2/edit", "uncertain")])
def test_a_reset_returns_only_a_lost_ticket_of_the_current_iteration_to_its_loop(core_harness, path, state):
    stepper = GraphStepper(core_harness, [LOOP])
    complete_iteration(stepper, 1)
    stepper.complete_task("polish@2/edit")
    delete_ticket(core_harness, stepper.find_seq(path))
    assert stepper.get_ticket_view(path).state == state
    stepper.run_command(operator_commands.resume_run)
    if state == "uncertain":
        stepper.run_command(operator_commands.resolve_tickets, None, "retry")
        stepper.complete_task(path)
    stepper.complete_task("polish@2/audit", ok=True)
    assert core_harness.get_run_view().state == "done"


def test_a_reset_keeps_the_step_of_a_loop_whose_turn_is_lost(core_harness):
    stepper = GraphStepper(core_harness, [build_task("a", until="x")])
    stepper.complete_task("a@1/a")
    with core_harness.ledger.begin_transaction() as connection:
        connection.execute(schema.turns.delete().filter_by(ticket=0))
    assert core_harness.batch_processor.quarantine_if_corrupt(RUN_ID)
    core_harness.batch_processor.repair_run(RUN_ID, core_harness.now)
    stepper.run_command(operator_commands.resume_run)
    stepper.run_command(operator_commands.resolve_tickets, 0, "retry")
    assert stepper.index_open_turns()["a"].step == "until command"


def test_pruning_deletes_the_finished_iterations(core_harness):
    stepper = GraphStepper(core_harness, [LOOP])
    complete_iteration(stepper, 1)
    complete_iteration(stepper, 2, is_clean=True)
    pruning.delete_run(core_harness.ledger, RUN_ID)
    with core_harness.ledger.open_snapshot() as reader:
        tables = (schema.tickets, schema.tasks, schema.edges, schema.outputs, schema.turns)
        assert not any(reader.fetch_rows(table.select()) for table in tables)


def test_an_until_command_has_the_run_worktree_to_itself_and_current_packages(core_harness):
    core_harness.configure_project(setup="install")
    stepper = GraphStepper(core_harness, [build_task("a", until="x")], repository=REPOSITORY)
    while "a" not in (turns := stepper.index_open_turns()):
        stale_worktrees = (RUN_WORKTREE,) * (turns["a@1/a"].step == "commit")
        result = StepResult(
            "commit", "tip", ignored_files=("built",), changed_files=(), stale_worktrees=stale_worktrees
        )
        stepper.end_turn("a@1/a", build_completed_result(b"{}"), step_result=result)
    assert stepper.index_open_turns()["a"].step == "setup"
    assert stepper.run_context.tickets[0].locked_directory
    stepper.end_turn("a", build_completed_result())
    assert stepper.index_open_turns()["a"].step == "until command"
    assert stepper.run_context.tickets[0].locked_directory
    stepper.fail_task("a")
    assert stepper.run_context.tickets[0].result.ignored_files == ("built",)
