"""Transfer of a worktree's files to a worker and back, through a git remote that both can access.

The engine calls `push_worktree` (to refs/watchbill/) and the worker `check_out_commit_on_worker`. The worker
then calls `push_turn_result` (to refs/heads/watchbill/) and the engine `fetch_turn_result`. Every ref belongs
to one turn, so a worker that was declared lost cannot overwrite anything.
"""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from watchbill.branch_names import format_aside_branch
from watchbill.errors import RequestError
from watchbill.git import (
    change_validation,
    checkout,
    commit_changes,
    environment,
    filesystem,
    refs,
    staging,
    worktree_operations,
)
from watchbill.git.command import (
    Git,
    build_git_error,
    format_stderr,
    read_text_or_empty,
    run_git_process,
    translate_os_errors,
)
from watchbill.git.repository import Repository
from watchbill.git.worktree import LockedWorktree, WorktreeRef, lock_worktree


def find_remote_url(repository: Repository, base: str) -> str:
    """Return the push URL of the remote `origin` of `repository`, or of its only remote.

    Raise `RequestError` if there is no such remote, the URL contains credentials, or the commit `base` uses
    Git LFS.
    """
    git = repository.checkout
    names = git("remote").split()
    if "origin" not in names and len(names) != 1:
        raise RequestError(
            "NO_REMOTE",
            f"workers receive files through a git remote, and {repository.root} has no `origin`; "
            "add a remote that workers can push to, or set `isolation: none` if they need no files",
        )
    url = git("remote", "get-url", "--push", "origin" if "origin" in names else names[0])
    url_parts = urlsplit(url)
    if url_parts.password or (url_parts.username and url_parts.scheme.startswith("http")):
        remediation = "remove the credentials, and set a credential helper in each host's global git config"
        raise RequestError(
            "SECRET_IN_REMOTE",
            f"the remote's URL contains credentials, which a run would store; {remediation}",
        )
    if git.query_output("grep", "--quiet", "filter=lfs", base, "--", "*.gitattributes") is not None:
        raise RequestError(
            "LFS_ON_WORKER", "files in Git LFS cannot be transferred to or from workers; remove runsOn"
        )
    return url if ":" in url else os.path.normpath(os.path.join(repository.root, url))


def push_worktree(
    worktree: WorktreeRef, url: str, prefix: str, scratch_worktree: WorktreeRef | None
) -> tuple[str, str]:
    """Push the files of `worktree` to `url`; return their commit and its ref, whose name starts with
    `prefix`.

    The files are committed to the branch of `worktree`, unless `scratch_worktree` is passed because another
    ticket owns `worktree`.
    """
    with lock_worktree(worktree) as locked_worktree:
        if scratch_worktree:
            with lock_worktree(scratch_worktree) as locked_scratch:
                commit = commit_changes.create_snapshot(locked_worktree, locked_scratch)
                filesystem.delete_path(locked_scratch.metadata_directory)
        else:
            commit = _commit_before_push(locked_worktree)
    ref = f"{prefix}-{commit[:12]}"
    _push_refspecs(worktree.git_dir, url, f"{commit}:{ref}")
    return commit, ref


def fetch_turn_result(worktree: WorktreeRef, url: str, ref: str, commit: str) -> None:
    """Fetch `ref` from `url`, and fast-forward `worktree` and its branch to the worker's `commit`."""
    worktree_operations.restore_worktree(worktree)
    _fetch_ref(worktree.git_dir, url, ref, commit)
    with lock_worktree(worktree) as locked_worktree:
        tip = checkout.recover_worktree(locked_worktree).tip or refs.get_branch_tip(
            locked_worktree.git, worktree.branch
        )
        if refs.is_ancestor(locked_worktree.git, commit, tip):
            return
        if not refs.is_ancestor(locked_worktree.git, tip, commit):
            raise build_git_error(
                f"{worktree.branch} moved during a remote turn", f"merge {commit} into the branch"
            )
        checkout.update_branch_and_files(locked_worktree, old_commit=tip, new_commit=commit, files_commit=tip)


def delete_remote_refs(git_dir: str, url: str, *refs: str) -> None:
    _push_refspecs(git_dir, url, *(f":{ref}" for ref in refs))


def check_out_commit_on_worker(
    worktree: WorktreeRef, url: str, ref: str, commit: str, base_worktree: WorktreeRef | None = None
) -> None:
    """Fetch `ref` from `url` and check out `commit` in `worktree`. Ignored files are preserved; other changes
    are stashed to a branch.

    `worktree.drivers` runs filters in `base_worktree`, which is created only if the worker has a filter.
    """
    common_directory = Path(worktree.git_dir)
    with translate_os_errors(), filesystem.lock_file(common_directory.with_suffix(".lock")):
        if not (common_directory / "refs/remotes").is_dir():
            object_format = "sha1" if len(commit) == 40 else "sha256"
            env = environment.build_base_environment() | {"GIT_DEFAULT_REF_FORMAT": "files"}
            result = run_git_process(
                ["init", "--bare", f"--object-format={object_format}", str(common_directory)],
                common_directory.parent,
                env,
            )
            if result.returncode:
                raise build_git_error(f"`git init` failed in {common_directory}: {format_stderr(result)}")
            (common_directory / "refs/remotes").mkdir()
        _fetch_ref(worktree.git_dir, url, ref, commit)
        # A fetch requests only objects unreachable from every ref, and worktree branches are temporary.
        worktree.refs("update-ref", "refs/remotes/latest", commit)
    if base_worktree and worktree.drivers and _has_filter(worktree):
        worktree_operations.create_worktree(replace(base_worktree, drivers=None), worktree.drivers.base)
    worktree_operations.create_worktree(worktree, commit)
    worktree_operations.stash_to_branch(worktree, format_aside_branch(worktree.branch), commit)


