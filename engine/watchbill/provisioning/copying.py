"""Copying of ignored files from the user's checkout into a worktree, leaving no symlink to the checkout."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from watchbill.git.command import Git
from watchbill.parsing.decoding import read_text
from watchbill.provisioning.file_loops import serialize_file_loop
from watchbill.provisioning.spec import WorktreeSpec
from watchbill.provisioning.untracked import DEPENDENCY_NAMES

INCLUDE_FILE = ".worktreeinclude"
_MAX_INCLUDE_BYTES = 2**20


def read_include_file(checkout: Path, prefix: str) -> tuple[str, ...]:
    """Return the .worktreeinclude patterns of the workspace `prefix` in `checkout`, or else of the root,
    relative to the workspace.
    """
    for directory in (prefix, ""):
        if (path := checkout / directory / INCLUDE_FILE).is_file():
            lines = map(str.strip, read_text(path, _MAX_INCLUDE_BYTES).splitlines())
            patterns = (re.sub(r"^(!?)\./", r"\1/", line) for line in lines if line)
            if directory != prefix:
                patterns = (
                    re.sub(rf"^(!?)/?{re.escape(prefix)}/(?=.)", r"\1/", pattern) for pattern in patterns
                )
            return tuple(patterns)
    return ()


def list_matching_files(checkout: Git, prefix: str, patterns: Sequence[str]) -> list[str]:
    """Return the ignored files in `checkout` that match `patterns`.

    A path outside the workspace `prefix` is matched from the repository's root. A directory of installed
    packages is searched only if a pattern names it.
    """
    spec = GitIgnoreSpec.from_lines(patterns)
    list_arguments = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    excluded = [name for name in DEPENDENCY_NAMES if not any(name in pattern for pattern in patterns)]
    paths = checkout.read_fields(
        *list_arguments, "--", ".", *(f":(exclude,glob)**/{name}/**" for name in excluded)
    )
    return [path for path in paths if spec.match_file(path.removeprefix(f"{prefix}/"))]


def list_source_files(spec: WorktreeSpec) -> list[str]:
    """Return the ignored files in the checkout of `spec` that match `spec.copy_patterns`."""
    checkout = Git.from_checkout(spec.checkout, Path(spec.worktree.git_dir))
    return list_matching_files(checkout, spec.prefix, spec.copy_patterns)


def copy_ignored_files(spec: WorktreeSpec, git: Git) -> list[str]:
    """Copy the files that match `spec.copy_patterns` into the worktree, and return their paths.

    A file that `git`, which runs in the worktree, does not ignore is skipped, since the file would be
    committed.
    """
    paths = [
        path
        for path in list_source_files(spec)
        if _is_inside(spec.worktree.path, path) and not path.endswith("/")
    ]
    # `check-ignore` omits tracked files. A directory such as .venv may ignore itself.
    for path in [path for path in paths if path.endswith("/.gitignore")]:
        if not os.path.lexists(spec.worktree.path / path):
            _copy_entry(spec, path)
    path_list = "".join(f"./{path}\0" for path in paths)
    ignored_paths = git.read_fields("check-ignore", "-z", "--stdin", stdin=path_list, allowed_statuses=(0, 1))
    copied_paths = [path.removeprefix("./") for path in ignored_paths]
    for path in copied_paths:
        _copy_entry(spec, path)
    return copied_paths


def retarget_links(spec: WorktreeSpec, links: Iterable[str], tracked: Collection[str]) -> bool:
    """Retarget each symlink in `links` from the code in `spec.checkout` to the code in the worktree of
    `spec`, and return whether any of them pointed into the checkout.

    `tracked` contains the worktree's tracked files and their directories. A symlink to the checkout's
    node_modules becomes a copy, because the workspace symlinks inside it point to the checkout.
    """
    root, checkout = spec.worktree.path.resolve(), spec.checkout.resolve()
    checkout_links = [
        (link, target) for link, target in _list_outward_links(root, links) if target.is_relative_to(checkout)
    ]
    for link, target in checkout_links:
        relative_path = target.relative_to(checkout)
        if "/".join(relative_path.parts) in tracked:
            link.unlink()
            link.symlink_to(os.path.relpath(root / relative_path, link.parent))
        elif target.name == "node_modules" and target.is_dir():
            link.unlink()
            shutil.copytree(target, link, symlinks=True)
            copied_links = [str(path.relative_to(root)) for path in link.rglob("*") if path.is_symlink()]
            retarget_links(spec, copied_links, tracked)
    return bool(checkout_links)


@serialize_file_loop()
def _list_outward_links(root: Path, links: Iterable[str]) -> list[tuple[Path, Path]]:
    """Return each of the symlinks `links` under `root` that resolves outside `root`, with its target."""
    targets = ((root / link, Path(os.path.realpath(f"{root}/{link}"))) for link in links)
    return [(path, target) for path, target in targets if not target.is_relative_to(root)]


def _is_inside(root: Path, path: str) -> bool:
    """Return whether a write to `path` stays under `root` without passing through a symlink."""
    parent = (root.resolve() / path).parent
    return parent.resolve() == parent


def _copy_entry(spec: WorktreeSpec, path: str) -> None:
    source, destination = spec.checkout / path, spec.worktree.path / path
    if source.is_symlink() or source.is_file():
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.unlink(missing_ok=True)
        if source.is_symlink() and not source.resolve().is_relative_to(spec.checkout.resolve()):
            # A relative target would not resolve from the worktree.
            destination.symlink_to(source.resolve())
        else:
            shutil.copy2(source, destination, follow_symlinks=False)
