import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.catalog.projects import capture_diagnostics, write_files
from watchbill import resources
from watchbill.catalog.project import load_project
from watchbill.graphs.builtin import list_builtin_graphs, locate_graph
from watchbill.graphs.for_each import expand_task, parse_items
from watchbill.graphs.plan import build_task_variables, get_input_variable_name
from watchbill.graphs.planner import check_graph, plan_graph
from watchbill.graphs.subgraphs import instantiate_subgraph


@pytest.fixture(autouse=True)
def project_root(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "mine", {"watchbill.yaml": "backend: claude"})
    monkeypatch.chdir(directory)
    return directory


def plan_builtin_graph(name, **inputs):
    path = locate_graph(name)
    return plan_graph(path, load_project(near=path), inputs=inputs, workspace=None, env={}).plan


def run_shell_command(plan, command, **variables):
    inputs = {get_input_variable_name(name): value for name, value in plan.inputs.items()}
    return subprocess.run(command, shell=True, env=os.environ | inputs | variables, capture_output=True)


def test_every_built_in_graph_is_valid():
    graphs = list_builtin_graphs()
    warnings = {name: check_graph(path, load_project(), env={}).warnings for name, path in graphs.items()}
    assert warnings == dict.fromkeys(("feature", "fix", "migrate", "polish", "triage"), ())


def test_a_file_shadows_a_built_in_graph_but_a_directory_does_not(project_root):
    write_files(project_root, {"fix": "", "feature/notes": ""})
    assert [locate_graph(name) for name in ("fix", "./migrate", "x.yaml")] == [
        *map(Path, ("fix", "migrate", "x.yaml"))
    ]
    assert locate_graph("feature") == list_builtin_graphs()["feature"]
    assert "did you mean 'migrate'?" in capture_diagnostics(locate_graph, "migarte")[0].message


def test_a_built_in_graph_uses_the_users_project_when_installed_inside_another(
    project_root, tmp_path, monkeypatch
):
    other_project, get_resource_directory = (
        write_files(tmp_path / "other", {"watchbill.yaml": ""}),
        resources.get_resource_directory,
    )
    graphs = shutil.copytree(get_resource_directory("graphs"), other_project / "venv/graphs")
    monkeypatch.setattr(
        resources,
        "get_resource_directory",
        lambda name: graphs if name == "graphs" else get_resource_directory(name),
    )
    plan = plan_builtin_graph("fix", check="true")
    assert (plan.name, plan.project, plan.workspace) == ("fix", str(project_root), str(project_root))


def test_a_feature_is_approved_after_its_plan_and_then_reviewed():
    _, build = plan_builtin_graph("feature", feature="Export as CSV").tasks
    assert (build.dependencies, build.approval, build.reviewer) == (("plan",), True, "review")
    assert "Export as CSV" in build.description


@pytest.mark.parametrize(("check", "when", "checked"), [("true", 1, 0), ("echo 'a b' && exit 3", 0, 3)])
def test_the_fix_task_starts_only_if_the_check_fails(check, when, checked):
    plan = plan_builtin_graph("fix", check=check)
    [task] = plan.tasks
    assert [
        run_shell_command(plan, command).returncode for command in (task.when, task.checks[0].command)
    ] == [
        when,
        checked,
    ]


def test_a_migration_checks_each_package_separately(project_root):
    write_files(project_root, {"packages/a b/moved": "", "packages/c/old": ""})
    plan = plan_builtin_graph("migrate", change="Move", check='test -f "$WATCHBILL_ITEM/moved"')
    listing, migration = plan.tasks
    packages = expand_task(migration, parse_items(run_shell_command(plan, listing.target).stdout))
    tasks = [instantiate_subgraph(package, plan.inputs, 1)[0] for package in packages]
    assert {
        task.title: run_shell_command(
            plan, task.checks[0].command, **build_task_variables(plan, task)
        ).returncode
        for task in tasks
    } == {"Migrate packages/a b/": 0, "Migrate packages/c/": 1}
