"""The checks of landed tasks keep passing, and a failure is traced to the commit that caused it."""

import pytest

from tests.support.backlog import Backlog
from tests.support.cli_runner import get_ticket_states
from tests.support.core_harness import RUN_ID, build_completed_result, build_failed_result
from tests.support.simulation.repository import TASK_VARIABLE
from watchbill.core import operator_commands
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError


def build_chain(task_count, **fields):
    """Return `task_count` tasks in sequence, each with a check of its own."""
    return [
        {"id": f"t{index}", "checks": [f"check-{index}"], "dependencies": [f"t{index - 1}"][:index], **fields}
        for index in range(task_count)
    ]


def build_regression(culprit_id, last_broken_attempt=1):
    """Return a predicate where attempts of `culprit_id` up to `last_broken_attempt` break `check-0`."""
    return lambda command, _owner, attempts: (
        not (command == "check-0" and 0 < attempts[culprit_id] <= last_broken_attempt)
    )


def find_audit(view):
    return next(ticket for ticket in view.tickets if ticket.task.startswith("earlier-checks"))


def test_a_task_that_breaks_one_of_few_earlier_checks_does_not_land(core_harness):
    backlog = Backlog(core_harness, build_chain(3), is_passing=build_regression("t1"))
    assert get_ticket_states(backlog.run_until_idle()) == {"t0": "done", "t1": "done", "t2": "done"}
    assert (backlog.landed_ids, backlog.attempt_counts["t1"]) == (["t0", "t1", "t2"], 2)


@pytest.mark.parametrize("task_count", [10, 40])
def test_the_number_of_check_runs_is_linear_and_every_check_passes_on_the_tip(core_harness, task_count):
    backlog = Backlog(core_harness, build_chain(task_count))
    assert backlog.run_until_idle().state == "done"
    tip_changes = backlog.repository.get_changes()
    assert sum(changes == tip_changes for changes, _ in backlog.check_runs) == task_count
    assert len(set(backlog.check_runs)) == len(backlog.check_runs) == 2 * task_count + 5


@pytest.mark.parametrize("culprit_id", ["t4", "t7", "t10"])
def test_a_failure_is_traced_to_a_landed_commit_whose_agent_repairs_it(core_harness, culprit_id):
    backlog = Backlog(core_harness, build_chain(12), is_passing=build_regression(culprit_id))
    assert backlog.run_until_idle().state == "done"
    assert [task_id for task_id, count in backlog.attempt_counts.items() if count > 1] == [culprit_id]
    assert backlog.landed_ids[12:] == [culprit_id]
    (feedback,) = backlog.feedback[culprit_id]
    assert f"of the task {culprit_id} landed, a check of the task t0 fails: `check-0`" in feedback.message
    assert len(set(backlog.check_runs)) == len(backlog.check_runs)


def test_a_dependent_command_starts_only_after_the_repair(core_harness):
    tasks = [*build_chain(6), {"id": "deploy", "run": "deploy", "dependencies": ["t5"]}]
    backlog = Backlog(core_harness, tasks, is_passing=build_regression("t4"))
    assert backlog.run_until_idle().state == "done"
    assert backlog.landed_ids[6:] == ["t4", "deploy"]


def test_after_a_failed_repair_only_an_always_command_runs_until_the_retry(core_harness):
    tasks = [
        *build_chain(6, retries=1),
        {"id": "deploy", "run": "deploy", "dependencies": ["t5"]},
        {"id": "cleanup", "run": "cleanup", "dependencies": ["deploy"], "always": True},
    ]
    backlog = Backlog(core_harness, tasks, is_passing=build_regression("t4", last_broken_attempt=3))
    view = backlog.run_until_idle()
    assert (view.state, get_ticket_states(view)["t4"], backlog.landed_ids[6:]) == (
        "blocked",
        "needs_human",
        [],
    )
    view = backlog.run_command(operator_commands.resolve_tickets, 4, "fail")
    assert (view.state, get_ticket_states(view)["deploy"]) == ("failed", "failed")
    assert backlog.landed_ids[6:] == ["cleanup"]
    assert backlog.run_command(operator_commands.retry_tickets, None).state == "done"
    assert backlog.landed_ids[7:] == ["t4", "deploy", "cleanup"]


