import json
from datetime import timedelta

import pytest

from tests.catalog.projects import (
    build_lead_agent_yaml,
    capture_diagnostics,
    create_project,
    get_lines_and_codes,
    write_files,
)
from watchbill.graphs.plan import Check, ForEach, Limits, get_input_variable_name
from watchbill.graphs.planner import check_graph, plan_graph
from watchbill.graphs.schema import Graph, GraphTask

SETTINGS = """
    backend: mine
    backends:
      mine: {type: command, command: [python3, worker.py, absent.py]}
    agents: {executor: {enabled: false}}
    checks: {tests: pytest -q}
"""


@pytest.fixture
def plan(tmp_path):
    files = {
        "watchbill.yaml": SETTINGS,
        "worker.py": "",
        "agents/flat.yaml": build_lead_agent_yaml(
            "flat", main="maxDepth: 0", top_level="allowedChildren: [review]"
        ),
    }
    project = create_project(tmp_path, files)

    def build_plan(source, name="graphs/g.yaml", workspace=None, **inputs):
        if isinstance(source, str | bytes):
            source = write_files(tmp_path, {name: source}) / name
        return plan_graph(source, project, inputs=inputs, workspace=workspace, env={}).plan

    return build_plan


def test_a_task_needs_only_a_title(plan, tmp_path):
    planned = plan('[{"title": "One"}, {"title": "Two", "dependencies": "t1"}]', "g.json")
    second = planned.tasks[1]
    assert (second.id, second.description, second.target, second.dependencies) == (
        "t2",
        "Two",
        "implement",
        ("t1",),
    )
    assert (planned.name, planned.workspace, planned.default_backend) == ("g", str(tmp_path), "mine")


