"""The command line and environment of a dsh turn."""

from collections.abc import Mapping

from watchbill.backends.dsh.config import write_patch
from watchbill.backends.dsh.parser import DshParser, render_line
from watchbill.backends.dsh.transcript import find_session_id
from watchbill.backends.executables import get_backend_command, require_program, resolve_command
from watchbill.backends.mcp_servers import require_server_variables
from watchbill.backends.paths import resolve_paths
from watchbill.backends.prices import TokenCounts, calculate_price
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.reasoning_effort import SupportedEfforts, require_effort
from watchbill.backends.sandbox_probe import require_sandbox
from watchbill.backends.versions import VersionRequirement, require_version
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.graphs.plan import BackendSpec

# For any other model, dsh itself refuses an effort that it lacks, before the first request.
_SUPPORTED_EFFORTS: SupportedEfforts = {r"^deepseek-[\w.-]+$|^$": ("off", "low", "high", "max")}

# The headless profile of 0.1.5 has neither --json nor --session-id.
_VERSION_REQUIREMENT = VersionRequirement(
    package="@deepseek-ai/dsh", banner=r"(\d+\.\d+\.\d+)\S*$", minimum=(0, 2, 0)
)


class DshBackend:
    keeps_history = True
    is_sandboxed = True
    supports_images = False
    reports_reads = True
    max_stdout_bytes = 2**30

    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        require_program(
            name,
            get_backend_command(spec)[0],
            env,
            f"install it with `npm install -g {_VERSION_REQUIREMENT.package}`",
        )
        require_version(name, get_backend_command(spec), _add_home_variable(env), _VERSION_REQUIREMENT)
        require_server_variables(name, spec, env)
        if sandbox:
            require_sandbox(name, env, required_programs=("bwrap",))

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        require_effort(name, model, _SUPPORTED_EFFORTS)

    def is_priced(self, model: Model) -> bool:
        return model.model is None or calculate_price(model.model, TokenCounts()) is not None

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        self.validate_role_config(
            f"the agent of turn {request.turn}", request.role_config, request.model, sandbox=request.sandbox
        )
        # Without a session id, dsh rejects the handle, and the engine starts a new session.
        resume_options = (
            ("--session-id", find_session_id(request) or request.handle) if request.resume else ()
        )
        options = (
            "--profile",
            "headless",
            "--patch",
            str(write_patch(request)),
            "--json",
            *resume_options,
            "-",
        )
        shell_env = {} if request.sandbox else request.shell_env  # The sandbox's runner sets them itself.
        env = {**_add_home_variable(request.env), **shell_env}
        return ProcessCommand(
            (*resolve_command(get_backend_command(request.spec), request.env), *options), env
        )

    def build_attach_command(self, request: TurnRequest) -> None:
        """Return None for any `request`: dsh has no terminal interface."""

    def create_parser(self, request: TurnRequest) -> DshParser:
        return DshParser(request, get_backend_command(request.spec)[0])

    def render_line(self, line: bytes) -> str | None:
        return render_line(line)


def _add_home_variable(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with DSH_HOME defaulting to ~/.dsh, since the PyPI build does not start without it."""
    return {"DSH_HOME": str(resolve_paths(env, "HOME/.dsh")[0]), **env}
