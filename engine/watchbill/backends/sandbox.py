"""Watchbill's own sandbox, for checks, `setup`, and the shells of backends that have no sandbox.

The sandboxed process remains an ordinary descendant of its turn. It inherits the marker variable, the sandbox
exits with its status, and it can outlive the engine.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from watchbill.backends.executables import build_env_prefix
from watchbill.backends.protocol import ProcessCommand
from watchbill.backends.sandbox_policy import PRIVATE_DIRECTORIES, Access, SandboxPolicy
from watchbill.backends.sandbox_probe import DISABLE_SANDBOX_REMEDIATION, require_probe_success
from watchbill.core.model.outcome import FailureCode
from watchbill.errors import RequestError

_TEMPORARY_DIRECTORY = "/tmp/watchbill-sandbox"
_SANDBOX_EXEC = "/usr/bin/sandbox-exec"
_SEATBELT_TEMPORARY_PREFIX = "/private/tmp/watchbill-sandbox-"
_DARWIN_TEMPORARY_PATTERN = "^/private/var/folders/[^/]+/[^/]+/T/"
"""The per-user temporary directory, which macOS's `mktemp` prefers to $TMPDIR."""
# Seatbelt cannot mount a tmpfs. This runs its arguments with a new directory, which it then deletes.
# zsh puts here-documents at $TMPPREFIX.
_WITH_TEMPORARY_DIRECTORY = (
    'TMPDIR=$(/usr/bin/mktemp -d "$0"XXXXXXXX) || exit; export TMPDIR TMPPREFIX="$TMPDIR/zsh"; '
    """trap '/bin/rm -rf "$TMPDIR" 2>/dev/null' EXIT; trap 'exit 143' TERM; """
    'program=$1; shift; "$program" -D "TEMPORARY=$TMPDIR" "$@"'
)
_EMPTY_FILE = Path(__file__).parents[1] / "py.typed"
"""The file mounted over a hidden file. /dev/null would be unreadable, which git treats as fatal."""


def build_sandboxed_command(
    argv: Sequence[str], env: Mapping[str, str], policy: SandboxPolicy
) -> ProcessCommand:
    """Return the command that runs `argv` with `env` under `policy`.

    The caller must start the command without a controlling terminal.
    """
    return ProcessCommand(
        (*build_sandbox_prefix(policy, argv), *argv),
        {name: value for name, value in env.items() if name not in policy.withheld_variables},
    )


