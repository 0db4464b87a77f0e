"""Typed outputs, branches, loops and sub-graphs in a dry run."""

import json

import pytest

from tests.catalog.projects import capture_diagnostics, create_project, get_lines_and_codes, write_files
from tests.support.cli_runner import get_ticket_states, index_tickets_by_task
from tests.support.core_harness import SETTINGS
from watchbill.dry_run.driver import simulate_run
from watchbill.dry_run.sample_values import generate_sample, parse_scripted_value
from watchbill.dry_run.script import DryRunScript, load_script
from watchbill.graphs.planner import plan_graph
from watchbill.parsing.json_schema import find_violations

GRAPH = """
tasks:
  - id: triage
    retries: 0
    output:
      type: object
      required: [kind]
      properties: {kind: {enum: [bug, feature]}, files: {type: array, items: {type: string}}}
  - id: fix
    if: {task: triage, field: kind, equals: bug}
    forEach: {task: triage, field: files}
    tasks: [{id: list, run: ls}, {id: edit, run: edit, forEach: {task: list}}]
  - {id: design, run: design, if: {task: triage, field: kind, equals: feature}}
  - id: polish
    dependencies: [fix, design]
    join: any
    until: {task: audit, field: clean, equals: false}
    maxIterations: 3
    tasks:
      - id: audit
        output:
          required: [clean, commit]
          type: object
          properties: {clean: {type: boolean}, commit: {type: string, pattern: '^[0-9a-f]+$'}}
  - {id: poll, run: poll, until: test -e ready, dependencies: polish}
"""
TREE_SCHEMA = {
    "type": "object",
    "required": ["next", "children"],
    "properties": {
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        "children": {"type": "array", "items": {"$ref": "#"}},
    },
}


@pytest.fixture
def rehearse(tmp_path):
    """A function that returns the dry run of `GRAPH` with a script's text."""
    project = create_project(write_files(tmp_path, {"watchbill.yaml": json.dumps(SETTINGS)}))
    graph_path = write_files(tmp_path, {"graph.yaml": GRAPH}) / "graph.yaml"
    plan = plan_graph(graph_path, project, inputs={}, workspace=None, env={}).plan

    def run_script(text=None):
        script_path = write_files(tmp_path, {"script.yaml": text or ""}) / "script.yaml"
        return simulate_run(project, plan, load_script(script_path, plan) if text else DryRunScript())

    return run_script


def test_default_outputs_take_the_first_branch_and_end_each_loop(rehearse):
    run = rehearse()
    states, tickets = get_ticket_states(run), index_tickets_by_task(run)
    assert tickets["triage"].output == {"kind": "bug", "files": ["files-1", "files-2"]}
    assert (run.state, states["design"], states["fix[2]/edit[2]"]) == ("done", "skipped", "done")
    assert [task for task in states if "@" in task] == ["polish@1/audit", "poll@1/poll"]


def test_a_script_selects_a_branch_and_continues_across_iterations(rehearse):
    run = rehearse("""
        triage: {output: {kind: feature}}
        polish/audit: [output: {clean: true, commit: 12}, output: {clean: false, commit: 34}]
        poll: {turns: [output: one, output: two], until: [repeat, repeat, done]}
    """)
    states, tickets = get_ticket_states(run), index_tickets_by_task(run)
    assert (run.state, states["fix"], states["design"]) == ("done", "skipped", "done")
    assert tickets["polish"].output == {"clean": False, "commit": "34"}
    assert [tickets[f"poll@{number}/poll"].output for number in (1, 2, 3)] == ["one", "two", "two"]
    brief = next(entry.brief for entry in run.timeline if entry.brief and entry.task == "polish@2/audit")
    assert '{"clean": true, "commit": "12"}' in brief


def test_a_nested_item_uses_the_most_specific_entry(rehearse):
    tickets = index_tickets_by_task(rehearse("fix/edit: {output: all}\nfix[2]/edit[1]: {output: one}"))
    assert tickets["fix"].output == [["all", "all"], ["one", "all"]]


def test_a_scripted_value_that_violates_the_schema_fails_the_attempt(rehearse):
    ticket = rehearse("triage: {output: {kind: bgu}}").tickets[0]
    assert (ticket.state, "'bgu' is not one of" in ticket.reason) == ("failed", True)


def test_a_loop_that_the_script_never_satisfies_needs_a_person(rehearse):
    states = get_ticket_states(rehearse("polish/audit: {output: {clean: true, commit: a}}"))
    assert (states["polish"], states["polish@3/audit"], states["poll"]) == ("needs_human", "done", "pending")


def test_script_entries_that_would_never_be_played_are_errors(rehearse):
    text = "polish/adit: fail\npolish: fail\ndesign: {until: done}\npolish[1]/audit: fail"
    assert get_lines_and_codes(capture_diagnostics(lambda: rehearse(text))) == [
        (1, "UNKNOWN_TASK"),
        (2, "NEVER_PLAYED"),
        (3, "NEVER_PLAYED"),
        (4, "UNKNOWN_TASK"),
    ]


@pytest.mark.parametrize(
    "schema",
    [
        TREE_SCHEMA,
        {"type": "array", "minItems": 3, "uniqueItems": True, "items": {"type": "integer", "minimum": 5}},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "integer", "maximum": -3, "multipleOf": 2},
        {"type": ["null", "string"], "minLength": 20, "maxLength": 20},
        {"type": "string", "pattern": "^v", "examples": ["v1"]},
        {"properties": {"optional": {"type": "string", "pattern": "^v"}}},
        {"type": "array", "prefixItems": [{"const": 1}, {"type": "boolean"}], "items": False},
        {"allOf": [{"required": ["a"]}, {"properties": {"a": {"enum": [7]}}, "required": ["b"]}]},
    ],
)
def test_a_sample_satisfies_its_schema(schema):
    assert find_violations(json.dumps(schema), generate_sample(json.dumps(schema))) == []


def test_scripted_text_takes_the_type_that_the_schema_requires():
    properties = {
        "version": {"type": "string"},
        "counts": {"type": "array", "items": {"anyOf": [{"type": "integer"}, {"type": "null"}]}},
    }
    text = '{"version": "1.10", "counts": ["0", null]}'
    schema_text = json.dumps({"type": "object", "properties": properties})
    assert parse_scripted_value(schema_text, text) == {"version": "1.10", "counts": [0, None]}
    assert parse_scripted_value('{"type": "boolean"}', "false") is False
