"""Gemini CLI's requirements beyond the protocol.

In an untrusted directory Gemini CLI connects to no MCP server, not even the client's. In a trusted directory
it loads hooks, MCP servers and variables from agent-writable files. So the workspace is trusted, and those
files are hidden from the program but remain visible to its commands.
"""

import os
from contextlib import suppress
from pathlib import Path

from watchbill.backends.credentials import invokes_program, list_program_paths
from watchbill.backends.protocol import TurnRequest
from watchbill.backends.versions import VersionRequirement
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

GEMINI = VersionRequirement(package="@google/gemini-cli", banner=r"(\d+\.\d+\.\d+)\S*$", minimum=(0, 33, 0))
"""The version requirement for Gemini CLI. Older versions have no --acp."""

_PROJECT_CONFIGURATION = (".gemini", ".env")


def build_variables(request: TurnRequest) -> dict[str, str]:
    """Return the environment variables that Gemini CLI needs for `request`, or none if `request` runs another
    program.
    """
    if not invokes_program(request.spec.command, "gemini"):
        return {}
    variables = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}
    if model := get_model(request):
        variables["GEMINI_MODEL"] = model
    if request.resume and "GEMINI_API_KEY" in request.env and not _has_login_method(request):
        # session/new falls back to the key, but session/load answers "Authentication required".
        variables["GEMINI_CLI_AUTH_OVERRIDE"] = "gemini-api-key"
    return variables


def get_model(request: TurnRequest) -> str | None:
    """Return the model of `request` to set in GEMINI_MODEL, since Gemini CLI has no session option for the
    model.

    Return None if the command runs another program or already selects a model.
    """
    command = request.spec.command
    is_overridden = any(argument.partition("=")[0] in ("-m", "--model") for argument in command)
    is_selectable = invokes_program(command, "gemini") and not is_overridden
    return (request.model.model or request.spec.model) if is_selectable else None


def list_hidden_paths(request: TurnRequest) -> list[Path]:
    """Return the real paths of Gemini CLI's project configuration, from the working directory of `request` up
    to the worktree root.
    """
    if not (request.sandbox and invokes_program(request.spec.command, "gemini")):
        return []
    working_directory = request.working_directory.resolve()
    root = (request.worktree.root if request.worktree else request.workspace).resolve()
    directories = [
        path for path in (working_directory, *working_directory.parents) if path.is_relative_to(root)
    ]
    paths = [directory / name for directory in directories for name in _PROJECT_CONFIGURATION]
    targets = {path: path.resolve() for path in paths if os.path.exists(path)}
    for path, target in targets.items():
        if working_directory.is_relative_to(target):
            detail = f"{path} links to {target}, which cannot be hidden from Gemini CLI; remove that link"
            raise RequestError(FailureCode.LAUNCH_FAILED, detail)
    return list(targets.values())


def _has_login_method(request: TurnRequest) -> bool:
    (directory,) = list_program_paths(["gemini"], request.env)
    with suppress(OSError):
        return b'"selectedType"' in (directory / "settings.json").read_bytes()  # It may have comments.
    return False
