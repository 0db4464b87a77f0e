"""An amendment repeats exactly the work that its preview names, and a second one changes nothing."""

import json

import pytest
from msgspec.structs import replace

from tests.support.core_harness import (
    READ_ONLY_AGENT,
    RUN_ID,
    build_completed_result,
    build_failed_result,
)
from watchbill.core import operator_commands
from watchbill.core.amendment.application import apply_amendment, require_current_amendment
from watchbill.core.amendment.graph_amendment import amend_graph
from watchbill.core.amendment.preview import AmendmentOptions, plan_amendment
from watchbill.core.collaboration import delegation
from watchbill.core.model.change_set import KillTurn
from watchbill.core.model.events import RunProcessesKilled, StepResult
from watchbill.core.model.outcome import FailureCode, Usage
from watchbill.core.model.rework import TaskAction
from watchbill.core.pipeline.expansion import list_items
from watchbill.core.revisions.application import apply_revision
from watchbill.core.revisions.changes import Revision, TaskChange
from watchbill.core.revisions.task_commands import build_drop_revision
from watchbill.errors import RequestError
from watchbill.graphs.plan import Check, Task
from watchbill.graphs.planner import plan_graph, plan_lead
from watchbill.ledger.run_loader import load_run
from watchbill.ledger.submitted_graphs import read_submitted_graph
from watchbill.queries.amendment_views import build_amendment_view, read_task_costs

CHAIN = [
    {"id": "a", "checks": ["test a"]},
    {"id": "b", "dependencies": "a"},
    {"id": "c", "dependencies": "b"},
    {"id": "other"},
]


def edit_task(tasks, task_id, /, **keys):
    return [task | keys if task["id"] == task_id else task for task in tasks]


def plan_tasks(harness, graph, inputs=None):
    return plan_graph(graph, harness.project, inputs=inputs or {}, workspace=None, env={}).plan


def preview_amendment(harness, plan, **options):
    """Return the view of amending the run of `harness` with `plan` and `options`, without an engine."""
    with harness.ledger.open_snapshot() as records:
        run_context = load_run(records, RUN_ID)
        amendment = plan_amendment(run_context, plan, harness.project.generation, AmendmentOptions(**options))
        return build_amendment_view(run_context, amendment, read_task_costs(records, RUN_ID))


def apply_plan(harness, plan, digest=None, base_revision=None, **options):
    def apply_current_amendment(run_context):
        amendment = plan_amendment(run_context, plan, harness.project.generation, AmendmentOptions(**options))
        require_current_amendment(run_context, amendment, digest, base_revision)
        apply_amendment(run_context, amendment)

    harness.run_command(apply_current_amendment)


def amend_run(harness, graph, inputs=None, **options):
    """Apply `graph` twice as previewed, and return the preview's action for each task that is not kept."""
    plan = plan_tasks(harness, graph, inputs)
    view = preview_amendment(harness, plan, **options)
    apply_plan(harness, plan, view.digest, **options)
    effects, journal = harness.effects, harness.read_journal()
    apply_plan(harness, plan, view.digest, **options)
    assert harness.read_journal() == journal
    harness.restart_engine()
    harness.effects = effects
    return {task.task: task.action for task in view.tasks if task.action != "kept"}


def finish_run(harness, failing_checks=(), cost=0.25):
    """End every turn of the run of `harness`, and return the `task:step` of each work turn and check."""
    steps = []
    while run_context := harness.batch_processor.engine_state.runs.get(RUN_ID):
        if run_context.run.is_killing_processes:
            harness.post_events(RunProcessesKilled(RUN_ID))
            continue
        if not (turn := next(iter(run_context.turns.values()), None)):
            break
        task, result = run_context.tasks[turn.ticket], build_completed_result()
        if turn.step == "check" and task.checks[turn.check_index].command in failing_checks:
            result = build_failed_result(FailureCode.CHECK_FAILED)
        if turn.step in ("work", "check", "when", "until command") and not turn.kill_reason:
            steps.append(f"{task.id}:{turn.step}")
        step_result = StepResult() if turn.kind == "chore" else None
        harness.end_turn(result, turn, Usage(10, cost) if turn.session else None, step_result=step_result)
    return sorted(steps)


def run_graph(harness, graph, **options):
    harness.submit_run(graph)
    finish_run(harness, **options)


