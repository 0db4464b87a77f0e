"""Tests of the start order, the recorded durations and the estimate of the remaining time."""

import secrets
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import networkx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.core_harness import build_completed_result, build_failed_result, build_start_action
from tests.support.limits import set_limit, submit_tasks
from watchbill.core import operator_commands
from watchbill.core.model.events import RunProcessesKilled, StepResult
from watchbill.core.model.outcome import FailureCode
from watchbill.core.model.task_durations import DurationEstimator, build_target_key, compute_path_lengths
from watchbill.core.model.ticket import PipelineStep
from watchbill.core.scheduling import duration_history
from watchbill.core.scheduling.time_estimate import estimate_remaining_seconds
from watchbill.graphs.durations import TaskDurations
from watchbill.graphs.plan import ForEach, Plan, Subgraph, Task
from watchbill.ledger.run_loader import load_run
from watchbill.queries import time_left
from watchbill.queries.status import load_run_summary
from watchbill.queries.time_left import add_recorded_durations


class TimedRun:
    """A run of `tasks` on the virtual clock of `harness`, in which `seconds` has the duration of each work
    turn, by item or else by task id. The default is 10 s. A dynamic `forEach` gets `items`.
    """

    def __init__(self, harness, tasks, seconds=None, *, slot_count=2, name="graph", items=()):
        self.harness, self.id, self._start_time = harness, secrets.token_hex(6), harness.now
        self._seconds, self._items = seconds or {}, items
        graph = {"name": name, "maxConcurrency": slot_count, "tasks": tasks}
        action = build_start_action(harness.project, graph, self.id)
        request = action.keywords["request"]
        with harness.ledger.open_snapshot() as records:
            request = replace(request, plan=add_recorded_durations(records, request.plan))
        harness.execute_action(partial(action, request=request))

    def load_context(self):
        with self.harness.ledger.open_snapshot() as records:
            return load_run(records, self.id)

    def estimate_seconds(self):
        return estimate_remaining_seconds(self.load_context(), self.harness.now)

    def end_next_turn(self, result=None):
        """Advance the clock to the end of the turn that ends first, and end that turn with `result`."""
        context = self.load_context()

        def get_end_time(turn):
            seconds = self._seconds.get(get_label(context.tasks[turn.ticket]), 10)
            return turn.started_at + seconds * (turn.step is PipelineStep.WORK)

        turn = min(context.turns.values(), key=get_end_time)
        self.harness.now = max(self.harness.now, get_end_time(turn))
        step_result = StepResult(items=self._items) if turn.step is PipelineStep.EXPAND else None
        self.harness.end_turn(result or build_completed_result(), turn, step_result=step_result)

    def finish_run(self):
        """End every turn, and return the run's duration."""
        while self.load_context().turns:
            self.end_next_turn()
        self.harness.post_events(RunProcessesKilled(self.id))
        return self.harness.now - self._start_time

    def list_started_tasks(self):
        tasks = self.load_context().tasks
        return [
            get_label(tasks[turn.ticket])
            for turn in self.harness.launched_turns
            if turn.run == self.id and turn.step is PipelineStep.WORK
        ]


def get_label(task):
    return task.item or task.id


def build_commands(*ids, **fields):
    return [{"id": task_id, "run": f"./{task_id}", **fields} for task_id in ids]


def build_chain(length, **fields):
    return [
        {"id": f"link{index}", "dependencies": [f"link{index - 1}"][:index], **fields}
        for index in range(length)
    ]


@given(st.data())
def test_path_lengths_equal_the_longest_of_all_paths(data):
    nodes = data.draw(st.permutations(range(7)))
    durations = {node: data.draw(st.integers(0, 9)) for node in range(7)}
    graph = networkx.DiGraph(
        (source, target)
        for index, source in enumerate(nodes)
        for target in nodes[index + 1 :]
        if data.draw(st.booleans())
    )
    graph.add_nodes_from(nodes)
    edges = {node: list(graph.predecessors(node)) for node in durations if graph.in_degree(node)}
    assert compute_path_lengths(durations, edges) == {
        node: max(sum(map(durations.get, path)) for path in networkx.all_simple_paths(graph, node, nodes))
        for node in nodes
    }


@pytest.mark.parametrize("fields", [{"run": "true"}, {"call": "work"}, {}])
def test_a_chain_listed_after_short_tasks_finishes_at_the_lower_bound(core_harness, fields):
    tasks = [*({"id": f"short{index}", **fields} for index in range(18)), *build_chain(6, **fields)]
    assert TimedRun(core_harness, tasks, slot_count=4).finish_run() == 60


