"""Tests of the validation that backends perform before a run starts."""

import pytest

from tests.backends.sessions import WRITER_TOOLS, build_role_config
from watchbill.backends.registry import BACKENDS
from watchbill.catalog.generation import Model
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec, McpServer


@pytest.mark.parametrize(
    ("backend", "model", "offered", "lacking"),
    [
        ("claude", None, "max", "extreme"),
        ("claude", "claude-opus-4-6", "max", "xhigh"),
        ("claude", "claude-haiku-4-5", None, "low"),
        ("codex", None, "max", "ultra"),
        ("codex", "gpt-5.5", "xhigh", "max"),
        ("dsh", None, "off", "medium"),
        ("openclaude", None, "high", "ultracode"),
    ],
)
def test_an_unsupported_effort_is_rejected(backend, model, offered, lacking):
    def validate_effort(effort):
        requested_model = Model(model=model, reasoning_effort=effort)
        BACKENDS[backend].validate_role_config(
            "tester", build_role_config(*WRITER_TOOLS), requested_model, sandbox=True
        )

    validate_effort(offered)
    with pytest.raises(RequestError, match=f"BAD_MODEL: tester: .* has no reasoningEffort '{lacking}'; "):
        validate_effort(lacking)


def test_codex_requires_its_sandbox_for_an_agent_without_exec():
    BACKENDS["codex"].validate_role_config("explorer", build_role_config("read"), Model(), sandbox=True)
    with pytest.raises(RequestError, match=r"SANDBOX_MISSING: explorer may not run commands.*`sandbox: on`"):
        BACKENDS["codex"].validate_role_config("explorer", build_role_config("read"), Model(), sandbox=False)


@pytest.mark.parametrize("backend", ["claude", "codex", "dsh", "openclaude"])
def test_a_missing_program_or_server_variable_is_rejected(backend, tmp_path):
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path)}
    with pytest.raises(RequestError, match=f"PROGRAM_MISSING: backend mine needs {backend}.*npm install"):
        BACKENDS[backend].check_prerequisites("mine", BackendSpec(type=backend), env, sandbox=False)
    servers = {"docs": McpServer(url="http://127.0.0.1/", token_variable="DOCS_TOKEN")}
    spec = BackendSpec(type=backend, command=("/bin/sh",), mcp_servers=servers)
    with pytest.raises(RequestError, match="server docs of backend mine needs DOCS_TOKEN"):
        BACKENDS[backend].check_prerequisites("mine", spec, env, sandbox=False)