@pytest.mark.parametrize(
    ("task_id", "keys", "expected_actions", "expected_steps"),
    [
        ("a", {"checks": ["test b"]}, {"a": "checked again"}, ["a:check"]),
        ("a", {"checks": []}, {}, []),
        ("b", {"description": "New"}, {"b": "run again", "c": "run again"}, ["b:work", "c:work"]),
        ("c", {"dependencies": ["b", "other"]}, {"c": "run again"}, ["c:work"]),
        ("c", {"model": "b/large"}, {"c": "run again"}, ["c:work"]),
        ("b", {"retries": 7, "priority": 3, "approval": True, "when": "true"}, {}, []),
    ],
)
def test_an_edit_of_a_finished_run(core_harness, task_id, keys, expected_actions, expected_steps):
    run_graph(core_harness, CHAIN)
    assert amend_run(core_harness, edit_task(CHAIN, task_id, **keys)) == expected_actions
    assert (finish_run(core_harness), core_harness.get_run_view().state) == (expected_steps, "done")


def test_a_corrected_check_of_a_failed_run_needs_no_model_turn(core_harness):
    graph = edit_task(CHAIN, "a", checks=["typo"], retries=0)
    run_graph(core_harness, graph, failing_checks=["typo"])
    assert core_harness.get_run_view().state == "failed"
    assert amend_run(core_harness, edit_task(graph, "a", checks=["test a"])) == {"a": "checked again"}
    assert finish_run(core_harness) == ["a:check", "b:work", "c:work"]


def test_tasks_are_added_and_removed_and_the_cost_is_estimated(core_harness):
    run_graph(core_harness, CHAIN)
    graph = [*edit_task(CHAIN[:3], "c", description="New"), {"id": "d", "dependencies": "a"}]
    view = preview_amendment(core_harness, plan_tasks(core_harness, graph))
    assert [(task.task, task.action, task.reason, task.estimated_cost) for task in view.tasks] == [
        ("a", "kept", "", 0),
        ("b", "kept", "", 0),
        ("c", "run again", "description changed", 0.25),
        ("other", "removed", "no longer in the graph", 0),
        ("d", "added", "new in the graph", 0.25),
    ]
    amend_run(core_harness, graph)
    assert finish_run(core_harness) == ["c:work", "d:work"]
    assert core_harness.get_run_view().cost - 1 == view.estimated_cost
    assert amend_run(core_harness, [*graph, CHAIN[3]]) == {"other": "added"}


def test_only_affected_work_is_interrupted_and_a_stale_preview_is_refused(core_harness):
    core_harness.submit_run(CHAIN)
    plan = plan_tasks(core_harness, graph := edit_task(CHAIN, "b", description="New"))
    view = preview_amendment(core_harness, plan)
    assert view.counts == {"kept": 4}
    for _ in range(2):
        core_harness.end_turn(
            build_completed_result(), [turn for turn in core_harness.launched_turns if turn.ticket == 0][-1]
        )
    with pytest.raises(RequestError, match="STALE_AMENDMENT"):
        apply_plan(core_harness, plan, view.digest)
    assert amend_run(core_harness, graph) == {"b": "run again"}
    assert [effect.turn.ticket for effect in core_harness.effects if isinstance(effect, KillTurn)] == [1]
    assert finish_run(core_harness) == ["b:work", "c:work", "other:work"]


def test_a_command_is_repeated_only_if_it_is_idempotent_or_confirmed(core_harness):
    graph = [
        {"id": "a"},
        {"id": "deploy", "run": "deploy", "dependencies": "a"},
        {"id": "lint", "run": "lint", "dependencies": "a", "idempotent": True},
    ]
    run_graph(core_harness, graph)
    graph = edit_task(edit_task(graph, "a", description="New"), "deploy", run="deploy --fixed")
    view = preview_amendment(core_harness, plan_tasks(core_harness, graph))
    assert [task.task for task in view.tasks if task.needs_confirmation] == ["deploy"]
    assert amend_run(core_harness, graph) == {"a": "run again", "lint": "run again"}
    assert finish_run(core_harness) == ["a:work", "lint:work"]
    assert amend_run(core_harness, graph, confirmed_ids=["deploy"]) == {"deploy": "run again"}
    assert finish_run(core_harness) == ["deploy:work"]


SUBGRAPH = [{"id": "x"}, {"id": "y", "dependencies": "x", "description": "{{ inputs.topic }}"}]
CONTAINERS = [
    {"id": "each", "forEach": ["p", "q"], "checks": ["test a"]},
    {"id": "sub", "tasks": SUBGRAPH, "with": {"topic": "old"}},
    {"id": "loop", "until": "true"},
    {"id": "last", "dependencies": ["each", "sub", "loop"]},
]


