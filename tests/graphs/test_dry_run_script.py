import pytest
from pydantic import TypeAdapter

from tests.catalog.projects import capture_diagnostics, create_project, get_lines_and_codes, write_files
from watchbill.dry_run.script import (
    DryRunScript,
    ScriptedCheck,
    ScriptedTurn,
    ScriptedVerdict,
    TaskScript,
    load_script,
)
from watchbill.graphs.planner import check_graph

GRAPH = [
    {"id": "list", "run": "ls"},
    {"id": "each", "forEach": ["a", "b"], "when": "true", "checks": "true", "acceptanceCriteria": "Good"},
    {"id": "build", "reviewer": False},
]


@pytest.fixture
def script(tmp_path):
    plan = check_graph(GRAPH, create_project(tmp_path), env={}).plan
    return lambda source: load_script(
        write_files(tmp_path, {"s.yaml": source}) / "s.yaml" if isinstance(source, str) else source, plan
    )


def test_turns_are_returned_in_order_and_the_last_repeats(script):
    build = script("""
        build:
          - hang
          - {crash, takes: 5m}
          - quota: 15m
          - fail: no disk
          - output: Built
    """).get_task_script("build")
    assert [build.get_turn(index) for index in range(6)] == [
        ScriptedTurn(action="hang"),
        ScriptedTurn(action="crash", duration_seconds=300),
        ScriptedTurn(action="quota", pause_seconds=900),
        ScriptedTurn(action="fail", text="no disk"),
        ScriptedTurn(text="Built"),
        ScriptedTurn(text="Built"),
    ]


def test_a_single_step_needs_no_list_and_unscripted_tasks_succeed(script):
    loaded = script("list: {output: [a, b]}\nbuild: fail")
    assert (
        loaded.get_task_script("list").get_turn(0).text,
        loaded.get_task_script("build").get_turn(0).action,
    ) == ('["a", "b"]', "fail")
    assert loaded.get_task_script("each[1]") == script("").get_task_script("build") == TaskScript()
    assert script({"list": {"output": ["a", "b"]}, "build": "fail"}) == loaded


def test_an_item_inherits_unspecified_steps_from_its_parent_task(script):
    loaded = script("""
        each[2]: {when: false, checks: {fail: red}}
        each:
          turns: {takes: 1m}
          checks: [fail, pass]
          verdicts: [revise: Add tests, reassign: executor, accept]
    """)
    first, second = loaded.get_task_script("each[1]"), loaded.get_task_script("each[2]")
    assert (first.when, first.get_check(0).passes, first.get_check(5).passes) == ("run", False, True)
    assert (second.when, second.get_check(5)) == ("skip", ScriptedCheck(passes=False, output="red"))
    assert first.turns == second.turns == (ScriptedTurn(duration_seconds=60),)
    assert [second.get_verdict(index) for index in range(3)] == [
        ScriptedVerdict(action="revise", reason="Add tests"),
        ScriptedVerdict(action="reassign", assignee="executor"),
        ScriptedVerdict(),
    ]
    adapter = TypeAdapter(DryRunScript)
    assert adapter.validate_json(adapter.dump_json(loaded)) == loaded


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("biuld: hang", "UNKNOWN_TASK"),
        ("build[1]: hang", "UNKNOWN_TASK"),
        ("each[3]: hang", "UNKNOWN_TASK"),
        ("build: hnag", "UNKNOWN_VALUE"),
        ("build: {ouptut: x}", "UNKNOWN_KEY"),
        ("build: {quota: 15}", "BAD_DURATION"),
        ("build: {quota: }", "EMPTY_VALUE"),
        ("build: {output: x, fail: y}", "CONFLICTING_KEYS"),
        ("build: [[hang]]", "WRONG_TYPE"),
        ("each: {when: maybe}", "UNKNOWN_VALUE"),
        ("each: {checks: pass, output: x}", "UNKNOWN_KEY"),
        ("each: {verdicts: reassign}", "UNKNOWN_VALUE"),
        ("build: {when: skip}", "NEVER_PLAYED"),
        ("build: {checks: fail}", "NEVER_PLAYED"),
        ("build: {verdicts: accept}", "NEVER_PLAYED"),
        ("list: {quota: 1m}", "NEVER_PLAYED"),
    ],
)
def test_each_script_error_has_its_line_and_code(script, text, code):
    assert get_lines_and_codes(capture_diagnostics(script, f"# first\n{text}")) == [(2, code)]


def test_all_script_errors_are_reported_together(script):
    text = "build:\n  - hang\n  - hnag\n  - takes: 5\nnone: crash\neach:\n  turns: hang\n  when: maybe"
    assert get_lines_and_codes(capture_diagnostics(script, text)) == [
        (3, "UNKNOWN_VALUE"),
        (4, "BAD_DURATION"),
        (5, "UNKNOWN_TASK"),
        (8, "UNKNOWN_VALUE"),
    ]
    assert get_lines_and_codes(capture_diagnostics(script, "- hang")) == [(1, "WRONG_TYPE")]
