"""The text of a task's checks for static analysis, which must see the task's `cwd` and `env`."""

import shlex
from collections.abc import Iterator, Mapping

from watchbill.graphs.plan import Task
from watchbill.shell.strict import resolve_input_script


def iterate_check_scripts(task: Task, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield each check of `task` as an equivalent script that starts in the workspace with `variables`.

    The scripts are only analyzed, to find the files that the checks execute. They are never run.
    """
    lines = [f"{name}={shlex.quote(value)}" for name, value in task.env]
    lines += [f"cd {shlex.quote(f'./{task.cwd}')}"] if task.cwd else []
    for check in task.checks:
        yield "\n".join([*lines, resolve_input_script(check.command, variables)])