@pytest.mark.parametrize(
    ("task_id", "keys", "expected_steps"),
    [
        ("each", {"checks": ["test b"]}, ["each[1]:check", "each[2]:check"]),
        ("each", {"forEach": ["p", "q", "r"]}, ["each[3]:check", "each[3]:work", "last:work"]),
        ("each", {"forEach": ["p", "z"]}, ["each[2]:check", "each[2]:work", "last:work"]),
        ("each", {"forEach": ["p"]}, ["last:work"]),
        ("each", {"forEach": ["z", "p", "q"]}, ["each[3]:check", "each[3]:work", "last:work"]),
        ("each", {"forEach": ["q", "p"]}, ["last:work"]),
        ("each", {"forEach": ["q"]}, ["last:work"]),
        ("sub", {"with": {"topic": "new"}}, ["last:work", "sub/y:work"]),
        ("sub", {"tasks": edit_task(SUBGRAPH, "x", checks=["test x"])}, ["sub/x:check"]),
        ("sub", {"tasks": SUBGRAPH[:1]}, ["last:work"]),
        (
            "sub",
            {"tasks": [*edit_task(SUBGRAPH, "y", dependencies="z"), {"id": "z", "dependencies": "x"}]},
            ["last:work", "sub/y:work", "sub/z:work"],
        ),
        ("loop", {"until": "test 1"}, ["last:work", "loop:until command"]),
        ("loop", {"description": "New"}, ["last:work", "loop:until command", "loop@1/loop:work"]),
    ],
)
def test_an_edit_of_a_container_repeats_only_the_affected_members(
    core_harness, task_id, keys, expected_steps
):
    run_graph(core_harness, CONTAINERS)
    actions = amend_run(core_harness, edit_task(CONTAINERS, task_id, **keys))
    assert (finish_run(core_harness), core_harness.get_run_view().state) == (expected_steps, "done")
    working_tasks = [step.removesuffix(":work") for step in expected_steps if step.endswith(":work")]
    assert (
        sorted(task for task, action in actions.items() if action in ("run again", "added")) == working_tasks
    )


def test_a_container_that_runs_again_gets_its_new_member_by_expanding(core_harness):
    graph = [{"id": "a"}, {"id": "each", "forEach": ["p"], "dependencies": "a"}]
    run_graph(core_harness, graph)
    graph = edit_task(edit_task(graph, "a", description="New"), "each", forEach=["p", "q"])
    assert amend_run(core_harness, graph) == {"a": "run again", "each": "run again"}
    assert finish_run(core_harness) == ["a:work", "each[1]:work", "each[2]:work"]


def test_an_edited_command_in_a_container_can_be_confirmed_later(core_harness):
    graph = [{"id": "each", "forEach": ["p", "q"], "run": "deploy"}]
    run_graph(core_harness, graph)
    graph = edit_task(graph, "each", run="deploy --fixed")
    assert amend_run(core_harness, graph) == {}
    assert amend_run(core_harness, graph, confirmed_ids=["each[2]"]) == {"each[2]": "run again"}
    assert finish_run(core_harness) == ["each[2]:work"]


def test_an_inserted_item_repeats_no_command_and_is_gathered_at_its_index(core_harness):
    graph = [{"id": "each", "forEach": ["p", {"a": 1}, "p"], "run": "deploy"}]
    run_graph(core_harness, graph)
    graph = edit_task(graph, "each", forEach=["z", "p", {"a": 1}, "p"])
    assert amend_run(core_harness, graph) == {"each[4]": "added"}
    assert finish_run(core_harness) == ["each[4]:work"]
    with core_harness.ledger.open_snapshot() as records:
        run_context = load_run(records, RUN_ID)
    items = [run_context.get_task(member) for member in list_items(run_context, run_context.tickets[0])]
    assert [item.item for item in items] == ["z", "p", '{"a": 1}', "p"]
    assert [item.is_json_item for item in items] == [False, False, True, False]
    assert not preview_amendment(core_harness, plan_tasks(core_harness, graph)).has_changes


