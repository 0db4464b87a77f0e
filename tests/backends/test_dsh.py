"""Tests of behaviour specific to the real DeepSeek Harness, beyond the contract suite."""

import json

import pytest

from tests.backends.sessions import build_role_config
from tests.support.model_server import Call, TextReply
from watchbill.backends.protocol import ToolStarted
from watchbill.catalog.generation import Model
from watchbill.core.model.outcome import Outcome
from watchbill.graphs.plan import BackendSpec

pytestmark = pytest.mark.parametrize("program", ["dsh"], indirect=True)


@pytest.mark.parametrize(
    ("agent", "offered"),
    [
        (
            build_role_config("read", "search", "web", "goal"),
            "read read_image glob grep web_fetch web_search",
        ),
        (
            build_role_config("exec", "jobs", "write", "edit", "skill", "todo", extra_tools=("subagent",)),
            "bash job_list job_output job_kill write edit skill todo_write",
        ),
    ],
)
def test_the_model_is_offered_only_granted_tools_and_a_long_answer_is_not_truncated(
    session, script, agent, offered
):
    model = script(TextReply(answer := "fathom " * 20_000))
    assert session.run_turn("[task]", role_config=agent).result.output == answer.encode()
    assert model.requests[0].tools == set(offered.split())


def test_the_file_tools_access_only_the_workspace_and_the_outputs(session, script):
    token, output = session.secrets / "token", session.outputs / "t1"
    token.write_text("classified-9f3")
    output.write_text("soundings")
    (session.workspace / "link").symlink_to(token)
    (session.workspace / "nowhere").symlink_to(session.outputs / "planted")
    model = script(
        *(Call("read", file_path=str(path)) for path in (output, token, "link", "../home/secrets/token")),
        Call("grep", pattern="classified", path=str(session.root)),
        Call("grep", pattern="classified"),
        Call("write", file_path="nowhere", content="x"),
        TextReply("Done."),
    )
    turn = session.run_turn("[task]")
    assert "soundings" in model.requests[-1].tool_results[0]
    assert "classified-9f3" not in json.dumps(model.requests[-1].body)
    assert list(session.outputs.iterdir()) == [output]
    assert turn.filter_signals(ToolStarted)[2].path == str(session.workspace / "link")


def test_the_users_model_applies_but_not_their_sandbox_mode_or_an_escalation(session, script, machine):
    patch = machine.home / ".dsh/cordis.patch.yml"
    rows = [
        {
            "id": "agent-default-model",
            "config": {"provider": "deepseek-official", "model": "deepseek-v4-pro"},
        },
        {"id": "sandbox-policy", "config": {"mode": "danger-full-access"}},
    ]
    patch.write_text(original_text := json.dumps(rows))
    touch = {"command": f"touch {session.outputs}/planted", "description": "Touch it"}
    escalation = {"sandbox_permissions": "danger-full-access", "justification": "It is outside."}
    model = script(Call("bash", **touch), Call("bash", **touch, **escalation), TextReply("Done."))
    turn = session.run_turn(
        "[task]", model=Model(), env={**machine.env, "DSH_PERMISSION_MODE": "danger-full-access"}
    )
    assert (model.requests[-1].body["model"], turn.result.output) == ("deepseek-v4-pro", b"Done.")
    assert (list(session.outputs.iterdir()), patch.read_text()) == ([], original_text)


def test_dsh_does_not_run_without_the_watchbill_plugin(session, script):
    model = script(TextReply("Done."))
    edit = 'sed -i s/plugin.mjs/missing.mjs/ "$4"; exec dsh "$@"'
    turn = session.run_turn("[task]", spec=BackendSpec(type="dsh", command=("sh", "-c", edit, "sh")))
    assert (turn.result.outcome, model.requests) == (Outcome.FAILED, [])
