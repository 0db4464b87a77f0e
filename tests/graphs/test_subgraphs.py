"""Sub-graphs, loops and per-task settings, from the file to the instantiated tasks."""

import json

import msgspec
import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes, get_locations_and_codes
from watchbill.catalog.generation import Model
from watchbill.catalog.project import load_project
from watchbill.core.model.digests import compute_digest
from watchbill.errors import RequestError
from watchbill.graphs import inclusion
from watchbill.graphs.agent_graph import plan_submitted_graph
from watchbill.graphs.builtin import list_builtin_graphs
from watchbill.graphs.for_each import expand_task
from watchbill.graphs.plan import Check, Task, build_task_variables, iterate_tasks
from watchbill.graphs.scaffold import build_json_schemas
from watchbill.graphs.subgraphs import bind_inputs, instantiate_subgraph
from watchbill.parsing import limits

DESIGN = """
    inputs: {title: null, files: null, style: terse}
    tasks:
      - {id: draft, title: "{{ inputs.title }}, {{ inputs.style }}: {{ inputs.files }}"}
"""


def instantiate_task(task, inputs=None, outputs=None, iteration=1):
    return instantiate_subgraph(task, bind_inputs(task, inputs or {}, outputs or {}), iteration)


def test_a_file_gets_only_its_declared_inputs(compile_graph):
    graph = """
        inputs: {topic: null}
        tasks:
          - {id: triage, output: {type: object}}
          - id: design
            graph: parts/design.yaml
            with: {files: {task: triage, field: files}, title: "On {{ inputs.topic }}"}
    """
    plan = compile_graph(graph, {"parts/design.yaml": DESIGN}, topic="tax").plan
    design = msgspec.json.decode(msgspec.json.encode(plan.tasks[1]), type=Task)
    [draft] = instantiate_task(design, plan.inputs, {"triage": b'{"files": ["a.py"]}'})
    assert (design.dependencies, draft.title) == (("triage",), 'On tax, terse: ["a.py"]')
    assert build_task_variables(plan, draft) == {
        "WATCHBILL_INPUT_FILES": '["a.py"]',
        "WATCHBILL_INPUT_STYLE": "terse",
        "WATCHBILL_INPUT_TITLE": "On tax",
        "WATCHBILL_TASK": "draft",
    }


def test_an_inline_sub_graph_inherits_inputs_item_env_and_cwd(compile_graph):
    graph = """
        inputs: {version: "2"}
        tasks:
          - id: move
            forEach: [api]
            cwd: packages/{{ item }}
            env: {A: "{{ item }}", B: outer}
            with: {options: {depth: 1, tag: "1"}}
            tasks:
              - title: "{{ item }} {{ inputs.version }} {{ inputs.options }}"
                cwd: src
                env: {B: inner}
    """
    plan = compile_graph(graph).plan
    [edit] = instantiate_task(*expand_task(plan.tasks[0], ["api"]), plan.inputs)
    assert edit.title == 'api 2 {"depth": 1, "tag": "1"}'
    assert (edit.cwd, dict(edit.env)) == ("packages/api/src", {"A": "api", "B": "inner"})
    assert (build_task_variables(plan, edit)["WATCHBILL_ITEM"], plan.isolation) == ("api", "if-possible")


def test_a_placeholder_in_an_output_remains_text(compile_graph):
    graph = """
        - {id: a, run: cat notes}
        - id: b
          with: {x: {task: a}, secret: hidden}
          tasks: [{id: c, forEach: ["{{ inputs.secret }}"], title: "{{ inputs.x }}|{{ item }}"}]
    """
    [template] = instantiate_task(
        compile_graph(graph).plan.tasks[1], outputs={"a": b"{{ item }}{{ inputs.secret }}\n"}
    )
    [task] = expand_task(template, template.for_each.items)
    assert task.title == "{{ item }}{{ inputs.secret }}|{{ inputs.secret }}"


@pytest.mark.parametrize(
    ("output", "code"),
    [
        (None, "MISSING_VALUE"),
        (b"\0", "BAD_CHARACTER"),
        (b"\xff", "BAD_CHARACTER"),
        pytest.param(b"x" * 130_000, "TOO_LARGE", id="large"),
    ],
)
def test_an_output_that_cannot_be_an_input_is_an_error(compile_graph, output, code):
    _, task = compile_graph("[{id: a, run: ls}, {id: b, graph: fix, with: {check: {task: a}}}]").plan.tasks
    with pytest.raises(RequestError) as exception_info:
        bind_inputs(task, {}, {"a": output})
    assert exception_info.value.code == code


