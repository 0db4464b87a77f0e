"""Execution of git commands.

Each command names its repository explicitly, so a worktree's `.git` file is never followed.
"""

import os
import shutil
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from watchbill.errors import UnavailableError
from watchbill.git import environment
from watchbill.git.cancellation import enforce_deadline
from watchbill.git.drivers import Drivers

LIST_CONFIG = ("config", "--list", "--show-scope", "-z")

# Per repository: the config text that was last read, and the overrides computed from it.
_overrides_cache: dict[Path, tuple[object, dict[str, str]]] = {}


def build_git_error(cause: str, remediation: str = "fix the reported git error") -> UnavailableError:
    return UnavailableError("GIT_FAILED", f"{cause}; {remediation}")


@contextmanager
def translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise build_git_error(str(error), "check the path, its permissions and the free space") from error


def read_text_or_empty(path: Path) -> str:
    """Return the text of the file `path`, or an empty string if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return ""


def format_stderr(result: subprocess.CompletedProcess[bytes]) -> str:
    return " ".join(result.stderr.decode(errors="replace").split()) or f"exit status {result.returncode}"


@lru_cache(maxsize=8)
def _find_git_executable(search_path: str | None) -> str | None:
    """Return the git executable on `search_path`.

    Cached, since searching a long PATH costs as much as a command.
    """
    return shutil.which("git", path=search_path)


def run_git_process(
    arguments: Iterable[str],
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes = b"",
    lock_descriptors: Collection[int] = (),
) -> subprocess.CompletedProcess[bytes]:
    argv = ["git", *arguments]
    # A new session keeps Ctrl-C from interrupting git mid-operation.
    with (
        translate_os_errors(),
        subprocess.Popen(
            argv,
            executable=_find_git_executable(env.get("PATH")),
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=tuple(lock_descriptors),
            start_new_session=True,
        ) as process,
        enforce_deadline(process, f"`git {argv[1]}` in {cwd}"),
    ):
        try:
            stdout, stderr = process.communicate(stdin)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


@dataclass(frozen=True)
class Git:
    common_directory: Path
    private_directory: Path
    """The git directory that contains this worktree's HEAD and index."""
    directory: Path
    lock_descriptors: tuple[int, ...] = ()
    """The lock file descriptors that git processes inherit, so that the next engine waits for an orphaned git
    process.
    """
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    drivers: Drivers | None = None
    """The repository's filters and merge drivers, or None to disable them."""

    @classmethod
    def from_git_directory(
        cls, git_dir: str | Path, lock_descriptors: tuple[int, ...] = (), drivers: Drivers | None = None
    ) -> "Git":
        """Return a `Git` for the refs and objects in `git_dir`, which reads no agent's `.gitattributes`.

        Its commands inherit `lock_descriptors` and use the filters and merge drivers in `drivers`.
        """
        return cls(Path(git_dir), Path(git_dir), Path(git_dir), lock_descriptors, drivers=drivers)

    @classmethod
    def from_checkout(cls, directory: Path, common_directory: Path | None = None) -> "Git":
        """Return a `Git` for the checkout at `directory`, which the engine does not own and whose index is
        never refreshed.

        `common_directory` defaults to the checkout's own git directory.
        """
        private_directory = (
            directory
            / (read_text_or_empty(directory / ".git").removeprefix("gitdir: ").rstrip("\r\n") or ".git")
        ).resolve()
        return cls(
            common_directory or private_directory,
            private_directory,
            directory,
            variables={"GIT_OPTIONAL_LOCKS": "0"},
        )

    @cached_property
    def has_reftable(self) -> bool:
        """Whether refs are stored in git's reftable format instead of one file each."""
        return (self.common_directory / "reftable").is_dir()

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        return os.fsdecode(self.run_command(*arguments, stdin=stdin).stdout).removesuffix("\n")

    def read_fields(
        self, *arguments: str, stdin: str = "", allowed_statuses: Collection[int] = (0,)
    ) -> list[str]:
        """Run git with `arguments`, which must include `-z`, and the input `stdin`; return the NUL-separated
        output fields.

        An exit status that is not in `allowed_statuses` raises an error.
        """
        return os.fsdecode(
            self.run_command(*arguments, stdin=stdin, allowed_statuses=allowed_statuses).stdout
        ).split("\0")[:-1]

    def query_output(self, *arguments: str) -> str | None:
        """Run git with `arguments` and return its output, or None if it exits with status 1."""
        result = self.run_command(*arguments, allowed_statuses=(0, 1))
        return None if result.returncode else os.fsdecode(result.stdout).removesuffix("\n")

    def run_command(
        self, *arguments: str, stdin: str = "", allowed_statuses: Collection[int] = (0,)
    ) -> subprocess.CompletedProcess[bytes]:
        overrides = self.read_overrides()
        env = self._environment | environment.encode_settings(overrides | dict(self.settings))
        has_driver = any(map(environment.DRIVER_KEY_PATTERN.fullmatch, overrides))
        if has_driver and self.drivers and (shell_environment := self.drivers.load_shell_environment()):
            env = environment.build_driver_environment(env, shell_environment)
        return self._run_with_environment(arguments, env, stdin, allowed_statuses)

    def read_overrides(self) -> dict[str, str]:
        """Return the settings that keep git from executing an agent's files, with `drivers` applied."""
        return self.drivers.wrap_commands(self._load_overrides()) if self.drivers else self._load_overrides()

    def _run_with_environment(
        self,
        arguments: tuple[str, ...],
        env: Mapping[str, str],
        stdin: str,
        allowed_statuses: Collection[int],
    ) -> subprocess.CompletedProcess[bytes]:
        result = run_git_process(arguments, self.directory, env, os.fsencode(stdin), self.lock_descriptors)
        if result.returncode not in allowed_statuses:
            raise self.build_error(result)
        return result

    def build_error(self, result: subprocess.CompletedProcess[bytes]) -> UnavailableError:
        cause = f"`git {result.args[1]}` failed in {self.directory}: {format_stderr(result)}"
        # This lock guards all of the user's refs, so the engine must not remove it.
        if b"cannot lock references" in result.stderr:
            return build_git_error(
                cause, f"if no git is running, remove {self.common_directory}/reftable/tables.list.lock"
            )
        return build_git_error(cause)

    @cached_property
    def _environment(self) -> dict[str, str]:
        locations = {
            "GIT_COMMON_DIR": self.common_directory,
            "GIT_DIR": self.private_directory,
            "GIT_WORK_TREE": self.directory,
        }
        return (
            environment.build_base_environment()
            | {name: str(location) for name, location in locations.items()}
            | dict(self.variables)
        )

    @cached_property
    def _global_config(self) -> list[str]:
        home = Path(self._environment.get("HOME", os.devnull))
        directory = Path(self._environment.get("XDG_CONFIG_HOME") or home / ".config")
        config_path = Path(self._environment.get("GIT_CONFIG_GLOBAL", home / ".gitconfig"))
        return [
            read_text_or_empty(path)
            for path in (config_path, directory / "git/config")
            if os.access(path, os.R_OK)
        ]

    def _load_overrides(self) -> dict[str, str]:
        """Return the cached overrides, recomputed if the config has changed or includes another file."""
        local_config = read_text_or_empty(self.common_directory / "config") + read_text_or_empty(
            self.private_directory / "config.worktree"
        )
        cache_key = (local_config, self._global_config, self._environment.get("EMAIL"))
        cached = _overrides_cache.get(self.common_directory)
        if cached is None or cached[0] != cache_key or "[include" in local_config.lower():
            listing = os.fsdecode(self._run_with_environment(LIST_CONFIG, self._environment, "", (0,)).stdout)
            cached = _overrides_cache[self.common_directory] = (
                cache_key,
                environment.build_overrides(listing),
            )
        return cached[1]
