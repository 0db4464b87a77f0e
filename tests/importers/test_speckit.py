from pathlib import Path

import pytest

from tests.catalog.projects import capture_diagnostics, get_lines_and_codes

FEATURE_TASKS = """
    ---
    description: Tasks for the shop
    ---
    # Tasks: Shop

    ## Format: `[ID] [P?] Description`
    - [ ] T000 [P] What a task looks like
    - [x] = finished

    ## Phase 1: Setup
    - [X] T001 Create the project

    ## Phase 2: Cart
    **Goal**: People can buy.

    ### Tests
    - [ ] **T002** [P] Test adding in tests/cart_test.py
    - [ ] **T003 [P]** Test prices in tests/price_test.py
    - [ ] T003a [P] Test removing
          (in `cart_test.py`)
    ### Code
    - [ ] T004 [P] [US1] Show {{ item }} in cart.html
    <!--
    - [ ] T090 Commented out
    -->
    ```markdown
    - [ ] T091 An example
    ## Phase 9: Not one
    ```

    ## Phase N: Polish
    - [x] T005 Tidy
    - [ ] T006 Release
"""


def build_checklist_files(*lines):
    return {"tasks.md": "\n".join(f"- [ ] {line}" for line in lines)}


def test_phases_headings_and_tasks_that_share_a_file_run_sequentially(imports):
    result = imports({"shop/tasks.md": FEATURE_TASKS})
    assert result.edges == {
        "T001": [],
        "T002": [],
        "T003": [],
        "T003a": ["T002"],
        "T004": ["T002", "T003", "T003a"],
        "T005": [],
        "T006": ["T004"],
    }
    assert [name for name, task in result.tasks.items() if task.finished] == ["T001", "T005"]
    assert "T003a waits for T002 despite [P], since both name cart_test.py" in result.notes


def test_a_prompt_includes_the_task_its_phase_and_the_design_files(imports):
    task = imports({"shop/tasks.md": FEATURE_TASKS, "shop/plan.md": "The plan"}).tasks["T004"]
    assert task.title == "[US1] Show {{ item }} in cart.html"
    assert task.description.startswith(task.title)
    assert task.description.endswith("## Phase 2: Cart\n\n**Goal**: People can buy.")
    assert task.context == (str(Path("shop/plan.md").absolute()),)


def test_grouping_creates_one_task_per_phase(imports):
    result = imports({"shop/tasks.md": FEATURE_TASKS}, by_phase=True)
    assert result.edges == {"phase-1": [], "phase-2": [], "phase-3": ["phase-2"]}
    assert [task.finished for task in result.tasks.values()] == [True, False, False]
    assert result.tasks["phase-3"].description.endswith("- [x] T005 Tidy\n- [ ] T006 Release")


@pytest.mark.parametrize(
    ("dependency_text", "expected"),
    [
        ("(depends on T013-T015)", ["T013", "T013a", "T014", "T015"]),
        ("Depends on **T014\N{EN DASH}T015**.", ["T014", "T015"]),
        ("\n  **Dependencies**: T013 (models), and T015", ["T013", "T015"]),
        ("like T013 (depends on T014)", ["T014"]),
        ("\n\n## Dependencies\n- T016 depends on T013a\n- T014 blocks T016", ["T013a", "T014"]),
        ("(does not depend on T013)", []),
        ("(depends on T099)", []),
        ("\n\n## Example\n```\nT016 depends on T013\n```", []),
    ],
)
def test_dependencies_are_inferred_from_text(imports, dependency_text, expected):
    files = build_checklist_files(
        "T013 [P] a", "T013a [P] b", "T014 [P] c", "T015 [P] d", f"T016 [P] e {dependency_text}"
    )
    assert imports(files).edges == {"T013": [], "T013a": [], "T014": [], "T015": [], "T016": expected}


def test_an_explicit_dependency_overrides_the_file_order(imports):
    result = imports(build_checklist_files("T001 a (depends on T002)", "T002 b", "T003 c"))
    assert result.edges == {"T002": [], "T001": ["T002"], "T003": ["T001"]}


def test_same_named_files_in_different_directories_do_not_conflict(imports):
    result = imports(
        build_checklist_files("T001 [P] a/x.py", "T002 [P] a/[id]/x.py", r"T003 [P] src\A\x.py.")
    )
    assert result.edges == {"T001": [], "T002": [], "T003": ["T001"]}


def test_ansi_escape_sequences_do_not_hide_tasks(imports):
    text = "- [ ] T001 a\n\x1b[1;32m- [x] T002\x1b[0m b\n\x1b[2K\x1b[1G- [ ] T003\x1b(B\x1b[m c"
    result = imports({"tasks.md": text})
    assert {name: (task.title, task.finished) for name, task in result.tasks.items()} == {
        "T001": ("a", False),
        "T002": ("b", True),
        "T003": ("c", False),
    }


def test_a_duplicate_id_keeps_both_tasks(imports):
    result = imports(build_checklist_files("T001 a", "T002 b", "T001 c (depends on T002)"))
    assert result.edges == {"T001": [], "T002": ["T001"], "T001-2": ["T002"]}


@pytest.mark.parametrize(
    "layout",
    [
        "* [{}] T00{}: Go",
        "1. [{}] `T00{}` Go",
        "\t- [{}] [T00{}] Go  \r",
        "- [{}] __T00{}__ Go",
        "### [{}] T00{} - Go",
    ],
)
def test_alternative_layouts_produce_the_same_tasks(imports, layout):
    tasks = imports({"tasks.md": f"# Tasks\n{layout.format('x', 1)}\n{layout.format(' ', 2)}\n"}).tasks
    assert [(task.id, task.title, task.finished) for task in tasks.values()] == [
        ("T001", "Go", True),
        ("T002", "Go", False),
    ]


def test_unrecognized_task_lines_are_reported(imports):
    result = imports({"tasks.md": "- [ ] ~~T001 a~~\n- [~] T002 b\n- [WIP] T003 c\n- [ ] Tidy\n"})
    assert {name: task.finished for name, task in result.tasks.items()} == {"T001": True, "T002": False}
    assert "tasks.md:3: DROPPED: ids that are mentioned, but are not tasks: T003" in result.notes
    assert "tasks.md:4: DROPPED: the checkbox" in result.notes


def test_a_deferred_task_requires_approval(imports):
    tasks = imports({"tasks.md": "- [ ] T001 a\n- [-] T002 b\n"}).tasks
    assert [task.approval for task in tasks.values()] == [False, True]


def test_headings_are_the_tasks_of_a_file_without_checkboxes(imports):
    tasks = imports({"tasks.md": "## Phase 1\n### T001: Plan ✅\n### T002: Build\n\nIn app.py.\n"}).tasks
    assert tasks["T001"].finished
    assert tasks["T002"].description == "Build\n\nIn app.py.\n\n## Phase 1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Tasks\n- [ ] No id\n", (None, "NO_TASKS")),
        ("- [ ] T001 a\n```\n- [ ] T002 b\n", (2, "SYNTAX")),
        ("- [ ] T001 depends on T002\n- [ ] T002 depends on T001\n", (1, "CYCLE")),
    ],
)
def test_an_invalid_task_list_is_rejected(imports, text, expected):
    assert get_lines_and_codes(capture_diagnostics(imports, {"tasks.md": text})) == [expected]
