"""Overlays: virtual environments inside a worktree that reuse the packages of the user's environment.

An overlay imports the project from the worktree even if a check replaces PYTHONPATH, and `pip install` writes
to it instead of the user's environment.
"""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from watchbill.provisioning.spec import WorktreeSpec
from watchbill.provisioning.untracked import OVERLAY_NAME

_SITE_PACKAGES_GLOB = "lib/*/site-packages"
_REDIRECT_MODULE_NAME = "_watchbill_redirect"


@dataclass(frozen=True)
class Overlay:
    source: Path
    path: Path

    @property
    def is_current(self) -> bool:
        return all(os.path.lexists(self.path / "bin" / name) for name in os.listdir(self.source / "bin"))


def render_redirect(spec: WorktreeSpec) -> str:
    source = Path(__file__).with_name("import_redirect.py").read_text("utf-8")
    return f"{source}\n\nredirect_imports({str(spec.checkout)!a}, {str(spec.worktree.path)!a})\n"


def plan_overlay(spec: WorktreeSpec, env: Mapping[str, str], *, has_setup: bool) -> Overlay | None:
    """Return the overlay of the user's virtual environment for `spec` and `env`, or None if no environment
    applies.

    `has_setup` is whether the worktree has a setup command.
    """
    active_environments = [Path(entry).parent for entry in os.get_exec_path(env) if os.path.isabs(entry)]
    conventional_environments = (
        [] if has_setup else [spec.checkout / subdirectory / ".venv" for subdirectory in (spec.prefix, "")]
    )
    for source in filter(is_virtual_environment, [*active_environments, *conventional_environments]):
        is_inside = source.resolve().is_relative_to(spec.checkout)
        if is_inside and not has_setup:
            # At the same path, so that a check such as `.venv/bin/pytest` works.
            return Overlay(source, spec.worktree.path / source.resolve().relative_to(spec.checkout))
        # An explicit `setup` may install into whichever environment is active.
        if (
            is_inside
            or (has_setup and not spec.should_infer_setup)
            or _has_project_installed(source, spec.checkout, spec.run_directory)
        ):
            return Overlay(source, spec.worktree.path / OVERLAY_NAME)
    return None


def is_virtual_environment(path: Path) -> bool:
    return os.path.isfile(path / "pyvenv.cfg") and os.path.isdir(path / "bin")


def create_overlay(spec: WorktreeSpec, overlay: Overlay) -> None:
    """Create the missing files of `overlay`, which redirect imports to the worktree of `spec`.

    The caller must verify that no symlink points out of `overlay.path`.
    """
    (overlay.path / "bin").mkdir(parents=True, exist_ok=True)
    (overlay.path / ".gitignore").write_text("*\n")
    (overlay.path / "pyvenv.cfg").write_bytes((overlay.source / "pyvenv.cfg").read_bytes())
    for source_packages in overlay.source.glob(_SITE_PACKAGES_GLOB):
        packages = overlay.path / source_packages.relative_to(overlay.source)
        packages.mkdir(parents=True, exist_ok=True)
        (packages / f"{_REDIRECT_MODULE_NAME}.py").write_text(render_redirect(spec), "utf-8")
        statements = [
            "import site, sys",
            f"sys.path += {[*map(str, _list_source_roots(spec, source_packages))]!a}",
            f"site.addsitedir({str(source_packages)!a})",
            f"import {_REDIRECT_MODULE_NAME}",
        ]
        # Python reads these files in order of name, so packages installed here later come first.
        (packages / "~watchbill.pth").write_text("; ".join(statements) + "\n")
    for program in (overlay.source / "bin").iterdir():
        if not os.path.lexists(destination := overlay.path / "bin" / program.name):
            _link_program(program, destination, overlay)


def write_wrapper(path: Path, *argv: Path) -> None:
    path.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n'))
    path.chmod(0o755)


def _link_program(program: Path, destination: Path, overlay: Overlay) -> None:
    if not program.is_file() or program.is_symlink():
        destination.symlink_to(program.resolve())
    elif program.name.startswith("activate"):
        destination.write_bytes(program.read_bytes().replace(bytes(overlay.source), bytes(overlay.path)))
    else:
        with program.open("rb") as stream:
            header = stream.read(1024)
        if header.startswith(b"#!") and b"python" in b"".join(header.splitlines()[:2]):
            write_wrapper(destination, overlay.path / "bin/python", program)
        else:
            destination.symlink_to(program)


@lru_cache(maxsize=16)
def _has_project_installed(environment: Path, checkout: Path, _run_directory: Path) -> bool:
    """Return whether the virtual `environment` has a package that was installed from `checkout`.

    `_run_directory` limits the cached result to one run.
    """
    patterns = ("*.pth", "*.egg-link", "*editable*.py", "*.dist-info/direct_url.json")
    files = (file for pattern in patterns for file in environment.glob(f"{_SITE_PACKAGES_GLOB}/{pattern}"))
    return any(
        str(checkout) in unquote(file.read_text("utf-8", errors="replace"))
        for file in files
        if file.is_file()
    )


def _list_source_roots(spec: WorktreeSpec, packages: Path) -> Iterator[Path]:
    """Yield the source directory in the worktree of `spec` for each project that was installed in `packages`
    as a copy from the checkout.
    """
    for record in packages.glob("*.dist-info/direct_url.json"):
        document = json.loads(record.read_bytes())
        origin = Path(unquote(urlsplit(document.get("url", "")).path))
        if origin.is_relative_to(spec.checkout) and not document.get("dir_info", {"editable": True}).get(
            "editable"
        ):
            project = spec.worktree.path / origin.relative_to(spec.checkout)
            yield project / "src" if (project / "src").is_dir() else project
