"""Validation and cleanup after a turn's processes have exited, before the core receives its `TurnEnded`
event.

Only an agent's or a command's own work may change what is merged. Every finalizer is idempotent.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from watchbill.backends import sandbox_hints
from watchbill.branch_names import format_review_branch
from watchbill.core.model.events import StepResult, TurnEnded
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution import check_diagnosis
from watchbill.execution.background_tasks import run_in_own_thread
from watchbill.execution.process.turn_directory import MAX_LOG_BYTES, TurnDirectory
from watchbill.execution.unexpected_errors import report_unexpected_errors
from watchbill.git import user_stashes, worktree_operations
from watchbill.git.command import Git
from watchbill.git.worktree import WorktreeRef
from watchbill.provisioning import preparation
from watchbill.provisioning.spec import WorktreeSpec
from watchbill.shell.strict import resolve_input_script
from watchbill.verification.diff import format_path, format_paths

Finalizer = Callable[[TurnEnded], TurnEnded]
"""A blocking function that returns an updated copy of a turn's `TurnEnded` event."""


async def finalize_turn(event: TurnEnded, finalizers: Sequence[Finalizer]) -> TurnEnded:
    """Apply `finalizers` to `event` in a thread, and return the updated event.

    The first finalizer that raises fails the turn. A `RequestError` is attributed to the turn's work; any
    other error is reported as GIT_FAILED.
    """
    if not finalizers or event.result.outcome is Outcome.UNSTARTED:
        return event
    return await run_in_own_thread(partial(_apply_finalizers, event, finalizers))


def _apply_finalizers(event: TurnEnded, finalizers: Sequence[Finalizer]) -> TurnEnded:
    try:
        with report_unexpected_errors():
            for finalizer in finalizers:
                event = finalizer(event)
    except WatchbillError as error:
        failure = FailureCode.EXIT_STATUS if isinstance(error, RequestError) else FailureCode.GIT_FAILED
        return replace(event, result=TurnResult(Outcome.FAILED, "engine", failure, error.message))
    return event


def diagnose_check(
    event: TurnEnded,
    *,
    turn_directory: TurnDirectory,
    command: str,
    variables: Mapping[str, str],
    diff: tuple[WorktreeRef, str, str] | None,
) -> TurnEnded:
    """Return `event` with any port conflict or missing program of the check `command` recorded.

    The check's stderr is read from `turn_directory`, and a script input in `command` is resolved from
    `variables`. `diff` is the worktree, base commit and commit that were checked.
    """
    stderr = turn_directory.read_tail("stderr", MAX_LOG_BYTES)
    event = _update_step_result(event, has_port_conflict=check_diagnosis.has_port_conflict(stderr))
    if event.exit_status != check_diagnosis.NOT_FOUND_STATUS:
        return event

    def is_in_diff(name: str) -> bool:
        if diff is None:
            return False
        worktree, base, commit = diff
        return bool(worktree.refs("diff-tree", "-r", "--name-only", f"-G{re.escape(name)}", base, commit))

    script = resolve_input_script(command, variables)
    is_missing = check_diagnosis.is_program_missing(script, event.result.detail, is_in_diff)
    return _update_step_result(event, is_program_missing=is_missing)


def recover_user_stashes(event: TurnEnded, *, worktree: WorktreeSpec, base: str) -> TurnEnded:
    """Restore the user's stash entries that the turn in `worktree` dropped, and return `event` with a warning
    for each entry.

    The worktree's changes since the commit `base` show which entries the turn applied. A git failure only
    adds a warning to `event`.
    """
    worktree_ref = worktree.worktree
    checkout = replace(
        Git.from_checkout(worktree.checkout, Path(worktree_ref.git_dir)), drivers=worktree_ref.drivers
    )
    try:
        return event.add_warnings(user_stashes.recover_entries(worktree_ref, base, checkout))
    except WatchbillError as error:
        return event.add_warnings([f"your stash list could not be checked after a turn: {error.message}"])


