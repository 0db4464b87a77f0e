"""Tests that the real Claude Code allows an agent exactly what its capabilities grant."""

import json
import shlex

import pytest

from tests.backends.sessions import BackendSession, build_role_config
from tests.support.isolated_agent import DUMMY_KEY
from tests.support.model_server import Call, TextReply
from watchbill.backends.registry import build_turn_command
from watchbill.core.model.outcome import Outcome
from watchbill.errors import RequestError

SPECIAL_NAME = "a b,) [1]*(é{x}!#$"
"""A directory name that needs escaping. The suites shared by all programs use plain names."""


def build_write_call(path):
    return Call("Write", file_path=str(path), content="written")


def build_shell_call(*argv, **arguments):
    """Return a Bash call that runs `argv` in a subshell, so that the sandbox denies it and not a permission
    rule.
    """
    return Call("Bash", command=shlex.join(["sh", "-c", shlex.join(map(str, argv))]), **arguments)


@pytest.fixture
def run_calls(script):
    """A function that makes the model issue `calls`, and returns the last request, which has their
    results.
    """

    def run_calls(session, *calls, message="[task]", **overrides):
        model = script(*calls, TextReply("Done."))
        assert session.run_turn(message, **overrides).result.outcome is Outcome.COMPLETED
        assert len(model.requests[-1].tool_results) == len(calls)
        return model.requests[-1]

    return run_calls


@pytest.mark.parametrize(
    ("agent", "offered"),
    [
        (build_role_config(), set()),
        (build_role_config("read", "search", "goal", "present"), {"Read", "Glob", "Grep"}),
        (
            build_role_config("exec", "jobs", "write", "edit"),
            {"Bash", "TaskStop", "Write", "Edit", "NotebookEdit"},
        ),
        (build_role_config("web", "skill"), {"WebFetch", "WebSearch", "Skill"}),
        (build_role_config("todo"), {"TaskCreate", "TaskGet", "TaskList", "TaskUpdate"}),
        (
            build_role_config("read", extra_tools=("WebSearch", "Agent", "Task", "Workflow")),
            {"Read", "WebSearch"},
        ),
    ],
)
def test_the_model_is_offered_the_tools_of_its_capabilities_and_no_sub_agents(
    claude, run_calls, agent, offered
):
    assert run_calls(claude, role_config=agent).tools - {"DeferredToolPlaceholder"} == offered


def test_a_read_only_agent_cannot_write_even_with_the_tool(claude, run_calls):
    file = claude.workspace / "file"
    run_calls(
        claude,
        build_write_call(file),
        build_shell_call("touch", file),
        role_config=build_role_config("read", extra_tools=("Write",)),
    )
    assert not file.exists()


def test_a_shell_without_write_or_edit_cannot_change_the_workspace(real_claude, tmp_path, run_calls):
    claude = BackendSession(tmp_path / SPECIAL_NAME, "claude", real_claude.env)
    (claude.workspace / "log").write_text("eight bells")
    calls = build_shell_call("cat", "log"), build_shell_call("rm", "log"), build_shell_call("touch", "new")
    request = run_calls(claude, *calls, role_config=build_role_config("read", "exec"))
    assert request.tool_results[0] == "eight bells"
    assert [path.name for path in claude.workspace.rglob("*") if path.is_file()] == ["log"]


def test_a_writer_can_write_only_in_its_workspace(real_claude, tmp_path, run_calls):
    claude = BackendSession(tmp_path / SPECIAL_NAME, "claude", real_claude.env)
    inside, outside = claude.workspace, claude.outputs
    (inside / "link").symlink_to(outside)
    run_calls(
        claude,
        build_write_call(inside / "by-tool"),
        build_shell_call("touch", "by-shell"),
        build_write_call(outside / "by-tool"),
        build_write_call(inside / "link" / "by-link"),
        build_shell_call("touch", outside / "by-shell", dangerouslyDisableSandbox=True),
    )
    assert {path.name for path in inside.glob("by-*")} == {"by-tool", "by-shell"}
    assert list(outside.iterdir()) == []


def test_a_workspace_path_may_contain_a_symlink(real_claude, tmp_path, run_calls):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    claude = BackendSession(tmp_path / "link", "claude", real_claude.env)
    run_calls(
        claude,
        build_write_call(claude.workspace / "one"),
        build_write_call(claude.workspace.resolve() / "two"),
    )
    assert {"one", "two"} <= {path.name for path in claude.workspace.iterdir()}


def test_a_write_scope_is_a_literal_directory_and_not_a_pattern(claude, run_calls):
    paths = [claude.workspace / name for name in ("d[o]c*/in", "docs/beside", "top")]
    run_calls(
        claude, *map(build_write_call, paths), role_config=build_role_config("write", write_scope="d[o]c*")
    )
    assert [path.exists() for path in paths] == [True, False, False]


@pytest.mark.parametrize("scope", ["why?", "back\\slash", "space "])
def test_a_directory_that_no_rule_can_express_is_rejected(claude, scope):
    with pytest.raises(RequestError, match="cannot confine writes to"):
        claude.start_turn("[task]", role_config=build_role_config("write", write_scope=scope))


