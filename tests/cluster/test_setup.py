"""Validation before a remote run starts, and access to an engine from other machines."""

import os
import ssl
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.support.cli_runner import index_tickets_by_task
from tests.support.temporal import find_free_ports
from tests.support.workers import TOOL_COMMAND, write_agent_file
from watchbill import Engine
from watchbill.cluster import settings
from watchbill.errors import WatchbillError

COMMAND = [{"id": "a", "run": "true", "runsOn": "far"}]


async def get_rejection_message(engine, graph):
    with pytest.raises(WatchbillError) as raised:
        await engine.run(graph)
    return str(raised.value)


async def test_invalid_remote_configurations_are_rejected_before_the_run(
    cli_runner, git, engine, monkeypatch, tmp_path
):
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    cli_runner.set_agent_script("true")
    assert "BAD_LABEL" in await get_rejection_message(
        engine, [{"id": "a", "run": "true", "runsOn": "two words"}]
    )
    assert "CONFLICTING_KEYS" in await get_rejection_message(
        engine, [{"id": "a", "call": "f", "runsOn": "far"}]
    )
    assert "NO_WAY_BACK" in await get_rejection_message(
        engine, {"isolation": "none", "tasks": [{"id": "a", "runsOn": "far"}]}
    )
    assert "NO_TEMPORAL" in await get_rejection_message(engine, {"isolation": "none", "tasks": COMMAND})
    assert "NO_REMOTE" in await get_rejection_message(engine, COMMAND)

    git("remote", "add", "origin", "https://me:hunter2@127.0.0.1/work.git")
    message = await get_rejection_message(engine, COMMAND)
    assert "SECRET_IN_REMOTE" in message
    assert "hunter2" not in message

    git("remote", "set-url", "origin", str(tmp_path / "origin.git"))
    cli_runner.write_file(".gitattributes", "*.bin filter=lfs\n")
    git("add", ".gitattributes")
    git("commit", "--quiet", "-m", "Use LFS")
    assert "LFS_ON_WORKER" in await get_rejection_message(engine, COMMAND)
    assert cli_runner.run_json("status") == []


def test_a_lead_cannot_run_on_a_worker(cli_runner):
    cli_runner.set_agent_script("true")
    cli_runner.write_file("agents/supervisor.yaml", {"id": "supervisor", "runsOn": "far"})
    assert "REMOTE_LEAD" in cli_runner.run_command("mission", "Anything", status=2).stderr


@pytest.mark.slow
def test_a_run_without_workers_does_not_import_temporal(cli_runner):
    program = """if True:
        import asyncio, sys, watchbill, watchbill.cli.main
        async def main():
            async with watchbill.Engine() as engine:
                print((await engine.run([{"id": "a", "run": "true"}])).state, "temporalio" in sys.modules)
        asyncio.run(main())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "done False\n"


@pytest.mark.parametrize(
    ("variables", "code"),
    [
        ({"LISTEN": "8443"}, "BAD_SETTING"),
        ({"LISTEN": "0.0.0.0:8443", "TLS_CERT": "cert.pem"}, "BAD_SETTING"),
        ({"LISTEN": "0.0.0.0:8443", "URL": "https://engine.example"}, "TLS_NEEDED"),
        ({"LISTEN": "127.0.0.1:8443", "URL": "http://engine.example"}, "TLS_NEEDED"),
    ],
)
def test_a_non_loopback_listener_requires_tls_and_an_address(monkeypatch, variables, code):
    for name, value in variables.items():
        monkeypatch.setenv(f"WATCHBILL_{name}", value)
    with pytest.raises(WatchbillError, match=code):
        settings.read_listener_config()


async def test_temporal_sdk_settings_are_applied(cli_runner, worker_factory, tmp_path, monkeypatch):
    """Verify that an API key enables TLS, so that the client cannot connect to a server without TLS."""
    address = os.environ["TEMPORAL_ADDRESS"]
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    (tmp_path / "temporal.toml").write_text(
        f'[profile.default]\naddress = "{address}"\napi_key = "hunter2"\n'
    )
    async with Engine() as engine:
        message = await get_rejection_message(engine, COMMAND)
    assert message.startswith(f"TEMPORAL_DOWN: Temporal at {address}")
    assert "hunter2" not in message


def test_remote_agents_call_tools_over_a_tls_listener_that_serves_nothing_else(
    cli_runner, worker_factory, tmp_path, monkeypatch
):
    certificate, key, (port,) = tmp_path / "cert.pem", tmp_path / "key.pem", find_free_ports(1)
    openssl_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*openssl_command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    worker_factory("one", SSL_CERT_FILE=str(certificate))
    for name, value in {"LISTEN": f"127.0.0.1:{port}", "TLS_CERT": certificate, "TLS_KEY": key}.items():
        monkeypatch.setenv(f"WATCHBILL_{name}", str(value))
    cli_runner.set_agent_script(f"echo $WATCHBILL_MCP_URL; {TOOL_COMMAND}", defaults={"maxRetriesPerTask": 0})
    write_agent_file(cli_runner, "scout", runsOn="far")

    run = cli_runner.run_json(
        "run", cli_runner.write_file("graph.json", [{"id": "look", "assignee": "scout"}])
    )
    assert index_tickets_by_task(run)["look"]["output"].startswith(f"https://127.0.0.1:{port}/mcp\nreport(")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate)),
    )
    with pytest.raises(urllib.error.HTTPError, match="404"):
        opener.open(f"https://127.0.0.1:{port}/operations/stop", b"{}")
