import json

import pytest

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes


def build_task(task_id, *dependencies, **keys):
    return {"id": task_id, "title": f"Task {task_id}", "dependencies": dependencies, **keys}


def build_done_task(*arguments, **keys):
    return build_task(*arguments, status="done", **keys)


def build_tasks_file(*tasks):
    """Return the files for a tasks.json of `tasks`, with task n on line n + 1."""
    return {"tasks.json": '{"tasks": [\n' + ",\n".join(map(json.dumps, tasks)) + "\n]}"}


def test_a_task_keeps_its_text_subtasks_priority_and_test_strategy(imports):
    subtasks = [
        {"id": 1, "title": "Schema", "status": "done", "details": "Two tables.", "testStrategy": None}
    ]
    keys = {"description": "Store it.", "details": "Use SQL.", "testStrategy": "rm -rf is never run"}
    result = imports(build_tasks_file(build_task(1, **keys, subtasks=subtasks, priority="Low", complexity=3)))
    (planned_task,) = result.tasks.values()
    assert (
        planned_task.description
        == "Store it.\n\nUse SQL.\n\n## Subtasks\n\n### 1. Schema (done)\n\nTwo tables."
    )
    assert (planned_task.priority, planned_task.criteria, planned_task.checks) == (
        2,
        ("rm -rf is never run",),
        (),
    )
    assert "unsupported keys of tasks: complexity" in result.notes


def test_ids_may_be_integers_strings_and_floats(imports):
    text = """{"tasks": [{"id": 1}, {"id": "2", "dependencies": ["1"]}, {"id": 2.1, "dependencies": [2.0]},
        {"id": 2.10, "dependencies": ["2.1", 1]}]}"""
    assert imports({"tasks.json": text}).edges == {"1": [], "2": ["1"], "2.1": ["2"], "2.10": ["1", "2.1"]}


def test_a_dependency_on_an_unfinished_subtask_targets_its_parent(imports):
    parent = build_task(1, "1.1", subtasks=[{"id": 1, "status": "done"}, {"id": 2}])
    assert imports(build_tasks_file(parent, build_task(2, "1.1"), build_task(3, 1.2))).edges == {
        "1": [],
        "2": [],
        "3": ["1"],
    }


def test_the_tag_is_master_unless_another_is_chosen(imports):
    files = {
        "tasks.json": json.dumps({"next": {"tasks": [build_task(9)]}, "master": {"tasks": [build_task(1)]}})
    }
    assert list(imports(files).tasks) == ["1"]
    assert list(imports(files, tag="next").tasks) == ["9"]
    (diagnostic,) = capture_diagnostics(imports, files, tag="nope")
    assert "--tag with one of master, next" in diagnostic.message


def test_finished_and_cancelled_tasks_do_not_run_and_deferred_tasks_require_approval(imports):
    statuses = ("done", "completed", "cancelled", "deferred", "in-progress", "review")
    tasks = imports(build_tasks_file(*(build_task(status, status=status) for status in statuses))).tasks
    assert [name for name in statuses if tasks[name].finished] == ["done", "completed", "cancelled"]
    assert [name for name in statuses if tasks[name].approval] == ["deferred"]


def test_defects_in_finished_tasks_are_notes(imports):
    result = imports(
        build_tasks_file(
            build_done_task(1, 2, 99),
            build_done_task(2, 1),
            build_done_task(3, 4),
            build_task(3),
            build_task(4, 3),
            build_done_task(2, 2),
        )
    )
    assert result.edges == {"1": [], "2": ["1"], "3-2": [], "3": [], "4": ["3"], "2-2": ["2"]}
    assert not result.tasks["3"].finished
    assert "tasks.json:2: DROPPED: the dependency of finished task '1' on '99'" in result.notes
    assert "tasks.json:4: ASSUMED: the task on line 5 has the id '3' too" in result.notes


def test_defects_in_unfinished_tasks_are_errors(imports):
    files = build_tasks_file(build_task(1, 2), build_task(2, 1), build_task(3, 99), build_task(3))
    assert get_lines_and_codes(capture_diagnostics(imports, files)) == [
        (2, "CYCLE"),
        (4, "UNKNOWN_DEPENDENCY"),
        (5, "DUPLICATE_ID"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "A long line.\n" * 11_000 + "End",
        "{{ item }}, {{{inputs.x}}}, {{ inputs.open-braces }} and style={{ a: 1 }}",
        "a\r\nb\x1b[0m \u2028 \x85 \ufeff 🎯",
        "code:\n\n    indented  \n\ttabbed\n# no comment\n---\n...\nend",
        "null",
    ],
    ids=["over 128 KB", "placeholders", "control characters", "layout", "a word of YAML's"],
)
def test_any_text_reaches_the_prompt_unchanged(imports, text):
    planned_task = imports(build_tasks_file(build_task(1, details=text, testStrategy=text))).tasks["1"]
    assert (planned_task.description, planned_task.criteria) == (text, (text,))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('{"version": "2.0.0"}', "NO_TASKS"),
        ('{"tasks": []}', "NO_TASKS"),
        ('{"tasks": [{"label": "build"}]}', "MISSING_KEY"),
        ('{"tasks": [{"id": 1, "subtasks": ["a"]}]}', "WRONG_TYPE"),
        ('{"tasks": [{"id": 1},]}', "SYNTAX"),
    ],
)
def test_an_invalid_tasks_file_is_rejected(imports, text, code):
    assert get_lines_and_codes(capture_diagnostics(imports, {"tasks.json": text}))[0][1] == code
