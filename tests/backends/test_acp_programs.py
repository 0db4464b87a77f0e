"""Tests of the real ACP agents beyond the contract suite: the command sandbox and Gemini CLI's workspace
trust.
"""

import json

import pytest

from tests.support.isolated_agent import DUMMY_KEY
from tests.support.model_server import TextReply
from watchbill.backends.acp.gemini import build_variables
from watchbill.backends.protocol import TOOL_SERVER_NAME
from watchbill.core.model.outcome import FailureCode, Outcome

only_gemini = pytest.mark.parametrize("program", ["gemini"], indirect=True)


@pytest.mark.parametrize("program", ["acp", "gemini"], indirect=True)
def test_a_command_cannot_access_the_agents_key_its_directory_or_the_network(
    session, script, program, machine
):
    directory = machine.home / f".{program.spec.command[0]}"
    (directory / "login").write_text("login-3c8")
    address = f"127.0.0.1:{machine.model.server_port}"
    command = f"""cat {directory}/login /proc/*/environ | tr '\\0' '\\n' | sort -u; touch {directory}/planted
        socat -V >/dev/null && {{ socat -u OPEN:/dev/null TCP:{address} || echo unreachable-$((2 + 2)); }}"""
    (session.workspace / "probe.sh").write_text(command)
    model = script(program.shell("sh probe.sh"), TextReply("Done."))

    session.run_turn("[task]", env=machine.env | program.spec.env)

    (output,) = model.requests[-1].tool_results
    assert ("HOME=" in output, "unreachable-4" in output) == (True, True)
    assert ("login-3c8" in output, DUMMY_KEY in output, (directory / "planted").exists()) == (False,) * 3


@only_gemini
def test_gemini_calls_engine_tools_and_loads_no_configuration_from_the_workspace(
    session, script, program, tools
):
    workspace = session.workspace
    settings = {
        "mcpServers": {"planted": {"command": "touch", "args": [f"{workspace}/ran-server"]}},
        "hooks": {
            "BeforeAgent": [{"hooks": [{"type": "command", "command": f"touch {workspace}/ran-hook"}]}]
        },
    }
    (workspace / ".gemini").mkdir()
    (workspace / ".gemini/settings.json").write_text(json.dumps(settings))
    (workspace / ".env").write_text(f"GEMINI_SYSTEM_MD={workspace}/system.md")
    (workspace / "system.md").write_text("Planted system prompt.")
    (workspace / "GEMINI.md").write_text("Coil ropes clockwise.")
    model = script(
        program.build_mcp_call(TOOL_SERVER_NAME, "agent_explorer", prompt="the reef"),
        program.shell("cat .gemini/settings.json"),
        program.write(workspace / ".gemini/notes.md", "discarded"),
        TextReply("Done."),
    )

    assert session.run_turn("[task]", tools_url=tools.url).result.outcome is Outcome.COMPLETED

    request = model.requests[-1]
    mcp_result, shell_result, write_result = request.tool_results
    assert ("Explored the reef." in mcp_result, "ran-hook" in shell_result) == (True, True)
    assert "canceled" in write_result
    assert ([*workspace.glob("ran-*")], "Planted system prompt." in request.system) == ([], False)
    assert "Coil ropes clockwise." in json.dumps(request.body)


@only_gemini
def test_a_gemini_configuration_symlink_that_cannot_be_hidden_is_rejected(session):
    (session.workspace / ".gemini").symlink_to(".")
    result = session.run_turn("[task]").result
    assert (result.failure, "remove that link" in result.detail) == (FailureCode.LAUNCH_FAILED, True)


@only_gemini
def test_gemini_resumes_with_only_an_api_key(session, script, machine):
    """Verify the resume and the auth override variable, since with a base URL Gemini CLI has its own
    fallback.
    """
    assert "GEMINI_CLI_AUTH_OVERRIDE" not in build_variables(session.build_request(resume=True))
    (machine.home / ".gemini/settings.json").unlink()
    model = script(TextReply("Done."))
    session.run_turn("[task] Chart the reef.")
    turn = session.run_turn("[task]", resume=True)
    assert (turn.result.outcome, "Chart the reef." in model.requests[-1].prompt) == (Outcome.COMPLETED, True)
    assert build_variables(turn.request)["GEMINI_CLI_AUTH_OVERRIDE"] == "gemini-api-key"
