"""Validation and command construction for adapters, in the engine process.

This module imports none of the adapters' dependencies.
"""

import importlib.util
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from watchbill.backends.mcp_servers import require_server_variables
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.sandbox import require_builtin_sandbox
from watchbill.backends.versions import require_libraries
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec


def require_adapter(
    name: str, spec: BackendSpec, env: Mapping[str, str], *, module: str, sandbox: bool
) -> None:
    """Raise `RequestError` if the adapter of backend `name` cannot start with `spec` and `env`.

    `module` is provided by the package extra that is named after `spec.type`. With `sandbox`, the built-in
    sandbox must also be available.
    """
    extra = spec.type
    remediation = (
        f"in a checkout run `uv sync --extra {extra}`, "
        f"or else install it again as `'./PATH[{extra}]'` or `'watchbill[{extra}] @ git+URL'`"
    )
    if not importlib.util.find_spec(module):
        raise RequestError(
            FailureCode.PROGRAM_MISSING, f"backend {name} needs Watchbill's `{extra}` extra; {remediation}"
        )
    require_libraries(name, extra, remediation)
    require_server_variables(name, spec, env)
    if sandbox:
        require_builtin_sandbox(env)


def build_adapter_command(package: str, request: TurnRequest, env: Mapping[str, str]) -> ProcessCommand:
    path = request.turn_directory / "request.json"
    redacted_request = replace(request, env={}, spec=replace(request.spec, env={}))
    path.write_bytes(TypeAdapter(TurnRequest).dump_json(redacted_request))
    # The adapter is not sandboxed, so -P and -E prevent it from importing modules from the workspace.
    return ProcessCommand((sys.executable, "-P", "-E", "-m", package, str(path)), env)


def read_request(path: Path) -> TurnRequest:
    """Return the request stored at `path`, with `env` restored from the adapter process's environment."""
    return replace(TypeAdapter(TurnRequest).validate_json(path.read_bytes()), env=dict(os.environ))
