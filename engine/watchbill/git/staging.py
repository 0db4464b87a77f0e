"""Staging of working files into a git tree.

`git add` is not used: it runs git inside each submodule under the submodule's own config, fails on a nested
repository without commits, and records any other as a gitlink, without its files.
"""

import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from watchbill.backends.claude.mount_points import TOP_LEVEL_NAMES
from watchbill.git.command import Git

GITLINK = "160000"

_EMPTY_BLOB_PREFIXES = ("e69de29bb2d1", "473a0f4c3be8")  # SHA-1 and SHA-256.
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}


class IndexEntry(NamedTuple):
    tag: str
    mode: str
    path: str


@dataclass
class GitStatus:
    head: str | None = None
    staged: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    nested: list[str] = field(default_factory=list)

    @property
    def changed(self) -> list[str]:
        return sorted({*self.staged, *self.written, *self.deleted, *self.nested})


def read_status(git: Git, *, untracked: bool = True) -> GitStatus:
    status = GitStatus()
    options = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames")
    for line in git.read_fields(
        "status", *options, "--ignore-submodules=dirty", "-uall" if untracked else "-uno"
    ):
        if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
            status.head = line.split()[2]
        if line[0] == "#":
            continue
        kind, *fields, path = line.split(" ", _FIELDS_BEFORE_PATH[line[0]])
        if kind == "?":
            if path.endswith("/"):
                status.nested.append(path)
            elif not is_placeholder(git.directory, path):
                status.written.append(path)
            continue
        # An entry from `git add -N` is ".A" or, once its file is deleted, looks like a deleted empty file.
        may_be_intent_to_add = line[3] == "A" or (
            line[3] == "D" and fields[-1].startswith(_EMPTY_BLOB_PREFIXES)
        )
        if line[2] != "." or may_be_intent_to_add:
            status.staged.append(path)
        if kind == "1" and line[3] in "DT" and fields[3] != GITLINK and _is_repository(git.directory, path):
            # Git lists no files of a nested repository that has replaced a tracked file.
            status.deleted.append(path)
            status.nested.append(f"{path}/")
        elif kind == "1" and line[3] == "D":
            status.deleted.append(path)
        elif line[3] != ".":
            status.written.append(path)
    return status


def stage_changes(git: Git, status: GitStatus) -> str:
    """Update the index of `git` with the changes in `status`, and return the git tree of the index."""
    unstage_paths(git, status.deleted)
    if status.written:
        git(
            "update-index",
            "--add",
            "--remove",
            "--replace",
            "-z",
            "--stdin",
            stdin=_join_paths(status.written),
        )
    if status.nested:
        _stage_nested_repositories(git, status.nested)
    return git("write-tree")


def unstage_paths(git: Git, paths: Collection[str]) -> None:
    if paths:
        git("update-index", "--force-remove", "-z", "--stdin", stdin=_join_paths(paths))


def list_index_entries(git: Git) -> list[IndexEntry]:
    lines = git.read_fields("ls-files", "--stage", "-v", "-z")
    return [IndexEntry(line[0], line[2:8], line.partition("\t")[2]) for line in lines]


def clear_index_flags(git: Git, entries: list[IndexEntry]) -> None:
    """Clear the assume-unchanged and skip-worktree flags of `entries` in the index of `git`, since these
    flags hide changed files.
    """
    assume_unchanged_paths = [path for tag, _, path in entries if tag.islower()]
    # A file that a sparse checkout left out has not been deleted.
    skip_worktree_paths = [
        path for tag, _, path in entries if tag in "Ss" and (git.directory / path).exists()
    ]
    for option, paths in (
        ("--no-assume-unchanged", assume_unchanged_paths),
        ("--no-skip-worktree", skip_worktree_paths),
    ):
        if paths:
            git("update-index", option, "-z", "--stdin", stdin=_join_paths(paths))


def _stage_nested_repositories(git: Git, directories: list[str]) -> None:
    """Stage the files of the nested repositories at `directories` in the index of `git`.

    Git treats a nested repository as an ordinary directory once the index has an entry inside it.
    """
    empty_blob = git("hash-object", "-w", "--stdin")
    placeholder_paths: list[str] = []
    while directories:
        placeholder_paths += (f"{directory}.watchbill-seed" for directory in directories)
        git(
            "update-index",
            "-z",
            "--index-info",
            stdin=_join_paths([f"100644 {empty_blob}\t{path}" for path in placeholder_paths]),
        )
        status = read_status(git)
        directories = status.nested
    git(
        "update-index",
        "--add",
        "--remove",
        "-z",
        "--stdin",
        stdin=_join_paths([*status.written, *placeholder_paths]),
    )


def _is_repository(directory: Path, path: str) -> bool:
    return (directory / path / ".git").exists() and (directory / path).resolve() == directory.resolve() / path


def is_placeholder(root: Path, path: str) -> bool:
    name = PurePosixPath(path)
    if name.name in TOP_LEVEL_NAMES or name.parent.name == ".claude":
        with suppress(FileNotFoundError):
            status = (root / path).lstat()
            return stat.S_ISREG(status.st_mode) and status.st_size == 0 and not status.st_mode & 0o222
    return False


def _join_paths(paths: Collection[str]) -> str:
    return "".join(f"{path}\0" for path in paths)