def test_a_once_check_is_not_repeated(core_harness):
    tasks = build_chain(3)
    tasks[0]["checks"] = [{"run": "check-0", "once": True}, "lint"]
    backlog = Backlog(core_harness, tasks, is_passing=build_regression("t1"))
    assert (backlog.run_until_idle().state, set(backlog.attempt_counts.values())) == ("done", {1})
    commands = [command for _, (command, _) in backlog.check_runs]
    assert (commands.count("check-0"), commands.count("lint")) == (1, 3)


@pytest.mark.parametrize(
    ("action", "expected_state"), [("accept", "done"), ("resume", "blocked"), ("fail", "failed")]
)
def test_a_command_that_breaks_a_check_is_escalated_and_not_repeated(core_harness, action, expected_state):
    tasks = [*build_chain(1), {"id": "format", "run": "format", "dependencies": ["t0"]}]
    backlog = Backlog(core_harness, tasks, is_passing=build_regression("format"))
    audit = find_audit(backlog.run_until_idle())
    assert (audit.state, "of the task format landed" in audit.reason) == ("needs_human", True)
    assert backlog.run_command(operator_commands.resolve_tickets, 2, action).state == expected_state
    assert backlog.attempt_counts["format"] == 1


def test_a_retried_command_starts_only_after_the_repair(core_harness):
    tasks = [
        *build_chain(4),
        {"id": "breaker", "dependencies": ["t3"]},
        {"id": "deploy", "run": "deploy", "dependencies": ["t3"], "retries": 1},
    ]

    def build_result(task_id, attempt_number):
        is_failing = (task_id, attempt_number) == ("deploy", 1)
        return build_failed_result(FailureCode.EXIT_STATUS) if is_failing else build_completed_result(b"done")

    backlog = Backlog(
        core_harness,
        tasks,
        is_passing=build_regression("breaker"),
        work_seconds={"deploy": 60},
        build_result=build_result,
    )
    assert backlog.run_until_idle().state == "done"
    assert backlog.landed_ids[4:] == ["breaker", "breaker", "deploy"]


def build_severity_result(_task_id, attempt_number):
    return build_completed_result(b'"minor"' if attempt_number == 1 else b'"major"')


@pytest.mark.parametrize("fields", [{"output": {"enum": ["minor", "major"]}}, {}])
def test_a_repair_preserves_the_output_that_dependants_used(core_harness, fields):
    tasks = [*build_chain(5), {"id": "deploy", "run": "deploy", "dependencies": ["t4"]}]
    tasks[4] |= fields
    backlog = Backlog(
        core_harness, tasks, is_passing=build_regression("t4"), build_result=build_severity_result
    )
    assert (backlog.run_until_idle().state, backlog.attempt_counts["t4"]) == ("done", 2)
    assert core_harness.ledger.read_output(RUN_ID, 4).content == b'"minor"'


def test_an_operator_cannot_replace_the_output_of_a_reopened_task(core_harness):
    tasks = [*build_chain(5, retries=1), {"id": "deploy", "run": "deploy", "dependencies": ["t4"]}]
    tasks[4]["output"] = {"enum": ["minor", "major"]}
    backlog = Backlog(
        core_harness, tasks, is_passing=build_regression("t4", 3), build_result=build_severity_result
    )
    assert get_ticket_states(backlog.run_until_idle())["t4"] == "needs_human"
    with pytest.raises(RequestError, match="dependants may have used the output"):
        core_harness.run_command(operator_commands.resolve_tickets, 4, "accept", output_json='"major"')
    backlog.is_passing = lambda *_: True
    assert backlog.run_command(operator_commands.resolve_tickets, 4, "accept").state == "done"
    assert core_harness.ledger.read_output(RUN_ID, 4).content == b'"minor"'


def test_a_condition_reads_the_output_of_a_task_that_is_being_repaired(core_harness):
    tasks = [
        *build_chain(5),
        {"id": "deploy", "run": "deploy", "dependencies": ["t4"]},
        {"id": "slow", "dependencies": ["t3"]},
        {
            "id": "group",
            "tasks": [{"id": "source", "output": {"enum": ["minor", "major"]}}],
            "dependencies": ["t3"],
        },
        {"id": "branch", "dependencies": ["slow"], "if": {"task": "group", "equals": "minor"}},
    ]
    tasks[5]["dependencies"] = ["group"]

    def build_result(task_id, attempt_number):
        if (task_id, attempt_number) == ("group/source", 1):
            backlog.work_seconds[task_id] = 500
        return build_severity_result(task_id, attempt_number)

    backlog = Backlog(
        core_harness,
        tasks,
        is_passing=build_regression("group/source"),
        work_seconds={"slow": 200},
        build_result=build_result,
    )
    assert backlog.run_until_idle().state == "done"
    assert backlog.landed_ids[-3:] == ["branch", "group/source", "deploy"]


