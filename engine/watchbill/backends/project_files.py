"""Access to a project's files by path, in a commit or in a directory. Symbolic links are not followed."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from watchbill.errors import UnavailableError

_SKIPPED_NAMES = frozenset({".git", "node_modules", ".venv", "venv", ".tox", "__pycache__"})


@dataclass(frozen=True, slots=True)
class DiskFile:
    path: Path

    @property
    def is_executable(self) -> bool:
        return os.access(self.path, os.X_OK)

    def read_link(self) -> str | None:
        return os.readlink(self.path) if self.path.is_symlink() else None

    def read_bytes(self) -> bytes:
        """Return the file's content, or empty bytes for a FIFO or a device, whose read could block."""
        return self.path.read_bytes() if self.path.is_file() else b""


@dataclass(frozen=True, slots=True)
class CommittedFile:
    mode: bytes
    object_id: bytes
    reader: "subprocess.Popen[bytes]"
    """A running `git cat-file --batch`."""

    @property
    def is_executable(self) -> bool:
        return self.mode == b"100755"

    def read_link(self) -> str | None:
        return os.fsdecode(self.read_bytes()) if self.mode == b"120000" else None

    def read_bytes(self) -> bytes:
        assert self.reader.stdin and self.reader.stdout
        self.reader.stdin.write(self.object_id + b"\n")
        self.reader.stdin.flush()
        size = self.reader.stdout.readline().rpartition(b" ")[2].strip()
        if not size.isdigit():
            raise UnavailableError(
                "GIT_FAILED", f"git object {self.object_id.decode()} is missing; run `git fsck`"
            )
        return self.reader.stdout.read(int(size) + 1)[:-1]


ProjectFile = DiskFile | CommittedFile


def list_directory_files(root: Path, subdirectory: str = "") -> dict[str, ProjectFile]:
    """Return the files and symlinks under `subdirectory`, keyed by path relative to `root`.

    Installed packages and Claude Code's own worktrees are excluded.
    """
    files: dict[str, ProjectFile] = {}
    pending_directories = [subdirectory]
    while pending_directories:
        prefix = pending_directories.pop()
        try:
            entries = list(os.scandir(root / prefix))
        except OSError:
            continue
        for entry in entries:
            path = os.path.join(prefix, entry.name)
            if entry.name in _SKIPPED_NAMES or path.endswith(".claude/worktrees"):
                continue
            if entry.is_dir(follow_symlinks=False):
                pending_directories.append(path)
            else:
                files[path] = DiskFile(Path(entry.path))
    return files


@contextmanager
def open_commit(
    root: Path, commit: str, env: Mapping[str, str]
) -> Iterator[tuple[dict[str, ProjectFile], list[str]]]:
    """Yield the files and the submodule paths of `commit` in the repository at `root`, running git with
    `env`.

    The files are readable until the context exits.
    """
    git_argv = ("git", "--no-replace-objects", "-C", str(root))
    listing = subprocess.run([*git_argv, "ls-tree", "-rz", commit], env=env, capture_output=True, check=False)
    if listing.returncode:
        cause = listing.stderr.decode(errors="replace").strip()
        raise UnavailableError(
            "GIT_FAILED", f"commit {commit} cannot be read in {root}: {cause}; run `git fsck`"
        )
    pipe_mode = subprocess.PIPE
    with subprocess.Popen(
        [*git_argv, "cat-file", "--batch"], env=env, stdin=pipe_mode, stdout=pipe_mode
    ) as reader:
        files: dict[str, ProjectFile] = {}
        submodules = []
        for record in listing.stdout.split(b"\0")[:-1]:
            header, _, path = record.partition(b"\t")
            mode, object_type, object_id = header.split()
            if object_type == b"blob":
                files[os.fsdecode(path)] = CommittedFile(mode, object_id, reader)
            else:
                submodules.append(os.fsdecode(path))
        yield files, submodules