def validate_setup(
    event: TurnEnded,
    *,
    worktree: WorktreeSpec,
    turn_directory: TurnDirectory,
    requires_sandbox: bool,
    is_repeated: bool,
    load_environment: Callable[[], Mapping[str, str]],
) -> TurnEnded:
    """Return `event`, marked as failed if `setup` left files in `worktree` that would be committed.

    If `setup` failed and `turn_directory` shows that it ran in a sandbox, the worktree is reverted, with the
    environment from `load_environment`, unless `requires_sandbox`. If `is_repeated`, updated lock files
    result from a changed manifest and count as the ticket's changes.
    """
    result, has_passed = event.result, _has_passed(event)
    if not (has_passed or requires_sandbox) and sandbox_hints.was_sandboxed(turn_directory.path):
        # Nothing that a sandboxed process wrote may remain for an unsandboxed one to execute.
        worktree_operations.discard_check_changes(worktree.worktree)
        preparation.isolate_commit(worktree, load_environment(), keep_files=False)
        return _update_step_result(event, needs_unconfined_setup=True)
    event = _update_step_result(event, is_setup_optional=preparation.is_setup_optional(worktree))
    if result.outcome is Outcome.LOST:
        return event
    changed_paths = preparation.end_setup(worktree, has_passed=has_passed, keep_lock_files=is_repeated)
    if has_passed and is_repeated:
        lock_files = preparation.list_modified_lock_files(worktree)
        event = _update_step_result(event, changed_files=tuple(map(format_path, lock_files)))
    if has_passed and changed_paths:
        paths = format_paths(changed_paths)
        detail = f"`setup` left files that would be committed as work: {paths}; commit or ignore them"
        result = TurnResult(Outcome.FAILED, "engine", FailureCode.EXIT_STATUS, detail)
    if result.outcome is Outcome.FAILED and worktree.should_infer_setup:
        script = preparation.get_setup_command(worktree)
        result = replace(result, detail=f"`{script}` (inferred): {result.detail}")
    return replace(event, result=result)


def clean_after_check(event: TurnEnded, *, worktree: WorktreeRef, is_last_check: bool) -> TurnEnded:
    """Delete the checks' untracked files from `worktree` if `is_last_check` or the check in `event` failed.

    Raise `RequestError` if the checks passed but modified a committed file.
    """
    if is_last_check or not _has_passed(event):
        worktree_operations.clean_after_checks(worktree, passed=_has_passed(event))
    return event


def delete_ignored_check_files(event: TurnEnded, *, worktree: WorktreeSpec) -> TurnEnded:
    """Delete the ignored files that the checks created in `worktree`, if the check in `event` failed."""
    if not _has_passed(event):
        preparation.delete_check_files(worktree)
    return event


def clean_after_review(event: TurnEnded, *, worktree: WorktreeRef, reviewed_commit: str) -> TurnEnded:
    """Reset `worktree` to `reviewed_commit`, saving any commits of the reviewer on a branch named after the
    turn of `event`, and return `event`.
    """
    if worktree_operations.get_tip(worktree) == reviewed_commit:
        worktree_operations.discard_check_changes(worktree)
    else:
        worktree_operations.stash_to_branch(
            worktree, format_review_branch(worktree.branch, event.turn), reviewed_commit
        )
    return event


def detect_stale_setup(event: TurnEnded, *, worktree: WorktreeSpec, worktree_key: str) -> TurnEnded:
    """Return `event` with `worktree_key` marked stale if `setup` must run again in `worktree`.

    A git failure is left for the next git step to report.
    """
    try:
        is_stale = preparation.is_setup_stale(worktree)
    except WatchbillError:
        return event
    return _update_step_result(event, stale_worktrees=(worktree_key,)) if is_stale else event


def _has_passed(event: TurnEnded) -> bool:
    return event.result.outcome is Outcome.COMPLETED


def _update_step_result(event: TurnEnded, **fields: Any) -> TurnEnded:
    return replace(event, step_result=replace(event.step_result or StepResult(), **fields))
