"""Helpers that commit a project's files and run a graph on them."""

import json
import subprocess

from tests.support.cli_runner import TIMEOUT_SECONDS


def commit_files(cli_runner, git, files):
    """Write and commit `files`, a mapping from name to content.

    A file that starts with `#!` is made executable.
    """
    for name, text in files.items():
        path = cli_runner.write_file(name, text)
        if isinstance(text, str) and text.startswith("#!"):
            path.chmod(0o755)
    git("add", "--all")
    git("commit", "--quiet", "--allow-empty", "-m", "Add files")


def configure_worker(cli_runner, script, **settings):
    """Make `script`, which is stored outside the repository, the project's backend."""
    path = cli_runner.write_file("../worker.sh", script)
    backends = {"script": {"type": "command", "command": ["sh", str(path)]}}
    cli_runner.write_file("watchbill.yaml", {"backend": "script", "backends": backends, **settings})


def run_graph(cli_runner, graph, env=None):
    """Run `graph` and return the run's JSON, even if it failed, with the command's stderr under the key
    `stderr`.
    """
    process = cli_runner.start_command(
        "run", cli_runner.write_file("../graph.json", graph), "--json", env=env
    )
    stdout, stderr = process.communicate(timeout=4 * TIMEOUT_SECONDS)
    assert process.returncode in (0, 1, 3), stdout + stderr
    return {**json.loads(stdout), "stderr": stderr}


def run_shell(cli_runner, script, env=None):
    return subprocess.run(
        ["sh", "-ec", script],
        cwd=cli_runner.directory,
        env=env,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout
