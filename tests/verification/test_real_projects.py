"""End-to-end runs on real projects, with only a check configured.

The real Claude Code runs the project's tests in its sandbox. Packages are installed once, into a cache,
before network access is disabled.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.isolated_agent import skip_or_fail_test
from tests.support.model_server import Call, TextReply
from tests.support.repositories import commit_files, run_graph, run_shell

CLICK_REQUIREMENT = "click==8.3.1"
WORKSPACE = {
    ".gitignore": "node_modules/\nlib/\n",
    "package.json": {"private": True, "workspaces": ["packages/*"], "scripts": {"test": "node --test"}},
    "packages/numbers/package.json": {
        "name": "@example/numbers",
        "version": "1.0.0",
        "dependencies": {"is-number": "7.0.0"},
    },
    "packages/numbers/index.js": 'exports.add = (a, b) => (require("is-number")(a) ? a + b : 0);\n',
    "packages/app/package.json": {
        "name": "@example/app",
        "version": "1.0.0",
        "dependencies": {"@example/numbers": "1.0.0"},
    },
    "packages/app/add.test.js": 'const { add } = require("@example/numbers");\n'
    'require("node:test")("adds", () => require("assert").equal(add(1, 2), 3));\n',
}


@dataclass
class Project:
    check: str
    passed_text: str
    source_file: str
    correct_line: str
    breaking_line: str
    env: dict
    """The variables that activate the project's environment in the user's shell."""


def install_click(cli_runner, git, cache):
    download = [
        "uv",
        "tool",
        "run",
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--no-binary=click",
        CLICK_REQUIREMENT,
    ]
    subprocess.run(download, cwd=cli_runner.directory.parent, check=True)
    with tarfile.open(next(cli_runner.directory.parent.glob("click-*.tar.gz"))) as archive:
        archive.extractall(cli_runner.directory.parent, filter="data")
    shutil.copytree(
        next(cli_runner.directory.parent.glob("click-*/")), cli_runner.directory, dirs_exist_ok=True
    )
    commit_files(cli_runner, git, {".gitignore": "__pycache__/\n"})
    env = {"UV_CACHE_DIR": str(cache), "UV_PYTHON": os.path.realpath(sys.executable)}
    # Click depends on another version of uv, which is first on the user's PATH and has its own cache format.
    install = "unset VIRTUAL_ENV; uv sync -q --frozen; .venv/bin/uv sync -q --frozen --reinstall"
    run_shell(cli_runner, install, {**os.environ, **env})
    env |= {
        "UV_OFFLINE": "1",
        "VIRTUAL_ENV": f"{cli_runner.directory}/.venv",
        "PATH": f"{cli_runner.directory}/.venv/bin",
    }
    check = "pytest -q tests/test_basic.py tests/test_types.py"
    return Project(check, " passed", "src/click/utils.py", "ANSWER = 42", "syntax error", env)


def install_workspace(cli_runner, git, cache):
    commit_files(cli_runner, git, WORKSPACE)
    env = {"npm_config_cache": str(cache)}
    run_shell(cli_runner, "npm install --silent && npm ci --silent", {**os.environ, **env})
    commit_files(cli_runner, git, {})
    env |= {"npm_config_offline": "true", "PATH": f"{cli_runner.directory}/node_modules/.bin"}
    return Project(
        "npm test", "pass 1", "packages/numbers/index.js", "exports.x = 1;", "exports.add = () => 0;", env
    )


@pytest.fixture(params=[install_click, install_workspace], ids=["click", "npm workspace"])
def project(request, cli_runner, git, tmp_path):
    if missing := [name for name in ("uv", "node", "npm") if not shutil.which(name)]:
        skip_or_fail_test(f"install {' and '.join(missing)}")
    return request.param(cli_runner, git, tmp_path / "cache")


def test_a_correct_change_is_merged_and_a_breaking_one_is_not(project, cli_runner, git, real_claude):
    for name in ("uv", "node", "npm"):
        (real_claude.bin / name).symlink_to(find_real_program(name))
    cli_runner.env = {**real_claude.env, **project.env, "PATH": f"{project.env['PATH']}:{real_claude.bin}"}
    runs = {}
    for marker, line in (("[break]", project.breaking_line), ("[extend]", project.correct_line)):
        command = f"echo '{line}' >> {project.source_file}; {project.check}"
        script = real_claude.model.add_script(
            marker, Call("Bash", command=command), TextReply("All tests pass.")
        )
        run = runs[marker] = run_graph(cli_runner, [{"title": marker, "checks": project.check, "retries": 0}])
        assert ("inferred from" in run["stderr"], run["warnings"]) == (True, [])
        (agents_test_output,) = script.requests[-1].tool_results
        assert (project.passed_text in agents_test_output) == (marker == "[extend]"), agents_test_output

    broken_run, correct_run = runs.values()
    assert (broken_run["state"], broken_run["tickets"][0]["reason"][:12]) == ("failed", "CHECK_FAILED")
    assert git("rev-parse", broken_run["branch"]) == git("rev-parse", "main")
    assert correct_run["state"] == "done", json.dumps(correct_run)
    cli_runner.run_command("merge", correct_run["id"])
    assert cli_runner.read_lines(project.source_file)[-1] == project.correct_line
    assert project.passed_text in run_shell(cli_runner, project.check, cli_runner.env)


def find_real_program(name):
    """Return the executable `name` behind any version manager's shim, which would not work on the test's
    short PATH.
    """
    path = Path(shutil.which(name))
    if path.parent.name != "shims":
        return path
    return subprocess.check_output([path.parents[1] / "bin/pyenv", "which", name], text=True).strip()
