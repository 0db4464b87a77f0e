"""The command line and environment of a Codex turn."""

from collections.abc import Mapping

from watchbill.backends.codex.config import (
    build_config_overrides,
    build_flags,
    build_server_config,
    build_turn_config,
)
from watchbill.backends.codex.parser import CodexParser, render_line
from watchbill.backends.codex.thread_ids import find_thread_id, record_first_turn
from watchbill.backends.codex_user_config import read_user_config
from watchbill.backends.executables import get_backend_command, require_program
from watchbill.backends.mcp_servers import require_server_variables
from watchbill.backends.prices import TokenCounts, calculate_price
from watchbill.backends.protocol import ProcessCommand, TurnRequest
from watchbill.backends.reasoning_effort import SupportedEfforts, require_effort
from watchbill.backends.sandbox_probe import require_sandbox
from watchbill.backends.versions import VersionRequirement, read_banner, require_version
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.graphs.plan import BackendSpec

# Codex sends an effort unchanged, except `ultra`, which enables its sub-agents and sends a lower one.
_SUPPORTED_EFFORTS: SupportedEfforts = {
    r"^gpt-5\.5$": ("low", "medium", "high", "xhigh"),
    r"^gpt-(5\.6|6)": ("low", "medium", "high", "xhigh", "max"),
    "": ("none", "minimal", "low", "medium", "high", "xhigh", "max"),
}

# The sandbox of 0.161 does not start when it must hide the credential files in toolchains' directories.
_VERSION_REQUIREMENT = VersionRequirement(
    package="@openai/codex", banner=r"codex-cli (\S+)", minimum=(0, 162, 0)
)
_MIN_VERSION_WITH_FLAGS = (0, 180, 0)


class CodexBackend:
    keeps_history = True
    is_sandboxed = True
    supports_images = True
    reports_reads = False  # Codex reads files through its shell.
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
        require_version(name, get_backend_command(spec), env, _VERSION_REQUIREMENT)
        require_server_variables(name, spec, env)
        read_user_config(env)
        if sandbox:
            runner = (
                *get_backend_command(spec),
                "sandbox",
                *build_config_overrides({"default_permissions": ":read-only"}),
                "--",
            )
            require_sandbox(name, env, required_programs=(), runner=runner)

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        require_effort(name, model, _SUPPORTED_EFFORTS)
        if not sandbox and "exec" not in role_config.tools:
            raise RequestError(
                FailureCode.SANDBOX_MISSING,
                f"{name} may not run commands, but Codex works on files through a shell that only its "
                "sandbox restricts; set `sandbox: on`, or give the agent `exec` or another backend",
            )

    def is_priced(self, model: Model) -> bool:
        return model.model is None or calculate_price(model.model, TokenCounts()) is not None

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        self.validate_role_config(
            f"the agent of turn {request.turn}", request.role_config, request.model, sandbox=request.sandbox
        )
        user_config = read_user_config(request.env)
        if not request.resume:
            record_first_turn(request)
        config = build_turn_config(request, user_config)
        version = _VERSION_REQUIREMENT.parse_banner(
            read_banner(get_backend_command(request.spec), request.env)
        )
        has_flags = version is not None and version >= _MIN_VERSION_WITH_FLAGS
        argv = (
            *get_backend_command(request.spec),
            "exec",
            "--json",
            "--skip-git-repo-check",
            # The user's config may trust the workspace's config, which an agent could have written.
            "--ignore-user-config",
            "--ignore-rules",  # A command that a rule allows runs outside the sandbox.
            *(build_flags(config, is_resume=request.resume) if has_flags else build_config_overrides(config)),
            # Without a thread id, Codex rejects the handle, and the engine starts a new session.
            *(("resume", find_thread_id(request) or request.handle) if request.resume else ()),
            "-",
        )
        return ProcessCommand(argv, {**request.env, **user_config.secrets})

    def build_attach_command(self, request: TurnRequest) -> ProcessCommand | None:
        if not (thread_id := find_thread_id(request)):
            return None
        # The thread stores the name of Watchbill's permission profile, which only a turn's command line
        # defines.
        profile = ":workspace" if request.role_config.can_write else ":read-only"
        # One key per server, so that the user's own servers are preserved.
        servers = {f"mcp_servers.{name}": entry for name, entry in build_server_config(request).items()}
        options = build_config_overrides({"default_permissions": profile, **servers})
        return ProcessCommand(
            (*get_backend_command(request.spec), "resume", thread_id, *options), request.env
        )

    def create_parser(self, request: TurnRequest) -> CodexParser:
        return CodexParser(request, get_backend_command(request.spec)[0])

    def render_line(self, line: bytes) -> str | None:
        return render_line(line)
