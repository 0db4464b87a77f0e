"""The environment of a worktree's processes, in which no search path points to the user's checkout."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from watchbill.git import filesystem
from watchbill.provisioning import python_overlay
from watchbill.provisioning.spec import WorktreeSpec
from watchbill.provisioning.untracked import OVERLAY_NAME

_SEARCH_PATH_PATTERN = re.compile(
    r"(|\w*(PYTHON|NODE_|LIBRARY_|CLASS|GO|GEM_|MYPY|LUA_C?|CONFIG_|LOAD_)|C)PATH|\w*LIB"
)
_UNTRANSLATED_VARIABLE_PATTERN = re.compile(r"HOME|OLDPWD|PWD|_|TMPDIR|GIT_.*|WATCHBILL_.*|CONDA_.*|XDG_.*")


def write_support_files(spec: WorktreeSpec, env: Mapping[str, str]) -> None:
    """Write the files in `spec.support_directory` that the variables from `build_variables` refer to.

    Each program on the PATH of `env` that is a symlink into the checkout gets a wrapper script.
    """
    (spec.support_directory / "python").mkdir(parents=True, exist_ok=True)
    filesystem.write_atomically(
        spec.support_directory / "python/sitecustomize.py", python_overlay.render_redirect(spec)
    )
    for name, path in _find_linked_programs(tuple(os.get_exec_path(env)), spec.checkout, spec.run_directory):
        (spec.support_directory / "bin").mkdir(exist_ok=True)
        python_overlay.write_wrapper(spec.support_directory / "bin" / name, spec.worktree.path / path)


def build_variables(spec: WorktreeSpec, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that override `env` in the worktree of `spec`.

    The variables name directories that an agent can write, so they must be passed only to processes in the
    same sandbox as that agent.
    """
    variables = {
        name: translated
        for name, value in env.items()
        if str(spec.checkout) in value or name in ("PATH", "PYTHONPATH")
        if not _UNTRANSLATED_VARIABLE_PATTERN.fullmatch(name)
        and (translated := _translate_value(spec, name, value)) != value
    }
    candidates = [spec.workspace / ".venv", spec.worktree.path / ".venv", spec.worktree.path / OVERLAY_NAME]
    environments = [*dict.fromkeys(filter(python_overlay.is_virtual_environment, candidates))]
    if environments:
        variables["VIRTUAL_ENV"] = str(environments[0])
    bin_directories = [
        directory / "bin"
        for directory in (*environments, spec.support_directory)
        if os.path.isdir(directory / "bin")
    ]
    for name, directories in (("PATH", bin_directories), ("PYTHONPATH", [spec.support_directory / "python"])):
        if directories:
            inherited_value = variables.get(name, env.get(name, os.defpath if name == "PATH" else ""))
            variables[name] = os.pathsep.join(filter(None, [*map(str, directories), inherited_value]))
    if "UV_PROJECT_ENVIRONMENT" in env:
        variables["UV_PROJECT_ENVIRONMENT"] = ".venv"
    return variables


def _translate_value(spec: WorktreeSpec, name: str, value: str) -> str:
    """Return `value` with checkout paths mapped to the worktree of `spec`.

    Unless the variable `name` is a search path, a path is mapped only if it exists in the worktree.
    """
    entries = []
    for entry in value.split(os.pathsep):
        relative = _find_relative_path(entry, spec.checkout)
        counterpart = spec.worktree.path / (relative or "")
        # In a dotfiles repository, the checkout also contains every toolchain.
        is_forced = _SEARCH_PATH_PATTERN.fullmatch(name) and not Path.home().is_relative_to(spec.checkout)
        is_translated = relative is not None and (is_forced or os.path.exists(counterpart))
        entries.append(str(counterpart) if is_translated else entry)
    return os.pathsep.join(entries)


@lru_cache(maxsize=1024)
def _find_relative_path(entry: str, checkout: Path) -> Path | None:
    """Return `entry` relative to `checkout`, or None if it is outside or in a non-relocatable conda
    environment.
    """
    path = Path(os.path.realpath(entry))
    if not os.path.isabs(entry) or not path.is_relative_to(checkout):
        return None
    relative = path.relative_to(checkout)
    is_conda = any(
        os.path.isdir(checkout / ancestor / "conda-meta") for ancestor in (relative, *relative.parents)
    )
    return None if is_conda else relative


@lru_cache(maxsize=16)
def _find_linked_programs(
    directories: tuple[str, ...], checkout: Path, _run_directory: Path
) -> list[tuple[str, Path]]:
    """Return the programs in `directories` that are symlinks into `checkout`, as `npm link` creates.

    `_run_directory` limits the cached result to one run.
    """
    seen_names, programs = set(), []
    for directory in filter(os.path.isdir, directories):
        if not os.access(directory, os.R_OK) or _find_relative_path(directory, checkout):
            continue
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name not in seen_names and entry.is_symlink():
                    target = Path(os.path.realpath(entry.path))
                    is_project = target.is_relative_to(checkout) and not Path.home().is_relative_to(checkout)
                    if is_project and not python_overlay.is_virtual_environment(target.parent.parent):
                        programs.append((entry.name, target.relative_to(checkout)))
                seen_names.add(entry.name)
    return programs