def test_yaml_json_mappings_and_models_produce_the_same_tasks(plan):
    tasks = [
        {"id": 7, "title": "检查", "priority": "high", "acceptance_criteria": "Good", "idleTimeoutMs": 1500},
        {"id": "b", "call": "f", "dependencies": ["7", 7], "description": None},
    ]
    yaml = """
        - {id: 7, title: 检查, priority: High, acceptanceCriteria: [Good], idleTimeout: 1.5s}
        - id: " b "
          call: f
          dependencies: 7
          checks:
    """
    first = GraphTask(
        id="7", title="检查", priority=0, acceptance_criteria=["Good"], idle_timeout=timedelta(seconds=1.5)
    )
    windows = "\ufeff" + json.dumps({"tasks": tasks}, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    expected = plan(tasks).tasks
    assert (expected[0].priority, expected[0].limits.idle_timeout, expected[1].dependencies) == (
        0,
        1.5,
        ("7",),
    )
    assert plan(yaml).tasks == plan(windows.encode(), "g.json").tasks == expected
    assert plan(Graph(tasks=[first, GraphTask(id="b", call="f", dependencies=["7"])])).tasks == expected


def test_ids_keep_their_source_text(plan):
    tasks = plan("[{id: 1.1}, {id: 1.10}, {id: no, dependencies: [1.10]}]").tasks
    assert [(task.id, task.dependencies) for task in tasks] == [("1.1", ()), ("1.10", ()), ("no", ("1.10",))]


def test_limits_depend_on_the_kind_and_the_innermost_setting_wins(plan):
    agent, command, function, overriding_task = plan("""
        maxRuntime: 1h
        idleTimeout: 1m
        tasks:
          - {id: a}
          - {id: b, run: ls}
          - {id: c, call: f}
          - {id: d, run: ls, retries: 2, idleTimeout: 5s, maxRuntime: null}
    """).tasks
    assert agent.limits == Limits(retries=3, idle_timeout=60, tool_timeout=1800, max_runtime=3600)
    assert command.limits is function.limits
    assert command.limits == Limits(max_runtime=3600)
    assert overriding_task.limits == Limits(retries=2, idle_timeout=5)


def test_inputs_are_interpolated_once_and_only_into_text_fields(plan):
    text = """
        inputs: {new-version: null, tone: calm, empty: ""}
        tasks:
          - title: To {{ inputs.new-version }}{{inputs.empty}}
            description: Be {{ inputs.tone }}; keep {{ other }} and {x}
            acceptanceCriteria: Is {{ inputs.tone }}
          - {id: b, run: "docker inspect -f '{{ .Id }}' x"}
    """
    planned = plan(text, **{"new-version": "{{ inputs.tone }}\\1"})
    agent_task, command_task = planned.tasks
    assert (agent_task.title, agent_task.criteria) == ("To {{ inputs.tone }}\\1", ("Is calm",))
    assert agent_task.description == "Be calm; keep {{ other }} and {x}"
    assert command_task.target == "docker inspect -f '{{ .Id }}' x"
    assert [get_input_variable_name(name) for name in sorted(planned.inputs)][
        1
    ] == "WATCHBILL_INPUT_NEW_VERSION"


@pytest.mark.parametrize(
    ("inputs", "code"),
    [
        ({}, "MISSING_INPUT"),
        ({"v": "1", "w": "2"}, "UNKNOWN_INPUT"),
        ({"v": "a\0b"}, "BAD_CHARACTER"),
        ({"v": "\udcff"}, "BAD_CHARACTER"),
        ({"v": "x" * 200_000}, "TOO_LARGE"),
    ],
)
def test_provided_inputs_must_match_the_declarations(plan, inputs, code):
    assert [
        diagnostic.code
        for diagnostic in capture_diagnostics(plan, "inputs:\n  v:\ntasks: [{id: a}]", **inputs)
    ] == [code]


def test_names_and_paths_are_resolved(plan, tmp_path):
    planned = plan(
        "workspace: .\ntasks: [{id: a, assignee: claude, checks: [tests, make lint], context: ../worker.py}]"
    )
    [task] = planned.tasks
    assert (task.target, task.backend, task.context) == (
        "implement",
        "claude",
        (str(tmp_path / "worker.py"),),
    )
    assert task.checks == (
        Check(name="tests", command="pytest -q"),
        Check(name="make lint", command="make lint"),
    )
    assert planned.backends["mine"].command == ("python3", str(tmp_path / "worker.py"), "absent.py")
    assert planned.workspace == str(tmp_path / "graphs")
    assert plan("workspace: absent\ntasks: [{id: a}]", workspace=tmp_path).workspace == str(tmp_path)


@pytest.mark.parametrize(
    ("task", "code"),
    [
        ("{run: ls}", "MISSING_KEY"),
        ("{id: b, run: }", "EMPTY_VALUE"),
        ("", "EMPTY_VALUE"),
        ("just words", "WRONG_TYPE"),
        ("{id: a}", "DUPLICATE_ID"),
        ("{id: A}", "DUPLICATE_ID"),
        ("{id: ../b}", "BAD_ID"),
        ("{id: ..}", "BAD_ID"),
        (f"{{id: {'é' * 128}}}", "BAD_ID"),
        ("{id: b, dependencies: [c]}", "UNKNOWN_DEPENDENCY"),
        ("{id: b, dependencies: [b]}", "CYCLE"),
        ("{id: b, priority: urgent}", "UNKNOWN_VALUE"),
        ("{id: b, maxRuntime: 60}", "BAD_DURATION"),
        ("{id: b, run: ls, call: f}", "CONFLICTING_KEYS"),
        ("{id: b, run: ls, assignee: review}", "CONFLICTING_KEYS"),
        ("{id: b, call: f, idleTimeout: 1m}", "CONFLICTING_KEYS"),
        ('{id: b, run: "a\\0b"}', "BAD_CHARACTER"),
        ("{id: b, run: 'echo {{ inputs.v }}'}", "PLACEHOLDER_IN_COMMAND"),
        ("{id: b, checks: ['test {{ item }}']}", "PLACEHOLDER_IN_COMMAND"),
        ("{title: 'Do {{ inputs.v }}'}", "UNKNOWN_INPUT"),
        ("{id: b, assignee: reveiw}", "UNKNOWN_ASSIGNEE"),
        ("{id: b, assignee: lead}", "NO_CHILD_FORM"),
        ("{id: b, assignee: executor}", "AGENT_DISABLED"),
        ("{title: 'Do {{ item }}'}", "NO_ITEM"),
        ("{title: 'Do {{ item }}', forEach: {tsak: a}}", "WRONG_TYPE"),
        ("{id: b, forEach: }", "EMPTY_VALUE"),
        ("{id: b, forEach: {task: c}}", "UNKNOWN_DEPENDENCY"),
        ("{id: b, forEach: {task: b}}", "CYCLE"),
        ('{id: b, forEach: ["a\\0"]}', "BAD_ITEM"),
        (f"{{id: {'b' * 250}, forEach: [x]}}", "BAD_ID"),
        ("{id: b, when: }", "EMPTY_VALUE"),
        ("{id: b, forEach: [x], when: 'test {{ item }}'}", "PLACEHOLDER_IN_COMMAND"),
        ("{id: b, status: failed}", "UNKNOWN_VALUE"),
        ("{id: b, reviewer: reveiw}", "UNKNOWN_REVIEWER"),
        ("{id: b, reviewer: lead}", "NO_CHILD_FORM"),
        ("{id: b, reviewer: executor}", "AGENT_DISABLED"),
        ("{id: b, run: ls, reviewer: review}", "CONFLICTING_KEYS"),
        ("{id: b, wake: 1m}", "UNKNOWN_KEY"),
    ],
)
def test_each_task_error_has_its_line_and_code(plan, task, code):
    assert get_lines_and_codes(capture_diagnostics(plan, f"tasks:\n  - id: a\n  - {task}\n")) == [(3, code)]


@pytest.mark.parametrize(
    ("top", "code"),
    [
        ("isolation: docker", "UNKNOWN_VALUE"),
        ("setup: make\nisolation: none", "CONFLICTING_KEYS"),
        ("maxRounds: 3", "UNKNOWN_KEY"),
        ("workspace: absent", "NO_WORKSPACE"),
        ("inputs: {a-b: x, A_B: y}", "DUPLICATE_INPUT"),
        ("inputs: {a b: x}", "BAD_NAME"),
        ("lead: boss", "UNKNOWN_LEAD"),
        ("lead: review", "NO_MAIN_FORM"),
        ("assignee: nobody", "UNKNOWN_ASSIGNEE"),
    ],
)
def test_each_top_level_error_has_its_line_and_code(plan, top, code):
    assert get_lines_and_codes(capture_diagnostics(plan, f"tasks: [{{id: a}}, {{id: b}}]\n{top}")) == [
        (2, code)
    ]


def test_control_flow_keys_are_copied_to_the_plan(plan):
    finished_task, static_task, dynamic_task = plan("""
        - {id: old, status: done, when: test -d x, approval: yes, always: true}
        - {title: "On {{ item }}", status: pending, forEach: [1.10, {a: [é]}, null]}
        - {id: found, run: ls, reviewer: false, forEach: {task: old}, dependencies: t2}
    """).tasks
    assert (finished_task.finished, finished_task.when, finished_task.approval, finished_task.always) == (
        True,
        "test -d x",
        True,
        True,
    )
    assert (static_task.finished, static_task.title) == (False, "On {{ item }}")
    assert static_task.for_each == ForEach(items=("1.10", '{"a": ["é"]}', "null"), json_indexes=(1, 2))
    assert (dynamic_task.for_each, dynamic_task.dependencies) == (ForEach(task="old"), ("t2", "old"))


def test_a_task_id_cannot_collide_with_an_item_id(plan):
    text = "- {id: a, forEach: {task: 'b[1]'}}\n- {id: 'b[1]'}\n- {id: 'A[7]'}"
    assert get_lines_and_codes(capture_diagnostics(plan, text)) == [(3, "DUPLICATE_ID")]


def test_criteria_add_a_reviewer_unless_it_is_disabled(plan):
    with_criteria = {"acceptanceCriteria": "Good"}
    tasks = [
        {},
        with_criteria,
        {**with_criteria, "reviewer": False},
        {"reviewer": "explorer"},
        {**with_criteria, "run": "ls"},
    ]
    planned = plan([{"title": "x", **task} for task in tasks])
    assert [task.reviewer for task in planned.tasks] == [None, "review", None, "explorer", None]


def test_a_reviewer_must_be_an_allowed_child_of_the_lead(plan):
    task = {"id": "a", "assignee": "explorer", "reviewer": "implement"}
    [diagnostic] = capture_diagnostics(plan, {"lead": "planner", "tasks": [task]})
    assert (diagnostic.code, "reviewer: false" in diagnostic.message) == ("NOT_ALLOWED", True)


@pytest.mark.parametrize(
    ("graph", "isolation"),
    [
        ("[{id: a}]", "if-possible"),
        ("[{id: a, assignee: explorer}, {id: b, run: ls}]", "none"),
        ("{isolation: none, tasks: [{id: a}]}", "none"),
        ("{isolation: worktree, tasks: [{id: a, run: ls}]}", "worktree"),
    ],
)
def test_isolation_is_requested_when_an_assignee_can_write(plan, graph, isolation):
    assert plan(graph).isolation == isolation


def test_a_plan_pins_the_setup_checks_and_limits_for_delegations(plan):
    planned = plan("{setup: uv sync, idleTimeout: 1m, tasks: [{id: a}]}")
    assert (planned.setup, planned.checks) == ("uv sync", {"tests": "pytest -q"})
    assert (planned.agent_limits, planned.agent_limits.idle_timeout) == (planned.tasks[0].limits, 60)


@pytest.mark.parametrize("source", ["", "[]", "tasks:"])
def test_a_graph_without_tasks_is_rejected(plan, source):
    assert get_lines_and_codes(capture_diagnostics(plan, source)) == [(1, "NO_TASKS")]


def test_schema_and_semantic_errors_are_reported_together(plan):
    text = """
        - id: build
          retries: many
          dependencies: [ship]
        - id: ship
          asignee: review
          dependencies:
            - build
            - biuld
    """
    diagnostics = capture_diagnostics(plan, text)
    assert get_lines_and_codes(diagnostics) == [
        (2, "WRONG_TYPE"),
        (3, "CYCLE"),
        (5, "UNKNOWN_KEY"),
        (8, "UNKNOWN_DEPENDENCY"),
    ]
    assert "build -> ship -> build" in diagnostics[1].message
    assert (
        diagnostics[3].message == "task 'ship', dependencies: there is no task 'biuld'; did you mean 'build'?"
    )


def test_errors_without_a_file_still_name_their_task(plan):
    assert [
        str(diagnostic).split(",")[0]
        for diagnostic in capture_diagnostics(plan, [{"id": "a", "retries": -1}, {"run": []}])
    ] == [
        "OUT_OF_RANGE: task 'a'",
        "WRONG_TYPE: task 2",
        "MISSING_KEY: task 2: the task has no title and no id; add `title` or `id`",
    ]
    assert (
        "task 'a'" in capture_diagnostics(plan, Graph(tasks=[GraphTask(id="a", dependencies="b")]))[0].message
    )


@pytest.mark.parametrize(
    ("lead", "assignee", "code", "authorized_leads"),
    [
        ("planner", "implement", "NOT_ALLOWED", "lead, supervisor"),
        ("flat", "review", "NO_DEPTH", "lead, planner, supervisor"),
    ],
)
def test_an_unauthorized_assignee_error_lists_the_authorized_leads(
    plan, lead, assignee, code, authorized_leads
):
    tasks = [{"id": "a", "assignee": assignee}]
    [diagnostic] = capture_diagnostics(plan, {"lead": lead, "tasks": tasks})
    assert (diagnostic.code, f"(leads that may call it: {authorized_leads})" in diagnostic.message) == (
        code,
        True,
    )
    assert plan({"lead": "lead", "tasks": tasks}).lead == "lead"


def test_the_default_backend_comes_from_the_submitters_path(tmp_path):
    project = create_project(tmp_path, {"bin/claude": "#!/bin/sh"})
    (tmp_path / "bin/claude").chmod(0o755)

    def plan_with_path(task, path):
        return plan_graph([{"id": "a", **task}], project, inputs={}, workspace=None, env={"PATH": str(path)})

    result = plan_with_path({}, tmp_path / "bin")
    assert (result.plan.default_backend, str(tmp_path / "bin/claude") in result.notes[0]) == ("claude", True)
    assert plan_with_path({"run": "ls"}, tmp_path).notes == ()
    assert get_lines_and_codes(capture_diagnostics(plan_with_path, {}, tmp_path)) == [(None, "NO_BACKEND")]
    assert get_lines_and_codes(check_graph([{"id": "a"}], project, env={}).warnings) == [(None, "NO_BACKEND")]


def test_probable_mistakes_produce_warnings(tmp_path):
    project = create_project(tmp_path, {"watchbill.yaml": "backend: claude\nchecks: {tests: pytest}"})
    tasks = [
        {"id": "a", "checks": "tets", "context": "absent"},
        {"id": "b", "run": "ls\xa0-l", "acceptanceCriteria": "x"},
    ]
    warnings = check_graph(tasks, project, env={}).warnings
    assert [warning.code for warning in warnings] == [
        "UNKNOWN_CHECK",
        "CONTEXT_MISSING",
        "ODD_SPACE",
        "CRITERIA_UNUSED",
    ]
