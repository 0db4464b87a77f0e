"""Release 0.1.0, extracted from the repository's history."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.isolated_agent import skip_or_fail_test
from watchbill.home import DATABASE_URL_VARIABLE

RELEASE_COMMIT = "d05e79a"


class PreviousRelease:
    def __init__(self, python):
        self._python = python

    def run_cli(self, *arguments):
        """Run its CLI in the current directory, and return the JSON output whatever the exit status."""
        command = [self._python, "-m", "watchbill", *arguments, "--json"]
        process = subprocess.run(command, capture_output=True, check=False)
        assert process.stdout, process.stderr
        return json.loads(process.stdout)

    def call_function(self, name, *arguments):
        """Return the result of the function `name` of `format_1/release_script.py`."""
        script = Path(__file__).parent / "format_1/release_script.py"
        return pickle.loads(subprocess.check_output([self._python, script, name, *map(str, arguments)]))


@pytest.fixture(scope="session")
def previous_release(tmp_path_factory):
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    if archive.returncode:
        skip_or_fail_test(f"this clone lacks commit {RELEASE_COMMIT}; run `git fetch --unshallow`")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    # Its engine is started with `sys.executable`, which must find the same release.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", source / ".venv"], check=True)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    next(source.glob(".venv/lib/*/site-packages")).joinpath("release.pth").write_text(
        "\n".join([str(source / "engine"), str(source), *libraries])
    )
    return PreviousRelease(source / ".venv/bin/python")


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger_location(request, home, monkeypatch):
    """The path or URL of the ledger of `home`, which does not exist yet."""
    home.create_directories()
    if request.param == "sqlite":
        return str(home.ledger_path)
    monkeypatch.setenv(DATABASE_URL_VARIABLE, url := request.getfixturevalue("postgres").create_database())
    return url