def test_an_included_file_overrides_defaults_and_has_its_own_directory(compile_graph, tmp_path):
    files = {
        "parts/a.yaml": "maxRetriesPerTask: 7\nmaxCost: 3\ntasks: [{id: b, graph: b.yaml}]",
        "parts/b.yaml": "[{id: c, context: b.yaml}, {id: d, model: opus}]",
    }
    graph = "assignee: explorer\ntasks: [{id: a, graph: parts/a.yaml, model: codex/mini, maxCost: 4}]"
    outer, _, first, second = iterate_tasks(compile_graph(graph, files).plan.tasks)
    assert (outer.max_cost, first.target, first.limits.retries) == (3, "explorer", 7)
    assert (first.context, first.backend) == ((str(tmp_path / "parts/b.yaml"),), "codex")
    assert (first.model, second.model) == (Model(provider="codex", model="mini"), Model(model="opus"))


def test_a_sub_graph_may_be_a_mapping(compile_graph):
    graph = """
        - id: a
          with: {x: one}
          graph: {inputs: {x: null, y: two}, tasks: [title: '{{inputs.x}} {{inputs.y}}']}
    """
    assert [task.title for task in instantiate_task(*compile_graph(graph).plan.tasks)] == ["one two"]


def test_a_repeated_task_becomes_a_sub_graph_of_itself(compile_graph):
    graph = """
        inputs: {host: db}
        tasks:
          - id: poll
            title: Poll {{ inputs.host }}
            run: ./status
            approval: true
            retries: 2
            output: {properties: {ready: {type: boolean}}}
            until: {field: ready, equals: true}
    """
    plan = compile_graph(graph).plan
    [loop] = plan.tasks
    [member] = instantiate_task(loop, plan.inputs, iteration=3)
    assert (loop.loop.max_iterations, loop.loop.condition.source.task, loop.loop.condition.values) == (
        5,
        "poll",
        (True,),
    )
    assert (loop.title, loop.approval, loop.output_schema, loop.limits.retries) == ("Poll db", True, None, 0)
    assert (member.title, member.approval, member.target, member.limits.retries) == (
        "Poll db",
        False,
        "./status",
        2,
    )
    assert build_task_variables(plan, member)["WATCHBILL_ITERATION"] == "3"


def test_a_model_may_be_a_mapping_and_a_check_may_hold_once(compile_graph):
    [task] = compile_graph("""
        - id: a
          model: {provider: codex, model: org/mini, reasoningEffort: high}
          checks: [tests, {run: tests, once: true}]
    """).plan.tasks
    assert (task.backend, task.model) == (
        "codex",
        Model(provider="codex", model="org/mini", reasoning_effort="high"),
    )
    assert task.checks == tuple(Check(name="tests", command="pytest -q", once=once) for once in (False, True))


def test_the_digest_of_a_check_is_that_of_ledger_format_1():
    class StoredCheck:
        def __repr__(self):
            return "Check(name='tests', command='pytest')"

    assert compute_digest(Check(name="tests", command="pytest")) == compute_digest(StoredCheck())


@pytest.mark.parametrize(
    ("task", "code"),
    [
        ("graph: absent.yaml", "UNREADABLE"),
        ("graph: migarte", "UNKNOWN_GRAPH"),
        ("graph: fix", "MISSING_INPUT"),
        ("graph: fix, with: {check: x, chekc: y}", "UNKNOWN_INPUT"),
        ("graph: fix, with: {check: '{{ inputs.x }}'}", "UNKNOWN_INPUT"),
        ("graph: fix, with: {check: '{{ item }}'}", "NO_ITEM"),
        ("graph: fix, with: {check: {task: absent}}", "UNKNOWN_DEPENDENCY"),
        ("graph: fix, with: {check: }", "EMPTY_VALUE"),
        ("graph: fix, with: {check: x}, tasks: [id: b]", "CONFLICTING_KEYS"),
        ("graph: {tasks: [id: b], isolation: worktree}", "CONFLICTING_KEYS"),
        ("graph: {tasks: [{id: b, rnu: ls}]}", "UNKNOWN_KEY"),
        ("graph: g.yaml", "RECURSIVE_GRAPH"),
        ("tasks: []", "NO_TASKS"),
        ("tasks: [id: b], run: ls", "CONFLICTING_KEYS"),
        ("tasks: [id: b], checks: tests", "CONFLICTING_KEYS"),
        ("tasks: [id: b], with: {a b: x}", "BAD_NAME"),
        ("tasks: [id: b], model: absent/x", "BAD_MODEL"),
        ("tasks: [{id: b, dependencies: first}]", "UNKNOWN_DEPENDENCY"),
        ("tasks: [{id: b, dependencies: b}]", "CYCLE"),
        ("tasks: [id: b, id: b]", "DUPLICATE_ID"),
        ("tasks: [{id: b, run: 'echo {{ inputs.x }}'}], with: {x: y}", "PLACEHOLDER_IN_COMMAND"),
        ("with: {x: y}", "CONFLICTING_KEYS"),
        ("until: 'test {{ item }}', forEach: [x]", "PLACEHOLDER_IN_COMMAND"),
        ("until: {equals: x}", "UNTYPED_OUTPUT"),
        ("until: {task: first, equals: x}", "UNKNOWN_DEPENDENCY"),
        ("until: {equals: x}, tasks: [id: b, id: c]", "MISSING_KEY"),
        ("until: {equals: x}, output: {enum: [y]}", "UNKNOWN_VALUE"),
        ("until: ls, tasks: [id: previous.b]", "BAD_ID"),
        ("until: ls, maxIterations: 0", "OUT_OF_RANGE"),
        ("until: ls, maxIterations: 10001", "OUT_OF_RANGE"),
        ("maxIterations: 2", "CONFLICTING_KEYS"),
        ("cwd: ../other", "BAD_PATH"),
        ("cwd: /etc", "BAD_PATH"),
        ("env: {WATCHBILL_TOKEN: x}", "BAD_NAME"),
        ("env: {A: x}, call: f", "CONFLICTING_KEYS"),
        ("maxCost: 1, run: ls", "CONFLICTING_KEYS"),
        ("model: {provider: absent}", "BAD_MODEL"),
        ("model: {modle: x}", "UNKNOWN_KEY"),
        ("checks: [once: true]", "MISSING_KEY"),
        ("checks: [echo a: b]", "WRONG_TYPE"),
    ],
)
def test_a_mistake_is_one_error_on_its_line(compile_graph, task, code):
    diagnostics = capture_diagnostics(compile_graph, f"- id: first\n- {{id: a, {task}}}")
    assert get_lines_and_codes(diagnostics) == [(2, code)]


