"""Builds the backend specifications and sandbox options that a plan pins."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from watchbill.catalog.project import Project
from watchbill.catalog.settings import DEFAULT_EXECUTABLES, IMPLICIT_BACKENDS, McpServerEntry
from watchbill.graphs.plan import BackendSpec, McpServer, SandboxOptions


def build_backend_specs(project: Project) -> dict[str, BackendSpec]:
    specs = {name: BackendSpec(type=name) for name in IMPLICIT_BACKENDS}
    for name, entry in project.settings.backends.items():
        specs[name] = BackendSpec(
            type=entry.type or name,
            command=tuple(_resolve_argument_path(argument, project.root) for argument in entry.command),
            env=entry.env,
            env_names=tuple(entry.env),
            heartbeat=entry.heartbeat,
            quota=entry.quota,
            pause=entry.pause,
            mcp_servers={
                key: _build_mcp_server(server, project.root) for key, server in entry.mcp_servers.items()
            },
            model=entry.model,
            url=entry.url,
            key_variable=entry.key_variable,
            read_timeout=entry.read_timeout,
            allow_own_tools=entry.allow_own_tools,
            trust_project=entry.trust_project,
            writable=tuple(
                str(Path(project.root or "", os.path.expanduser(path))) for path in entry.writable
            ),
        )
    return specs


def build_sandbox_options(project: Project) -> SandboxOptions:
    entry = project.settings.sandbox

    def resolve_paths(paths: Sequence[str]) -> tuple[str, ...]:
        root = project.root or Path.cwd()
        return tuple(
            path if path.partition("/")[0] == "~" else os.path.normpath(root / path) for path in paths
        )

    return SandboxOptions(
        network=entry.network,
        allow_read=resolve_paths(entry.allow_read),
        allow_write=resolve_paths(entry.allow_write),
        allow_env=entry.allow_env,
    )


def find_installed_backend(
    specs: Mapping[str, BackendSpec], env: Mapping[str, str]
) -> tuple[str, str] | None:
    """Return the name and executable path of the first implicit backend in `specs` that is on the PATH of
    `env`, or None.
    """
    for name, default_executable in DEFAULT_EXECUTABLES.items():
        executable, *_ = specs[name].command or (default_executable,)
        if executable_path := shutil.which(executable, path=env.get("PATH", "")):
            return name, executable_path
    return None


def _build_mcp_server(entry: McpServerEntry, root: Path | None) -> McpServer:
    command = tuple(_resolve_argument_path(argument, root) for argument in entry.command)
    return McpServer(
        url=entry.url, token_variable=entry.token_variable, command=command, variables=entry.variables
    )


def _resolve_argument_path(argument: str, root: Path | None) -> str:
    """Return `argument` as an absolute path if it names a file in `root`, because the command runs in the
    workspace.
    """
    return str(root / argument) if root and os.path.isfile(root / argument) else argument