def build_sandbox_prefix(policy: SandboxPolicy, argv: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the arguments that precede `argv` to run `argv` under `policy`.

    The caller unsets `policy.withheld_variables`.
    """
    if sys.platform == "darwin":
        return (*_build_seatbelt_argv(policy), *build_env_prefix(policy.variables))
    variables = {"TMPDIR": _TEMPORARY_DIRECTORY, **policy.variables}
    required_paths = [
        Path(argument) for argument in argv if os.path.isabs(argument) and os.path.exists(argument)
    ]
    return (*_build_bubblewrap_argv(policy, required_paths), "--", *build_env_prefix(variables))


def require_builtin_sandbox(env: Mapping[str, str]) -> None:
    """Raise `RequestError` unless a sandboxed process can start with `env`.

    The check runs a probe command, because containers often forbid the namespaces that the sandbox needs.
    """
    probe = build_sandboxed_command(("/bin/sh", "-c", ":"), env, SandboxPolicy({}, (), {}, has_network=False))
    try:
        result = subprocess.run(
            probe.argv, env=probe.env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError:
        remediation = "run `sudo apt install bubblewrap` (or the same with dnf)"
        raise RequestError(
            FailureCode.SANDBOX_MISSING,
            f"the sandbox needs {probe.argv[0]}; {remediation}, {DISABLE_SANDBOX_REMEDIATION}",
        ) from None
    require_probe_success("the sandbox", result)


def _build_bubblewrap_argv(policy: SandboxPolicy, required_paths: Sequence[Path]) -> Iterator[str]:
    # A private PID namespace stops the process from reading credentials in other processes' environments.
    yield from ("bwrap", "--unshare-all", *["--share-net"] * policy.has_network, "--cap-drop", "ALL")
    yield from ("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc")
    private_directories = [
        path for path in PRIVATE_DIRECTORIES if os.path.isdir(path) and not os.path.islink(path)
    ]
    for path in private_directories:
        yield from ("--tmpfs", path)
    yield from ("--dir", _TEMPORARY_DIRECTORY)
    visible_paths = [path for path, access in policy.rules.items() if access is not Access.NONE]
    restored_paths = [
        *_list_private_entries([*required_paths, *visible_paths]),
        os.path.realpath("/etc/resolv.conf"),
    ]
    for path in restored_paths:
        yield from ("--ro-bind-try", path, path)
    mounts: dict[Path, Access] = {Path("/"): Access.READ} | dict.fromkeys(
        map(Path, private_directories), Access.NONE
    )
    mounts |= dict.fromkeys(map(Path, restored_paths), Access.READ)
    for location, access in sorted(policy.rules.items()):
        inherited_access = next(
            mounts[ancestor] for ancestor in (location, *location.parents) if ancestor in mounts
        )
        if location.is_symlink():
            if inherited_access is Access.NONE:
                yield from ("--symlink", str(location.resolve()), str(location))
        elif access is not inherited_access:
            mounts[location] = access
            yield from _build_mount_arguments(location, access)


def _build_mount_arguments(path: Path, access: Access) -> tuple[str, ...]:
    if access is not Access.NONE:
        return "--bind" if access is Access.WRITE else "--ro-bind", str(path), str(path)
    return ("--tmpfs", str(path)) if path.is_dir() else ("--ro-bind", str(_EMPTY_FILE), str(path))


def _list_private_entries(required_paths: Iterable[Path]) -> list[str]:
    """Return the top-level entries of `PRIVATE_DIRECTORIES` that contain `required_paths`.

    Whole entries are mounted, since a program needs its sibling files.
    """
    path_variants = {variant for path in required_paths for variant in (path, Path(os.path.realpath(path)))}
    entries = (entry for path in path_variants for entry in (path, *path.parents))
    return sorted(
        {str(entry) for entry in entries if str(entry.parent) in PRIVATE_DIRECTORIES} - {_TEMPORARY_DIRECTORY}
    )


def _build_seatbelt_argv(policy: SandboxPolicy) -> Iterator[str]:
    """Yield the `sandbox-exec` command line that enforces `policy`.

    The last matching rule takes precedence. Paths are passed as parameters, which need no quoting.
    """
    # Each template names `file-read-data`, because a rule for it overrides a later one for `file-read*`.
    rule_templates = {
        Access.WRITE: "(allow file-read-data file-write* {0})",
        Access.READ: "(allow file-read-data {0}) (deny file-write* {0})",
        Access.NONE: "(deny file-read-data file-write* {0})",
    }
    profile = ['(version 1) (allow default) (deny file-write*) (allow file-write* (subpath "/dev"))']
    profile.append('(deny mach-lookup (global-name "com.apple.SecurityServer"))')  # The keychain.
    if not policy.has_network:
        profile.append('(deny network*) (allow network-bind network-inbound (local ip "localhost:*"))')
        profile.append('(allow network-outbound (remote ip "localhost:*"))')
    profile.append(rule_templates[Access.WRITE].format(f'(regex #"{_DARWIN_TEMPORARY_PATTERN}")'))
    profile.append(rule_templates[Access.NONE].format(f'(regex #"^{_SEATBELT_TEMPORARY_PREFIX}")'))
    yield from ("/bin/sh", "-c", _WITH_TEMPORARY_DIRECTORY, _SEATBELT_TEMPORARY_PREFIX, _SANDBOX_EXEC)
    for index, (path, access) in enumerate(sorted(policy.rules.items())):
        yield from ("-D", f"PATH{index}={path}")
        profile.append(rule_templates[access].format(f'(subpath (param "PATH{index}"))'))
    profile.append(rule_templates[Access.WRITE].format('(subpath (param "TEMPORARY"))'))
    yield from ("-p", "\n".join(profile))