def test_errors_in_an_included_file_are_reported_once_with_its_lines(compile_graph):
    files = {"part.yaml": "- id: a\n  retrys: 1\n- id: b\n  assignee: nobody", "broken.yaml": "- a\n- [b"}
    graph = (
        "[{id: a, graph: part.yaml}, {id: b, graph: ./part.yaml, model: opus}, {id: c, graph: broken.yaml}]"
    )
    assert get_locations_and_codes(capture_diagnostics(compile_graph, graph, files)) == [
        ("broken.yaml", 2, "SYNTAX"),
        ("part.yaml", 2, "UNKNOWN_KEY"),
        ("part.yaml", 4, "UNKNOWN_ASSIGNEE"),
    ]


def test_a_sub_graph_is_held_to_the_lead_of_the_run(compile_graph):
    files = {"part.yaml": "lead: supervisor\ntasks:\n- {id: b, assignee: implement}"}
    diagnostics = capture_diagnostics(
        compile_graph, "lead: planner\ntasks: [{id: a, graph: part.yaml}]", files
    )
    assert get_locations_and_codes(diagnostics) == [
        ("part.yaml", 1, "CONFLICTING_KEYS"),
        ("part.yaml", 3, "NOT_ALLOWED"),
    ]


def test_an_inclusion_cycle_is_found_through_a_symbolic_link(compile_graph, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    files = {"b.yaml": "- id: x\n- {id: y, graph: link/g.yaml}"}
    diagnostics = capture_diagnostics(compile_graph, "- {id: a, graph: b.yaml}", files)
    assert get_locations_and_codes(diagnostics) == [("b.yaml", 2, "RECURSIVE_GRAPH")]


def build_inclusion_chain(depth, width, description="x"):
    files = {
        f"{level}.json": json.dumps([{"id": index, "graph": f"{level + 1}.json"} for index in range(width)])
        for level in range(1, depth)
    }
    return files | {f"{depth}.json": json.dumps([{"id": "leaf", "description": description}])}


def test_nesting_up_to_the_limit_is_accepted(compile_graph):
    files = build_inclusion_chain(limits.MAX_SUBGRAPH_DEPTH, 1)
    tasks = compile_graph("- {id: a, graph: 1.json}", files).plan.tasks
    assert len(list(iterate_tasks(tasks))) == limits.MAX_SUBGRAPH_DEPTH + 1
    diagnostics = capture_diagnostics(
        compile_graph, "[{id: a, graph: 1.json}, {id: b, tasks: [{id: c, graph: 1.json}]}]"
    )
    assert get_lines_and_codes(diagnostics) == [(1, "TOO_DEEP")]


@pytest.mark.parametrize(
    ("depth", "width", "description_length", "code"),
    [(40, 1, 1, "TOO_DEEP"), (15, 10, 1, "TOO_MANY_TASKS"), (4, 10, 100_000, "TOO_LARGE")],
)
def test_an_excessive_inclusion_reads_each_file_at_most_once(
    compile_graph, monkeypatch, depth, width, description_length, code
):
    read_paths, read_graph = [], inclusion.read_graph
    monkeypatch.setattr(inclusion, "read_graph", lambda path: read_paths.append(path) or read_graph(path))
    files = build_inclusion_chain(depth, width, "x" * description_length)
    diagnostics = capture_diagnostics(compile_graph, "- {id: a, graph: 1.json}", files)
    assert get_lines_and_codes(diagnostics) == [(1, code)]
    assert len(read_paths) == len(set(read_paths)) <= limits.MAX_SUBGRAPH_DEPTH + 1


def test_nested_literal_items_multiply(compile_graph):
    items = list(range(500))
    graph = [{"id": "a", "forEach": items, "tasks": [{"id": "b", "forEach": items}]}]
    assert [diagnostic.code for diagnostic in capture_diagnostics(compile_graph, graph)] == ["TOO_MANY_TASKS"]


@pytest.mark.parametrize(("width", "code"), [(1, "TOO_DEEP"), (100, "TOO_MANY_TASKS")])
def test_self_containing_data_is_rejected(compile_graph, width, code):
    tasks = []
    tasks += [{"id": "a", "tasks": tasks}] * width
    assert [diagnostic.code for diagnostic in capture_diagnostics(compile_graph, tasks)] == [code]


@pytest.mark.parametrize(
    "key",
    [
        "output",
        "if",
        "join",
        "graph",
        "tasks",
        "with",
        "until",
        "maxIterations",
        "model",
        "env",
        "cwd",
        "maxCost",
    ],
)
def test_an_agent_cannot_submit_control_flow_or_settings(compile_graph, tmp_path, key):
    plan, generation = compile_graph("- id: a").plan, load_project(tmp_path).generation
    diagnostics = capture_diagnostics(
        plan_submitted_graph, [{"id": "a", key: "x"}], generation, plan, ["implement"]
    )
    assert [diagnostic.code for diagnostic in diagnostics] == ["NOT_ALLOWED"]


def test_the_editor_schema_describes_nested_tasks():
    validator = Draft202012Validator(build_json_schemas()["graph"])
    for path in list_builtin_graphs().values():
        validator.validate(YAML(typ="safe").load(path))
    for member, is_valid in (({"until": "ls", "model": {"model": "x"}}, True), ({"if": {"equal": 1}}, False)):
        assert validator.is_valid([{"tasks": [member]}]) is is_valid
        assert validator.is_valid([{"graph": {"tasks": [member]}}]) is is_valid


def test_sandbox_and_priority_are_the_defaults_of_nested_tasks(compile_graph):
    graph = """
        - id: outer
          sandbox: true
          priority: high
          tasks:
            - {id: own, run: x, sandbox: false, priority: medium}
            - {id: loop, run: x, until: y}
            - {id: included, graph: part.yaml}
        - {id: plain, graph: part.yaml}
    """
    outer, plain = compile_graph(graph, {"part.yaml": "- {id: a, run: x}"}).plan.tasks
    own, *inheriting_tasks = iterate_tasks(outer.graph.tasks)
    assert (own.sandbox, own.priority) == (False, 1)
    assert [(task.sandbox, task.priority) for task in inheriting_tasks] == [(True, 0)] * 4
    assert [(task.sandbox, task.priority) for task in plain.graph.tasks] == [(None, 1)]


@pytest.mark.parametrize(
    "setting",
    [
        *("retries: 0", "retries: 1", "checks: []", "protect: []", "reviewer: false", "idempotent: true"),
        *("runsOn: gpu", "changes: optional", "maxRuntime: 1m", "maxStalledRestarts: 0", "assignee: review"),
    ],
)
def test_a_subgraph_rejects_a_key_that_it_does_not_apply(compile_graph, setting):
    graph = f"- {{id: sub, {setting}, tasks: [{{id: a, run: x}}]}}"
    assert get_lines_and_codes(capture_diagnostics(compile_graph, graph)) == [(1, "CONFLICTING_KEYS")]


@pytest.mark.parametrize("placeholder", ["{{ item }}", "{{ inputs.name }}"])
@pytest.mark.parametrize(
    "name", ["BASH_ENV", "ENV", "PS4", "LD_PRELOAD", "NODE_OPTIONS", "PYTHONPATH", "GIT_SSH_COMMAND"]
)
def test_a_variable_that_programs_evaluate_rejects_a_placeholder(compile_graph, name, placeholder):
    def build_graph(env):
        return {"inputs": {"name": "a"}, "tasks": [{"id": "a", "run": "x", "forEach": ["b"], "env": env}]}

    compile_graph(build_graph({name: "constant", "NODE_ENV": placeholder}))
    diagnostics = capture_diagnostics(compile_graph, build_graph({name: f"envs/{placeholder}"}))
    assert [diagnostic.code for diagnostic in diagnostics] == ["PLACEHOLDER_IN_COMMAND"]
