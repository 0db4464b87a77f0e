"""Detects causes in a check's output that the agent cannot fix."""

import re
from collections.abc import Callable

from watchbill.provisioning.untracked import find_dependency_directory

NOT_FOUND_STATUS = 127

_PORT_CONFLICT_PATTERN = re.compile(
    rb"(?i)address (is )?(already )?in use|EADDRINUSE|AddrInUse|BindException"
    rb"|port (\d+ )?is (already )?(in use|allocated|used)"
)
# Matches the messages of dash, bash and env.
_NOT_FOUND_PATTERN = re.compile(
    r"(?m)([^\s:'\u2018\u2019]+)['\u2019]?: (?:command not found|not found|No such file or directory)\s*$"
)


def has_port_conflict(output: bytes) -> bool:
    return _PORT_CONFLICT_PATTERN.search(output) is not None


def is_program_missing(command: str, output: str, is_in_diff: Callable[[str], bool]) -> bool:
    """Return whether the check `command`, which printed `output` and exited with status 127, needs a program
    that the agent cannot supply.

    The agent can supply a file of the repository, or a name that its own diff introduced or removed, as
    reported by `is_in_diff`.
    """
    names = _NOT_FOUND_PATTERN.findall(output)
    if not names:
        return True
    name = names[-1]
    if "/" in name:
        return name.startswith("/") or find_dependency_directory(name) is not None
    return name in re.findall(r"[\w.+-]+", command) or not is_in_diff(name)
