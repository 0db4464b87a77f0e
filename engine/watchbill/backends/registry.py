"""The registry of backends, keyed by their `type` in watchbill.yaml.

A backend is imported on first use, since its event models are slow to import and most runs use one backend.
"""

from functools import cache

from watchbill.backends.protocol import Backend, ProcessCommand, TurnRequest
from watchbill.backends.proxies import exclude_from_proxy
from watchbill.backends.working_directory import build_directory_prefix


@cache
def _load_backend(backend_type: str) -> Backend:
    """Import and return the backend for `backend_type`. Raise `KeyError` if there is none."""
    match backend_type:
        case "claude":
            from watchbill.backends.claude.backend import ClaudeBackend
            from watchbill.backends.claude.variant import CLAUDE_CODE

            return ClaudeBackend(CLAUDE_CODE)
        case "codex":
            from watchbill.backends.codex.backend import CodexBackend

            return CodexBackend()
        case "dsh":
            from watchbill.backends.dsh.backend import DshBackend

            return DshBackend()
        case "openclaude":
            from watchbill.backends.openclaude import OPENCLAUDE, OpenClaudeBackend

            return OpenClaudeBackend(OPENCLAUDE)
        case "acp":
            from watchbill.backends.acp.backend import AcpBackend

            return AcpBackend()
        case "model":
            from watchbill.backends.model.backend import ModelBackend

            return ModelBackend()
        case "command":
            from watchbill.backends.command import CommandBackend

            return CommandBackend()
    raise KeyError(backend_type)


class _BackendRegistry:
    def __getitem__(self, backend_type: str) -> Backend:
        return _load_backend(backend_type)


BACKENDS = _BackendRegistry()


def build_turn_command(request: TurnRequest) -> ProcessCommand:
    """Return the command line and environment for `request` on its backend. The call may read many files."""
    prefix = build_directory_prefix(request.workspace, request.subdirectory)
    command = BACKENDS[request.spec.type].build_command(request)
    return ProcessCommand((*prefix, *command.argv), exclude_from_proxy(command.env, request.tools_url))
