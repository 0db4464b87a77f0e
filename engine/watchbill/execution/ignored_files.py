"""Lists the git-ignored files that tasks created.

These files are in no commit, so the home has the only copy.
"""

import os
import posixpath
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from watchbill.git import environment, staging
from watchbill.git.command import Git, build_git_error, format_stderr, run_git_process
from watchbill.git.worktree import WorktreeRef, lock_worktree
from watchbill.provisioning import baseline, untracked

_MAX_NAMES_PER_DIRECTORY = 3


def list_worktree_files(worktree: WorktreeRef, recorded_paths: Iterable[str]) -> list[str]:
    """Return the untracked files of `worktree` that are in `recorded_paths`, or are not from `setup` or
    `copy`.
    """
    with lock_worktree(worktree) as locked_worktree:
        if not locked_worktree.exists:
            return []
        locked_worktree.repair_links()
        paths = {
            *baseline.compare_to_baseline(locked_worktree)[0],
            *(path.rstrip("/") for path in recorded_paths),
        }
        return _expand_paths(locked_worktree.path, paths - untracked.list_tracked_files(locked_worktree.git))


def list_orphaned_worktree_files(
    root: Path, recorded_paths: Iterable[str], copy_patterns: Sequence[str]
) -> list[str]:
    """Return the files in `root`, a worktree without a repository, that are in `recorded_paths` or match its
    .gitignore files but not `copy_patterns`.
    """
    with tempfile.TemporaryDirectory() as directory:
        git_directory = Path(directory)
        result = run_git_process(
            ["init", "--quiet", "--bare", "--template="], git_directory, environment.build_base_environment()
        )
        if result.returncode:
            raise build_git_error(format_stderr(result))
        git = Git(git_directory, git_directory, root)
        exceptions = [f"--exclude=!{pattern}" for pattern in copy_patterns if not pattern.startswith("!")]
        ignored_paths = git.read_fields(
            "ls-files", "-z", "--others", "--ignored", "--directory", "--exclude-standard", *exceptions
        )
    return _expand_paths(root, {path.rstrip("/") for path in (*ignored_paths, *recorded_paths)})


def list_ignored_directory_files(root: Path) -> list[str]:
    """Return the files that were moved out of a worktree to `root`."""
    return _expand_paths(root, os.listdir(root))


def _expand_paths(root: Path, paths: Iterable[str]) -> list[str]:
    """Expand `paths` under `root` into file names.

    A directory with many files is listed once, with a trailing slash.
    """
    names = set()
    for path in paths:
        files = [*islice(_walk_files(root, path), _MAX_NAMES_PER_DIRECTORY + 1)]
        names.update([f"{path}/"] if len(files) > _MAX_NAMES_PER_DIRECTORY else files)
    return sorted(names)


def _walk_files(root: Path, path: str) -> Iterator[str]:
    """Yield the files under `path`, relative to `root`, except caches, installed packages, sandbox
    placeholders and .git files.
    """
    location = root / path
    if (
        untracked.is_cache_path(path)
        or untracked.find_dependency_directory(path)
        or not os.path.lexists(location)
    ):
        return
    if location.is_symlink() or not location.is_dir():
        if location.name != ".git" and not staging.is_placeholder(root, path):
            yield path
    elif not os.access(location, os.R_OK | os.X_OK):
        yield f"{path}/"
    else:
        for name in os.listdir(location):
            yield from _walk_files(root, posixpath.join(path, name))
