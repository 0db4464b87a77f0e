"""Inference of the `setup` command from lock files."""

import posixpath
import re
import shlex
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import PurePosixPath

FileReader = Callable[[str], bytes | None]
"""A function that returns the content of a repository path, or None if there is no such file."""

_TEST_GROUP_NAMES = ("dev", "test", "tests", "testing")
# Within an ecosystem, the first lock file that exists determines the command.
_ECOSYSTEMS = (
    {
        "uv.lock": "uv sync --frozen",
        # Poetry would install into whichever environment is active, which may be the user's.
        "poetry.lock": "env -u VIRTUAL_ENV -u CONDA_PREFIX POETRY_VIRTUALENVS_CREATE=true "
        "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction",
    },
    {
        "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
        "yarn.lock": "yarn install --frozen-lockfile",
        "npm-shrinkwrap.json": "npm ci",
        "package-lock.json": "npm ci",
    },
)
_PACKAGE_INSTALL_PATTERN = re.compile(
    r"\(cd [./]+|(env [\w =-]+ )?"
    r"(uv sync|poetry install|npm (ci|install)|pnpm (i|install)|yarn install)[\w =.-]*\)?"
)


@dataclass(frozen=True, slots=True)
class InferredSetup:
    command: str
    lock_files: tuple[str, ...]


def is_package_install(command: str) -> bool:
    """Return whether `command` only runs package managers, so that a sandbox should not change its result."""
    return all(
        _PACKAGE_INSTALL_PATTERN.fullmatch(part.strip()) for part in re.split(r"&&|\n", command.strip())
    )


def list_candidate_paths(prefix: str) -> list[str]:
    """Return every path that `infer_setup` may read for the workspace `prefix`."""
    names = [*(name for lock_files in _ECOSYSTEMS for name in lock_files), "pyproject.toml", ".yarnrc.yml"]
    return [posixpath.join(directory, name) for directory in _list_directories(prefix) for name in names]


def infer_setup(prefix: str, read_file: FileReader) -> InferredSetup | None:
    """Return the `setup` for each ecosystem's nearest lock file, searching with `read_file` from `prefix` up
    to the repository root.
    """
    commands = {}
    for lock_files in _ECOSYSTEMS:
        candidates = ((directory, name) for directory in _list_directories(prefix) for name in lock_files)
        for directory, name in candidates:
            if read_file(path := posixpath.join(directory, name)) is not None:
                command = _add_options(lock_files[name], name, directory, read_file)
                # A package inside a uv workspace must be synced from its own directory.
                if directory != prefix and name != "uv.lock":
                    command = (
                        f"(cd {shlex.quote(posixpath.relpath(f'/{directory}', f'/{prefix}'))} && {command})"
                    )
                commands[path] = command
                break
    return InferredSetup(" && ".join(commands.values()), tuple(commands)) if commands else None


def _list_directories(prefix: str) -> Iterator[str]:
    path = PurePosixPath(prefix)
    return (str(directory) if directory.name else "" for directory in (path, *path.parents))


def _add_options(command: str, lock_file: str, directory: str, read_file: FileReader) -> str:
    if lock_file == "yarn.lock" and read_file(posixpath.join(directory, ".yarnrc.yml")) is not None:
        return "yarn install --immutable"  # Yarn 2 and later.
    if lock_file not in ("uv.lock", "poetry.lock"):
        return command
    try:
        project = tomllib.loads(
            (read_file(posixpath.join(directory, "pyproject.toml")) or b"").decode("utf-8-sig")
        )
    except ValueError:
        return command
    extras = _get_table(project, "project", "optional-dependencies") | _get_table(
        project, "tool", "poetry", "extras"
    )
    option = "--extra" if lock_file == "uv.lock" else "--extras"
    options = [f"{option} {name}" for name in _TEST_GROUP_NAMES if name in extras]
    settings = _get_table(project, "tool", "uv")
    if lock_file == "uv.lock" and "default-groups" not in settings:
        groups = _get_table(project, "dependency-groups")
        options += [f"--group {name}" for name in _TEST_GROUP_NAMES[1:] if name in groups]
    if lock_file == "uv.lock" and "workspace" in settings:
        options.append("--all-packages")
    return " ".join([command, *options])


def _get_table(document: object, *keys: str) -> dict[str, object]:
    table = reduce(lambda table, key: table.get(key) if isinstance(table, dict) else None, keys, document)
    return table if isinstance(table, dict) else {}
