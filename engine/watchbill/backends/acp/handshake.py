"""Validation of an agent's protocol version before its first turn. This module imports no ACP library."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from watchbill.backends.acp.gemini import GEMINI
from watchbill.backends.credentials import invokes_program
from watchbill.backends.executables import resolve_command
from watchbill.backends.protocol import ProcessCommand
from watchbill.backends.sandbox import build_sandboxed_command
from watchbill.backends.sandbox_policy import build_policy
from watchbill.backends.versions import cache_probe, read_output, require_version
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import SandboxOptions

PROTOCOL_VERSION = 1

_INITIALIZE_PARAMETERS = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": {}}
_INITIALIZE_REQUEST = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": _INITIALIZE_PARAMETERS}
_UNKNOWN_VERSION = "unknown"


class _InitializeResult(BaseModel):
    protocolVersion: int


class _InitializeResponse(BaseModel):
    id: int
    result: _InitializeResult | None = None


def require_protocol(name: str, command: tuple[str, ...], env: Mapping[str, str], *, sandbox: bool) -> None:
    """Raise `RequestError` if `command`, the agent of backend `name`, responds to `initialize` with a version
    other than `PROTOCOL_VERSION`.

    The probe runs with `env`, and is sandboxed if `sandbox` is true. An agent that reports no version passes:
    it may need the network or its own files, which only a turn has.
    """

    def is_accepted(version: str) -> bool:
        return version in ("", _UNKNOWN_VERSION, str(PROTOCOL_VERSION))

    version = cache_probe(
        command, env, lambda: _query_protocol_version(command, env, sandbox=sandbox), is_reusable=is_accepted
    )
    if not is_accepted(version):
        raise RequestError(
            FailureCode.LAUNCH_FAILED, describe_mismatch(f"the agent of backend {name}", version)
        )
    if not version and "--acp" in command and invokes_program(command[:1], "gemini"):
        require_version(name, command[:1], env, GEMINI)


def describe_mismatch(agent: str, version: object) -> str:
    return (
        f"{agent} uses version {version} of ACP, not {PROTOCOL_VERSION}; "
        f"install another version of the program"
    )


def _query_protocol_version(command: tuple[str, ...], env: Mapping[str, str], *, sandbox: bool) -> str:
    """Return the protocol version that `command` reports when run with `env`, or "" if it does not respond.

    With `sandbox` the probe is sandboxed, since at startup an agent may run hooks that an earlier turn wrote.
    """
    with tempfile.TemporaryDirectory(prefix="watchbill-") as name:
        directory, probe = Path(name), ProcessCommand(resolve_command(command, env), env)
        if sandbox:
            secrets = directory / "state" / "secrets"
            policy = build_policy(env, SandboxOptions(), directory=directory, secrets=secrets, worktree=None)
            probe = build_sandboxed_command(probe.argv, env, policy)
        request = f"{json.dumps(_INITIALIZE_REQUEST)}\n".encode()
        return read_output(probe.argv, probe.env, _parse_response, request=request, directory=directory)


def _parse_response(line: str) -> str:
    try:
        result = _InitializeResponse.model_validate_json(line).result
    except ValidationError:
        return ""
    return str(result.protocolVersion) if result else _UNKNOWN_VERSION
