"""One locked worktree: its directory, its git administrative directory, and the engine's metadata.

The administrative directory has the three files that gitrepository-layout describes. They are written here
because `git worktree add` fails on another worktree's partial entry, and cannot resume its own. The directory
is populated and deleted under a temporary name, so one that exists is complete.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from watchbill.git import environment, filesystem, head_state, refs
from watchbill.git.command import Git, build_git_error, read_text_or_empty, translate_os_errors
from watchbill.git.drivers import Drivers

# origin: the base commit and the parent's branch. checked: the last validated commit. conflict: the paths of
# an unresolved merge. moving: a pending branch update. at: the last known commit in HEAD's reflog. choices:
# unmarked conflicts. stashes: the agent's stash entries. user-stashes: the user's stash entries.
# own: the commit to return to from a candidate of the merge queue.
MetadataKey = Literal[
    "own", "origin", "checked", "conflict", "choices", "moving", "at", "stashes", "user-stashes"
]

_CHECKOUT_LOCK_REASON = "Watchbill is checking it out\n"

DirectoryRestorer = Callable[["LockedWorktree", str], bool]
"""A function that fills a worktree's empty directory and its index for a commit, or returns False."""


@dataclass(frozen=True)
class WorktreeRef:
    git_dir: str
    path: Path
    branch: str
    drivers: Drivers | None = None
    removal_path: Path | None = None
    """The path to which `remove_worktree` renames the directory instead of deleting it."""
    restore_directory: DirectoryRestorer | None = field(default=None, compare=False)
    """The function that is tried before a checkout whenever the directory is created."""

    @property
    def refs(self) -> Git:
        """A `Git` for operations that need neither the worktree's directory nor its lock."""
        return Git.from_git_directory(self.git_dir, drivers=self.drivers)


