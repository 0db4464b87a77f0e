"""Typed outputs, and the conditions that read them."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes, get_locations_and_codes
from watchbill.errors import RequestError
from watchbill.graphs.conditions import evaluate_condition
from watchbill.graphs.for_each import expand_task, select_items
from watchbill.graphs.plan import Condition, OutputReference
from watchbill.graphs.schema import Graph, GraphTask
from watchbill.parsing.json_schema import find_violations

TRIAGE = """\
- id: triage
  output: {properties: {kind: {enum: [bug, feature]}, size: {type: integer}, files: {type: array}}}
"""
BRANCHES = f"""{TRIAGE}\
- {{id: fix, if: {{task: triage, field: kind, equals: bug}}}}
- {{id: design, if: {{task: triage, field: kind, equals: feature}}}}
"""


def build_comparison_graph(field_schema, comparison):
    return f"""
        - id: a
          output: {{properties: {{x: {field_schema}}}}}
        - id: b
          if: {{task: a, field: x, {comparison}}}
    """


@pytest.mark.parametrize(
    ("field_schema", "comparison", "expected_json"),
    [
        ("{type: boolean}", "equals: true", "[true]"),
        ("{type: boolean}", "equals: no", "[false]"),
        ("{type: boolean}", "equals: 'true'", "[true]"),
        ("{type: integer}", "equals: 0", "[0]"),
        ("{type: number}", "in: [1.5, -2]", "[1.5, -2]"),
        ("{type: string}", "in: [true, 0, 1.10, no]", '["true", "0", "1.10", "no"]'),
        ("{type: string}", "equals: ''", '[""]'),
        ("{type: [string, null]}", "equals: null", "[null]"),
        ("{type: [string, integer]}", "in: [1, '1']", '[1, "1"]'),
        ("{enum: [1, 2]}", "equals: 1", "[1]"),
        ("{enum: ['1', '2']}", "equals: 1", '["1"]'),
        ("{type: string, enum: [1.10, 1.2]}", "equals: 1.10", '["1.10"]'),
        ("{anyOf: [{type: boolean}, {type: 'null'}]}", "equals: False", "[false]"),
        ("{}", "in: [0, '0', true]", '[0, "0", true]'),
    ],
)
def test_a_compared_value_has_the_schemas_type(compile_graph, field_schema, comparison, expected_json):
    _, task = compile_graph(build_comparison_graph(field_schema, comparison)).plan.tasks
    assert (json.dumps(task.condition.values), task.dependencies) == (expected_json, ("a",))


@pytest.mark.parametrize(
    ("field_schema", "comparison", "code"),
    [
        ("{enum: [bug]}", "equals: bgu", "UNKNOWN_VALUE"),
        ("{enum: [1]}", "equals: true", "UNKNOWN_VALUE"),
        ("{oneOf: [{const: a}, {const: b}]}", "in: [a, c]", "UNKNOWN_VALUE"),
        ("{allOf: [{enum: [a, b]}, {enum: [b]}]}", "equals: a", "UNKNOWN_VALUE"),
        ("{type: integer}", "equals: 1.5", "WRONG_TYPE"),
        ("{type: boolean}", "equals: 1", "WRONG_TYPE"),
        ("{type: array}", "equals: a", "WRONG_TYPE"),
        ("{}", "equals: [a]", "WRONG_TYPE"),
        ("{}", "in: []", "WRONG_TYPE"),
        ("{}", "equals: ", "MISSING_KEY"),
        ("{}", "equal: a", "UNKNOWN_KEY"),
        ("{}", "equals: a, in: [a]", "CONFLICTING_KEYS"),
    ],
)
def test_an_impossible_comparison_is_one_error(compile_graph, field_schema, comparison, code):
    diagnostics = capture_diagnostics(compile_graph, build_comparison_graph(field_schema, comparison))
    assert get_lines_and_codes(diagnostics) == [(4, code)]


def test_yaml_json_and_python_produce_the_same_tasks(compile_graph):
    schema = {
        "additionalProperties": False,
        "properties": {"1": {"enum": [0, "0", True, None], "description": "5"}, "n": {"minimum": 1.5}},
        "required": ["1"],
    }
    condition = {"task": "a", "field": "1", "in": [0, "0", True, None]}
    members = [{"id": "c", "run": "ls"}]
    data = [{"id": "a", "output": schema}, {"id": "b", "if": condition, "tasks": members, "with": {"n": 1}}]
    yaml = """
        - id: a
          output:
            additionalProperties: false
            properties:
              1: {enum: [0, &zero '0', true, null], <<: {description: 5}}
              n: {minimum: 1.5}
            required: [1]
        - id: b
          if: {task: a, field: 1, in: [0, *zero, true, null]}
          tasks: [{id: c, run: ls}]
          with: {n: 1}
    """
    model = Graph(tasks=[data[0], GraphTask(id="b", if_=condition, tasks=members, with_={"n": 1})])
    tasks = compile_graph(data).plan.tasks
    assert tasks[0].output_schema == json.dumps(schema)
    for result in (compile_graph(yaml), compile_graph(json.dumps(data), name="g.json"), compile_graph(model)):
        assert repr(result.plan.tasks) == repr(tasks)


@pytest.mark.parametrize(
    ("task", "code", "message"),
    [
        ("if: {task: triage, field: knid, equals: bug}", "UNKNOWN_FIELD", "did you mean 'kind'?"),
        ("if: {task: triage, field: size.x, equals: 1}", "UNKNOWN_FIELD", "has no field 'x'"),
        ("if: {task: triage, field: a..b, equals: 1}", "BAD_NAME", "not a field's path"),
        ("if: {task: triag, equals: 1}", "UNKNOWN_DEPENDENCY", "if.task: there is no task 'triag'"),
        ("if: {task: plain, equals: 1}", "UNTYPED_OUTPUT", "add a JSON Schema"),
        ("if: {field: kind, equals: bug}", "MISSING_KEY", "names no task"),
        ("if: triage.kind == 'bug'", "WRONG_TYPE", "expected a mapping"),
        ("if: ", "EMPTY_VALUE", "write {task: ID"),
        ("forEach: {task: triage, field: fiels}", "UNKNOWN_FIELD", "did you mean 'files'?"),
        ("forEach: {task: triage, feild: files}", "UNKNOWN_KEY", "did you mean 'field'?"),
        ("forEach: {task: triage, field: size}", "WRONG_TYPE", "'triage.size' is not an array"),
        ("forEach: {task: plain, field: files}", "UNTYPED_OUTPUT", "'plain' has no typed output"),
        ("graph: fix, with: {check: {task: triage, field: x}}", "UNKNOWN_FIELD", "with.check.field"),
        ("join: some", "UNKNOWN_VALUE", "all, any"),
    ],
)
def test_a_wrong_reference_is_reported_on_its_line(compile_graph, task, code, message):
    [diagnostic] = capture_diagnostics(compile_graph, f"{TRIAGE}- id: plain\n- {{id: b, {task}}}")
    assert (diagnostic.line, diagnostic.code) == (4, code)
    assert message in diagnostic.message


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("output: {$ref: '#/$defs/a', $defs: {a: {properties: {next: {$ref: '#'}, n: N}}}}", "next.next.n"),
        ("output: {items: {properties: {n: N}}, type: array}", "0.n"),
        ("output: {additionalProperties: N}", "anything"),
        ("output: {anyOf: [{properties: {m: {}}}, {properties: {n: N}}]}", "n"),
        ("forEach: [a], output: {properties: {n: N}}", "0.n"),
        ("tasks: [{id: x}, {id: y, dependencies: x, output: {properties: {n: N}}}]", "n"),
        ("tasks: [{id: x}, {id: y, output: N}]", "y"),
    ],
)
def test_a_field_is_found_through_references_arrays_and_sub_graphs(compile_graph, source, field):
    source = source.replace("N", "{type: integer}")
    graph = f"- {{id: a, {source}}}\n- {{id: b, if: {{task: a, field: {field}, equals: '3'}}}}"
    assert compile_graph(graph).plan.tasks[1].condition.values == (3,)


@pytest.mark.parametrize(
    ("tasks", "expected_lines"),
    [
        ("- {id: c, dependencies: [fix, design]}\n- {id: d, dependencies: c}", [5]),
        ("- {id: c, dependencies: fix}\n- {id: d, dependencies: [c, design]}", [6]),
        ("- {id: c, dependencies: fix, if: {task: triage, field: kind, equals: feature}}", [5]),
        ("- {id: c, dependencies: fix, join: any}\n- {id: d, dependencies: [c, design]}", [6]),
    ],
)
def test_a_task_behind_exclusive_branches_can_never_run(compile_graph, tasks, expected_lines):
    diagnostics = capture_diagnostics(compile_graph, BRANCHES + tasks)
    assert get_lines_and_codes(diagnostics) == [(line, "NEVER_RUNS") for line in expected_lines]


@pytest.mark.parametrize("key", ["join: any", "always: true"])
def test_branches_can_be_joined(compile_graph, key):
    tasks = f"- {{id: c, dependencies: [fix, design], {key}}}\n- {{id: d, dependencies: [c, fix]}}"
    assert compile_graph(BRANCHES + tasks).warnings == ()


def test_a_join_that_reads_one_branch_is_a_warning(compile_graph):
    task = "- {id: c, dependencies: design, join: any, graph: fix, with: {check: {task: fix}}}"
    assert get_lines_and_codes(compile_graph(BRANCHES + task).warnings) == [(5, "SKIPPABLE_SOURCE")]


def test_an_enum_value_without_a_branch_is_a_warning(compile_graph):
    [warning] = compile_graph(BRANCHES.replace("[bug,", "[question, bug,")).warnings
    assert (warning.line, warning.code) == (3, "UNHANDLED_VALUE")
    assert 'no branch handles "question"' in warning.message


def test_the_value_that_ends_a_loop_needs_no_branch(compile_graph):
    graph = """
        - id: loop
          until: {task: audit, equals: clean}
          tasks:
            - {id: audit, output: {enum: [clean, dirty]}}
            - {id: fix, if: {task: audit, equals: dirty}}
        - {id: poll, output: {enum: [pending, passed]}, until: {equals: passed}}
        - {id: ship, if: {task: poll, equals: passed}}
    """
    assert compile_graph(graph).warnings == ()


@pytest.mark.parametrize(
    ("schema", "code"),
    [
        ("{type: objet}", "BAD_SCHEMA"),
        ("{minimum: many}", "BAD_SCHEMA"),
        ("{pattern: '('}", "BAD_SCHEMA"),
        ("{$schema: [a]}", "BAD_SCHEMA"),
        ("{$ref: '#/$defs/absent'}", "BAD_SCHEMA"),
        ("{$ref: '#/required', required: [a]}", "BAD_SCHEMA"),
        ("{$ref: 'other.json'}", "BAD_SCHEMA"),
        ("{allOf: [{$ref: '#'}]}", "BAD_SCHEMA"),
        ("{items: {$id: other}}", "BAD_SCHEMA"),
        ("{requried: [a]}", "UNKNOWN_KEY"),
        ("{kind: string}", "UNKNOWN_KEY"),
        ("[a]", "WRONG_TYPE"),
        ("absent.json", "UNREADABLE"),
        ('"a\\0.json"', "BAD_CHARACTER"),
        pytest.param(f"{{description: {'x' * 70_000}}}", "TOO_LARGE", id="large"),
    ],
)
def test_an_invalid_schema_is_one_error(compile_graph, schema, code):
    graph = f"- id: a\n  output: {schema}\n- {{id: b, if: {{task: a, field: x, equals: 1}}}}"
    assert get_lines_and_codes(capture_diagnostics(compile_graph, graph)) == [(2, code)]


def test_a_schema_file_is_pinned_and_has_its_own_line_numbers(compile_graph):
    [task] = compile_graph("- {id: a, output: s/a.json}", {"s/a.json": '{"enum": ["1", 2]}'}).plan.tasks
    assert (task.output_schema, task.requires_changes) == ('{"enum": ["1", 2]}', False)
    files = {"b.yaml": "properties:\n  x:\n    type: text", "empty.json": ""}
    diagnostics = capture_diagnostics(
        compile_graph, "[{id: a, output: b.yaml}, {id: b, output: empty.json}]", files
    )
    assert get_locations_and_codes(diagnostics) == [
        ("b.yaml", 3, "BAD_SCHEMA"),
        ("empty.json", 1, "BAD_SCHEMA"),
    ]


def test_a_remote_reference_is_never_fetched(compile_graph):
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        schema = {"$ref": f"http://127.0.0.1:{server.server_port}/schema.json"}
        try:
            [diagnostic] = capture_diagnostics(compile_graph, [{"id": "a", "output": schema}])
            with pytest.raises(Exception, match="Unresolvable"):
                find_violations(json.dumps(schema), 1)
        finally:
            server.shutdown()
    assert (diagnostic.code, requested_paths) == ("BAD_SCHEMA", [])


@pytest.mark.parametrize(
    ("value", "output", "expected"),
    [(True, "true", True), (True, "1", False), (0, "false", False), (0, "0.0", True), ("0", "0", False)],
)
def test_a_condition_compares_json_values(value, output, expected):
    condition = Condition(source=OutputReference(task="a", field=("x", "0")), values=(value,))
    assert evaluate_condition(condition, f'{{"x": [{output}]}}'.encode()) is expected


@pytest.mark.parametrize("output", [None, b"", b"{}", b'{"x": []}', b'{"x": null}'])
def test_a_missing_value_is_an_error(output):
    with pytest.raises(RequestError) as exception_info:
        evaluate_condition(
            Condition(source=OutputReference(task="a", field=("x", "0")), values=(None,)), output
        )
    assert exception_info.value.code == "MISSING_VALUE"


def test_an_item_records_whether_it_is_json(compile_graph):
    _, task = compile_graph(TRIAGE + "- {id: b, forEach: {task: triage, field: files}}").plan.tasks
    items = select_items(
        b'{"files": [{"a": 1}, "{}"]}', OutputReference(task="triage", field=task.for_each.field)
    )
    assert [(item.item, item.is_json_item) for item in expand_task(task, items)] == [
        ('{"a": 1}', True),
        ("{}", False),
    ]
