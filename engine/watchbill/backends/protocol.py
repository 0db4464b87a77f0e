"""The `Backend` and `Parser` protocols, the request that they receive and the signals that they emit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from watchbill.catalog.generation import Model, RoleConfig
from watchbill.core.model.outcome import TurnResult, Usage
from watchbill.graphs.plan import BackendSpec, SandboxOptions

TOOL_SERVER_NAME = "watchbill"
"""The name under which the engine's MCP server is registered with an agent program."""
TOKEN_VARIABLE = "WATCHBILL_TOKEN"
TOOL_ERROR_PREFIX = "Watchbill refused"
"""The prefix of every error that an engine tool returns.

Any other error means that the call did not reach the engine.
"""
TOOL_TIMEOUT_SECONDS = 60
"""The agent program's timeout for a call to an engine tool.

No engine tool blocks for more than 25 seconds.
"""


@dataclass(frozen=True, slots=True)
class WorktreeAccess:
    root: Path
    support_directory: Path
    checkout: Path
    variables: Mapping[str, str]
    """Variables that add agent-writable directories to search paths, and so apply only inside a sandbox."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnRequest:
    """The parameters of a turn that a backend receives.

    The message itself is written to the program's stdin.
    """

    turn: str
    """The turn id, which also appears in the message."""
    spec: BackendSpec
    """The backend's settings. Its `env` takes precedence over the program's own configuration."""
    role_config: RoleConfig
    model: Model
    handle: str
    """The session id at the backend: a UUID that the engine generates."""
    resume: bool
    """Whether an earlier turn of the session was launched, in which case the backend may have its history."""
    max_steps: int | None
    sandbox: bool
    workspace: Path
    turn_directory: Path
    """The turn directory, outside the workspace. A backend may write files to it."""
    persona: Path
    """The file in the turn directory that contains the system prompt."""
    outputs: Path
    """The directory of the dependencies' outputs, which must be readable by the agent."""
    secrets: Path
    """The home's secrets directory, which a sandbox must hide."""
    env: Mapping[str, str]
    """The program's environment: that of the submitting shell, the backend's `env` and Watchbill's
    variables.
    """
    sandbox_options: SandboxOptions = field(default_factory=SandboxOptions)
    worktree: WorktreeAccess | None = None
    base_commit: str | None = None
    """For a turn in a worktree, the commit at which the run started. No agent of the run has modified it."""
    run_started: float = 0
    """The run's start time in seconds since the epoch. A newer symlink may have been created by an agent."""
    tool_timeout: float | None = None
    """The timeout of one tool call or background command, in seconds."""
    tools_url: str | None = None
    """The URL of the engine's MCP server (stateless streamable HTTP), if the turn has tools.

    The bearer token is in `env`.
    """

    subdirectory: str = ""
    """The task's `cwd`, relative to `workspace`. It does not narrow the agent's permissions."""
    task_env: Mapping[str, str] = field(default_factory=dict)
    """The task's `env`, which only the agent's commands receive.

    The agent program runs outside the sandbox, where a variable could make it load an agent's files.
    """

    @property
    def working_directory(self) -> Path:
        """The directory in which the program starts, and against which it resolves relative paths."""
        return self.workspace / self.subdirectory

    @property
    def shell_env(self) -> Mapping[str, str]:
        """The variables that the agent's commands receive in addition to `env`."""
        return merge_shell_variables(self.task_env, self.worktree)


def merge_shell_variables(task_env: Mapping[str, str], worktree: WorktreeAccess | None) -> dict[str, str]:
    """Return `task_env` with the variables of `worktree`, whose search paths extend those of `task_env`."""
    return {**task_env, **(worktree.variables if worktree else {})}


@dataclass(frozen=True, slots=True)
class ProcessCommand:
    argv: tuple[str, ...]
    env: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Text:
    """Response or reasoning text from the agent, which counts as progress unless the turn has already emitted
    the same text.
    """

    content: bytes


@dataclass(frozen=True, slots=True)
class ToolStarted:
    id: str
    call: str
    """The tool name and arguments in canonical form, so that identical calls compare equal."""
    path: str | None = None
    """The absolute path of the file that the call reads, or None if it is not a file read."""


@dataclass(frozen=True, slots=True)
class ToolFinished:
    id: str
    result: str


@dataclass(frozen=True, slots=True)
class Ended:
    """The backend's end event: the turn is over even if its process never exits."""


@dataclass(frozen=True, slots=True)
class Continued:
    """The signal that the program resumed work after `Ended`."""


@dataclass(frozen=True, slots=True)
class ToolCallFailed:
    """A call to an engine tool that got no response from the engine, so the turn's work is incomplete."""


Signal = Text | ToolStarted | ToolFinished | Usage | Ended | Continued | ToolCallFailed
"""An event that a parser emits.

A `Usage` is the turn's cumulative total. Heartbeats and retry notices produce no signal.
"""


class Parser(Protocol):
    """A parser of one turn's stdout. After an engine restart, a new instance receives every line again."""

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        """Return the signals for `line`: arbitrary bytes without the newline, truncated to the monitor's line
        limit.
        """

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        """Return the result of a turn whose process has exited, or None if there is no evidence of its
        outcome.

        `status` is None if no exit status was recorded. `stderr` is the last few KiB of that stream. Times in
        messages such as "resets 4pm" are interpreted relative to `now`.
        """

    def get_usage(self) -> Usage:
        """Return the turn's total tokens and cost from the most accurate source available so far."""


@runtime_checkable
class SupportsCleanup(Protocol):
    """A backend whose turns create temporary files in the workspace."""

    def clean_workspace(self, request: TurnRequest) -> None:
        """Remove the temporary files that the turn of `request` created.

        The turn's processes must have exited.
        """


class Backend(Protocol):
    keeps_history: bool
    """Whether the backend stores a session's history, so that a resumed turn need not repeat the prompt."""
    is_sandboxed: bool
    """Whether the backend runs a model in a sandbox, rather than the user's own trusted program."""
    supports_images: bool
    """Whether the backend's models accept image files as input."""
    reports_reads: bool
    """Whether `ToolStarted.path` is set for every call to the program's file-reading tool."""
    max_stdout_bytes: int
    """The size of stdout above which the turn is killed."""

    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        """Raise `RequestError`, with a remediation, if the backend `name` cannot start a turn with `spec`,
        `env` and the `sandbox` setting.

        The error codes include `PROGRAM_MISSING` and `SANDBOX_MISSING`.
        """

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        """Raise `RequestError` if `role_config` cannot be enforced for the agent `name` with the `sandbox`
        setting, or the reasoning effort of `model` is unsupported.

        `build_command` validates again, because live settings can change after submission.
        """

    def is_priced(self, model: Model) -> bool:
        """Return whether turns that use `model` report a cost."""

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        """Return the command that runs the turn of `request`.

        Raise `RequestError`, with a `FailureCode` as its code, if the program does not support `request`.
        """

    def build_attach_command(self, request: TurnRequest) -> ProcessCommand | None:
        """Return the command that opens the session of `request` interactively, or None if that is
        unsupported.
        """

    def create_parser(self, request: TurnRequest) -> Parser:
        """Return a parser for the turn of `request`, whose output is in the file `stdout` in the turn
        directory.
        """

    def render_line(self, line: bytes) -> str | None:
        """Return `line` of stdout formatted for `watchbill logs`, or None to omit it."""
