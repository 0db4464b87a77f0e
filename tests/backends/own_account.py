"""A manual run of the contract suite's success case on a hosted model, with the user's own login.

Usage: `uv run python -m tests.backends.own_account BACKEND`

A run costs a few cents. No test runs this script.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HAPPY_PATH_TASKS = [
    {
        "id": "greet",
        "title": "[greet] Create greeting.txt with the one line: hello world",
        "checks": "grep -x 'hello world' greeting.txt",
    },
    {"id": "tell", "run": 'cat "$WATCHBILL_OUTPUTS/greet"', "dependencies": "greet"},
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", help="one that needs no entry in watchbill.yaml, such as codex")
    settings = {"backend": parser.parse_args().backend, "defaults": {"maxCost": 1, "maxRetriesPerTask": 0}}
    root = Path(tempfile.mkdtemp(prefix="watchbill-"))
    project, home = root / "project", root / "home"
    project.mkdir()
    (project / "watchbill.yaml").write_text(json.dumps(settings))
    (project / "graph.json").write_text(json.dumps(HAPPY_PATH_TASKS))
    print(f"To look into this run afterwards, set WATCHBILL_HOME={home}", flush=True)
    command = [sys.executable, "-m", "watchbill", "run", "graph.json"]
    return subprocess.call(command, cwd=project, env={**os.environ, "WATCHBILL_HOME": str(home)})


if __name__ == "__main__":
    sys.exit(main())
