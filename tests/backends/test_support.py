"""Tests that the harness isolates the real program from the network, and lets a team share one scripted
model.
"""

import socket
import subprocess

import pytest

from tests.support.model_server import TextReply


def test_a_test_with_a_namespace_has_no_route_but_loopback(loopback_only):
    if not loopback_only:
        pytest.skip("this user may not make a network namespace; try `unshare -rn uv run pytest`")
    routes = subprocess.run(["ip", "route"], capture_output=True, text=True, check=True)
    assert routes.stdout == ""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        pass


def test_a_prompt_that_quotes_another_task_gets_its_own_script(claude, real_claude):
    real_claude.model.add_script("[survey]", TextReply("Surveyed."))
    real_claude.model.add_script(
        "[chart]", lambda request: TextReply(f"Charted: {'reef' in request.prompt}.")
    )
    assert claude.run_turn("[chart] Use this from [survey]: a reef.").result.output == b"Charted: True."
