"""Storage of a run's environment.

The environment may contain API keys, so it is stored in a private file and never in the ledger.
"""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from watchbill.home import UMASK_VARIABLE, Home

_SCHEDULE_PREFIX = "schedule-"


@dataclass(frozen=True)
class Environment:
    shell: Mapping[str, str]
    backends: Mapping[str, Mapping[str, str]]
    """The `env` mapping of each backend, by backend name."""
    notify: Sequence[str] = ()


def capture_shell_environment() -> dict[str, str]:
    """Return this process's environment and umask, without the variables of any enclosing turn."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("WATCHBILL_") or name == "WATCHBILL_HOME"
    }
    return env | {UMASK_VARIABLE: f"{_read_umask():03o}"}


def _read_umask() -> int:
    """Return the umask. /proc is preferred, since `os.umask` briefly changes the value for every thread."""
    with suppress(OSError):
        if match := re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return int(match[1], 8)
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def get_schedule_key(name: str) -> str:
    """Return the key under which the environment of the schedule `name` is stored, instead of a run ID."""
    return f"{_SCHEDULE_PREFIX}{hashlib.sha256(name.encode()).hexdigest()[:24]}"


def get_token_key(name: str) -> str:
    """Return the key under which the environment of the access token `name` is stored."""
    return get_schedule_key(f"\0token {name}")  # A schedule's name is printable.


def write_secret(path: Path, text: str, *, durable: bool = True) -> None:
    """Atomically write `text` to `path` with mode 0600. With `durable`, also fsync the file and its
    directory.
    """
    from watchbill.git.filesystem import write_atomically  # It imports psutil, which no query needs.

    write_atomically(path, text, durable=durable, mode=0o600)


def load_or_create_key(path: Path) -> str:
    """Return the key stored at `path`, generating it on first use. The caller must hold the home's lock."""
    if not path.exists():
        write_secret(path, secrets.token_hex(32))
    return path.read_text()


class EnvironmentStore:
    def __init__(self, home: Home) -> None:
        self._directory = home.secrets_directory

    def save(self, run_id: str, environment: Environment) -> None:
        write_secret(self._get_path(run_id), json.dumps(vars(environment), default=dict))

    def load(self, run_id: str) -> Environment | None:
        try:
            return Environment(**json.loads(self._get_path(run_id).read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def load_shell(self, run_id: str) -> Mapping[str, str]:
        environment = self.load(run_id)
        return environment.shell if environment else {}

    def delete(self, run_id: str) -> None:
        self._get_path(run_id).unlink(missing_ok=True)

    def list_run_ids(self) -> list[str]:
        return [
            path.stem for path in self._directory.glob("*.env") if not path.name.startswith(_SCHEDULE_PREFIX)
        ]

    def _get_path(self, run_id: str) -> Path:
        return self._directory / f"{run_id}.env"