def test_an_input_that_contains_a_placeholder_is_not_a_change(core_harness):
    task = {"id": "each", "forEach": ["p"], "description": "{{ inputs.text }}"}
    graph = {"inputs": {"text": "Keep {{ item }}"}, "tasks": [task]}
    run_graph(core_harness, graph)
    assert amend_run(core_harness, graph | {"tasks": [task | {"priority": 2}]}) == {}
    with core_harness.ledger.open_snapshot() as records:
        assert records.list_tasks(RUN_ID, 1)[0].description == "Keep {{ item }}"


@pytest.mark.parametrize(
    ("old_task", "new_tasks"),
    [
        ({"id": "t1"}, [{"id": "renamed", "run": "deploy"}]),
        ({"id": "t1", "forEach": ["p"]}, [{"id": "renamed", "run": "deploy", "forEach": ["p"]}]),
        ({"title": "Deploy"}, [{"title": "Inserted"}, {"title": "Deploy", "run": "deploy"}]),
    ],
)
def test_a_command_is_not_repeated_under_another_id_without_confirmation(core_harness, old_task, new_tasks):
    run_graph(core_harness, [old_task | {"run": "deploy"}])
    with pytest.raises(RequestError, match=r"CANNOT_AMEND.*--repeat t1"):
        amend_run(core_harness, new_tasks)
    assert "added" in amend_run(core_harness, new_tasks, confirmed_ids=["t1"]).values()


def test_a_preview_is_stale_once_the_edited_command_has_run(core_harness):
    graph = [{"id": "a"}, {"id": "deploy", "run": "deploy", "dependencies": "a"}]
    core_harness.submit_run(graph)
    plan = plan_tasks(core_harness, edit_task(graph, "deploy", run="deploy --fixed"))
    view = preview_amendment(core_harness, plan)
    finish_run(core_harness)
    with pytest.raises(RequestError, match="STALE_AMENDMENT"):
        apply_plan(core_harness, plan, view.digest)


def test_a_plan_compiled_before_another_amendment_is_refused_unless_it_is_applied(core_harness):
    core_harness.submit_run(CHAIN)
    first_plan, second_plan = (
        plan_tasks(core_harness, edit_task(CHAIN, task_id, description="New")) for task_id in ("b", "c")
    )
    for _ in range(2):
        apply_plan(core_harness, first_plan, base_revision=0)
    with pytest.raises(RequestError, match="STALE_AMENDMENT"):
        apply_plan(core_harness, second_plan, base_revision=0)
    assert not preview_amendment(core_harness, first_plan).has_changes


def test_a_kept_command_whose_dependency_runs_again_keeps_a_later_edit(core_harness):
    graph = [{"id": "a"}, {"id": "deploy", "run": "deploy", "dependencies": "a"}]
    core_harness.submit_run(graph)
    core_harness.end_turn(build_completed_result())
    amend_run(core_harness, graph := edit_task(graph, "a", description="New"))
    amend_run(core_harness, graph := edit_task(graph, "deploy", retries=2))
    assert not preview_amendment(core_harness, plan_tasks(core_harness, graph)).has_changes
    core_harness.run_command(
        apply_revision, Revision([TaskChange(TaskAction.RERUN, 1)], confirmed_ids=["deploy"])
    )
    finish_run(core_harness)
    with core_harness.ledger.open_snapshot() as records:
        assert records.list_tasks(RUN_ID, 1)[0].limits.retries == 2


def test_a_changed_input_affects_the_tasks_that_read_it(core_harness):
    graph = {
        "inputs": {"check": "old"},
        "tasks": [{"id": "a", "checks": ['sh -c "$WATCHBILL_INPUT_CHECK"']}, {"id": "b", "checks": ["true"]}],
    }
    run_graph(core_harness, graph)
    assert amend_run(core_harness, graph, {"check": "new"}) == {"a": "checked again"}


@pytest.mark.parametrize(("keeps_work", "expected_actions"), [(False, {"a": "run again"}), (True, {})])
def test_a_changed_agent_reruns_its_tasks_unless_the_work_is_kept(core_harness, keeps_work, expected_actions):
    graph = [{"id": "a"}, {"id": "b", "assignee": "explorer"}]
    run_graph(core_harness, graph)
    write_agent(core_harness, {"child": {"tools": ["read"]}})
    assert amend_run(core_harness, graph, keeps_work=keeps_work) == expected_actions
    assert core_harness.get_run_view().generation == core_harness.project.generation.hash


def write_agent(harness, definition):
    (harness.directory / "agents/implement.yaml").write_text(json.dumps({"id": "implement", **definition}))
    harness.configure_project()


