"""Querying of an agent program's version, and rejection of one below the supported minimum.

Each submission runs in a new process, so the results are cached on disk.
"""

import hashlib
import importlib.metadata
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from watchbill.backends.executables import find_program, is_relative_path
from watchbill.backends.paths import resolve_paths
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

Version = tuple[int, ...]

_PROBE_TIMEOUT_SECONDS = 20
_MAX_OUTPUT_BYTES = 2**20
_CACHE_TTL_SECONDS = 24 * 3600
"""The lifetime of a cache entry.

Entries must expire, since a version manager's shim is unchanged when its target program is updated.
"""
_EXTRA_REQUIREMENT = re.compile(r"([\w.-]+)(?:\[.*\])? ?>=([\d.]+).*; extra == ['\"](\w+)['\"]")


@dataclass(frozen=True, slots=True, kw_only=True)
class VersionRequirement:
    package: str
    """The program's name on npm."""
    banner: str
    """A regular expression for the first line of `--version`, with the version as its group."""
    minimum: Version

    def parse_banner(self, line: str) -> Version | None:
        """Return the version in `line`, or None for another program's banner or a source build (0.0.0)."""
        match = re.match(self.banner, line)
        version = _parse_version(match[1]) if match else ()
        return version if any(version) else None

    def is_banner_accepted(self, line: str) -> bool:
        return (self.parse_banner(line) or self.minimum) >= self.minimum


def require_version(
    backend: str, command: Sequence[str], env: Mapping[str, str], requirement: VersionRequirement
) -> None:
    """Raise `RequestError`, naming `backend`, if `command` run with `env` reports a version below
    `requirement.minimum`.

    An unknown version is accepted.
    """
    banner = read_banner(command, env, is_reusable=requirement.is_banner_accepted)
    if not requirement.is_banner_accepted(banner):
        minimum = ".".join(map(str, requirement.minimum))
        raise RequestError(
            FailureCode.LAUNCH_FAILED,
            f"backend {backend} needs version {minimum} or later of {requirement.package}, but {command[0]} "
            f"is {banner}; update it, for example with `npm install -g {requirement.package}@latest`",
        )


def require_libraries(backend: str, extra: str, remediation: str) -> None:
    """Raise `RequestError` if an installed library is older than Watchbill's `extra` declares.

    The error message names `backend` and ends with `remediation`.
    """
    with suppress(importlib.metadata.PackageNotFoundError):
        requirement_matches = map(_EXTRA_REQUIREMENT.match, importlib.metadata.requires("watchbill") or ())
        for library, minimum, _ in (
            match.groups() for match in requirement_matches if match and match[3] == extra
        ):
            installed_version = importlib.metadata.version(library)
            if _parse_version(installed_version) < _parse_version(minimum):
                cause = (
                    f"backend {backend} needs {library} {minimum} or later, but {installed_version} "
                    f"is installed"
                )
                raise RequestError(FailureCode.LAUNCH_FAILED, f"{cause}; {remediation}")


def read_banner(
    command: Sequence[str], env: Mapping[str, str], *, is_reusable: Callable[[str], bool] = lambda _: True
) -> str:
    """Run `command` with `--version` and `env`, and return the first output line, or "" if there is none.

    A cached line is returned only if `is_reusable` accepts it.
    """
    argv = (*command, "--version")

    def query_banner() -> str:
        return read_output(argv, env, lambda line: line.strip()[:80])

    return cache_probe(argv, env, query_banner, is_reusable=is_reusable)


def cache_probe(
    argv: Sequence[str],
    env: Mapping[str, str],
    probe: Callable[[], str],
    *,
    is_reusable: Callable[[str], bool],
) -> str:
    """Return the result of `probe`, cached by `argv` and the path, size and modification time of the files
    that `argv` names.

    `env` determines the program search path and the cache directory. A cached result that fails `is_reusable`
    is probed again. For a program that is missing, or relative to a workspace that may not exist yet, the
    result is "".
    """
    if is_relative_path(argv[0]) or not (program := find_program(argv[0], env)):
        return ""
    files = [
        Path(argument).resolve()
        for argument in (program, *argv)
        if os.path.isabs(argument) and os.path.isfile(argument)
    ]
    identity = repr((tuple(argv), [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files]))
    directory = resolve_paths(env, "XDG_CACHE_HOME", "HOME/.cache")[0] / "watchbill" / "versions"
    entry = directory / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError):
        cached_result, newline, _ = entry.read_text("utf-8", errors="replace").partition("\n")
        is_complete = bool(newline)  # Another process may be writing the entry.
        if (
            is_complete
            and time.time() - entry.stat().st_mtime < _CACHE_TTL_SECONDS
            and is_reusable(cached_result)
        ):
            return cached_result
    result = probe()
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        entry.write_text(f"{result}\n", "utf-8")
    return result


def read_output(
    argv: Sequence[str],
    env: Mapping[str, str],
    parse_line: Callable[[str], str],
    *,
    request: bytes = b"",
    directory: Path = Path("/"),
) -> str:
    """Run `argv` in `directory` with `env`, return the first non-empty result of `parse_line` on its stdout,
    and kill its process group.

    A non-empty `request` is written to stdin, which stays open.
    """
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=directory,
            bufsize=0,
            stdin=subprocess.PIPE if request else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        return ""
    with process:
        try:
            if process.stdin:
                with suppress(BrokenPipeError):
                    process.stdin.write(request)
            assert process.stdout
            return next(filter(None, map(parse_line, _read_lines(process.stdout.fileno()))), "")
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives EPERM for a group of zombies.
                os.killpg(process.pid, signal.SIGKILL)


def _read_lines(descriptor: int) -> Iterator[str]:
    """Yield lines from `descriptor` until end of file, `_PROBE_TIMEOUT_SECONDS` or `_MAX_OUTPUT_BYTES`."""
    deadline, partial_line, byte_count = time.monotonic() + _PROBE_TIMEOUT_SECONDS, b"", 0
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while byte_count < _MAX_OUTPUT_BYTES and poller.poll(max(0, deadline - time.monotonic()) * 1000):
        if not (chunk := os.read(descriptor, 2**16)):
            break
        byte_count += len(chunk)
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
    yield partial_line.decode(errors="replace")


def _parse_version(text: str) -> Version:
    """Return the first three release numbers in `text`. A pre-release counts as its release."""
    match = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", text)
    return tuple(map(int, match.groups("0"))) if match else ()
