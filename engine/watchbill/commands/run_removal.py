"""Removal of a run's worktrees and files, and detection of the data that it would lose."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from watchbill.branch_names import BRANCH_NAMESPACES, format_child_branch, format_run_branch
from watchbill.core.model.run import Run, RunState
from watchbill.core.model.ticket import UNCERTAIN
from watchbill.core.pipeline.work_locations import RUN_WORKTREE
from watchbill.errors import WatchbillError
from watchbill.execution import ignored_files, worktree_paths
from watchbill.formatting import format_list
from watchbill.git import (
    environment,
    filesystem,
    history,
    refs,
    removal_checks,
    repository,
    staging,
    worktree_operations,
)
from watchbill.git.command import Git, build_git_error, format_stderr, run_git_process, translate_os_errors
from watchbill.git.drivers import Drivers
from watchbill.git.worktree import WorktreeRef, lock_worktree
from watchbill.home import Home
from watchbill.ledger.codec import CorruptRecordError
from watchbill.ledger.reader import LedgerReader
from watchbill.provisioning.untracked import OVERLAY_NAME, is_cache_path
from watchbill.verification.diff import format_path

_MAX_PATHS = 200


@dataclass(frozen=True, slots=True)
class RunContents:
    """The ledger's data about a run that is a candidate for removal."""

    run: Run
    ledger_losses: tuple[str, ...] = ()
    recorded_files: tuple[str, ...] = ()
    """The ignored files of the tickets that worked in the run's own worktree."""
    copy_patterns: tuple[str, ...] = ()


def read_contents(records: LedgerReader, run: Run) -> RunContents:
    try:
        has_uncertain_tickets = UNCERTAIN in records.count_tickets_by_state(run.id)
        if not (run.repository or has_uncertain_tickets):
            return RunContents(run)
        tickets, plan = records.list_resident_tickets(run.id), records.get_plan(run.id)
    except CorruptRecordError as error:
        return RunContents(run, (error.description,))
    uncertain_task_ids = [task.id for ticket, task in tickets if ticket.state is UNCERTAIN]
    recorded_files = [
        path
        for ticket, _ in tickets
        if ticket.result and ticket.location and ticket.location.worktree == RUN_WORKTREE
        for path in ticket.result.ignored_files
    ]
    losses: tuple[str, ...] = (
        (f"the run has uncertain tickets: {format_list(uncertain_task_ids)}",) if uncertain_task_ids else ()
    )
    if run.delivery and not run.is_discarded:
        if run.delivery.open_pull_requests:
            losses += ("the run follows an open pull request",)
        elif run.delivery.is_pending and run.state is RunState.DONE:
            losses += ("the run has not been pushed yet",)
    return RunContents(run, losses, tuple(recorded_files), plan.copy or ())


def list_losses(home: Home, contents: RunContents) -> list[str]:
    """Describe all data in `home` of the run in `contents` that exists nowhere else, or that cannot be
    inspected.
    """
    run, losses = contents.run, list(contents.ledger_losses)
    ignored_directories = sorted(home.get_run_build_directory(run.id).glob("*.ignored"))
    for path in (*_list_worktree_paths(home, run), *ignored_directories):
        try:
            with translate_os_errors():
                if path in ignored_directories:
                    losses.extend(describe_files(path, ignored_files.list_ignored_directory_files(path)))
                else:
                    losses.extend(_describe_unsaved_worktree_files(home, contents, path))
        except WatchbillError as error:
            losses.append(error.message)
    return [format_path(loss) for loss in losses]


def remove_worktrees(home: Home, run: Run, *, force: bool) -> None:
    """Remove the worktrees of `run` in `home`, and their branches.

    Without `force`, raise an error if a worktree contains unmerged work.
    """
    for path in _list_worktree_paths(home, run):
        with translate_os_errors():
            if force:
                with suppress(WatchbillError):  # A worktree that git cannot use is still deleted below.
                    _destroy_worktree(_find_worktree_ref(home, run, path))
            elif (worktree := _find_worktree_ref(home, run, path)) and (
                reason := worktree_operations.remove_worktree(
                    replace(worktree, removal_path=None), merged_into=None
                )
            ):
                raise build_git_error(reason)
            filesystem.delete_path(path)
    if run.repository:
        with suppress(WatchbillError):  # The repository may no longer exist.
            history.delete_replaced_refs(worktree_paths.get_worktree_ref(home, run).refs, run.id)


def remove_dangling_ports(home: Home) -> None:
    """Delete the port claims in `home`, which are symlinks to worktrees, whose target no longer exists."""
    for claim in home.ports_directory.glob("*"):
        if claim.is_symlink() and not claim.exists():
            claim.unlink(missing_ok=True)


