"""Population of a worktree's submodules, each at the commit that the index records.

Each clone is under `modules/` in its parent's git directory and shares the objects of a local clone. `git
submodule update` is not used: it edits the user's config, and reads URLs from a file that an agent can
change.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from watchbill.errors import RequestError, UnavailableError
from watchbill.git import environment, filesystem, refs, staging
from watchbill.git.command import Git, build_git_error, format_stderr, run_git_process
from watchbill.verification.diff import format_paths


def populate_submodules(git: Git, checkouts: Sequence[Path], trusted_commit: str) -> list[str]:
    """Clone each empty submodule of `git` from the first of `checkouts` that has it, otherwise from its URL.

    URLs are read from .gitmodules in `trusted_commit`. Return a warning for each submodule that remains
    empty.
    """
    warnings = []
    for path, commit in _list_gitlinks(git):
        module = _open_module(git, path)
        sources = [checkout / path for checkout in checkouts]
        try:
            if not any(module.directory.iterdir()):
                _clone_module(git, path, commit, sources, trusted_commit)
        except UnavailableError as error:
            warnings.append(f"the submodule {module.directory.name} is empty: {error.message}")
        if _is_populated(module):
            warnings += populate_submodules(module, sources, commit)
    return warnings


def sync_submodules_with_index(git: Git) -> None:
    """Check out the recorded commit in each submodule of `git`, since a stale submodule would be committed as
    a change.
    """
    for path, commit in _list_gitlinks(git):
        module = _open_module(git, path)
        if _is_populated(module) and refs.resolve_commit(module, "HEAD") != commit:
            _fetch_commit(module, commit, "origin")
            module("checkout", "--quiet", "--detach", commit)
            sync_submodules_with_index(module)


def list_populated_submodules(git: Git) -> Iterator[tuple[str, Git]]:
    modules = ((path, _open_module(git, path)) for path, _ in _list_gitlinks(git))
    return ((path, module) for path, module in modules if _is_populated(module))


def list_unmodified_submodules(git: Git) -> Iterator[str]:
    """Yield the paths of the submodules of `git`, including nested ones, that have no local commits or
    changes.
    """
    for path, commit in _list_gitlinks(git):
        module = _open_module(git, path)
        if _is_populated(module) and not _has_local_commits(module, "--all", f"^{commit}"):
            if not staging.read_status(module).changed:
                yield path
            yield from (f"{path}/{nested}" for nested in list_unmodified_submodules(module))


def require_published_commits(git: Git, changed_paths: Sequence[str]) -> None:
    """Raise OUT_OF_SCOPE if a submodule in `changed_paths` is at a commit that exists only in the worktree of
    `git`.
    """
    modules = {path: _open_module(git, path) for path in changed_paths}
    unpublished_paths = [
        path
        for path, module in modules.items()
        if _is_populated(module) and _has_local_commits(module, "HEAD")
    ]
    if unpublished_paths:
        raise RequestError(
            "OUT_OF_SCOPE",
            f"commits made inside a submodule cannot be merged; "
            f"undo them in {format_paths(unpublished_paths)}",
        )


def _list_gitlinks(git: Git) -> list[tuple[str, str]]:
    if not (git.directory / ".gitmodules").is_file():
        return []
    entries = (line.split("\t", 1) for line in git.read_fields("ls-files", "--stage", "-z"))
    root = git.directory.resolve()
    return [
        (path, fields.split()[1])
        for fields, path in entries
        if fields.startswith(staging.GITLINK)
        and (root / path).is_dir()
        and (root / path).resolve() == root / path
    ]


def _open_module(git: Git, path: str) -> Git:
    directory = git.private_directory / "modules" / path
    return replace(
        git, common_directory=directory, private_directory=directory, directory=git.directory / path
    )


def _is_populated(module: Git) -> bool:
    return (module.private_directory / "HEAD").is_file() and (module.directory / ".git").is_file()


def _has_local_commits(module: Git, *revisions: str) -> bool:
    return bool(
        module("rev-list", "-1", *revisions, "--not", "--remotes", "--tags", "--alternate-refs", "--")
    )


def _clone_module(git: Git, path: str, commit: str, sources: Sequence[Path], trusted_commit: str) -> None:
    """Clone the submodule `path` of `git` at `commit`, from the first of `sources` that is a repository,
    otherwise from its URL in `trusted_commit`.

    The clone is staged under another name, so a non-empty directory is complete.
    """
    module = _open_module(git, path)
    local_clone = next(
        (Git.from_checkout(source).private_directory for source in sources if (source / ".git").exists()),
        None,
    )
    url = _find_url(git, path, trusted_commit)
    if not (local_clone or url):
        return
    staging_directory = module.private_directory.with_name(f"{module.private_directory.name}.files")
    for directory in (module.private_directory, staging_directory):
        filesystem.delete_path(directory)
    module.private_directory.parent.mkdir(parents=True, exist_ok=True)
    options = ["--quiet", "--no-checkout", "--template=", f"--separate-git-dir={module.private_directory}"]
    source = ["--shared", "--", str(local_clone)] if local_clone else ["--", str(url)]
    _run_transport_command(
        ["clone", *options, *source, str(staging_directory)], git.common_directory, is_local=bool(local_clone)
    )
    staged_module = replace(module, directory=staging_directory)
    if url:
        staged_module("config", "--", "remote.origin.url", url)
    _fetch_commit(staged_module, commit, "origin")
    staged_module("checkout", "--quiet", "--force", "--detach", commit)
    filesystem.move_tree(staging_directory, module.directory)


def _fetch_commit(module: Git, commit: str, remote: str) -> None:
    if not refs.resolve_commit(module, commit):
        _run_transport_command(
            [f"--git-dir={module.private_directory}", "fetch", "--quiet", remote, commit],
            module.private_directory,
        )


def _run_transport_command(arguments: list[str], directory: Path, *, is_local: bool = False) -> None:
    """Run git with `arguments` in `directory`.

    Unless `is_local`, git's protocol policy for submodules applies.
    """
    env = environment.build_transport_environment()
    if not is_local:
        env["GIT_PROTOCOL_FROM_USER"] = "0"
    result = run_git_process(arguments, directory, env)
    if result.returncode:
        raise build_git_error(
            format_stderr(result), "run `git submodule update --init --recursive` in your checkout"
        )


def _find_url(git: Git, path: str, trusted_commit: str) -> str | None:
    """Return the URL of the submodule `path` of `git`, or None if `trusted_commit` lacks the submodule or
    sets `update = none`.
    """
    listing = git.read_fields(
        "config", f"--blob={trusted_commit}:.gitmodules", "--list", "-z", allowed_statuses=(0, 1, 128)
    )
    settings = {key: value for key, _, value in (entry.partition("\n") for entry in listing)}
    sections = [
        key.removesuffix(".path") for key in settings if key.endswith(".path") and settings[key] == path
    ]
    if not sections or settings.get(f"{sections[0]}.update") == "none":
        return None
    url = git.query_output("config", "--get", f"{sections[0]}.url") or settings.get(f"{sections[0]}.url")
    if not url or not url.startswith(("./", "../")):
        return url
    origin = git.query_output("config", "--get", "remote.origin.url") or os.fspath(
        git.common_directory.parent
    )
    host, separator, remote_path = origin.rpartition(":")
    return host + separator + posixpath.normpath(posixpath.join(remote_path, url))
