"""Listing and classification of the files in a worktree that are not in its index.

The module walks the directory instead of using git, which lists no empty directory and whose ignore rules an
agent can change.
"""

import os
import posixpath
import stat
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from watchbill.git import filesystem, staging, submodules
from watchbill.git.command import Git
from watchbill.provisioning.file_loops import serialize_file_loop

Signature = tuple[int, int, int, int]
"""A file's size, inode, mtime and ctime. No unprivileged process can restore a ctime.

The inode distinguishes files that were written in the same clock tick, if their directories are swapped. For
a directory or a symlink, a negative size identifies the type.
"""
DIRECTORY_SIGNATURE: Signature = (-1, 0, 0, 0)
_SYMLINK_SIZE = -2
OVERLAY_NAME = ".watchbill-venv"

_CACHE_NAMES = frozenset(
    {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".coverage", ".eslintcache"}
    | {".vite", ".vite-temp", ".nyc_output", ".turbo", ".DS_Store", ".cc-writes"}
)
DEPENDENCY_NAMES = frozenset({"node_modules", ".venv", "venv", ".tox", ".nox", OVERLAY_NAME})
_MAX_NAMES = 200
_MAX_NAMES_PER_DIRECTORY = 3


def get_signature(status: os.stat_result) -> Signature:
    if stat.S_ISDIR(status.st_mode):
        return DIRECTORY_SIGNATURE
    size = _SYMLINK_SIZE if stat.S_ISLNK(status.st_mode) else status.st_size
    return size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def list_symlinks(entries: Mapping[str, Signature]) -> list[str]:
    return [path for path, signature in entries.items() if signature[0] == _SYMLINK_SIZE]


def list_tracked_files(git: Git) -> set[str]:
    """Return the paths in the index of `git`, including the files of populated submodules."""
    tracked = set(git.read_fields("ls-files", "-z"))
    for path, module in submodules.list_populated_submodules(git):
        tracked.remove(path)
        tracked |= {f"{path}/{module_path}" for module_path in list_tracked_files(module)}
    return tracked


@serialize_file_loop()
def scan_untracked_files(
    root: Path, tracked: Collection[str], known_paths: Iterable[str] | None = None
) -> dict[str, Signature]:
    """Return the signature of each file and directory under `root` that is not in `tracked`.

    With `known_paths`, a directory that contains no tracked or known path is one entry and is not searched.
    """
    tracked_directories = list_parent_directories(tracked)
    searched_directories = None if known_paths is None else tracked_directories | set(known_paths)
    entries, pending_directories = {}, [""]
    while pending_directories:
        directory = pending_directories.pop()
        location, prefix = f"{root}/{directory}", f"{directory}/" if directory else ""
        if not os.access(location, os.R_OK | os.X_OK):
            filesystem.make_paths_removable(root, [directory])
        with os.scandir(location) as children:
            for child in children:
                path = prefix + child.name
                if path in tracked or (child.name == ".git" and directory in tracked_directories):
                    continue
                if not child.is_dir(follow_symlinks=False):
                    entries[path] = get_signature(child.stat(follow_symlinks=False))
                    continue
                if path not in tracked_directories:
                    entries[path] = DIRECTORY_SIGNATURE
                if searched_directories is None or path in searched_directories:
                    pending_directories.append(path)
    return entries


def list_parent_directories(paths: Iterable[str]) -> set[str]:
    parents = {""}
    for path in paths:
        while (path := path.rpartition("/")[0]) not in parents:
            parents.add(path)
    return parents


def is_cache_path(path: str) -> bool:
    """Return whether `path` is in a tool's cache.

    A generic `.cache` directory may contain a task's output, so it is treated as a cache only inside a
    dependency directory.
    """
    parts = path.split("/")
    if ".cache" in parts and find_dependency_directory(path.rpartition("/.cache")[0]):
        return True
    return path.endswith(".tsbuildinfo") or not _CACHE_NAMES.isdisjoint(parts)


def find_dependency_directory(path: str) -> str | None:
    """Return the directory of installed packages that contains `path`, or None."""
    parts = path.split("/")
    index = next((index for index, part in enumerate(parts) if part in DEPENDENCY_NAMES), None)
    return None if index is None else "/".join(parts[: index + 1])


def list_preserved_files(root: Path, tracked_directories: Container[str]) -> list[str]:
    """Return at most 200 of the files under `root`, a mirror of a worktree, excluding caches.

    A directory that has many files and is not in `tracked_directories` is one entry, listed after the
    individual files.
    """
    names = _walk_preserved_files(root, "", tracked_directories) if root.is_dir() else ()
    return sorted(names, key=lambda name: name.endswith("/"))[:_MAX_NAMES]


def iter_dependency_directories(root: Path) -> Iterator[Path]:
    """Yield the outermost directories of installed packages under `root`."""
    for directory, children, _ in os.walk(root):
        for name in DEPENDENCY_NAMES.intersection(children):
            children.remove(name)
            yield Path(directory, name)


def _walk_preserved_files(root: Path, directory: str, tracked_directories: Container[str]) -> Iterator[str]:
    names = sorted(os.listdir(root / directory)) if os.access(root / directory, os.R_OK | os.X_OK) else []
    if not names and directory not in tracked_directories and posixpath.basename(directory) != ".claude":
        yield f"{directory}/"
    for name in names:
        path = posixpath.join(directory, name)
        if is_cache_path(path) or staging.is_placeholder(root, path):
            continue
        if not stat.S_ISDIR((root / path).lstat().st_mode):
            yield path
        elif path in tracked_directories:
            yield from _walk_preserved_files(root, path, tracked_directories)
        else:
            files = [*islice(_walk_preserved_files(root, path, ()), _MAX_NAMES_PER_DIRECTORY + 1)]
            is_large = name in DEPENDENCY_NAMES or len(files) > _MAX_NAMES_PER_DIRECTORY
            yield from [f"{path}/"] if is_large else files
