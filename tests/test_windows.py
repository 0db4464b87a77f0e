"""On Windows, every entry point reports that WSL is required."""

import json
import subprocess
import sys

import pytest

EMULATION = """
import runpy, sys
sys.platform = "win32"
sys.modules.update(fcntl=None, pwd=None)
"""


def run_on_windows(source, *arguments):
    command = [sys.executable, "-c", EMULATION + source, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    "source", ["runpy.run_module('watchbill')", "from watchbill.cli.main import main; main()"]
)
def test_the_cli_prints_one_line_that_names_wsl(source):
    result = run_on_windows(source, "status", "--json")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "WSL" in line) == (1, True)
    assert json.loads(result.stdout)["errors"][0]["code"] == "UNSUPPORTED_PLATFORM"


@pytest.mark.parametrize("name", ["Engine", "connect", "Call"])
def test_the_python_api_raises_an_error_that_names_wsl(name):
    source = (
        f"import watchbill\ntry: watchbill.{name}\nexcept watchbill.WatchbillError as error: print(error)"
    )
    assert "WSL" in run_on_windows(source).stdout
