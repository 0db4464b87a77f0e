"""Running a script so that any failing line or pipeline stage fails it.

`set -e -o pipefail` does most of that, and insertions into the script correct the rest:

- `set -e` ignores a line such as `a && b` or `! a`.
- `pipefail` counts the SIGPIPE or write error that ends the writer in `yes | head -1`.
- `pipefail` makes `tests | grep FAILED` false when the tests fail, which inverts a condition.
- `pipefail` reports the last failing stage, which hides the status 127 of a missing program.

No insertion adds a line before a command, so line numbers in error messages stay correct.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

_HAS_BASH = os.path.exists("/bin/bash")
# Debian's /bin/sh has no pipefail. `-p` and `--norc` skip start-up files, and `xpg_echo` makes `echo`
# expand escapes as /bin/sh does. Systems without bash have BusyBox's shell, which has pipefail.
_SHELL_ARGV = ("/bin/bash", "--norc", "-p", "-O", "xpg_echo") if _HAS_BASH else ("/bin/sh",)
_IGNORE_SIGPIPE = b"""( trap 'exit 0' PIPE; trap '[ $? != 141 ] || exit 0' EXIT; """
_IGNORE_STATUS = b"""( trap 'exit 0' PIPE EXIT; """
# No status can fail a condition, so a missing program is reported to the script's shell by a signal.
_IGNORE_STATUS_UNLESS_MISSING = (
    b"""( trap 'exit 0' PIPE; trap '[ $? != 127 ] || kill -USR1 $$; exit 0' EXIT; """
)
_EXIT_ON_SIGNAL = b"trap 'exit 127' USR1; "
# After a reader exits, its writer has 5 seconds and 16 MB of output in which to reach its own status.
# macOS has no `timeout`; `read` needs no program but is much slower.
_DRAIN_INPUT = (
    b"( trap '{ timeout --foreground 5 head -c 16000000 || [ $? = 124 ] || "
    b"""read -r -d "" -t 5 -n 1000000 _ || :; } >/dev/null 2>&1' EXIT; """
)
_EXIT_IF_STAGE_MISSING = (
    b"""set -E; trap 'case "$-: ${PIPESTATUS[*]} " in *e*:*" 127 "*) exit 127;; esac' ERR; """
)
# A command with the previous line's status, so `set +e` and `$?` keep their meaning.
_PROPAGATE_STATUS = (
    b"""(set -- $? "${PIPESTATUS[@]}"; case "$* " in [1-9]*" 127 "*) exit 127;; esac; exit $1); """
    if _HAS_BASH
    else b"(exit $?); "
)
_INPUT_AS_SCRIPT_PATTERN = re.compile(r'\s*(?:sh -c|eval) "\$(WATCHBILL_INPUT_\w+)"\s*')

_Insertion = tuple[int, bytes]


def build_strict_argv(script: str) -> tuple[str, ...]:
    return (*_SHELL_ARGV, "-e", "-o", "pipefail", "-c", _rewrite_script(script), "sh")


def resolve_input_script(script: str, variables: Mapping[str, str]) -> str:
    """Return the input in `variables` that `script` only passes to a non-strict shell, or else `script`
    itself.
    """
    match = _INPUT_AS_SCRIPT_PATTERN.fullmatch(script)
    return variables.get(match[1], script) if match else script


def _rewrite_script(script: str) -> str:
    """Return `script` with the insertions that make it strict, or unchanged if the grammar rejects it."""
    if not re.search(r"[|\n]|\bdone\b", script.strip()):
        return script
    from watchbill.shell.syntax import parse_script  # Most commands never need the parser.

    source = script.encode(errors="surrogateescape")
    root = parse_script(source)
    if root.has_error:
        return script
    # The sort is stable, so at one offset the prefixes nest in this order.
    insertions = [
        *_insert_status_checks(root, source),
        *_wrap_pipe_writers(root, source),
        *_wrap_pipe_readers(root),
    ]
    parts, position = [], 0
    if _HAS_BASH and "|" in script:
        parts.append(_EXIT_IF_STAGE_MISSING)
    if any(text == _IGNORE_STATUS_UNLESS_MISSING for _, text in insertions):
        parts.append(_EXIT_ON_SIGNAL)
    for offset, text in sorted(insertions, key=lambda insertion: insertion[0]):
        parts += [source[position:offset], text]
        position = offset
    return b"".join([*parts, source[position:]]).decode(errors="surrogateescape")


def _insert_status_checks(root: "Node", source: bytes) -> Iterator[_Insertion]:
    from watchbill.shell.control_flow import is_guard, list_blocks

    for block, statements in list_blocks(root):
        for index, statement in enumerate(statements):
            if statement.type == "command" or is_guard(statement):
                continue
            if index + 1 < len(statements):
                next_statement = statements[index + 1]
                if next_statement.start_point.row > statement.start_point.row:
                    yield next_statement.start_byte, _PROPAGATE_STATUS
            elif block.type == "do_group":
                # The next iteration would replace the status. In `fi done` no command may intervene.
                end = block.children[-1].start_byte
                if source[statement.end_byte : end].strip(b" \t"):
                    yield end, _PROPAGATE_STATUS
            elif block == root and statement.type == "list" and not source.endswith(b"\\"):
                yield len(source), b"\n" + _PROPAGATE_STATUS


def _wrap_pipe_writers(root: "Node", source: bytes) -> Iterator[_Insertion]:
    from watchbill.shell.control_flow import is_predicate_pipe
    from watchbill.shell.syntax import find_pipe_writer, find_pipes

    for pipe in find_pipes(root):
        if writer := find_pipe_writer(pipe):
            prefix = _IGNORE_SIGPIPE
            if is_predicate_pipe(pipe, root):
                # A condition that discards stderr probes for an optional program.
                is_probe = re.search(rb"2> */dev/null", source[writer.start_byte : pipe.start_byte])
                prefix = _IGNORE_STATUS if is_probe else _IGNORE_STATUS_UNLESS_MISSING
            yield writer.start_byte, prefix
            yield pipe.start_byte, b" ) "


def _wrap_pipe_readers(root: "Node") -> Iterator[_Insertion]:
    from watchbill.shell.syntax import find_pipe_reader, find_pipes

    for pipe in find_pipes(root):
        reader = find_pipe_reader(pipe)
        # The grammar sometimes extends a last stage over the following lines, so its end is unreliable.
        if (
            _HAS_BASH
            and reader
            and reader.type == "command"
            and not re.search(rb"[^\\]\n", reader.text or b"")
        ):
            yield reader.start_byte, _DRAIN_INPUT
            yield reader.end_byte, b" ) "
