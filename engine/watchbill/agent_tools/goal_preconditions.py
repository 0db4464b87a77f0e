"""The precondition for setting a goal: the mission's lead must have read a guide to its workspace."""

import asyncio
import os
from pathlib import Path

from watchbill.agent_tools.registry import ToolContext
from watchbill.backends.protocol import ToolStarted
from watchbill.backends.registry import BACKENDS
from watchbill.errors import RequestError
from watchbill.execution.process.line_reader import LineReader

_GUIDE_PATTERNS = (
    "[Rr][Ee][Aa][Dd][Mm][Ee]*",
    "*[Rr][Uu][Nn][Bb][Oo][Oo][Kk]*",
    "*.sh",
    "Makefile",
    "[Jj]ustfile",
    "scripts/*",
)


async def find_precondition_error(
    context: ToolContext, claimed_paths: tuple[str, ...]
) -> RequestError | None:
    """Return a NOT_GROUNDED error if the workspace has guides and the lead has read none, else None.

    `claimed_paths` are the files that the lead claims to have read, and count only if the lead's backend does
    not report reads.
    """
    caller = context.caller
    request = context.loop.spec_builder.build_turn_request(caller.run_context, caller.turn, caller.session)
    workspace = request.workspace
    if not (guides := _find_guides(workspace)):
        return None
    reports_reads = BACKENDS[request.spec.type].reports_reads
    # A program may report a read shortly after performing it.
    for attempt in range(5 if reports_reads else 1):
        await asyncio.sleep(0.1 * attempt)
        read_paths = _list_read_files(context) if reports_reads else claimed_paths
        if guides.intersection(os.path.realpath(workspace / path) for path in read_paths):
            return None
    guide_list = ", ".join(sorted(os.path.relpath(path, workspace.resolve()) for path in guides)[:8])
    remediation = "with your tool for reading files" if reports_reads else "and name it in `grounding`"
    return RequestError(
        "NOT_GROUNDED", f"first read one of {guide_list} {remediation}; then call start_goal again"
    )


def _find_guides(workspace: Path) -> set[str]:
    """Return the real paths of the guide files in `workspace`."""
    paths = (
        path
        for pattern in _GUIDE_PATTERNS
        for directory in ("", "docs/")
        for path in workspace.glob(directory + pattern)
    )
    return {os.path.realpath(path) for path in paths if path.is_file()}


def _list_read_files(context: ToolContext) -> list[str]:
    caller, spec_builder = context.caller, context.loop.spec_builder
    with context.open_snapshot() as records:
        turns = [turn for turn in records.list_turns(context.run_id, caller.ticket.seq) if turn.session]
    paths: list[str] = []
    for turn in turns:
        process_spec = spec_builder.build_process_spec(caller.run_context, turn)
        reader, size = (
            LineReader(process_spec.turn_directory.stdout_path),
            process_spec.turn_directory.get_file_size("stdout"),
        )
        while reader.offset < size:
            signals = (
                signal for line in reader.read_lines(size) for signal in process_spec.parser.parse_line(line)
            )
            paths += [signal.path for signal in signals if isinstance(signal, ToolStarted) and signal.path]
    return paths
