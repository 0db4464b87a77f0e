"""Validation of changes before a merge: conflict markers, files outside the scope, and unchecked edits."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from watchbill.errors import RequestError
from watchbill.git import staging
from watchbill.git.command import Git
from watchbill.verification.diff import REGULAR_MODES, format_paths

ModeChanges = Mapping[str, tuple[str, str]]

# Not `=======`, which also underlines headings.
_CONFLICT_MARKER_PATTERN = re.compile(rb"(<{7,}|>{7,}) ")


def validate_changes(git: Git, diff_base: str, changes: ModeChanges, scope: str | None) -> None:
    if marked_paths := list_files_with_markers(git, diff_base, changes):
        raise RequestError(
            "CONFLICT_MARKERS",
            f"conflict markers are left in {format_paths(marked_paths)}; "
            f"resolve each conflict and remove its "
            "markers (a file that is meant to hold such lines needs `conflict-marker-size=32` in "
            ".gitattributes)",
        )
    if out_of_scope_paths := _list_out_of_scope_paths(scope, changes):
        raise RequestError(
            "OUT_OF_SCOPE", f"only {scope} may change; undo the changes to {format_paths(out_of_scope_paths)}"
        )


def is_trivially_valid(git: Git, status: staging.GitStatus, scope: str | None) -> bool:
    """Return whether `status` alone shows that `validate_changes` would pass for `scope` in the worktree of
    `git`, so that no git diff is needed.
    """
    if status.staged or status.nested or _list_out_of_scope_paths(scope, status.changed):
        return False
    return not any((git.directory / path).is_dir() or count_markers(git, path) for path in status.written)


def validate_submodules(git: Git, submodule_paths: Iterable[str]) -> None:
    """Raise OUT_OF_SCOPE if any of `submodule_paths` in the worktree of `git` has edits, which could pass the
    checks but not be merged.
    """
    if edited_paths := [path for path in submodule_paths if _is_edited(git.directory / path)]:
        raise RequestError(
            "OUT_OF_SCOPE",
            f"changes inside a submodule cannot be committed; "
            f"undo the changes in {format_paths(edited_paths)}",
        )


def build_modified_by_checks_error(paths: Collection[str]) -> RequestError:
    """Return the CHECK_FAILED error for checks that modified `paths`, and so did not verify the commit
    itself.
    """
    remediation = "the changes are now in the worktree, and the checks must pass without making more"
    return RequestError(
        "CHECK_FAILED", f"the checks passed, but changed {format_paths(paths)}; {remediation}"
    )


def list_files_with_markers(git: Git, diff_base: str, changes: ModeChanges) -> tuple[str, ...]:
    """Return the paths in `changes` whose files in the worktree of `git` have conflict markers that
    `diff_base` lacks.
    """
    marked_paths = []
    for path, (old_mode, new_mode) in changes.items():
        if new_mode not in REGULAR_MODES or not (markers := count_markers(git, path)):
            continue
        if old_mode in REGULAR_MODES:
            markers -= _count_marker_lines(
                git.run_command("cat-file", "blob", f"{diff_base}:{path}").stdout.split(b"\n")
            )
        marker_size = git.read_fields("check-attr", "-z", "conflict-marker-size", "--", path)[2]
        if any(line.index(b" ") >= (int(marker_size) if marker_size.isdecimal() else 7) for line in markers):
            marked_paths.append(path)
    return tuple(marked_paths)


def _list_out_of_scope_paths(scope: str | None, paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not PurePosixPath(path).is_relative_to(scope)] if scope else []


def _is_edited(submodule: Path) -> bool:
    if (submodule / ".git").exists():
        return bool(staging.read_status(Git.from_checkout(submodule)).changed)
    return submodule.is_dir() and any(submodule.iterdir())


def count_markers(git: Git, path: str) -> Counter[bytes]:
    if not (git.directory / path).is_file():
        return Counter()
    with (git.directory / path).open("rb") as file:
        # This is git's own test for a binary file, which it never puts markers in.
        if b"\0" in file.read(8000):
            return Counter()
        file.seek(0)
        return _count_marker_lines(file)


def _count_marker_lines(lines: Iterable[bytes]) -> Counter[bytes]:
    return Counter(line.rstrip(b"\r\n") for line in lines if _CONFLICT_MARKER_PATTERN.match(line))
