"""Tests that a turn connects to the engine's tools regardless of the proxy in the user's environment."""

import pytest

from tests.support.model_server import ModelServer, TextReply
from watchbill.backends.proxies import exclude_from_proxy

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


@pytest.mark.parametrize("spell", [str.upper, str.lower])
def test_each_program_bypasses_the_proxy_for_engine_tools(cli_runner, machine, program, configure, spell):
    """Verify that `program` reaches the engine's tools although the proxy responds with 404, as a remote
    proxy would.
    """
    configure()
    with ModelServer() as proxy:
        cli_runner.env = {name: value for name, value in machine.env.items() if not name.endswith("_PROXY")}
        cli_runner.env |= {spell(name): proxy.url for name in PROXY_VARIABLES} | {
            spell("NO_PROXY"): "intranet.example"
        }
        call = program.build_mcp_call("watchbill", "report", kind="blocked", text="The tool was reached.")
        machine.model.add_script("[task]", call, TextReply("Done."))
        run = cli_runner.run_json("run", cli_runner.write_file("graph.json", [{"title": "[task]"}]), status=3)
    assert run["tickets"][0]["reason"] == "BLOCKED: The tool was reached."


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"https_proxy": "p"}, "127.0.0.1"),
        ({"ALL_PROXY": "p", "NO_PROXY": "a, b", "no_proxy": "b,c"}, "a,b,c,127.0.0.1"),
        ({"HTTP_PROXY": "p", "no_proxy": "*"}, "*"),
        ({}, None),
    ],
)
def test_the_users_proxy_exclusions_are_preserved(env, expected):
    result = exclude_from_proxy(env, "http://127.0.0.1:4000/mcp")
    assert result.get("NO_PROXY") == result.get("no_proxy") == expected