def test_the_last_task_of_a_chain_does_not_wait_for_tasks_with_the_same_default_duration(core_harness):
    short_ids = [f"short{index}" for index in range(12)]
    tasks = [*build_commands(*short_ids), *build_chain(3, run="true")]
    assert TimedRun(core_harness, tasks, dict.fromkeys(short_ids, 2.5)).finish_run() == 30


def test_priority_precedes_the_path_length_and_other_ties_keep_the_listed_order(core_harness):
    tasks = [
        *build_commands("b", "a"),
        *build_chain(2, run="true"),
        *build_commands("urgent", priority="high"),
        {"id": "agent"},
    ]
    run = TimedRun(core_harness, tasks, slot_count=1)
    core_harness.restart_engine()
    run.finish_run()
    assert run.list_started_tasks() == ["urgent", "agent", "link0", "link1", "b", "a"]


def test_the_next_run_of_the_same_graph_starts_the_slowest_task_first(core_harness):
    tasks, seconds = build_commands(*"abcd", "slow"), {"slow": 40}
    assert TimedRun(core_harness, tasks, seconds).finish_run() == 60
    assert TimedRun(core_harness, tasks, seconds).finish_run() == 40
    assert TimedRun(core_harness, tasks, seconds, name="other").finish_run() == 60
    edited_tasks = [*tasks[:-1], {"id": "slow", "run": "./replacement"}]
    assert TimedRun(core_harness, edited_tasks, seconds).finish_run() == 60


def test_an_items_duration_follows_the_item_to_another_index(core_harness):
    tasks = [*build_commands("list"), *build_commands("each", forEach={"task": "list"})]
    TimedRun(core_harness, tasks, {"slow": 40}, items=("a", "slow", "b")).finish_run()
    run = TimedRun(core_harness, tasks, items=("b", "a", "new", "slow"))
    run.finish_run()
    assert run.list_started_tasks() == ["list", "slow", "new", "b", "a"]


def test_an_items_path_continues_with_the_dependants_of_its_task(core_harness):
    tasks = [
        *build_commands("short"),
        *build_commands("each", forEach=["a", "b"]),
        *build_commands("last", dependencies="each"),
    ]
    run = TimedRun(core_harness, tasks, slot_count=1)
    run.finish_run()
    assert run.list_started_tasks() == ["a", "b", "last", "short"]


def test_the_record_is_bounded_and_keeps_the_latest_durations(core_harness, monkeypatch):
    monkeypatch.setattr(duration_history, "MAX_RECORDED_KEYS", 3)
    TimedRun(core_harness, build_commands("a", "b", "c"), dict.fromkeys("abc", 1)).finish_run()
    TimedRun(core_harness, build_commands("a", "d"), {"a": 2, "d": 3}).finish_run()
    durations = TimedRun(core_harness, build_commands("a")).load_context().plan.recorded_durations
    assert sorted(durations.by_task.values()) == sorted(durations.by_target.values()) == [1, 2, 3]


def test_trivial_functions_share_one_recorded_duration(core_harness):
    tasks = build_chain(20, call="work")
    TimedRun(core_harness, tasks, {task["id"]: 0.001 for task in tasks}).finish_run()
    durations = TimedRun(core_harness, tasks).load_context().plan.recorded_durations
    assert (len(durations.by_task), len(durations.by_target)) == (0, 1)


def test_waits_for_an_operator_and_attempts_before_a_retry_are_not_recorded(core_harness):
    tasks = build_commands("a", approval=True)
    run = TimedRun(core_harness, tasks)
    core_harness.now += 3600
    core_harness.run_command(operator_commands.approve_tickets, None, run=run.id)
    run.end_next_turn(build_failed_result(FailureCode.EXCEPTION))
    run.finish_run()
    core_harness.now += 3600
    core_harness.run_command(operator_commands.retry_tickets, None, run=run.id)
    run.finish_run()
    assert TimedRun(core_harness, build_commands("a")).estimate_seconds() == 10


def test_a_repeated_runs_estimate_is_exact_after_every_turn(core_harness):
    tasks = [
        *build_commands(*"abcde"),
        *build_commands("each", forEach=["x", "y", "z"], priority="high"),
        *build_commands("last", dependencies=["each", "a"]),
    ]
    seconds = {"a": 7, "b": 31, "x": 19, "last": 23}
    first_run = TimedRun(core_harness, tasks, seconds)
    assert first_run.estimate_seconds() is None
    first_run.finish_run()
    run, end_times = TimedRun(core_harness, tasks, seconds), set()
    while run.load_context().turns:
        end_times.add(core_harness.now + run.estimate_seconds())
        run.end_next_turn()
    assert (end_times, run.estimate_seconds()) == ({core_harness.now}, None)


