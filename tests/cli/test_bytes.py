"""Tests of file names and arguments that are not valid UTF-8."""

import os

import pytest

LATIN1_NAME = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    "arguments",
    [
        ["g.yaml", "--key", LATIN1_NAME],
        [f"{LATIN1_NAME}.yaml"],
        ["g.yaml", "--workspace", LATIN1_NAME],
        ["g.yaml", "--project", LATIN1_NAME],
    ],
)
def test_a_non_utf8_argument_is_rejected_and_named_in_the_error(cli_runner, arguments):
    (cli_runner.directory / LATIN1_NAME).mkdir()
    for name in ("g", LATIN1_NAME):
        cli_runner.write_file(f"{name}.yaml", "- {id: a, run: touch ran}")
    stderr = cli_runner.run_command("run", *arguments, status=2).stderr
    assert ("BAD_CHARACTER" in stderr, r"caf\udce9" in stderr, cli_runner.run_json("status")) == (
        True,
        True,
        [],
    )
