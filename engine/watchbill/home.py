"""The home: the directory that contains the ledger, turn directories and secrets."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from watchbill import build_root
from watchbill.errors import RequestError

UMASK_VARIABLE = "WATCHBILL_UMASK"
"""The submitter's umask in octal. It is stored and refreshed with the run's environment."""
MARKER_VARIABLE = "WATCHBILL_MARKER"
"""The environment variable that holds the turn directory in every process of a turn."""
DATABASE_URL_VARIABLE = "WATCHBILL_DATABASE_URL"


@dataclass(frozen=True, slots=True)
class Home:
    path: Path
    database_url: str | None = field(default=None, repr=False)
    """The URL of a ledger shared with other homes. It may contain a password."""

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Return the home at `path`, else at $WATCHBILL_HOME, else at the platform's default."""
        selected_path = path or os.environ.get("WATCHBILL_HOME") or _find_default_home()
        directory, database_url = (
            Path(selected_path).expanduser().resolve(),
            os.environ.get(DATABASE_URL_VARIABLE) or None,
        )
        with suppress(OSError):
            database_url = database_url or cls(directory).database_url_path.read_text().strip()
        return cls(directory, database_url)

    def create_directories(self) -> None:
        for directory in (self.path, self.secrets_directory, self.runs_directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        build_root.ensure_link(self._build_link)

    def require_outside_turn(self) -> None:
        if os.environ.get(MARKER_VARIABLE, "").startswith(f"{self.runs_directory}/"):
            raise RequestError(
                "INSIDE_TURN", "a turn may not control the engine that runs it; ask the operator"
            )

    @property
    def unique_name(self) -> str:
        """The name of the home's system service and dashboard cookie, derived from `path`."""
        return f"watchbill-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]}"

    @property
    def ledger_path(self) -> Path:
        return self.path / "ledger.db"

    @property
    def lock_path(self) -> Path:
        return self.path / "engine.lock"

    @property
    def log_path(self) -> Path:
        return self.path / "engine.log"

    @property
    def port_path(self) -> Path:
        return self.path / "engine.port"

    @property
    def secrets_directory(self) -> Path:
        """The directory of credentials, which sandboxes hide."""
        return self.path / "secrets"

    @property
    def address_path(self) -> Path:
        """The file with the running engine's address and the operator's token."""
        return self.secrets_directory / "engine.json"

    @property
    def database_url_path(self) -> Path:
        return self.secrets_directory / "database.url"

    @property
    def runs_directory(self) -> Path:
        return self.path / "runs"

    @property
    def ports_directory(self) -> Path:
        return self.path / "ports"

    @property
    def _build_link(self) -> Path:
        """The symlink to the build root, next to `secrets_directory`: a worker's home shares both with its
        parent home.
        """
        return self.secrets_directory.with_name("build")

    @property
    def build_root(self) -> Path:
        """The root of the paths that build tools use, which is outside the home if the home's path has
        whitespace.

        Sandboxes hide the build root.
        """
        return self.get_build_path(self.secrets_directory.parent)

    @property
    def trash_directory(self) -> Path:
        """The directory of ended runs' files that are being deleted in the background."""
        return self.build_root / "trash"

    def get_build_path(self, path: Path) -> Path:
        """Return the counterpart in the build root of `path`, which is in the home."""
        link = self._build_link
        return link.readlink() / path.relative_to(link.parent) if link.is_symlink() else path

    def get_run_build_directory(self, run_id: str) -> Path:
        """Return the directory for files that accompany the worktrees of `run_id`, on the same file
        system.
        """
        return self._find_run_root(run_id) / "runs" / run_id

    def get_scratch_directory(self, run_id: str) -> Path:
        """Return the directory in which a worker runs the turns of `run_id` if the run has no repository."""
        return self._find_run_root(run_id) / "scratch" / run_id

    def list_runs_with_worktrees(self) -> set[str]:
        roots = {self.path, self.get_build_path(self.path)}
        return {path.name for root in roots for path in root.glob("worktrees/*")}

    def get_worktree_path(self, run_id: str, name: str) -> Path:
        return self._find_run_root(run_id).joinpath("worktrees", run_id, name)

    def get_mission_directory(self, run_id: str) -> Path:
        return self.path.joinpath("missions", run_id)

    def get_turn_directory(self, run_id: str, turn_id: str) -> Path:
        return self.path.joinpath("runs", run_id, turn_id)

    def _find_run_root(self, run_id: str) -> Path:
        """Return the root of the worktrees of `run_id`.

        A run that predates the build root stays in the home, since its sessions store their paths.
        """
        root = self.get_build_path(self.path)
        if root != self.path and any(
            (self.path / name / run_id).exists() for name in ("worktrees", "scratch")
        ):
            return self.path
        return root


def _find_default_home() -> Path:
    """Return the platform's default home.

    On macOS, "Application Support" is used only if 0.1.0 created it, since its space breaks unquoted paths.
    """
    from platformdirs import user_state_path  # Lazy: every command imports this module.

    path = user_state_path("watchbill")
    if path.parent.name == "Application Support" and not path.exists():
        return Path("~/.local/state/watchbill")
    return path