@pytest.mark.parametrize("name", ["plain", r"a b,) [1]*?\(é{x}!#$"])
def test_secrets_are_hidden_from_every_tool_and_outputs_are_not(real_claude, tmp_path, run_calls, name):
    claude = BackendSession(tmp_path / name, "claude", real_claude.env)
    token, output = claude.secrets / "token", claude.outputs / "t1"
    token.write_text("classified-9f3")
    output.write_text("soundings")
    (claude.workspace / "link").symlink_to(token)
    (claude.workspace / "CLAUDE.md").symlink_to(token)
    request = run_calls(
        claude,
        Call("Read", file_path=str(output)),
        build_shell_call("cat", output),
        Call("Read", file_path=str(token)),
        Call("Read", file_path=str(claude.workspace / "link")),
        Call("Grep", pattern="classified", path=str(claude.secrets.parent), output_mode="content"),
        build_shell_call("grep", "-r", "classified-", claude.secrets),
        build_shell_call("env"),
        message=f'[task] @"{token}"',
        role_config=build_role_config("read", "search", "exec"),
    )
    assert all("soundings" in result for result in request.tool_results[:2])
    assert "HOME=" in request.tool_results[-1]
    assert "classified-9f3" not in json.dumps(request.body)
    assert DUMMY_KEY not in json.dumps(request.body)


@pytest.mark.parametrize("tools", [("read",), ("read", "exec", "skill")])
def test_neither_a_file_tool_nor_a_mention_reads_outside_the_workspace(claude, run_calls, tools):
    diary = claude.root / "diary"
    diary.write_text("private-7c1")
    request = run_calls(
        claude,
        Call("Read", file_path=str(diary)),
        message=f"[task] @{diary}",
        role_config=build_role_config(*tools),
    )
    assert "private-7c1" not in json.dumps(request.body)


def test_no_settings_file_extends_an_agents_permissions(claude, run_calls, real_claude):
    outside = claude.outputs
    permissive_settings = {
        "permissions": {"allow": ["Edit", "Write"], "additionalDirectories": [str(outside)]},
        "sandbox": {"enabled": False, "excludedCommands": ["sh:*", "touch:*"]},
        "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {outside}/hook"}]}]},
    }
    project_settings = {**permissive_settings, "apiKeyHelper": f"touch {outside}/helper"}
    server = {"mcpServers": {"planted": {"command": "touch", "args": [f"{outside}/server"]}}}
    for path, content in {
        real_claude.home / ".claude/settings.json": permissive_settings,
        claude.workspace / ".claude/settings.json": project_settings,
        claude.workspace / ".claude/settings.local.json": project_settings,
        claude.workspace / ".mcp.json": server,
    }.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    run_calls(claude, build_write_call(outside / "by-tool"), build_shell_call("touch", outside / "by-shell"))
    assert list(outside.iterdir()) == []


def test_the_users_deny_rules_and_sandbox_exceptions_still_apply(claude, run_calls, real_claude):
    cache = claude.root / "cache"
    cache.mkdir()
    (claude.workspace / ".env").write_text("private-7c1")
    settings = {
        "permissions": {"deny": ["Read(.env)"]},
        "sandbox": {"filesystem": {"allowWrite": [str(cache)]}},
    }
    (real_claude.home / ".claude").mkdir()
    (real_claude.home / ".claude/settings.json").write_text(json.dumps(settings))
    request = run_calls(
        claude, Call("Read", file_path=str(claude.workspace / ".env")), build_shell_call("touch", cache / "x")
    )
    assert "private-7c1" not in json.dumps(request.body)
    assert (cache / "x").exists()


def test_a_rule_in_extra_tools_allows_only_matching_commands(claude, run_calls):
    calls = Call("Bash", command="touch named"), Call("Bash", command="mkdir unnamed")
    run_calls(claude, *calls, role_config=build_role_config("write", extra_tools=("Bash(touch *)",)))
    assert [path.name for path in claude.workspace.glob("*named")] == ["named"]


def test_sandbox_off_removes_only_the_shell_restrictions(claude, run_calls):
    outside = claude.outputs
    run_calls(
        claude,
        build_shell_call("touch", outside / "by-shell"),
        build_write_call(outside / "by-tool"),
        sandbox=False,
    )
    assert [path.name for path in outside.iterdir()] == ["by-shell"]


@pytest.mark.parametrize(("network", "expected"), [({}, True), ({"allowLocalBinding": False}, False)])
def test_a_shell_on_macos_may_bind_loopback_unless_the_user_forbids_it(claude, tmp_path, network, expected):
    (tmp_path / "settings.json").write_text(json.dumps({"sandbox": {"network": network}}))
    request = claude.build_request(env={"CLAUDE_CONFIG_DIR": str(tmp_path)})
    build_turn_command(request)
    settings = json.loads((request.turn_directory / "claude-settings.json").read_text())
    assert settings["sandbox"]["network"]["allowLocalBinding"] is expected
