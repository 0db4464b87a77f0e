"""Installation of a systemd or launchd service for a home's engine, so that schedules survive a reboot.

The service kills only the engine process, because turns must outlive it. It restarts an engine that crashed,
but not one stopped by `engine stop`.
"""

import os
import plistlib
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from watchbill.errors import RequestError, UnavailableError
from watchbill.home import Home

_COMMAND_TIMEOUT_SECONDS = 30.0

_UNIT_TEMPLATE = """\
[Unit]
Description=Watchbill engine

[Service]
ExecStart={command}
Environment={environment}
WorkingDirectory=/
StandardOutput=null
StandardError=append:{log}
Restart=on-failure
RestartSec=30
# Turns outlive the engine, and one that runs out of memory does not take the engine with it.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceCommand:
    """A command that the operator must run to complete the installation."""

    why: str
    command: str


@dataclass(frozen=True, slots=True, kw_only=True)
class InstalledService:
    name: str
    path: Path
    steps: tuple[ServiceCommand, ...]


def install_service(home: Home, *, platform: str = sys.platform) -> InstalledService:
    """Write the service file for `home`: a launchd agent if `platform` is `darwin`, otherwise a systemd unit.

    The service takes effect at the next boot or login. Installation is idempotent.
    """
    for text in (str(home.path), sys.executable):
        if not text.isprintable():
            raise RequestError(
                "BAD_PATH", f"a service file cannot contain the path {text!r}; use a printable path"
            )
    path = _get_service_path(home, platform)
    return _install_launchd_agent(home, path) if platform == "darwin" else _install_systemd_unit(home, path)


def is_service_installed(home: Home, *, platform: str = sys.platform) -> bool:
    return os.path.isfile(_get_service_path(home, platform))


def _get_service_path(home: Home, platform: str) -> Path:
    name = home.unique_name
    if platform == "darwin":
        return Path.home() / "Library" / "LaunchAgents" / f"{name}.plist"
    config_directory = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (
        (config_directory if config_directory.is_absolute() else Path.home() / ".config")
        / "systemd/user"
        / f"{name}.service"
    )


def _install_systemd_unit(home: Home, path: Path) -> InstalledService:
    if not shutil.which("systemctl"):
        remediation = (
            f"configure the system's service manager to run `{shlex.join(_build_serve_argv())}`, and "
            f"end only that process"
        )
        raise UnavailableError("NO_SYSTEMD", f"this machine has no systemctl; {remediation}")
    _write_service_file(home, path, _render_unit(home).encode())
    steps = []
    if (
        _run_command("systemctl", "--user", "daemon-reload") is None
        or _run_command("systemctl", "--user", "enable", path.name) is None
    ):
        reason = "systemd did not enable the service. From a login session of your own"
        enable_command = f"systemctl --user daemon-reload && systemctl --user enable {path.name}"
        steps.append(ServiceCommand(why=reason, command=enable_command))
    if _run_command("loginctl", "show-user", str(os.getuid()), "--property=Linger") != "Linger=yes":
        reason = "To keep the engine running while you are logged out"
        steps.append(ServiceCommand(why=reason, command="loginctl enable-linger"))
    steps.append(_build_restart_step(home, "systemctl", "--user", "start", path.name))
    return InstalledService(name=path.name, path=path, steps=tuple(steps))


def _install_launchd_agent(home: Home, path: Path) -> InstalledService:
    plist = {
        "Label": path.stem,
        "ProgramArguments": _build_serve_argv(),
        "EnvironmentVariables": _build_environment(home),
        "WorkingDirectory": "/",
        "StandardErrorPath": str(home.log_path),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": 30,
        "AbandonProcessGroup": True,
    }
    _write_service_file(home, path, plistlib.dumps(plist))
    start_step = _build_restart_step(home, "launchctl", "bootstrap", f"gui/{os.getuid()}", str(path))
    return InstalledService(name=path.stem, path=path, steps=(start_step,))


def _build_restart_step(home: Home, *start_argv: str) -> ServiceCommand:
    """Return the step that stops the engine for `home` and then runs `start_argv`.

    A running engine holds the home's lock, which would block the service's engine.
    """
    stop_command = f"WATCHBILL_HOME={shlex.quote(str(home.path))} watchbill engine stop"
    return ServiceCommand(
        why="To restart the engine under the service now",
        command=f"{stop_command} && {shlex.join(start_argv)}",
    )


def _build_serve_argv() -> list[str]:
    return [sys.executable, "-m", "watchbill", "serve"]


def _build_environment(home: Home) -> dict[str, str]:
    """Return the service's environment: the path of `home`, and a PATH on which to find git.

    The environment must contain no secrets; turns get the environment of their run.
    """
    directories = [
        directory for directory in os.get_exec_path() if os.path.isabs(directory) and directory.isprintable()
    ]
    return {"WATCHBILL_HOME": str(home.path), "PATH": os.pathsep.join(directories)}


def _render_unit(home: Home) -> str:
    argv = _build_serve_argv()
    # systemd allows these characters in an argument, but not in the executable path.
    if re.search(r"""["'\\$*?\[]""", argv[0]):
        argv = ["/bin/sh", "-c", 'exec "$0" "$@"', *argv]
    return _UNIT_TEMPLATE.format(
        command=" ".join(_quote_unit_value(argument.replace("$", "$$")) for argument in argv),
        environment=" ".join(
            _quote_unit_value(f"{name}={value}") for name, value in _build_environment(home).items()
        ),
        log=str(home.log_path).replace("%", "%%"),
    )


def _quote_unit_value(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _write_service_file(home: Home, path: Path, content: bytes) -> None:
    try:
        home.create_directories()  # The service manager opens the log before the engine starts.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        message = f"{error.filename or path}: {error.strerror}; check the permissions and the free disk space"
        raise UnavailableError("UNWRITABLE", message) from None


def _run_command(*argv: str) -> str | None:
    """Run `argv` and return its stdout, or None if the program is missing or fails."""
    try:
        result = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode(errors="replace").strip()