def require_unchanged_tree(worktree: WorktreeRef, commit: str) -> None:
    """Raise CHECK_FAILED on a worker if the tip of `worktree` has other files than `commit` after checks
    passed.

    An interrupted `push_turn_result` may have committed such files.
    """
    git, tip = worktree.refs, worktree_operations.get_tip(worktree)
    if not refs.has_same_tree(git, commit, tip):
        raise change_validation.build_modified_by_checks_error(refs.list_changed_files(git, commit, tip))


def push_turn_result(
    worktree: WorktreeRef, url: str, ref: str, base: str, message: str, filters: Collection[str] = ()
) -> str | None:
    """On a worker, commit a turn's changes in `worktree` with `message`, and push the commit to `ref` at
    `url`.

    Return the commit, or None if nothing changed since `base`. Raise LAUNCH_FAILED if the commit assigns one
    of `filters` that the worker lacks.
    """
    try:
        worktree_operations.commit_worktree(worktree, message, base=base)
    except RequestError as error:
        # The engine rejects markers and requests a revision.
        if error.code != "CONFLICT_MARKERS":
            raise
        with lock_worktree(worktree) as locked_worktree:
            commit_changes.commit_work_in_progress(
                locked_worktree, checkout.recover_worktree(locked_worktree)
            )
    tip = worktree_operations.get_tip(worktree)
    commit = refs.ensure_commit(worktree.refs, tip, [tip, base], message)
    if commit == base:
        return None
    require_filters(worktree, filters, commit)  # The turn may have added attributes.
    _push_refspecs(worktree.git_dir, url, f"+{commit}:{ref}")
    return commit


def list_engine_filters(worktree: WorktreeRef) -> tuple[str, ...]:
    """Return the names of the engine's clean filters for `worktree`; raise LAUNCH_FAILED if info/attributes
    assigns one.
    """
    names, path = _list_clean_filters(worktree), Path(worktree.git_dir, "info/attributes")
    if assigned_filters := names & _parse_filter_names(read_text_or_empty(path)):
        raise RequestError(
            "LAUNCH_FAILED",
            f"{path} assigns the git filter {', '.join(sorted(assigned_filters))}, and does not "
            f"reach workers; "
            "commit those lines to .gitattributes, or remove runsOn",
        )
    return tuple(sorted(names))


def require_filters(worktree: WorktreeRef, filters: Collection[str], commit: str) -> None:
    """Raise LAUNCH_FAILED if the worker's git config for `worktree` lacks one of `filters` that the
    attributes in `commit` assign.
    """
    if not (missing_filters := set(filters) - _list_clean_filters(worktree)):
        return
    options = ("-h", "--text", "--no-color", "--no-line-number", "--no-column")
    attributes = (
        worktree.refs.query_output("grep", *options, "filter=", commit, "--", "*.gitattributes") or ""
    )
    if assigned_filters := missing_filters & _parse_filter_names(attributes):
        raise RequestError(
            "LAUNCH_FAILED",
            f"the worker lacks the git filter {', '.join(sorted(assigned_filters))}, so it would "
            f"push unfiltered "
            "content; define it in the worker's global git config, or remove runsOn",
        )


def _list_clean_filters(worktree: WorktreeRef) -> set[str]:
    return {
        match[1]
        for key, command in Git.from_git_directory(worktree.git_dir).read_overrides().items()
        if command and (match := re.fullmatch(r"filter\.(.*)\.(?:clean|process)", key))
    }


def _parse_filter_names(attributes: str) -> set[str]:
    lines = (line for line in attributes.splitlines() if not line.lstrip().startswith("#"))
    return {name for line in lines for name in re.findall(r"\sfilter=(\S+)", line)}


def _has_filter(worktree: WorktreeRef) -> bool:
    return any(
        key.startswith("filter.") and command and not environment.is_lfs_command(command)
        for key, command in Git.from_git_directory(worktree.git_dir).read_overrides().items()
    )


def _commit_before_push(worktree: LockedWorktree) -> str:
    """Commit the changes in `worktree` and return the tip.

    Raise GIT_FAILED if its branch is deleted, which means merged, or has advanced past files that are now
    stale.
    """
    branch_snapshot = checkout.recover_worktree(worktree)
    if branch_snapshot.tip is None or (
        branch_snapshot.was_behind and staging.read_status(worktree.git).changed
    ):
        raise checkout.build_branch_moved_error(worktree)
    return commit_changes.commit_work_in_progress(worktree, branch_snapshot)


def _fetch_ref(git_dir: str, url: str, ref: str, commit: str) -> None:
    git = _build_transport_git(git_dir)
    # The commit alone is not enough: an interrupted fetch may have omitted its trees and blobs.
    connectivity_check = ("rev-list", "--quiet", "--objects", commit, "--not", "--all")
    if git.run_command(*connectivity_check, allowed_statuses=(0, 128)).returncode:
        git(
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--no-recurse-submodules",
            "--",
            url,
            ref,
        )
        git(*connectivity_check)


def _push_refspecs(git_dir: str, url: str, *refspecs: str) -> None:
    _build_transport_git(git_dir)("push", "--quiet", "--no-follow-tags", "--no-signed", "--", url, *refspecs)


def _build_transport_git(git_dir: str) -> Git:
    variables = environment.build_transport_environment()
    variables["GIT_ALLOW_PROTOCOL"] = "file:git:http:https:ssh"
    return replace(Git.from_git_directory(git_dir), variables=variables)
