"""Starting a command in a task's `cwd`."""

import os
from collections.abc import Sequence
from pathlib import Path

from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError
from watchbill.formatting import quote_value

CHANGE_DIRECTORY_ARGV = ("/bin/sh", "-c", 'cd "$0" || exit 125; exec "$@"')
"""Precedes a directory and a command. A failure must not exit 1, with which a `when` skips its task."""


def resolve_working_directory(workspace: Path, subdirectory: str) -> Path:
    """Return the real path of `subdirectory` in `workspace`.

    Raise `RequestError` unless it is a directory inside `workspace`. An item, an input or a symlink that an
    agent created can determine the path, so it is validated at each launch.
    """
    directory = Path(os.path.realpath(workspace / subdirectory))
    if not directory.is_relative_to(os.path.realpath(workspace)):
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"`cwd` {quote_value(subdirectory)} resolves to {directory}, which is outside {workspace}; "
            "name a directory inside it",
        )
    if not os.path.isdir(directory):
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"`cwd` {quote_value(subdirectory)} is not a directory in {workspace}; "
            "correct it, or create it with a committed file",
        )
    return directory


def build_directory_prefix(workspace: Path, subdirectory: str) -> Sequence[str]:
    """Return the arguments that run the command after them in `subdirectory` of `workspace`, or none if
    `subdirectory` is empty. Raise `RequestError` unless it is a directory inside `workspace`.
    """
    if not subdirectory:
        return ()
    return (*CHANGE_DIRECTORY_ARGV, str(resolve_working_directory(workspace, subdirectory)))
