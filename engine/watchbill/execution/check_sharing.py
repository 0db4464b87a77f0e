"""Detection of the checks whose result depends only on the git tree, so that one run serves several tasks.

A task's id, item and outputs reach a check only through environment variables. A check is shared only if no
text that it may execute names such a variable.
"""

import os
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template

from watchbill.errors import WatchbillError
from watchbill.git.worktree import lock_worktree
from watchbill.parsing.document import SUFFIXES, Document
from watchbill.provisioning.spec import WorktreeSpec

_PREFIX = "WATCHBILL_"
# Any other name counts as specific to the task, including one that a program assembles from the prefix.
_TASK_VARIABLE_PATTERN = re.compile(rf"{_PREFIX}(?!INPUT_|(?:RUN|PORT|CHECKOUT|HOME)\b)")
_WORD_PATTERN = re.compile(r"""[^\s'"`;&|<>()=,]+""")
_MAX_FILE_BYTES = 1 << 20
_MAX_SCRIPTS = 200


def list_shared_indexes(
    spec: WorktreeSpec,
    commands: Sequence[str],
    env: Mapping[str, str],
    backend_arguments: Collection[str],
    subdirectory: str,
) -> tuple[int, ...]:
    """Return the indexes of those check `commands` that read nothing specific to their task.

    The checks run with `env` in `subdirectory` of the workspace of `spec`. A script in `backend_arguments` is
    an agent's program, so it counts only for a check that names it.
    """
    env = {**env, "WATCHBILL_CHECKOUT": str(spec.checkout)}
    indexes = tuple(
        index
        for index, command in enumerate(commands)
        if not _names_task_variable(command, spec.workspace / subdirectory, env)
    )
    return () if not indexes or _has_tracked_reader(spec, backend_arguments) else indexes


def _names_task_variable(command: str, directory: Path, env: Mapping[str, str]) -> bool:
    """Return whether `command`, or a text file that it names directly or through other files, names a task's
    variable. Names are expanded with `env`, and resolved in `directory` and on `PATH`.
    """
    texts, visited_paths = [command], set[Path]()
    while texts:
        text = texts.pop()
        expanded_text = Template(text).safe_substitute(env)
        if _TASK_VARIABLE_PATTERN.search(expanded_text) or len(visited_paths) > _MAX_SCRIPTS:
            return True
        for word in set(_WORD_PATTERN.findall(expanded_text)):
            # A test runner loads files without naming them, so `_has_tracked_reader` covers the worktree.
            path = _resolve_file(word, directory, env, uses_search_path=text is command)
            if path and path not in visited_paths and (text is command or not path.is_relative_to(directory)):
                visited_paths.add(path)
                texts.append(_read_script(path))
    return False


def _resolve_file(
    word: str, directory: Path, env: Mapping[str, str], *, uses_search_path: bool
) -> Path | None:
    """Return the regular file that `word` names in `directory`, or on the `PATH` of `env` if
    `uses_search_path`.
    """
    path = directory / (env.get("HOME", "~") + word[1:] if word.startswith("~/") else word)
    if os.path.isfile(path):
        return Path(os.path.normpath(path))
    program = uses_search_path and "\0" not in word and shutil.which(word, path=env.get("PATH"))
    return Path(program) if program else None


def _read_script(path: Path) -> str:
    """Return the beginning of the file at `path`, or an empty string if it is binary or unreadable."""
    with suppress(OSError), path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES)
        return "" if b"\0" in content else content.decode(errors="replace")
    return ""


def _has_tracked_reader(spec: WorktreeSpec, backend_arguments: Collection[str]) -> bool:
    """Return whether a tracked file of `spec` that a check could load names a task's variable."""
    with lock_worktree(spec.worktree) as worktree:
        options = ("-z", "-l", "-I", "-F", "--no-color", "--no-textconv", "--full-name")
        names = worktree.git.read_fields("grep", *options, _PREFIX, "--", ":!*.md", allowed_statuses=(0, 1))
    agent_scripts = {spec.checkout / spec.prefix / argument for argument in backend_arguments}
    for name in names:
        path = spec.worktree.path / name
        if spec.checkout / name in agent_scripts or _is_watchbill_file(path):
            continue
        if _TASK_VARIABLE_PATTERN.search(path.read_text(encoding="utf-8", errors="replace")):
            return True
    return False


def _is_watchbill_file(path: Path) -> bool:
    """Return whether `path` is a project's settings file or a graph, which only the engine loads."""
    if path.suffix not in SUFFIXES:
        return False
    with suppress(WatchbillError):
        data = Document.from_file(path, _MAX_FILE_BYTES).data
        tasks = data.get("tasks") if isinstance(data, dict) else data
        is_graph = isinstance(tasks, list) and all(isinstance(task, dict) and "id" in task for task in tasks)
        return path.stem == "watchbill" or is_graph
    return False