def test_a_broken_abi_or_a_backend_in_use_is_refused(core_harness):
    core_harness.submit_run(CHAIN)
    core_harness.configure_project(backend="b", backends={"b": {"type": "command", "command": ["b"]}})
    with pytest.raises(RequestError, match=r"CANNOT_AMEND.*backend a"):
        amend_run(core_harness, CHAIN)
    write_agent(core_harness, {"child": READ_ONLY_AGENT["child"] | {"continuation": "one-shot"}})
    with pytest.raises(RequestError, match="ABI_BROKEN"):
        amend_run(core_harness, CHAIN)


def test_settings_apply_at_once_and_keep_a_limit_that_resume_raised(core_harness):
    tasks = [{"id": name} for name in "abc"]
    core_harness.submit_run({"maxConcurrency": 1, "tasks": tasks})
    core_harness.run_command(operator_commands.resume_run, max_cost=999)
    assert amend_run(core_harness, {"maxConcurrency": 3, "tasks": tasks}) == {}
    assert (len(core_harness.launched_turns), core_harness.get_run_view().max_cost) == (3, 999)
    amend_run(core_harness, {"maxCost": 5, "tasks": tasks})
    assert core_harness.get_run_view().max_cost == 5


def test_a_dropped_task_returns_only_if_it_is_edited(core_harness):
    run_graph(core_harness, CHAIN)
    core_harness.run_command(
        lambda run_context: apply_revision(run_context, build_drop_revision(run_context, 3))
    )
    assert amend_run(core_harness, CHAIN) == {}
    assert amend_run(core_harness, edit_task(CHAIN, "other", description="New")) == {"other": "added"}


def test_a_mission_gets_new_checks_without_a_restart(core_harness):
    core_harness.submit_run("Reach the goal", checks=["typo"])
    plan = plan_lead(
        core_harness.project,
        kind="mission",
        agent=None,
        request="Reach the goal",
        checks=["true"],
        workspace=None,
        env={},
    ).plan
    apply_plan(core_harness, plan)
    with core_harness.ledger.open_snapshot() as records:
        assert [check.command for check in records.list_tasks(RUN_ID, 0)[0].checks] == ["true"]
    assert (len(core_harness.launched_turns), core_harness.effects) == (1, [])


def test_a_lead_without_budget_cannot_start_work_by_amending(core_harness):
    core_harness.configure_project(defaults={"maxCost": 1})
    core_harness.submit_run([{"id": "lead", "assignee": "executor"}])
    (turn,) = core_harness.launched_turns
    task = Task(id="a", title="a", kind="agent", target="explorer")
    (seq,) = core_harness.call_tool(turn, delegation.submit_graph, [task])

    def amend_over_budget(caller):
        run_context = caller.run_context
        run_context.run.cost = 1  # As in the batch that reports the cost, before the turn is interrupted.
        stored_graph = {"a": (run_context.tickets[seq], task)}
        return amend_graph(caller, stored_graph, {}, [replace(task, description="New")])

    with pytest.raises(RequestError, match="MAX_COST"):
        core_harness.call_tool(turn, amend_over_budget)
    states = [ticket.state for ticket in core_harness.get_run_view().tickets]
    assert (len(states), "cancelled" in states) == (2, False)


def test_a_leads_finished_task_is_checked_again_across_a_restart(core_harness):
    core_harness.submit_run([{"id": "lead", "assignee": "executor"}])
    (lead_turn,) = core_harness.launched_turns
    first = Task(id="a", title="a", kind="agent", target="explorer")
    second = replace(first, id="b", dependencies=("a",))
    core_harness.call_tool(lead_turn, delegation.submit_graph, [first, second])
    for _ in range(2):
        core_harness.end_turn(build_completed_result())
    with core_harness.ledger.open_snapshot() as records:
        stored_graph = read_submitted_graph(records, records.list_tickets(RUN_ID, 1)[0])
        edges = records.get_edges(RUN_ID, [1, 2])
    tasks = [first, replace(second, checks=(Check(name="tests", command="tests"),))]
    result = core_harness.call_tool(lead_turn, amend_graph, stored_graph, edges, tasks)
    assert (result.kept, result.checked_again) == ({"a": 1}, {"b": 2})
    core_harness.restart_engine()
    with pytest.raises(RequestError, match="WRONG_STATE"):
        core_harness.call_tool(lead_turn, amend_graph, stored_graph, edges, [first, second])
    assert [step for step in finish_run(core_harness) if not step.startswith("lead")] == ["b:check"]
