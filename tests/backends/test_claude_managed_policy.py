"""Tests of the real Claude Code under a managed policy, which is installed in a private overlay of /etc."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from tests.support.isolated_agent import skip_or_fail_test
from tests.support.model_server import Call, TextReply
from tests.support.repositories import run_graph

TASK = {"title": "[task]", "reviewer": False}


@pytest.fixture
def install_policy(real_claude, claude_user, tmp_path):
    def install_policy(name, content):
        for directory in ("upper/claude-code", "work"):
            (tmp_path / directory).mkdir(parents=True)
        (tmp_path / "upper/claude-code" / name).write_text(json.dumps(content))
        options = f"lowerdir=/etc,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
        script = f'{shutil.which("mount")} -t overlay overlay -o {options} /etc && exec "$@"'
        prefix = [shutil.which("unshare") or "unshare", "-m", "sh", "-c", script, "sh"]
        if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
            if os.geteuid():
                pytest.skip("only root can mount an overlay")
            skip_or_fail_test("an overlay of /etc cannot be mounted")
        link = real_claude.bin / "claude"
        command = shlex.join([*prefix, str(link.resolve())])
        link.unlink()
        link.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        link.chmod(0o755)

    return install_policy


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("managed-mcp.json", {"mcpServers": {}}, "managed-mcp.json"),
        ("managed-settings.json", {"allowedMcpServers": [{"serverName": "other"}]}, "allowedMcpServers"),
        ("managed-settings.json", {"deniedMcpServers": [{"serverName": "watchbill"}]}, "deniedMcpServers"),
        (
            "managed-settings.json",
            {"allowManagedPermissionRulesOnly": True},
            "allowManagedPermissionRulesOnly",
        ),
        ("managed-settings.json", {"disableSideloadFlags": True}, "disableSideloadFlags"),
        ("managed-settings.json", {"sandbox": {"enabled": False}}, "unsandboxed commands"),
    ],
)
def test_an_incompatible_policy_is_rejected_before_the_first_turn(
    cli_runner, install_policy, script, name, content, cause
):
    install_policy(name, content)
    model = script(TextReply("Done."))
    assert cause in cli_runner.run_command("doctor", status=1).stdout
    assert cause in cli_runner.run_command("run", "--task", "[task]", status=2).stderr
    assert model.requests == []
    assert cli_runner.run_json("status") == []


@pytest.mark.parametrize("entry", [{"serverName": "watchbill"}, {"serverUrl": "http://127.0.0.1:*/mcp"}])
def test_a_policy_that_allows_the_watchbill_server_is_accepted(
    cli_runner, git, install_policy, script, entry
):
    install_policy("managed-settings.json", {"allowedMcpServers": [entry]})
    script(Call("mcp__watchbill__report", kind="unchanged", text="It is there already."), TextReply("Done."))
    assert run_graph(cli_runner, [TASK])["state"] == "done"


def test_an_organizations_ask_rule_is_never_approved(cli_runner, git, install_policy, script):
    install_policy(
        "managed-settings.json", {"permissions": {"ask": ["Edit(*.tf)", "Edit(.husky/**)", "Bash(touch *)"]}}
    )
    writes = [Call("Write", file_path=name, content="a") for name in ("main.tf", ".husky/a", "allowed")]
    model = script(
        *writes, Call("Bash", command="touch b"), Call("Bash", command="find . ! -type d"), TextReply("Done.")
    )
    assert run_graph(cli_runner, [TASK])["tickets"][0]["state"] == "needs_human"
    assert set(model.requests[-1].tool_results[-1].split()) == {"./.git", "./shared.txt", "./allowed"}
