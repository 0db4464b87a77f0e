"""The specification of a turn's process: how to start it, and how to parse its output."""

import signal
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from watchbill.backends import sandbox_hints
from watchbill.backends.command import MAX_STDOUT_BYTES, build_exit_result
from watchbill.backends.protocol import (
    Parser,
    ProcessCommand,
    Signal,
    SupportsCleanup,
    Text,
    TurnRequest,
    WorktreeAccess,
    merge_shell_variables,
)
from watchbill.backends.registry import BACKENDS
from watchbill.backends.sandbox import build_sandboxed_command
from watchbill.backends.sandbox_policy import build_policy
from watchbill.backends.working_directory import build_directory_prefix
from watchbill.core.model.outcome import CONFINED_COMMAND_HINT, FailureCode, TurnResult, Usage
from watchbill.core.model.ticket import PipelineStep
from watchbill.core.model.turn import Turn
from watchbill.execution.process.turn_directory import LineRenderer, TurnDirectory, decode_line
from watchbill.graphs.plan import SandboxOptions
from watchbill.shell.strict import build_strict_argv, resolve_input_script

OutputMode = Literal["lines", "result", "log"]
"""The meaning of stdout: backend events to parse (`lines`), the turn's output (`result`), or more stderr
(`log`).
"""
CommandFactory = Callable[[], Awaitable[ProcessCommand]]

_MAX_DIAGNOSED_BYTES = 2**16
_SIGNAL_EXIT_STATUSES = {
    128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ProcessSpec:
    turn: Turn
    turn_directory: TurnDirectory
    working_directory: Path
    prepare_command: CommandFactory
    """A function that writes the turn's stdin and inputs and returns its command.

    It is not called for an adopted turn.
    """
    parser: Parser
    render_line: LineRenderer
    output_mode: OutputMode
    monitors_progress: bool
    max_stdout_bytes: int
    is_last_check: bool = False
    clean_up: Callable[[], None] | None = None
    """A callback that runs after the turn's processes have exited."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ShellCommand:
    """A `run:` command, a check, a `when` or a `setup`."""

    text: str
    env: Mapping[str, str]
    is_sandboxed: bool
    is_strict: bool = True
    """Whether any failing line or pipeline stage fails the command.

    False for `when`, whose status 1 means skip.
    """
    secret_names: tuple[str, ...] = ()
    """Variables to remove if `is_sandboxed`, in addition to those whose names look like credentials."""
    sandbox_options: SandboxOptions = field(default_factory=SandboxOptions)
    subdirectory: str = ""
    """The task's `cwd`, relative to the working directory."""
    task_env: Mapping[str, str] = field(default_factory=dict)
    """The task's `env`. Unlike `env`, it applies only inside the sandbox, if there is one."""

    def build_command(
        self,
        working_directory: Path,
        turn_directory: TurnDirectory,
        secrets_directory: Path,
        worktree: WorktreeAccess | None = None,
    ) -> ProcessCommand:
        script = resolve_input_script(self.text, self.env)
        argv = build_strict_argv(script) if self.is_strict else ("/bin/sh", "-c", script)
        argv = (*build_directory_prefix(working_directory, self.subdirectory), *argv)
        if not self.is_sandboxed:
            return ProcessCommand(argv, {**self.env, **merge_shell_variables(self.task_env, worktree)})
        policy = build_policy(
            self.env,
            self.sandbox_options,
            directory=working_directory,
            secrets=secrets_directory,
            worktree=worktree,
            readable=[turn_directory.outputs_directory],
            writable=[worktree.root if worktree else working_directory],
            secret_names=self.secret_names,
            task_env=self.task_env,
        )
        sandbox_hints.save_policy(turn_directory.path, policy)
        return build_sandboxed_command(argv, self.env, policy)


def build_agent_spec(turn: Turn, request: TurnRequest, prepare_command: CommandFactory) -> ProcessSpec:
    backend = BACKENDS[request.spec.type]
    return ProcessSpec(
        turn=turn,
        turn_directory=TurnDirectory(request.turn_directory),
        working_directory=request.workspace,
        prepare_command=prepare_command,
        parser=backend.create_parser(request),
        render_line=backend.render_line,
        output_mode="lines" if backend.keeps_history else "result",
        monitors_progress=True,
        max_stdout_bytes=backend.max_stdout_bytes,
        clean_up=partial(backend.clean_workspace, request) if isinstance(backend, SupportsCleanup) else None,
    )


def build_shell_spec(
    turn: Turn,
    turn_directory: TurnDirectory,
    working_directory: Path,
    prepare_command: CommandFactory,
    *,
    can_stall: bool,
    is_last_check: bool,
) -> ProcessSpec:
    return ProcessSpec(
        turn=turn,
        turn_directory=turn_directory,
        working_directory=working_directory,
        prepare_command=prepare_command,
        parser=ShellParser(
            turn_directory, is_task_command=turn.kind == "run" or turn.step is PipelineStep.WHEN
        ),
        render_line=decode_line,
        output_mode="result" if turn.kind == "run" else "log",
        monitors_progress=turn.kind == "run" and can_stall,
        max_stdout_bytes=MAX_STDOUT_BYTES,
        is_last_check=is_last_check,
    )


class ShellParser:
    """The parser for `run:` commands and checks."""

    def __init__(self, turn_directory: TurnDirectory, *, is_task_command: bool = False) -> None:
        self._turn_directory = turn_directory
        self._is_task_command = is_task_command

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        return (Text(line),)

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        if status in _SIGNAL_EXIT_STATUSES:
            return None  # An interruption is not a retryable failure.
        result = build_exit_result(status, self._turn_directory.stdout_path, stderr)
        if result and result.failure is FailureCode.EXIT_STATUS:
            output = self._turn_directory.read_tail("stderr", _MAX_DIAGNOSED_BYTES).decode(errors="replace")
            hint = sandbox_hints.explain_failure(self._turn_directory.path, output)
            if self._is_task_command and sandbox_hints.was_sandboxed(self._turn_directory.path):
                hint += f"\n{CONFINED_COMMAND_HINT}"
            return replace(result, detail=result.detail + hint)
        return result

    def get_usage(self) -> Usage:
        return Usage()