def _destroy_worktree(worktree: WorktreeRef | None) -> None:
    """Delete `worktree`, and also its branch unless the branch is checked out elsewhere."""
    if worktree is None:
        return
    with lock_worktree(worktree) as locked_worktree:
        if removal_checks.is_checked_out_elsewhere(locked_worktree):
            locked_worktree.remove_directory()
            return
    worktree_operations.destroy_worktree(worktree)


def _list_worktree_paths(home: Home, run: Run) -> list[Path]:
    """Return the worktree paths of `run` in `home`.

    The run worktree is last, and is listed even if only its branch remains.
    """
    paths = sorted(path for path in home.get_worktree_path(run.id, "").glob("*") if path.is_dir())
    if run.repository is None:
        return paths
    return [
        *(path for path in paths if path.name != RUN_WORKTREE),
        home.get_worktree_path(run.id, RUN_WORKTREE),
    ]


def _find_worktree_ref(home: Home, run: Run, path: Path) -> WorktreeRef | None:
    """Return the worktree of `run` at `path` in `home`, or None if its repository was deleted or replaced by
    another clone.
    """
    is_registered = not path.exists() or Git.from_checkout(path).private_directory.exists()
    if run.repository:
        worktree = worktree_paths.get_worktree_ref(home, run, path.name)
        has_repository = Path(worktree.git_dir, "HEAD").exists()
        return (
            worktree
            if has_repository and (is_registered or refs.find_branch_tip(worktree.refs, worktree.branch))
            else None
        )
    if (path / ".git").is_file() and not Git.from_checkout(path).private_directory.parent.parent.exists():
        return None
    if isinstance(owner := repository.locate_repository(path), str):
        raise build_git_error(f"{path}: {owner}")
    drivers = Drivers(str(Path(owner.git_dir).parent), "HEAD")
    branches = (
        format_child_branch(format_run_branch(run.id, namespace), path.name)
        for namespace in BRANCH_NAMESPACES
    )
    candidates = [WorktreeRef(owner.git_dir, path, branch, drivers) for branch in branches]
    return next(
        (worktree for worktree in candidates if refs.find_branch_tip(worktree.refs, worktree.branch)),
        candidates[0],
    )


def _describe_unsaved_worktree_files(home: Home, contents: RunContents, path: Path) -> Iterator[str]:
    recorded_files = contents.recorded_files if path.name == RUN_WORKTREE else ()
    worktree = _find_worktree_ref(home, contents.run, path)
    if worktree is None:
        if path.is_dir():
            names = ignored_files.list_orphaned_worktree_files(path, recorded_files, contents.copy_patterns)
            yield from describe_files(path, names)
            if modified_files := _list_modified_files(path):
                yield (
                    f"the repository of {path} is missing, and the following files may be uncommitted: "
                    f"{format_list(modified_files, _MAX_PATHS)}"
                )
        return
    with lock_worktree(worktree) as locked_worktree:
        tip = refs.find_branch_tip(locked_worktree.refs, worktree.branch)
        if tip and (reason := removal_checks.find_reason_to_keep_branch(locked_worktree, tip, None)):
            yield f"{reason} (commit {tip[:12]})"
        if reason := removal_checks.find_reason_to_keep_directory(locked_worktree, force_clean=False):
            yield reason
    yield from describe_files(path, ignored_files.list_worktree_files(worktree, recorded_files))


def _list_modified_files(root: Path) -> list[str]:
    """Return the unignored files that changed since the worktree `root` was created, without reading the
    repository.

    The creation time is the mtime of the .git file, unless `git worktree repair` has since rewritten that
    file.
    """
    git_file = root / ".git"
    is_original = git_file.is_file() and not Git.from_checkout(root).private_directory.exists()
    created_ns = git_file.stat().st_mtime_ns if is_original else 0
    with TemporaryDirectory() as directory:
        git_directory = Path(directory)
        result = run_git_process(
            ["init", "--quiet", "--bare", "--template="], git_directory, environment.build_base_environment()
        )
        if result.returncode:
            raise build_git_error(format_stderr(result))
        paths = Git(git_directory, git_directory, root).read_fields(
            "ls-files", "-z", "--others", "--exclude-standard"
        )
    return [
        path
        for path in paths
        if (root / path).lstat().st_ctime_ns > created_ns
        and not (
            path.startswith(f"{OVERLAY_NAME}/") or is_cache_path(path) or staging.is_placeholder(root, path)
        )
    ]


def describe_files(directory: Path, names: list[str]) -> list[str]:
    """Return a list with one message about the files `names` in `directory`, or with none if it is empty."""
    return [f"{directory} has files that are in no commit: {format_list(names, _MAX_PATHS)}"] if names else []
