"""The provisioning parameters of one worktree."""

from dataclasses import dataclass
from pathlib import Path

from watchbill.git.worktree import WorktreeRef

POOL_NAME = "pool"
"""The name of the pool's directory in a run's directory."""
TRASH_NAME = "trash"
RECORD_NAME = "record"


@dataclass(frozen=True, kw_only=True)
class WorktreeSpec:
    worktree: WorktreeRef
    checkout: Path
    """The root of the user's checkout."""
    prefix: str
    """The workspace's path in the repository."""
    base: str
    """The commit that the run started from, which no agent wrote."""
    setup: str | None
    should_infer_setup: bool
    """Whether `setup` is ignored, and the command is inferred from the worktree's current lock files."""
    copy_patterns: tuple[str, ...]
    run_directory: Path
    """The run's directory in the home's build root."""
    run_worktree: Path | None = None
    pool_size: int = 1
    """The maximum number of idle slots in the run's pool."""

    @property
    def workspace(self) -> Path:
        return self.worktree.path / self.prefix

    @property
    def support_directory(self) -> Path:
        """The directory of the files on the worktree's PATH and PYTHONPATH. It is read-only in every
        sandbox.
        """
        return self.run_directory / f"{self.worktree.path.name}.support"

    @property
    def ignored_directory(self) -> Path:
        """The directory that stores an agent's ignored files during its checks and after its merge."""
        return self.run_directory / f"{self.worktree.path.name}.ignored"

    @property
    def record_directory(self) -> Path:
        """The directory of the worktree's `setup` record."""
        return self.support_directory / "setup"

    @property
    def pool_directory(self) -> Path:
        return self.run_directory / POOL_NAME

    @property
    def trash_directory(self) -> Path:
        return self.pool_directory / TRASH_NAME
