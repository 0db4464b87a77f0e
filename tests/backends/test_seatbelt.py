"""Tests of the command line for macOS's sandbox. A script replaces `sandbox-exec`, so nothing is enforced."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.backends.sessions import BackendSession
from watchbill.backends import sandbox
from watchbill.backends.dsh import shell_sandbox
from watchbill.backends.dsh.config import write_patch
from watchbill.backends.sandbox_policy import Access, SandboxPolicy

RECORDER_SCRIPT = """#!/bin/sh
while [ "$1" = -D ]; do echo "$2" >>"$0.parameters"; shift 2; done
echo "$2" >"$0.profile"; shift 2; exec "$@"
"""
ENV = {"PATH": os.defpath}


@pytest.fixture(autouse=True)
def read_rules(tmp_path, monkeypatch):
    """A function that returns the last profile's lines, with each parameter replaced by its value."""
    recorder = tmp_path / "sandbox-exec"
    recorder.write_text(RECORDER_SCRIPT)
    recorder.chmod(0o755)
    for module in (sandbox, shell_sandbox):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(sandbox, "_SANDBOX_EXEC", str(recorder))
    monkeypatch.setattr(sandbox, "_SEATBELT_TEMPORARY_PREFIX", f"{tmp_path}/sandbox-tmp-")

    def read_rules():
        lines = Path(f"{recorder}.parameters").read_text().splitlines()
        parameters = dict(line.split("=", 1) for line in lines)
        profile = Path(f"{recorder}.profile").read_text()
        return re.sub(r'\(param "(\w+)"\)', lambda match: parameters[match[1]], profile).splitlines()

    return read_rules


def start_sandboxed_process(script, rules=None, env=ENV):
    command = sandbox.build_sandboxed_command(
        ["sh", "-c", script], env, SandboxPolicy(rules or {}, (), {}, has_network=False)
    )
    return subprocess.Popen(
        command.argv, env=command.env, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


@pytest.mark.parametrize("env", [ENV, {**ENV, "TMPDIR": "/users-own"}], ids=["unset", "set"])
def test_a_check_gets_a_private_temporary_directory_that_is_then_deleted(tmp_path, read_rules, env):
    with start_sandboxed_process('touch "$TMPDIR/file" && ls -ld "$TMPDIR" && exit 7', env=env) as process:
        mode, *_, directory = process.communicate()[0].split()
    assert (process.returncode, mode[:10], os.path.exists(directory)) == (7, "drwx------", False)
    rules = read_rules()
    assert f'(deny file-read-data file-write* (regex #"^{tmp_path}/sandbox-tmp-"))' in rules
    assert rules[-1] == f"(allow file-read-data file-write* (subpath {directory}))"
    assert not any("/users-own" in rule for rule in rules)


def test_the_temporary_directory_of_a_terminated_check_is_deleted():
    with start_sandboxed_process('echo "$TMPDIR"; exec sleep 600') as process:
        directory = process.stdout.readline().strip()
        os.killpg(process.pid, signal.SIGTERM)
    assert (process.returncode, os.path.exists(directory)) == (128 + signal.SIGTERM, False)


def test_a_path_in_a_hidden_directory_is_allowed_by_the_operation_that_was_denied(read_rules):
    rules = {Path("/u/work"): Access.WRITE, Path("/u"): Access.NONE, Path("/u/tools"): Access.READ}
    start_sandboxed_process(":", rules).communicate()
    assert [rule for rule in read_rules() if "(subpath /u" in rule] == [
        "(deny file-read-data file-write* (subpath /u))",
        "(allow file-read-data (subpath /u/tools)) (deny file-write* (subpath /u/tools))",
        "(allow file-read-data file-write* (subpath /u/work))",
    ]


def test_dshs_shell_runs_under_watchbills_profile(tmp_path, read_rules, monkeypatch):
    env = {**ENV, "HOME": str(tmp_path / "user"), "DEEPSEEK_API_KEY": "hush"}
    session = BackendSession(tmp_path, "dsh", env)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        rows = json.loads(write_patch(session.build_request()).read_text())
    (runner,) = (row["config"]["runnerCommand"] for row in rows if row.get("id") == "sandbox")
    output = subprocess.check_output([*runner, "--ro-bind", "/", "/", "--", "env"], env=env, text=True)
    assert ("HOME=" in output, "hush" in output) == (True, False)
    assert f"(deny file-read-data file-write* (subpath {session.secrets}))" in read_rules()
