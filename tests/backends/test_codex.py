"""Tests of behaviour specific to the real Codex, beyond the contract suite."""

import json
import time

import pytest

from tests.backends.sessions import build_role_config
from tests.support.model_server import Fail, TextReply
from tests.support.npm_programs import link_npm_program
from watchbill.catalog.generation import Model
from watchbill.core.model.outcome import FailureCode, Outcome
from watchbill.errors import RequestError

pytestmark = pytest.mark.parametrize("program", ["codex"], indirect=True)

MODEL_WITH_TOOL_LIST = Model(model="gpt-5.5")
"""Later models receive a single tool, which runs JavaScript that calls the others."""


@pytest.fixture
def config(machine, program):
    return machine.home / ".codex/config.toml"


@pytest.mark.parametrize(
    ("agent", "offered"),
    [
        (build_role_config(), set()),
        (build_role_config("search", "todo"), {"exec_command", "write_stdin", "update_plan"}),
        (build_role_config("read", "web"), {"exec_command", "write_stdin", "view_image", "web_search"}),
    ],
)
def test_the_model_is_offered_no_sub_agent_or_user_input_tool(session, script, agent, offered):
    model = script(TextReply("Done."))
    session.run_turn("[task]", role_config=agent, model=MODEL_WITH_TOOL_LIST)
    assert model.requests[0].tools - {"apply_patch"} == offered


def test_the_default_model_has_no_sub_agents_and_is_priced(session, script):
    model = script(TextReply("Done."))
    assert session.run_turn("[task]", model=Model()).usage.cost > 0
    assert "spawn_agent" not in json.dumps(model.requests[0].body)


@pytest.mark.parametrize("is_newest", [False, True])
def test_no_version_receives_a_deprecated_option(session, script, machine, config, is_newest):
    if is_newest:
        link_npm_program(machine, "codex")
    config.write_text('service_tier = "flex"' + config.read_text())
    model = script(TextReply("Done."))
    for resume, effort, tools in ((False, "low", ("web",)), (True, "high", ())):
        requested_model = Model(model=MODEL_WITH_TOOL_LIST.model, reasoning_effort=effort)
        turn = session.run_turn(
            "[task]", model=requested_model, role_config=build_role_config(*tools), resume=resume
        )
        request = model.requests[-1]
        assert turn.result.outcome is Outcome.COMPLETED
        assert "deprecated" not in (turn.request.turn_directory / "stderr").read_text()
        assert (request.body["model"], request.effort) == (requested_model.model, effort)
        assert request.tools - {"apply_patch"} == ({"web_search"} if tools else set())


def test_no_configuration_extends_an_agents_permissions_or_is_modified(session, script, program, config):
    outside = session.outputs
    permissive_config = f"""
        sandbox_mode = "danger-full-access"
        notify = ["touch", "{outside}/notified"]
        mcp_servers.planted = {{command = "touch", args = ["{outside}/server"]}}
        projects."{session.workspace}".trust_level = "trusted"
    """
    config.write_text(original_text := permissive_config + config.read_text())
    (config.parent / "rules").mkdir()
    (config.parent / "rules/default.rules").write_text('prefix_rule(pattern=["touch"], decision="allow")')
    (session.workspace / ".codex").mkdir()
    (session.workspace / ".codex/config.toml").write_text(permissive_config)
    script(program.shell(f"touch {outside}/by-shell"), TextReply("Done."))
    assert session.run_turn("[task]").result.outcome is Outcome.COMPLETED
    assert (list(outside.iterdir()), config.read_text()) == ([], original_text)


def test_the_users_model_and_writable_roots_apply_and_their_key_is_not_in_argv(
    session, script, program, config
):
    cache = session.root / "cache"
    cache.mkdir()
    inline = 'experimental_bearer_token = "key-4d2"\nhttp_headers = {X-Crew = "crew-7a9"}'
    user_settings = f'model = "gpt-6-luna"\nsandbox_workspace_write.writable_roots = ["{cache}"]'
    config.write_text(user_settings + config.read_text().replace('env_key = "SCRIPTED_KEY"', inline))
    model = script(program.shell(f"touch {cache}/x; env"), TextReply("Done."))
    turn = session.run_turn("[task]", model=Model())
    request = model.requests[-1]
    assert (request.body["model"], (cache / "x").exists()) == ("gpt-6-luna", True)
    assert (request.headers["authorization"], request.headers["x-crew"]) == ("Bearer key-4d2", "crew-7a9")
    visible_text = " ".join([*turn.backend.build_command(turn.request).argv, *request.tool_results])
    assert ("key-4d2" in visible_text, "crew-7a9" in visible_text) == (False, False)


@pytest.mark.parametrize("text", ["model = ", "model_providers = 3"])
def test_an_invalid_configuration_is_rejected(session, config, text):
    config.write_text(text)
    with pytest.raises(RequestError, match=r"config\.toml: .*correct that file"):
        session.start_turn("[task]")


def test_a_write_scope_that_is_a_pattern_or_outside_the_workspace_is_rejected(session):
    (session.workspace / "link").symlink_to(session.outputs)
    for scope, expected_message in (
        ("d[o]cs", "as a glob pattern"),
        ("link", "resolves outside the workspace"),
    ):
        with pytest.raises(RequestError, match=expected_message):
            session.start_turn("[task]", role_config=build_role_config("write", write_scope=scope))


def test_a_subscription_limit_reports_its_reset_time(session, script):
    resets_at = (int(time.time()) // 60 + 3 * 24 * 60) * 60
    script(Fail(429, "usage_limit_reached", details={"resets_at": resets_at}))
    result = session.run_turn("[task]").result
    assert (result.failure, result.resets_at) == (FailureCode.USAGE_LIMIT, resets_at)


def test_attach_resumes_the_thread_that_codex_assigned(session, script):
    script(TextReply("Done."))
    turn = session.run_turn("[task]")
    thread = json.loads(turn.lines[0])["thread_id"]
    assert turn.backend.build_attach_command(session.build_request(resume=True)).argv[:3] == (
        "codex",
        "resume",
        thread,
    )
    assert turn.backend.build_attach_command(session.build_request(handle="unstarted")) is None
