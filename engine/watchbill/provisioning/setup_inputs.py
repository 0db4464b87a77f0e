"""The tracked files that `setup` read, detected from their access times.

A `setup` that generates code or runs an install script depends on more than manifests, so its files are valid
only for a commit in which everything that it read is unchanged.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from watchbill.git import refs
from watchbill.git.command import Git
from watchbill.provisioning import untracked
from watchbill.provisioning.inference import is_package_install
from watchbill.provisioning.manifests import is_manifest
from watchbill.provisioning.spec import WorktreeSpec

_TASK_VARIABLE_PATTERN = re.compile(rb"WATCHBILL_(?!(CHECKOUT|RUN)\b)[A-Z]")
# These tools keep state outside the worktree, keyed by its path.
_EXTERNAL_STATE_PATTERN = re.compile(rb"\b(docker|podman|bazel|bazelisk|direnv|mise)\b")
_EXTERNAL_VENV_PATTERN = re.compile(rb"\b(poetry|pipenv|hatch)\b")
_SCRIPT_PATTERN = re.compile(r"(\.(sh|bash|mk)|(^|/)(GNUmakefile|[Mm]akefile|[Jj]ustfile))$")
_MAX_SCRIPT_BYTES = 2**20
# These files determine which untracked files are ignored, and how tracked files are checked out.
_GIT_SETTINGS_NAMES = (".gitignore", ".gitattributes")


@dataclass(frozen=True)
class SetupInputs:
    commit: str
    """A commit that has the inputs on which `setup` ran."""
    read_files: frozenset[str]
    listed_directories: frozenset[str]


def reset_access_times(root: Path, tracked_paths: Collection[str]) -> None:
    """Zero the atime of `tracked_paths` under `root` and of their directories.

    On a `relatime` mount, only such an old atime is updated by the next read.
    """
    for path in (*tracked_paths, *untracked.list_parent_directories(tracked_paths)):
        _reset_access_time(root / path)


def collect_inputs(
    spec: WorktreeSpec, tracked_paths: Collection[str], commit: str, command: str
) -> SetupInputs:
    """Return the `tracked_paths` and directories in the worktree of `spec` that `command` has read at
    `commit` since `reset_access_times`.

    On a file system without access times, a package install is assumed to read only manifests, and any other
    command to read everything.
    """
    root, directories = spec.worktree.path, untracked.list_parent_directories(tracked_paths)
    reads_everything = not (is_package_install(command) or has_access_times(spec.support_directory))
    read_paths = frozenset(
        path
        for path in (*tracked_paths, *directories)
        if reads_everything or (root / path).lstat().st_atime_ns
    )
    return SetupInputs(commit, read_paths - directories, read_paths & directories)


def has_access_times(directory: Path) -> bool:
    """Return whether the file system of `directory` records reads."""
    probe_path = directory / "atime-probe"
    probe_path.write_bytes(b"0")
    _reset_access_time(probe_path)
    probe_path.read_bytes()
    return bool(probe_path.stat().st_atime_ns)


def is_reusable(root: Path, command: str, inputs: SetupInputs, created_paths: Collection[str]) -> bool:
    """Return whether another task can use the `created_paths` of `command`, which read `inputs` under `root`,
    instead of running `command`.

    It cannot if `command` uses a variable of its task, or runs for its effects outside `root`.
    """
    patterns = [_TASK_VARIABLE_PATTERN, _EXTERNAL_STATE_PATTERN]
    if not any(path.endswith("/pyvenv.cfg") for path in created_paths):
        patterns.append(_EXTERNAL_VENV_PATTERN)
    if not created_paths or any(pattern.search(os.fsencode(command)) for pattern in patterns):
        return False
    return not any(
        pattern.search(content)
        for path, content in _read_small_files(root, inputs.read_files)
        for pattern in (patterns if _SCRIPT_PATTERN.search(path) else [_TASK_VARIABLE_PATTERN])
    )


def has_changed_inputs(git: Git, prefix: str, inputs: SetupInputs, commit: str) -> bool:
    """Return whether `commit` in the repository of `git` changes a manifest or anything in `inputs`.

    Interpreters and build tools list the root and the workspace `prefix` to find their settings, so a new
    file there counts only if `setup` read another file of its type there.
    """
    if commit == inputs.commit:
        return False
    if not refs.resolve_commit(git, inputs.commit):  # It was on a deleted branch, and git has pruned it.
        return True
    fields = git.read_fields("diff-tree", "-r", "-t", "-z", "--no-renames", inputs.commit, commit)
    read_types = {_get_file_type(path) for path in inputs.read_files if not is_manifest(path)}
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        directory, name = posixpath.split(path)
        is_listed = directory in inputs.listed_directories and (
            directory not in ("", prefix) or _get_file_type(path) in read_types
        )
        if (
            path in inputs.read_files
            or is_manifest(path)
            or name in _GIT_SETTINGS_NAMES
            or (is_listed and not summary.endswith("M"))
        ):
            return True
    return False


def _reset_access_time(path: Path) -> None:
    os.utime(path, ns=(0, path.lstat().st_mtime_ns), follow_symlinks=False)


def _get_file_type(path: str) -> tuple[str, str]:
    """Return the directory and the extension of `path`."""
    return posixpath.dirname(path), posixpath.splitext(path)[1]


def _read_small_files(root: Path, paths: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        if (root / path).is_file() and (root / path).stat().st_size <= _MAX_SCRIPT_BYTES:
            yield path, (root / path).read_bytes()
