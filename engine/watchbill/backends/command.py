"""The `command` backend: any program that reads the message on stdin, writes the result to stdout and exits
0.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from watchbill.backends.executables import detect_missing_program, require_program, resolve_command
from watchbill.backends.protocol import ProcessCommand, Signal, Text, TurnRequest
from watchbill.backends.quota_reset import parse_reset_time
from watchbill.catalog.generation import Model, RoleConfig
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult, Usage
from watchbill.graphs.plan import BackendSpec

MAX_STDOUT_BYTES = 64 * 2**20
_OUTPUT_TAIL_LENGTH = 2048
"""The length of the end of a failed program's output that is quoted in the failure detail."""


def build_exit_result(exit_status: int | None, stdout_path: Path, stderr: str) -> TurnResult | None:
    """Return the turn result for `exit_status`, with the content of `stdout_path` as its output and, on
    failure, the tail of `stderr` in its detail.

    Return None if `exit_status` is None, since a plain program leaves no other evidence of its outcome.
    """
    if exit_status is None:
        return None
    # The monitor kills a program that exceeds the limit, but a fast one can exit before it is sampled.
    if stdout_path.stat().st_size > MAX_STDOUT_BYTES:
        detail = f"stdout exceeded {MAX_STDOUT_BYTES // 2**20} MiB; write large results to a file"
        return TurnResult(Outcome.FAILED, "exit status", FailureCode.OUTPUT_LIMIT, detail)
    output = stdout_path.read_bytes()
    if exit_status == 0:
        return TurnResult(Outcome.COMPLETED, "exit status", output=output)
    error_output = stderr[-_OUTPUT_TAIL_LENGTH:].strip() or _decode_tail(output).strip()
    detail = f"exit status {exit_status}: {error_output}" if error_output else f"exit status {exit_status}"
    return TurnResult(Outcome.FAILED, "exit status", FailureCode.EXIT_STATUS, detail, output)


def _decode_tail(output: bytes) -> str:
    return output[-_OUTPUT_TAIL_LENGTH:].decode(errors="replace")


class CommandParser:
    def __init__(self, request: TurnRequest) -> None:
        self._request = request

    def parse_line(self, line: bytes) -> Iterable[Signal]:
        heartbeat = self._request.spec.heartbeat
        if heartbeat and re.search(heartbeat, line.decode(errors="replace")):
            return ()
        return (Text(line),)

    def build_result(self, status: int | None, stderr: str, now: float) -> TurnResult | None:
        request = self._request
        if missing_result := detect_missing_program(
            status, request.spec.command[0], request.working_directory, request.env
        ):
            return missing_result
        result = build_exit_result(status, request.turn_directory / "stdout", stderr)
        if result is None or result.failure is not FailureCode.EXIT_STATUS or not request.spec.quota:
            return result
        for output in (stderr, _decode_tail(result.output)):
            if match := re.search(request.spec.quota, output, re.MULTILINE):
                notice = output[output.rfind("\n", 0, match.start()) + 1 :].strip()
                return replace(
                    result,
                    failure=FailureCode.USAGE_LIMIT,
                    detail=notice,
                    resets_at=parse_reset_time(notice, now),
                )
        return result

    def get_usage(self) -> Usage:
        return Usage()


class CommandBackend:
    keeps_history = False
    is_sandboxed = False
    supports_images = False
    reports_reads = False
    max_stdout_bytes = MAX_STDOUT_BYTES

    def check_prerequisites(
        self, name: str, spec: BackendSpec, env: Mapping[str, str], *, sandbox: bool
    ) -> None:
        require_program(name, spec.command[0], env, "install it")

    def validate_role_config(
        self, name: str, role_config: RoleConfig, model: Model, *, sandbox: bool
    ) -> None:
        """Accept any agent `name`, `role_config`, `model` and `sandbox` setting: the user's own program is
        trusted.
        """

    def is_priced(self, model: Model) -> bool:
        return False

    def build_command(self, request: TurnRequest) -> ProcessCommand:
        return ProcessCommand(
            resolve_command(request.spec.command, request.env), {**request.env, **request.shell_env}
        )

    def build_attach_command(self, request: TurnRequest) -> None:
        """Return None for any `request`: a program that reads one message and exits has no interactive
        interface.
        """

    def create_parser(self, request: TurnRequest) -> CommandParser:
        return CommandParser(request)

    def render_line(self, line: bytes) -> str | None:
        return line.decode(errors="replace")