def test_a_first_run_has_an_estimate_once_a_task_of_the_same_agent_is_done(core_harness):
    tasks = [{"id": task_id} for task_id in "abcdef"]
    run = TimedRun(core_harness, tasks, dict.fromkeys("abcdef", 100))
    assert run.estimate_seconds() is None
    run.end_next_turn()
    assert run.estimate_seconds() == 200


@pytest.mark.parametrize(("other_task_count", "expected_seconds"), [(0, 30), (1, 50)])
def test_the_estimate_uses_the_agent_slots_that_no_other_run_holds(
    core_harness, monkeypatch, other_task_count, expected_seconds
):
    tasks = [*({"id": task_id, "assignee": "explorer"} for task_id in "abcde"), *build_commands("build")]
    seconds = {"build": 25}
    TimedRun(core_harness, tasks, seconds, slot_count=6).finish_run()
    set_limit(core_harness, "maxAgents", 2)
    if other_task_count:
        submit_tasks(core_harness, other_task_count, {"assignee": "explorer"})
    run = TimedRun(core_harness, tasks, seconds, slot_count=6)
    monkeypatch.setattr(time_left, "time", SimpleNamespace(time=lambda: core_harness.now))
    with core_harness.ledger.open_snapshot() as records:
        estimate = time_left.estimate_seconds_left(records, records.get_run(run.id))
    assert (estimate, run.finish_run()) == (expected_seconds, expected_seconds)


def test_there_is_no_estimate_while_much_of_the_work_has_no_recorded_duration(core_harness):
    TimedRun(core_harness, build_commands("a"), {"a": 600}).finish_run()
    assert TimedRun(core_harness, [*build_commands("a"), {"id": "new"}]).estimate_seconds() is None
    tasks = [*build_commands("a"), *build_commands("new", dependencies="a")]
    assert TimedRun(core_harness, tasks).estimate_seconds() == 610


def test_an_overrun_increases_the_estimate(core_harness):
    TimedRun(core_harness, build_chain(2, run="true")).finish_run()
    run = TimedRun(core_harness, build_chain(2, run="true"))
    core_harness.now += 4
    assert run.estimate_seconds() == 16
    core_harness.now += 30
    assert run.estimate_seconds() == 34


def test_the_estimate_omits_tasks_that_depend_on_a_failed_task(core_harness):
    tasks = [*build_commands("a", "b"), *build_commands("c", dependencies="a")]
    seconds = {"b": 30, "c": 500}
    TimedRun(core_harness, tasks, seconds).finish_run()
    run = TimedRun(core_harness, tasks, seconds)
    assert run.estimate_seconds() == 510
    run.end_next_turn(build_failed_result(FailureCode.EXCEPTION))
    assert run.estimate_seconds() == 20


def test_the_estimate_serializes_writers_that_share_a_directory(core_harness):
    (core_harness.directory / "agents/implement.yaml").unlink()
    core_harness.configure_project()
    tasks = [{"id": task_id} for task_id in "abcd"]
    assert TimedRun(core_harness, tasks, slot_count=4).finish_run() == 40
    assert TimedRun(core_harness, tasks, slot_count=4).estimate_seconds() == 40


def test_a_large_runs_summary_omits_the_estimate_that_its_full_view_has(core_harness, monkeypatch):
    TimedRun(core_harness, build_commands("a", "b")).finish_run()
    run = TimedRun(core_harness, build_commands("a", "b"))
    for limit, has_estimate in ((2, True), (1, False)):
        monkeypatch.setattr(time_left, "MAX_SUMMARY_TICKETS", limit)
        with core_harness.ledger.open_snapshot() as records:
            assert bool(load_run_summary(records, run.id).seconds_left) == has_estimate
        assert core_harness.get_run_view(run.id).seconds_left


@pytest.mark.parametrize(
    ("for_each", "expected"),
    [(None, (14, True)), (ForEach(items=("x", "y", "z")), (28, True)), (ForEach(task="list"), (70, False))],
)
def test_an_unexpanded_sub_graph_is_estimated_from_its_tasks(for_each, expected):
    members = tuple(
        Task(id=task_id, title="", kind="run", target="make", dependencies=dependencies)
        for task_id, dependencies in (("a", ()), ("b", ("a",)), ("c", ()))
    )
    task = Task(id="g", title="", kind="graph", target="", graph=Subgraph(tasks=members), for_each=for_each)
    plan = Plan(name="", project=None, workspace="", generation="", tasks=(), max_concurrency=2)
    estimator = DurationEstimator(plan, TaskDurations(by_target={build_target_key("run", "make"): 7}))
    assert (estimator.estimate_seconds(task), estimator.is_recorded(task)) == expected
