"""Tests of the estimate of the remaining time in each interface."""

import os
import pty
import re

import httpx2

from tests.support.cli_runner import TIMEOUT_SECONDS, build_barrier_command
from watchbill.cli.formatting import format_time_left
from watchbill.runtime.engine_lock import find_engine

GRAPH = [{"id": "a", "run": f"{build_barrier_command()}; rm go"}]


def test_status_and_http_show_an_estimate_only_if_an_earlier_run_is_a_basis(cli_runner):
    def list_estimates(run_id):
        """Return whether each interface shows an estimate for the run `run_id`."""
        outputs = [cli_runner.run_command("status", *arguments).stdout for arguments in ([run_id], [])]
        address = find_engine(cli_runner.home)
        response = httpx2.get(
            f"{address.url}/api/runs/{run_id}",
            headers={"Authorization": f"Bearer {address.token}"},
            trust_env=False,
            timeout=TIMEOUT_SECONDS,
        )
        documents = [cli_runner.run_json("status", run_id), response.json()]
        return [
            *(bool(re.search(r"; about \w+ left", output)) for output in outputs),
            *(document["secondsLeft"] is not None for document in documents),
        ]

    for has_estimate in (False, True):
        run_id = cli_runner.submit_graph(GRAPH)
        assert list_estimates(run_id) == [has_estimate] * 4
        cli_runner.write_file("go", "")
        assert cli_runner.run_json("wait", run_id)["secondsLeft"] is None


def test_the_live_progress_line_shows_the_estimate(cli_runner):
    graph_path = cli_runner.write_file("graph.json", GRAPH)
    cli_runner.write_file("go", "")
    cli_runner.run_command("run", graph_path)
    master_fd, slave_fd = pty.openpty()
    process = cli_runner.start_command("run", graph_path, stdout=slave_fd, env={"TERM": "xterm"})
    os.close(slave_fd)
    with open(master_fd, "rb", buffering=0) as terminal:
        output = ""
        while "Ctrl-C stops the run" not in output:
            output += terminal.read(65536).decode(errors="replace")
        process.kill()
    assert re.search(r"1 running . about \w+ left . Ctrl-C", output)


def test_a_long_estimate_is_rounded_to_minutes():
    assert [format_time_left(seconds, "") for seconds in (None, 45, 95, 151, 7290)] == [
        "",
        "about 45s left",
        "about 1m35s left",
        "about 3m left",
        "about 2h2m left",
    ]
