"""The worktree pool in whole runs, with real package managers."""

import os
import shutil
import threading

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task, wait_until
from tests.support.repositories import commit_files, configure_worker, run_graph, run_shell
from watchbill import Engine
from watchbill.provisioning import trash

SETUP_COMMAND = "mkdir node_modules; echo $PWD > node_modules/path; echo >> $WATCHBILL_CHECKOUT/../setups"
# A build backend without dependencies, so that `uv` needs no network. It logs each build.
BUILD_BACKEND = """import os, zipfile
def build_editable(directory, *arguments, **options):
    print(file=open(os.environ["BUILD_LOG"], "a"))
    files = {
        "app.pth": os.path.abspath("src"),
        "app-1.dist-info/METADATA": "Metadata-Version: 2.1\\nName: app\\nVersion: 1\\n",
        "app-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        "app-1.dist-info/entry_points.txt": "[console_scripts]\\napp = app:main\\n",
        "app-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(f"{directory}/app-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "app-1-py3-none-any.whl"
"""
PYPROJECT = """[project]
name = "app"
version = "1"
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""


def get_pool_directory(cli_runner, run_id):
    return cli_runner.home.get_run_build_directory(run_id) / "pool"


def build_chain(task_count, **fields):
    return [
        {"id": f"task{index}", "dependencies": [f"task{index - 1}"] if index else [], **fields}
        for index in range(task_count)
    ]


def test_a_run_reuses_one_setup_and_deletes_its_pool_but_not_a_failed_tasks_worktree(cli_runner, git):
    agent_script = 'test "$(ls node_modules)" = path && touch node_modules/added && pwd > $WATCHBILL_TASK'
    configure_worker(cli_runner, agent_script, setup=SETUP_COMMAND)
    commit_files(cli_runner, git, {".gitignore": "node_modules"})
    tasks = build_chain(4, retries=0, checks='grep -x "$PWD" node_modules/path && ! test -e task3')
    run = run_graph(cli_runner, tasks)
    assert [*get_ticket_states(run).values()] == ["done", "done", "done", "failed"]
    assert len(cli_runner.read_lines("../setups")) == 1
    assert not get_pool_directory(cli_runner, run["id"]).exists()
    for task_id, ticket in index_tickets_by_task(run).items():
        path = cli_runner.home.get_worktree_path(run["id"], ticket["id"])
        if task_id == "task3":
            assert (path / "node_modules/path").read_text() == (path / "task3").read_text() == f"{path}\n"
        else:
            assert git("show", f"{run['branch']}:{task_id}") == str(path)
    cli_runner.run_command("prune", "--older-than", "0s", "--force")
    assert cli_runner.home.list_runs_with_worktrees() == set()


async def test_a_run_ends_before_its_pool_is_deleted_and_the_engine_waits_for_that(
    cli_runner, git, monkeypatch
):
    configure_worker(cli_runner, "touch $WATCHBILL_TASK", setup=SETUP_COMMAND)
    commit_files(cli_runner, git, {".gitignore": "node_modules"})
    has_run_ended, delete_directory = threading.Event(), trash._delete_large_directory
    monkeypatch.setattr(
        trash, "_delete_large_directory", lambda path: has_run_ended.wait(60) and delete_directory(path)
    )
    async with Engine(cli_runner.home.path) as engine:
        run = await engine.run(build_chain(1), project=cli_runner.directory)
        remaining_files = [*cli_runner.home.trash_directory.rglob("node_modules/path")]
        has_run_ended.set()
    assert (run.state, len(remaining_files)) == ("done", 1)
    assert [*cli_runner.home.trash_directory.iterdir()] == []


def test_the_pool_survives_a_crash_and_stop_deletes_it(cli_runner, git):
    configure_worker(cli_runner, "touch $WATCHBILL_TASK", setup=SETUP_COMMAND)
    commit_files(cli_runner, git, {".gitignore": "node_modules"})
    tasks = build_chain(3)
    tasks[1]["approval"] = tasks[2]["approval"] = True
    run_id = run_graph(cli_runner, tasks)["id"]
    pool_directory = get_pool_directory(cli_runner, run_id)
    cli_runner.run_command("engine", "start")
    cli_runner.kill_engine()
    cli_runner.run_command("approve", f"{run_id}/task1")
    wait_until(lambda: get_ticket_states(cli_runner.run_json("status", run_id))["task1"] == "done")
    assert (len(cli_runner.read_lines("../setups")), len([*pool_directory.glob("*.slot")])) == (1, 1)
    cli_runner.run_command("stop", run_id)
    wait_until(lambda: not pool_directory.exists())


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_a_reused_virtual_environment_runs_its_own_worktrees_code_without_a_rebuild(cli_runner, git):
    agent_script = """echo "def main(): print('$WATCHBILL_TASK', __file__)" > src/app.py"""
    configure_worker(cli_runner, agent_script)
    env = {
        "BUILD_LOG": str(cli_runner.directory.parent / "builds"),
        "UV_CACHE_DIR": str(cli_runner.directory.parent / "uv-cache"),
        "UV_OFFLINE": "1",
    }
    files = {"pyproject.toml": PYPROJECT, "backend.py": BUILD_BACKEND, "src/app.py": ""}
    commit_files(cli_runner, git, {".gitignore": "__pycache__", **files})
    run_shell(cli_runner, "uv lock --quiet; git add .; git commit -qm Lock", os.environ | env)
    check = 'test "$(env -u PYTHONPATH uv run --frozen app)" = "$WATCHBILL_TASK $PWD/src/app.py"'
    run = run_graph(cli_runner, build_chain(3, retries=0, checks=[{"run": check, "once": True}]), env)
    assert (run["state"], run["warnings"], len(cli_runner.read_lines("../builds"))) == ("done", [], 1)