@pytest.mark.parametrize(
    ("members", "culprit_id", "expected_attempt_count"),
    [
        ([{"id": "breaker"}], "loop@1/breaker", 1),
        ([{"id": "group", "tasks": [{"id": "breaker"}]}, {"id": "slow"}], "loop@1/group/breaker", 1),
        ([{"id": "breaker"}, {"id": "slow"}], "loop@1/breaker", 2),
    ],
)
def test_a_loop_member_is_reopened_only_if_the_loop_waits_for_it(
    core_harness, members, culprit_id, expected_attempt_count
):
    tasks = [
        *build_chain(7),
        {"id": "loop", "dependencies": ["t6"], "until": "false", "maxIterations": 2, "tasks": members},
        {"id": "delay", "dependencies": ["t6"]},
        {"id": "deploy", "run": "deploy", "dependencies": ["delay"]},
    ]
    backlog = Backlog(
        core_harness,
        tasks,
        is_passing=build_regression(culprit_id),
        work_seconds={"loop@1/slow": 500},
    )
    view = backlog.run_until_idle()
    assert backlog.attempt_counts[culprit_id] == expected_attempt_count
    is_escalated = expected_attempt_count == 1
    assert find_audit(view).state == ("needs_human" if is_escalated else "done")
    assert ("deploy" not in backlog.landed_ids) == is_escalated


def start_review_loop(harness, fix_count, check, *, is_passing, later_fields=None):
    """Return the `Backlog` of a loop that runs `fix` with `check` in all but the last of `fix_count` + 1
    iterations, and of a later task with `later_fields`. `harness` and `is_passing` are those of `Backlog`.
    """
    members = [
        {"id": "review", "output": {"type": "boolean"}},
        {"id": "fix", "if": {"task": "review", "equals": False}, "checks": [check]},
    ]
    tasks = [
        {"id": "loop", "until": {"task": "review", "equals": True}, "maxIterations": 9, "tasks": members},
        {"id": "later", "dependencies": ["loop"], **(later_fields or {})},
    ]

    def build_result(task_id, _attempt_number):
        return build_completed_result(b"true" if task_id == f"loop@{fix_count + 1}/review" else b"false")

    return Backlog(harness, tasks, is_passing=is_passing, build_result=build_result)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_the_checks_of_the_latest_fix_hold_after_an_iteration_that_skips_it(core_harness, is_restarted):
    backlog = start_review_loop(
        core_harness,
        4,
        f"verify {TASK_VARIABLE}",
        is_passing=lambda _command, _owner, attempts: attempts["later"] != 1,
        later_fields={"approval": True},
    )
    backlog.run_until_idle()
    if is_restarted:
        core_harness.restart_engine()
    run_context = core_harness.execute_action(lambda engine_state: engine_state.activate_run(RUN_ID))
    tickets = {run_context.get_task(ticket).id: ticket for ticket in run_context.tickets.values()}
    assert list(tickets) == ["loop", "later", "loop@4/fix", "loop@5/review", "loop@5/fix"]
    dependency_seqs = run_context.dependencies.get_dependency_seqs(tickets["loop@4/fix"])
    assert {name: backlog.tasks[seq].id for name, seq in dependency_seqs.items()} == {
        "review": "loop@4/review",
        "previous.review": "loop@3/review",
        "previous.fix": "loop@3/fix",
    }
    assert backlog.run_command(operator_commands.approve_tickets, None).state == "done"
    (feedback,) = backlog.feedback["later"]
    assert "a check of the task loop@4/fix fails" in feedback.message


def test_a_fix_need_not_pass_the_checks_that_it_replaces(core_harness):
    def is_latest_fix(_command, owner_id, attempts):
        return owner_id == max(task_id for task_id in attempts if task_id.endswith("/fix"))

    backlog = start_review_loop(core_harness, 3, f"verify {TASK_VARIABLE}", is_passing=is_latest_fix)
    assert (backlog.run_until_idle().state, set(backlog.attempt_counts.values())) == ("done", {1})
