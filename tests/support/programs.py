"""The real agent programs that the contract suite runs against."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.isolated_agent import DUMMY_KEY, Machine, install_claude, link_packaged_program
from tests.support.model_server import Call, Fail
from tests.support.npm_programs import link_npm_program
from tests.support.suite import get_shared_directory
from watchbill.backends.protocol import TOOL_SERVER_NAME
from watchbill.catalog.generation import Model
from watchbill.graphs.plan import BackendSpec

_NO_QUOTA = Fail(429, "insufficient_quota", "You exceeded your current quota.")


@dataclass(frozen=True, kw_only=True)
class Program:
    spec: BackendSpec
    install: Callable[[Machine], None]
    """Installs the program on a `Machine`, configured for the scripted model with the dummy key."""
    model: Model
    """A model with a known price, and a non-default reasoning effort if the program supports one."""
    write: Callable[[Path, str], Call]
    """Builds the tool call that creates a file."""
    shell: Callable[[str], Call]
    mcp_name_template: str = "mcp__{server}__{tool}"
    prefixes_watchbill_tools: bool = True
    no_quota: Fail = _NO_QUOTA
    takes_system_prompt: bool = True
    reports_usage: bool = True
    reports_interrupted_usage: bool = True
    """If False, it reports usage only at the end of a turn."""

    @property
    def model_name(self):
        """The model name without its provider prefix."""
        return self.model.model.rpartition(":")[2]

    def build_mcp_call(self, server, tool, **arguments):
        is_prefixed = self.prefixes_watchbill_tools or server != TOOL_SERVER_NAME
        return Call(
            self.mcp_name_template.format(server=server, tool=tool) if is_prefixed else tool, **arguments
        )


def _install_codex(machine):
    link_packaged_program(machine, "codex", "codex_cli_bin", "bin/codex")
    machine.env["SCRIPTED_KEY"] = DUMMY_KEY
    (machine.home / ".codex").mkdir()
    (machine.home / ".codex/config.toml").write_text(f"""
        model_provider = "scripted"
        [model_providers.scripted]
        name = "scripted"
        base_url = "{machine.model.url}/v1"
        env_key = "SCRIPTED_KEY"
        request_max_retries = 0
        stream_max_retries = 0
    """)


def _build_codex_exec_call(tool, argument):
    """Return a call that invokes `tool` with `argument` from JavaScript, the only way in which current Codex
    models can use built-in tools.
    """
    return Call("functions.exec", input=f"text(await tools.{tool}({json.dumps(argument)}))")


def _install_dsh(machine):
    link_packaged_program(
        machine, "dsh", "deepseek_harness_runtime", "runtime/deepseek-harness-sdk-runtime-*64"
    )
    machine.env.update(
        DEEPSEEK_API_KEY=DUMMY_KEY, DEEPSEEK_BASE_URL=machine.model.url, DSH_TELEMETRY_DISABLED="1"
    )
    # dsh unpacks 80 MB there, atomically. As XDG_CACHE_HOME, the directory is also writable in Watchbill's
    # sandbox.
    (cache := get_shared_directory() / "cache").mkdir(exist_ok=True)
    machine.env.update(PKG_NATIVE_CACHE_PATH=str(cache), XDG_CACHE_HOME=str(cache))
    no_retries = {"id": "llm-retry", "disabled": True}
    (machine.home / ".dsh").mkdir()
    (machine.home / ".dsh/cordis.patch.yml").write_text(json.dumps([no_retries]))


def _install_gemini(machine):
    link_npm_program(machine, "gemini")
    machine.env.update(GEMINI_API_KEY=DUMMY_KEY, GOOGLE_GEMINI_BASE_URL=machine.model.url)
    machine.env["METADATA_SERVER_DETECTION"] = "none"
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"maxAttempts": 1},
        "privacy": {"usageStatisticsEnabled": False},
    }
    (machine.home / ".gemini").mkdir()
    (machine.home / ".gemini/settings.json").write_text(json.dumps(settings))


def _install_model(machine):
    machine.env.update(OPENAI_API_KEY=DUMMY_KEY, OPENAI_BASE_URL=f"{machine.model.url}/v1")


PROGRAMS = {
    "claude": Program(
        spec=BackendSpec(type="claude", env={"CLAUDE_CODE_MAX_RETRIES": "0"}),
        install=install_claude,
        model=Model(model="claude-opus-5", reasoning_effort="low"),
        write=lambda path, text: Call("Write", file_path=str(path), content=f"{text}\n"),
        shell=lambda command: Call("Bash", command=command),
    ),
    "codex": Program(
        spec=BackendSpec(type="codex"),
        install=_install_codex,
        model=Model(model="gpt-6-sol", reasoning_effort="high"),
        write=lambda path, text: _build_codex_exec_call(
            "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
        ),
        shell=lambda command: _build_codex_exec_call(
            "exec_command", {"cmd": command, "yield_time_ms": 30_000}
        ),
        mcp_name_template="mcp__{server}.{tool}",
    ),
    "dsh": Program(
        spec=BackendSpec(type="dsh"),
        install=_install_dsh,
        model=Model(model="deepseek-v4-pro", reasoning_effort="low"),
        write=lambda path, text: Call("write", file_path=str(path), content=f"{text}\n"),
        shell=lambda command: Call("bash", command=command, description="Run it"),
    ),
}
PROGRAMS["acp"] = replace(
    PROGRAMS["dsh"],
    # As root, dsh's sandbox cannot start inside Watchbill's. Disabling it also means that these tests observe
    # only Watchbill's sandbox.
    spec=BackendSpec(
        type="acp",
        command=("dsh", "--profile", "acp"),
        env={"DSH_PERMISSION_MODE": "danger-full-access"},
        allow_own_tools=True,
    ),
    takes_system_prompt=False,
    reports_usage=False,
    reports_interrupted_usage=False,
)
PROGRAMS["gemini"] = Program(
    spec=BackendSpec(type="acp", command=("gemini", "--acp"), allow_own_tools=True),
    install=_install_gemini,
    model=Model(model="gemini-2.5-pro"),
    write=lambda path, text: Call("write_file", file_path=str(path), content=f"{text}\n"),
    shell=lambda command: Call("run_shell_command", command=command),
    mcp_name_template="mcp_{server}_{tool}",
    takes_system_prompt=False,
    reports_interrupted_usage=False,
)
PROGRAMS["model"] = Program(
    spec=BackendSpec(type="model"),
    install=_install_model,
    model=Model(model="openai-chat:gpt-5", reasoning_effort="low"),
    write=lambda path, text: Call("write_file", path=str(path), content=f"{text}\n"),
    shell=lambda command: Call("run_command", command=command),
    prefixes_watchbill_tools=False,
)
