"""Mapping of an agent's capabilities to the model loop's tools.

The file tools validate each path, also after resolving symlinks. The shell runs in Watchbill's sandbox.
"""

import glob
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic_ai.capabilities import AbstractCapability, Toolset
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.workspaces import CommandResult, LocalWorkspaceBackend, WorkspaceCommand
from pydantic_ai_harness import FileSystem, Planning, Shell

from watchbill.backends.adapter.allowed_paths import build_agent_command
from watchbill.backends.credentials import list_login_variables
from watchbill.backends.mcp_servers import list_backend_secret_variables
from watchbill.backends.paths import create_write_root
from watchbill.backends.protocol import TOKEN_VARIABLE, TurnRequest
from watchbill.catalog.generation import Capability

READ_TOOL = "read_file"

_READ_TOOLS: Mapping[Capability, tuple[str, ...]] = {
    "read": (READ_TOOL, "list_directory"),
    "search": ("search_files", "find_files"),
}
_WRITE_TOOLS: Mapping[Capability, tuple[str, ...]] = {
    "write": ("write_file", "create_directory"),
    "edit": ("edit_file",),
}
_COMMAND_TIMEOUT_SECONDS = 600
"""The default timeout of a shell command, which the model can override per command."""


class SandboxedWorkspace(LocalWorkspaceBackend):
    """The workspace that runs every command: the model's shell commands and the file tools' searches."""

    def __init__(self, request: TurnRequest) -> None:
        # Even without a sandbox, a command does not need the provider's API key.
        secret_names = (
            ()
            if request.sandbox
            else (
                *list_login_variables((), request.env),
                *list_backend_secret_variables(request.spec),
                TOKEN_VARIABLE,
            )
        )
        self._redacted_env = {name: value for name, value in request.env.items() if name not in secret_names}
        super().__init__(request.working_directory)
        self._request = request

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        request = self._request
        process_command = build_agent_command(
            ("/bin/sh", "-c", command) if isinstance(command, str) else command,
            {**self._redacted_env, **(env or {})},
            request,
            has_network="web" in request.role_config.tools,
        )
        return await super().run(process_command.argv, env=process_command.env, timeout=timeout)


def build_capabilities(request: TurnRequest) -> Iterator[AbstractCapability[None]]:
    capabilities = request.role_config.tools
    if tools := _list_tool_names(_READ_TOOLS, capabilities):
        yield FileSystem[None](
            "/",
            id="reading",
            tools=tools,
            allowed_patterns=_build_glob_patterns(Path("/"), request.workspace, request.outputs),
            denied_patterns=_build_glob_patterns(Path("/"), request.secrets),
            content_hashes=False,
        )
    if tools := _list_tool_names(_WRITE_TOOLS, capabilities):
        workspace, write_root = request.workspace.resolve(), create_write_root(request)
        yield FileSystem[None](
            str(workspace),
            id="writing",
            tools=tools,
            allowed_patterns=_build_glob_patterns(workspace, write_root)
            if write_root and write_root != workspace
            else (),
            read_only_patterns=["**/.git"],
            content_hashes=False,
        )
    if "exec" in capabilities:
        yield Shell[None](tools=["run_command"], denied_commands=[], default_timeout=_COMMAND_TIMEOUT_SECONDS)
    if "web" in capabilities:
        from pydantic_ai.common_tools.web_fetch import web_fetch_tool

        yield Toolset(FunctionToolset([web_fetch_tool()]))
    if "todo" in capabilities:
        yield Planning(tools=["write_plan"])


def _list_tool_names(
    tools: Mapping[Capability, tuple[str, ...]], capabilities: Sequence[Capability]
) -> list[str]:
    return [name for capability in capabilities for name in tools.get(capability, ())]


def _build_glob_patterns(root: Path, *directories: Path) -> list[str]:
    """Return glob patterns, relative to `root`, that match `directories` and their contents by both
    unresolved and real path.
    """
    path_variants = {variant for directory in directories for variant in (directory, directory.resolve())}
    names = [glob.escape(str(path.relative_to(root))) for path in path_variants if path.is_relative_to(root)]
    return [pattern for name in sorted(names) for pattern in (name, f"{name}/**")]
