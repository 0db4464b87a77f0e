"""Tests that an outdated program is rejected before the first turn. Each banner is from a real release."""

import importlib.metadata
import json
import os
import sys

import psutil
import pytest

from tests.support import acp_agent
from tests.support.cli_runner import wait_until
from tests.support.sandbox import require_sandbox_support
from watchbill.backends import versions
from watchbill.backends.registry import BACKENDS
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec


@pytest.fixture
def env(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "user").mkdir()
    return {"HOME": str(tmp_path / "user"), "PATH": f"{tmp_path}/bin:{os.defpath}"}


@pytest.fixture
def write_program(tmp_path, env):
    def write_program(name, script):
        (path := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    return write_program


def run_preflight(env, backend_type, *command, sandbox=False):
    spec = BackendSpec(type=backend_type, command=command, allow_own_tools=True)
    BACKENDS[backend_type].check_prerequisites("mine", spec, env, sandbox=sandbox)


@pytest.mark.parametrize(
    ("name", "outdated", "supported"),
    [
        ("claude", "2.1.222 (Claude Code)", "2.1.358 (Claude Code)"),
        ("codex", "codex-cli 0.99.0", "codex-cli 0.173.0"),
        ("dsh", "0.1.5-rc.1", "0.2.1-rc.2"),
        ("openclaude", "0.9.2 (OpenClaude)", "0.31.0 (OpenClaude)"),
    ],
)
def test_an_outdated_program_is_rejected_until_its_shims_target_is_updated(
    env, write_program, tmp_path, name, outdated, supported
):
    write_program(name, f"cat {tmp_path}/banner")
    (tmp_path / "banner").write_text(outdated)
    with pytest.raises(
        RequestError, match=r"LAUNCH_FAILED: backend mine needs version .*npm install"
    ) as error:
        run_preflight(env, name)
    assert outdated in error.value.message
    (tmp_path / "banner").write_text(supported)
    run_preflight(env, name)


@pytest.mark.parametrize("program", ["claude", "codex", "dsh"], indirect=True)
def test_a_real_programs_version_is_parsed(program, machine, monkeypatch):
    parsed, parse_banner = [], versions.VersionRequirement.parse_banner
    monkeypatch.setattr(
        versions.VersionRequirement,
        "parse_banner",
        lambda *args: parsed.append(parse_banner(*args)) or parsed[-1],
    )
    run_preflight(machine.env, program.spec.type)
    assert parsed[-1] is not None


def test_doctor_and_run_report_an_old_program(cli_runner, env, write_program):
    write_program("codex", "echo codex-cli 0.99.0")
    cli_runner.write_file("watchbill.yaml", {"backend": "codex"})
    assert "@openai/codex@latest" in cli_runner.run_command("doctor", env=env, status=1).stdout
    assert "@openai/codex@latest" in cli_runner.run_command("run", "--task", "Look", env=env, status=2).stderr
    assert cli_runner.run_json("status") == []


@pytest.mark.parametrize("script", ["exit 2", "echo Python 0.1.0", "echo codex-cli 0.0.0", "printf '\\377'"])
def test_a_wrapper_with_an_unknown_version_passes(env, write_program, script):
    write_program("wrapper", script)
    run_preflight(env, "codex", "wrapper")


def test_a_wrapper_is_probed_with_its_arguments(env, write_program):
    write_program("codex", "echo codex-cli 0.99.0")
    with pytest.raises(RequestError, match=r"0\.99\.0"):
        run_preflight(env, "codex", "env", "DEBUG=1", "codex")


def test_a_wrapper_that_hangs_passes_and_is_killed(env, write_program, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "_PROBE_TIMEOUT_SECONDS", 1)
    write_program("wrapper", "sleep 600")
    run_preflight(env, "codex", "wrapper")
    wait_until(
        lambda: (
            not any(
                (process.info["environ"] or {}).get("HOME") == env["HOME"] for process in list_processes()
            )
        )
    )


def list_processes():
    return psutil.process_iter(["environ"])


def test_a_program_is_probed_again_only_when_its_file_changes(env, write_program, tmp_path):
    for launch_count, version in enumerate(("0.173.0", "0.182.10"), 1):
        write_program("codex", f"echo >> {tmp_path}/launches; echo codex-cli {version}")
        run_preflight(env, "codex")
        run_preflight(env, "codex")
        assert (tmp_path / "launches").read_text().count("\n") == launch_count


@pytest.mark.parametrize(
    ("backend_type", "library"),
    [("model", "pydantic-ai-slim"), ("model", "pydantic-ai-harness"), ("acp", "agent-client-protocol")],
)
def test_an_outdated_library_is_rejected(env, tmp_path, monkeypatch, backend_type, library):
    (metadata := tmp_path / f"{library.replace('-', '_')}-0.9.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {library}\nVersion: 0.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version(library) == "0.9.0"
    with pytest.raises(RequestError, match=rf"needs {library} .* but 0\.9\.0 .*--extra {backend_type}"):
        run_preflight(env, backend_type, "true")


@pytest.mark.parametrize("sandbox", [False, True])
def test_an_agent_with_another_protocol_version_is_rejected(env, sandbox):
    def build_command(reply):
        return sys.executable, "-S", acp_agent.__file__, json.dumps({"initialize": [reply]})

    require_sandbox_support()
    with pytest.raises(RequestError, match="uses version 2 of ACP, not 1"):
        run_preflight(env, "acp", *build_command({"result": {"protocolVersion": 2}}), sandbox=sandbox)
    for reply in ({"result": {"protocolVersion": 1}}, {"error": {"code": 1, "message": ""}}, {"exit": 1}):
        run_preflight(env, "acp", *build_command(reply), sandbox=sandbox)


def test_a_gemini_without_the_acp_flag_is_rejected(env, write_program):
    write_program("gemini", '[ "$1" = --version ] && echo 0.30.0')
    with pytest.raises(RequestError, match="@google/gemini-cli@latest"):
        run_preflight(env, "acp", "gemini", "--acp")
