"""The `acp` backend's validation and command construction, which run in the engine process."""

from collections.abc import Mapping

from watchbill.backends.acp.handshake import require_protocol
from watchbill.backends.adapter.backend import AdapterBackend
from watchbill.backends.adapter.launcher import build_adapter_command, require_adapter
from watchbill.backends.executables import require_program
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec


class AcpBackend(AdapterBackend):
    reports_reads = False  # An agent need not mark its calls as reads, and dsh does not.

    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        require_adapter(name, spec, env, module="acp", sandbox=sandbox)
        require_program(name, spec.command[0], env, "install it")
        _require_consent(f"backend {name}", spec, sandbox=sandbox)
        require_protocol(name, spec.command, env, sandbox=sandbox)

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        """Raise `RequestError` if `role_config` of the agent `name` lacks `exec` and `sandbox` is off.

        The bridge validates the reasoning effort of `model`, since only a running agent reports the efforts
        that it supports.
        """
        if not sandbox and "exec" not in role_config.tools:
            raise RequestError(
                FailureCode.SANDBOX_MISSING,
                f"{name} may not run commands, but only the sandbox restricts an ACP agent's tools; "
                "set `sandbox: on`, or give the agent `exec` or another backend",
            )

    def is_priced(self, model: Model) -> bool:
        return False  # Cost reporting is optional in ACP, so a budget cannot rely on it.

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        _require_consent(f"the backend of turn {request.turn}", request.spec, sandbox=request.sandbox)
        self.validate_role_config(
            f"the agent of turn {request.turn}", request.role_config, request.model, sandbox=request.sandbox
        )
        return build_adapter_command("watchbill.backends.acp", request, request.env)


def _require_consent(backend: str, spec: BackendSpec, *, sandbox: bool) -> None:
    """Raise `RequestError` if `sandbox` is on and `spec`, the definition of `backend`, does not set
    `allowOwnTools`.

    With the sandbox off, the user has already allowed the agent to start any process.
    """
    if sandbox and not spec.allow_own_tools:
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"{backend} is an ACP agent, whose own sub-agents, shell and web tools Watchbill cannot turn "
            "off, whatever `tools` and `allowedChildren` say; to accept them inside the sandbox, set "
            "`allowOwnTools: true` on that backend in watchbill.yaml, or else choose another type",
        )
