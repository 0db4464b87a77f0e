"""Mapping of an agent's persona, model and capabilities to a patch over the user's headless dsh profile.

There are three enforcement layers: the enabled rows determine which tools the model receives, plugin.mjs
validates each call and its path, and the sandbox restricts the shell.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from watchbill.backends.dsh.shell_sandbox import RUNNER_FAILURE_SIGNATURES, write_runner
from watchbill.backends.dsh.transcript import get_transcripts_directory
from watchbill.backends.git_paths import list_git_paths
from watchbill.backends.mcp_servers import get_mcp_servers, get_tool_prefix
from watchbill.backends.paths import create_write_root, get_session_directory
from watchbill.backends.protocol import TOOL_SERVER_NAME, TOOL_TIMEOUT_SECONDS, TurnRequest
from watchbill.catalog.generation import Capability
from watchbill.graphs.plan import McpServer

PatchRow = dict[str, object]

_MAX_INSTRUCTIONS_LENGTH = 64 * 1024

_TOOLS: Mapping[Capability, tuple[str, ...]] = {
    "read": ("read", "read_image"),
    "search": ("glob", "grep"),
    "web": ("web_fetch", "web_search"),
    "exec": ("bash",),
    "write": ("write",),
    "edit": ("edit",),
    "skill": ("skill",),
    "todo": ("todo_write",),
    "jobs": ("job_list", "job_output", "job_kill"),
}
_CAPABILITIES_BY_ROW: Mapping[str, Capability] = {
    "tool-fs-search": "search",
    "tool-web": "web",
    "tool-bash": "exec",
    "tool-skill": "skill",
    "tool-todo": "todo",
    "tool-jobs": "jobs",
}
_DISABLED_ROWS = (
    # Each of these starts its own agents or turns, waits for a user, or changes the working directory.
    "tool-subagent", "tool-subagent-fork", "tool-subagent-control", "tool-subagent-list-agents",
    "tool-workflow", "tool-goal", "goal-round-driver", "plan-mode", "tool-working-directory",
    "tool-plugin-manager",
    # This row would apply the user's own sandbox mode.
    "permission",
    # This row sends a model request whose cost no turn would record.
    "session-title-llm",
    # This row follows a symlink named AGENTS.md to any target, including the secrets directory.
    "agent-instructions",
)  # fmt: skip


def write_patch(request: TurnRequest) -> Path:
    write_root = create_write_root(request)
    # `.git` is protected even if it does not exist, or the agent could create one that contains a hook.
    protected_paths = [request.workspace.resolve() / ".git", *list_git_paths(request.workspace)]
    spill_directory = get_session_directory(request).resolve() / "spill"
    plugins = [_build_server_row(name, server) for name, server in get_mcp_servers(request).items()]
    rows: list[PatchRow] = [
        *_build_tool_rows(request),
        *_build_sandbox_rows(request, write_root),
        {"id": "session-persistence-jsonl", "config": _build_transcript_config(request)},
        {"id": "spill-local", "config": {"root": str(spill_directory)}},
        # Passed as a variable, since dsh would interpret braces in the persona as template syntax.
        {"id": "system-prompt", "config": {"personaPrefix": "{{watchbill_persona}}"}},
        {"insert": [*plugins, _build_plugin_row(request, write_root, protected_paths, spill_directory)]},
        # dsh only warns if a plugin fails to load. This dependency makes Watchbill's plugin mandatory.
        {"id": "headless-runner", "inject": ["headlessStartup", "watchbill"]},
    ]
    path = request.turn_directory / "dsh-patch.json"
    path.write_text(json.dumps(rows, indent=2))
    return path


def _build_transcript_config(request: TurnRequest) -> PatchRow:
    return {"root": str(get_transcripts_directory(request)), "compression": "none"}


def _build_tool_rows(request: TurnRequest) -> Iterator[PatchRow]:
    capabilities = request.role_config.tools
    disabled_rows = [
        *_DISABLED_ROWS,
        *(row for row, capability in _CAPABILITIES_BY_ROW.items() if capability not in capabilities),
    ]
    yield from ({"id": row, "disabled": True} for row in disabled_rows)
    file_tools = {name: name in capabilities for name in ("read", "write", "edit")}
    yield {"id": "tool-fs", "config": {**file_tools, "readImage": file_tools["read"]}}
    background_config = dict.fromkeys(("enableRunInBackground", "promoteOnTimeout"), "jobs" in capabilities)
    yield {"id": "tool-bash", "config": background_config}
    yield {"id": "tools", "config": {"mode": "native"}}


def _build_sandbox_rows(request: TurnRequest, write_root: Path | None) -> Iterator[PatchRow]:
    sandboxed_mode = "workspace-write" if write_root else "read-only"
    mode = sandboxed_mode if request.sandbox else "danger-full-access"
    yield {"id": "sandbox-policy", "config": {"mode": mode, "workspaceRoot": str(request.workspace)}}
    # Denies calls that need approval.
    yield {"id": "approval", "config": {"policy": "never"}}
    if request.sandbox:
        runner = ["/bin/sh", str(write_runner(request))]
        config = {"runnerCommand": runner, "runnerFailureSignatures": RUNNER_FAILURE_SIGNATURES}
        yield {"id": "sandbox", "config": config}


def _build_plugin_row(
    request: TurnRequest, write_root: Path | None, protected_paths: list[Path], spill_directory: Path
) -> PatchRow:
    role_config, model = request.role_config, request.model
    workspace = str(request.workspace.resolve())
    config = {
        "persona": "\n\n".join(
            [request.persona.read_text(encoding="utf-8"), *_read_instructions(request.workspace)]
        ),
        "provider": model.provider,
        "model": model.model,
        "effort": model.reasoning_effort,
        "tools": [
            *(tool for capability in role_config.tools for tool in _TOOLS.get(capability, ())),
            *role_config.extra_tools,
        ],
        "prefixes": [get_tool_prefix(name) for name in get_mcp_servers(request)],
        "requiredPrefix": get_tool_prefix(TOOL_SERVER_NAME) if request.tools_url else None,
        "workingDirectory": str(request.working_directory.resolve()),
        "readable": [workspace, str(request.outputs.resolve()), str(spill_directory)],
        "writable": [str(write_root)] if write_root else [],
        "protected": list(map(str, protected_paths)),
    }
    return {"id": "watchbill", "name": str(Path(__file__).with_name("plugin.mjs")), "config": config}


def _read_instructions(workspace: Path) -> Iterator[str]:
    for path in dict.fromkeys((workspace / name).resolve() for name in ("AGENTS.md", "CLAUDE.md")):
        if path.is_relative_to(workspace.resolve()) and path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                yield file.read(_MAX_INSTRUCTIONS_LENGTH)


def _build_server_row(name: str, server: McpServer) -> PatchRow:
    config: PatchRow = {"serverName": name}
    if name == TOOL_SERVER_NAME:
        config["toolCallTimeoutMs"] = TOOL_TIMEOUT_SECONDS * 1000
    if server.token_variable:
        config["headers"] = {"Authorization": _build_env_expression(server.token_variable, prefix="Bearer ")}
    if server.url:
        config |= {"transport": "streamable-http", "url": server.url}
    else:
        env = {variable: _build_env_expression(variable) for variable in server.variables}
        config |= {"transport": "stdio", "command": server.command[0], "args": server.command[1:], "env": env}
    return {"id": f"watchbill-mcp-{name}", "name": "@deepseek-ai/dsh-mcp-client", "config": config}


def _build_env_expression(variable: str, prefix: str = "") -> PatchRow:
    """Return a dsh `!!js` expression for `prefix` plus the value of `variable`, which keeps the value out of
    the patch.
    """
    return {"__jsExpr": f"{json.dumps(prefix)} + process.env[{json.dumps(variable)}]"}
