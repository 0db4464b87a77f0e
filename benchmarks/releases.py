"""The command lines of this checkout and of release 0.1.0, for benchmarks that compare the two."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BASELINE_COMMIT = "d05e79a"
_OMITTED_VARIABLES = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
"""Each release must import its own code, from cached bytecode."""


@dataclass(frozen=True)
class Release:
    name: str
    python: Path

    def run_cli(self, home: Path, working_directory: Path, *arguments: str) -> Any:
        """Run the CLI with `arguments` on `home` in `working_directory`, and return its JSON output whatever
        the exit status.
        """
        environment = {name: value for name, value in os.environ.items() if name not in _OMITTED_VARIABLES}
        process = subprocess.run(
            [self.python, "-m", "watchbill", *arguments, "--json"],
            cwd=working_directory,
            env=environment | {"WATCHBILL_HOME": str(home)},
            capture_output=True,
            text=True,
            check=False,
        )
        if not process.stdout or process.returncode == 2:
            raise RuntimeError(f"{self.name}: {arguments} failed: {process.stdout}{process.stderr}")
        return json.loads(process.stdout)

    @contextmanager
    def start_engine(self, home: Path) -> Iterator[None]:
        """Run an engine on `home` for the duration of the context."""
        self.run_cli(home, home.parent, "engine", "start")
        try:
            yield
        finally:
            self.run_cli(home, home.parent, "engine", "stop")


CURRENT_RELEASE = Release("current", Path(sys.executable))


def extract_baseline(directory: Path) -> Release:
    """Extract `BASELINE_COMMIT` from this repository's history into the new `directory`, with an interpreter
    that imports it and this environment's libraries.
    """
    directory.mkdir()
    archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    # Its engine is started with `sys.executable`, which must find the same release.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / ".venv"], check=True)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    next(directory.glob(".venv/lib/*/site-packages")).joinpath("release.pth").write_text(
        "\n".join([str(directory / "engine"), *libraries])
    )
    for root in (directory, Path(__file__).parents[1]):
        subprocess.run([sys.executable, "-m", "compileall", "-q", root / "engine"], check=True)
    return Release(BASELINE_COMMIT, directory / ".venv/bin/python")