@dataclass(frozen=True)
class LockedWorktree:
    path: Path
    branch: str
    git: Git
    metadata_directory: Path
    restore_directory: DirectoryRestorer | None = None

    @cached_property
    def refs(self) -> Git:
        """A `Git` for operations that work even if the worktree's directory is missing."""
        return Git.from_git_directory(self.git.common_directory, self.git.lock_descriptors, self.git.drivers)

    @property
    def exists(self) -> bool:
        return self.path.is_dir() and any(self.path.iterdir())

    @property
    def is_on_branch(self) -> bool:
        return head_state.is_on_branch(self.git, self.branch)

    @property
    def index_path(self) -> Path:
        return self.git.private_directory / "index"

    @property
    def merge_heads(self) -> list[str]:
        return read_text_or_empty(self.git.private_directory / "MERGE_HEAD").split()

    def read_metadata(self, key: MetadataKey) -> list[str]:
        return read_text_or_empty(self.metadata_directory / key).split("\0")[:-1]

    def write_metadata(self, key: MetadataKey, *values: str, durable: bool = True) -> None:
        self.metadata_directory.mkdir(exist_ok=True)
        filesystem.write_atomically(
            self.metadata_directory / key, "".join(f"{value}\0" for value in values), durable=durable
        )

    def delete_metadata(self, key: MetadataKey) -> None:
        (self.metadata_directory / key).unlink(missing_ok=True)

    def update_branch(self, old_commit: str | None, new_commit: str) -> None:
        refs.update_branch(self.git, self.branch, old_commit, new_commit)
        self.write_metadata("at", new_commit, durable=False)

    def create_directory(self, commit: str) -> None:
        """Create the worktree's directory and check out its branch, which is at `commit`."""
        self.remove_directory()
        self._temporary_directory.mkdir(parents=True)
        self._create_admin_directory(commit)
        # The files must match the reflog, and in a reftable git logs the branch's current tip.
        git = replace(self.git, directory=self._temporary_directory)
        commit = head_state.read_last_reflog_commit(git) or commit
        if not (
            self.restore_directory
            and self.restore_directory(replace(self, path=git.directory, git=git), commit)
        ):
            git("read-tree", "--reset", "-u", commit)
        self.write_metadata("at", commit, durable=False)
        (self._temporary_directory / ".git").write_bytes(os.fsencode(self._gitfile_content))
        self._temporary_directory.replace(self.path)
        (self.git.private_directory / "locked").unlink()

    def remove_directory(self, removal_path: Path | None = None) -> None:
        """Unregister the worktree, and move its directory to `removal_path` if possible, or delete it."""
        if removal_path:
            with suppress(OSError):
                removal_path.parent.mkdir(parents=True, exist_ok=True)
                self.path.rename(removal_path)
        filesystem.delete_path(self._temporary_directory)
        with suppress(FileNotFoundError):
            self.path.rename(self._temporary_directory)
        # The administrative directory must also disappear atomically, or the user's git commands fail on it.
        filesystem.delete_path(self._temporary_admin_directory)
        with suppress(FileNotFoundError):
            self.git.private_directory.rename(self._temporary_admin_directory)
        filesystem.delete_path(self._temporary_admin_directory)
        filesystem.delete_path(self._temporary_directory)

    def repair_links(self) -> None:
        """Restore the links between the worktree's directory and its git administrative directory."""
        private_directory, gitfile_path = self.git.private_directory, self.path / ".git"
        if not self.exists:
            raise build_git_error(f"the worktree {self.path} is missing", f"its commits are on {self.branch}")
        if not private_directory.exists():
            if read_text_or_empty(gitfile_path) != self._gitfile_content:
                raise build_git_error(
                    f"{self.path} is not a Watchbill worktree", "move the directory to another path"
                )
            self._create_admin_directory(None)
        for path, text in self._link_files.items():
            if read_text_or_empty(private_directory / path) != text:
                filesystem.write_atomically(private_directory / path, text)
        if not gitfile_path.is_dir() and read_text_or_empty(gitfile_path) != self._gitfile_content:
            gitfile_path.unlink(missing_ok=True)
            gitfile_path.write_bytes(os.fsencode(self._gitfile_content))
        if read_text_or_empty(private_directory / "locked") == _CHECKOUT_LOCK_REASON:
            (private_directory / "locked").unlink()

    def repair_git_state(self) -> None:
        """Repair the links, stale locks and index after a git process was killed. No agent may be running."""
        self.repair_links()
        filesystem.remove_stale_locks(
            *self.git.private_directory.glob("*.lock"),
            self.git.private_directory / "reftable/tables.list.lock",
        )
        if not self.index_path.exists():
            self.git("read-tree", "HEAD")

    def attach_head(self) -> None:
        """Point HEAD at the branch and quit any unfinished git command, without changing a file."""
        for command in head_state.iter_unfinished_commands(self.git):
            self.git(command, "--quit")
        if not self.is_on_branch:
            self.git("symbolic-ref", "-m", "watchbill", "HEAD", f"refs/heads/{self.branch}")

    def _create_admin_directory(self, commit: str | None) -> None:
        admin_directory = self._temporary_admin_directory
        filesystem.delete_path(admin_directory)
        filesystem.create_shared_directory(admin_directory)
        # The `locked` file keeps the user's `git worktree prune` from removing an entry whose directory does
        # not exist yet.
        for name, text in (self._link_files | {"locked": _CHECKOUT_LOCK_REASON}).items():
            (admin_directory / name).write_bytes(os.fsencode(text))
        if (
            self.git.common_directory / "git-crypt"
        ).is_dir():  # A turn's own git-crypt looks for its keys here.
            (admin_directory / "git-crypt").symlink_to(self.git.common_directory / "git-crypt")
        head_state.initialize_head(replace(self.refs, private_directory=admin_directory), self.branch, commit)
        filesystem.create_shared_directory(self.git.private_directory.parent)
        admin_directory.rename(self.git.private_directory)

    @property
    def _link_files(self) -> dict[str, str]:
        return {"commondir": "../..\n", "gitdir": f"{self.path / '.git'}\n"}

    @property
    def _gitfile_content(self) -> str:
        return f"gitdir: {self.git.private_directory}\n"

    @property
    def _temporary_directory(self) -> Path:
        return self.path.with_name(f".{self.git.private_directory.name}")

    @property
    def _temporary_admin_directory(self) -> Path:
        return self.metadata_directory.with_suffix(".record")


@contextmanager
def lock_worktree(worktree: WorktreeRef) -> Iterator[LockedWorktree]:
    """Lock `worktree` and yield it.

    To avoid deadlock, a caller that locks two worktrees must lock the child first.
    """
    with translate_os_errors():
        common_directory, path = Path(worktree.git_dir), worktree.path.parent.resolve() / worktree.path.name
        if not (common_directory / "HEAD").exists():
            raise build_git_error(f"the repository {common_directory} is missing", "restore the repository")
        if path.is_symlink():
            raise build_git_error(f"the worktree {path} has been replaced by a link", "remove the link")
        name = f"watchbill-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        metadata_directory = common_directory / "watchbill" / name
        filesystem.create_shared_directory(metadata_directory.parent)
        with filesystem.lock_file(metadata_directory.with_suffix(".lock")) as lock:
            git = Git(
                common_directory,
                common_directory / "worktrees" / name,
                path,
                (lock,),
                settings=environment.FULL_CHECKOUT_SETTINGS,
                drivers=worktree.drivers,
            )
            yield LockedWorktree(path, worktree.branch, git, metadata_directory, worktree.restore_directory)
