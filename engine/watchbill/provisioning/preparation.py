"""The lifecycle of a worktree's untracked files: provisioning, `setup`, and isolation for checks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from watchbill.backends.protocol import WorktreeAccess
from watchbill.git import filesystem, staging, submodules
from watchbill.git.command import read_text_or_empty, translate_os_errors
from watchbill.git.worktree import LockedWorktree, lock_worktree
from watchbill.provisioning import (
    baseline,
    copying,
    pool,
    ports,
    python_overlay,
    setup_inputs,
    setup_record,
    trash,
    untracked,
    variables,
)
from watchbill.provisioning.inference import infer_setup
from watchbill.provisioning.manifests import compute_fingerprint, is_lock_file
from watchbill.provisioning.markers import delete_markers, get_marker_path
from watchbill.provisioning.spec import WorktreeSpec

SETUP_VARIABLES = {
    # A hard link would let an edit in one worktree change the user's cache and every other environment.
    "UV_LINK_MODE": "copy",
    "pnpm_config_package_import_method": "clone-or-copy",
    # Husky's install script would change the config that the worktree shares with the user's checkout.
    "HUSKY": "0",
}


def provision_worktree(spec: WorktreeSpec, env: Mapping[str, str]) -> list[str]:
    """Run the provisioning steps of `spec` that precede `setup` with the environment `env`, and return their
    warnings.
    """
    with lock_worktree(spec.worktree) as worktree:
        return _provision_locked_worktree(spec, worktree, env)


def build_access(spec: WorktreeSpec, env: Mapping[str, str], ports_directory: Path) -> WorktreeAccess:
    """Return the paths and variables that a process with the environment `env` needs in the worktree of
    `spec`, reserving its port in `ports_directory`. This function does not block.
    """
    engine_variables = {
        "WATCHBILL_CHECKOUT": str(spec.checkout),
        "WATCHBILL_PORT": str(ports.reserve_port(spec, ports_directory)),
    }
    return WorktreeAccess(
        spec.worktree.path,
        spec.support_directory,
        spec.checkout,
        variables.build_variables(spec, env) | engine_variables,
    )


def get_setup_command(spec: WorktreeSpec) -> str | None:
    if not spec.should_infer_setup:
        return spec.setup
    root = spec.worktree.path
    with translate_os_errors():
        inferred = infer_setup(spec.prefix, lambda path: _read_optional_file(root / path))
    return inferred.command if inferred else None


def is_setup_stale(spec: WorktreeSpec) -> bool:
    """Return whether `setup` has not run on the current manifests in the worktree of `spec`."""
    if not (command := get_setup_command(spec)):
        return False
    with lock_worktree(spec.worktree) as worktree:
        return read_text_or_empty(get_marker_path(worktree, "fingerprint")) != compute_fingerprint(
            worktree.git, spec.prefix, command
        )


def begin_setup(spec: WorktreeSpec) -> None:
    with lock_worktree(spec.worktree) as worktree:
        baseline.begin_recording(worktree)
        setup_record.begin_tracing(spec, worktree)


def end_setup(spec: WorktreeSpec, *, has_passed: bool, keep_lock_files: bool = False) -> list[str]:
    """Record the files that `setup` created in the worktree of `spec`, and return the unignored paths that
    `setup` changed. `has_passed` is whether the command succeeded.

    Any returned path fails `setup`. A failed optional `setup` is rolled back, so that the user's own
    environment still works. Updates to tracked lock files are reverted unless `keep_lock_files`.
    """
    with lock_worktree(spec.worktree) as worktree:
        tracked_paths = untracked.list_tracked_files(worktree.git)
        command = get_setup_command(spec) or ""
        inputs = setup_record.end_tracing(spec, worktree, tracked_paths, command)
        entries = _retarget_written_links(spec, worktree)
        created_paths = baseline.select_created_entries(worktree, entries)
        changed_paths = baseline.list_recorded_changes(worktree)
        lock_files = {
            path for path in changed_paths if has_passed and path in tracked_paths and is_lock_file(path)
        }
        changed_paths = [path for path in changed_paths if path not in lock_files]
        if lock_files and not keep_lock_files:
            _restore_from_index(worktree, lock_files)
        is_optional = _is_setup_optional(spec, worktree)
        if has_passed and not changed_paths:
            get_marker_path(worktree, "succeeded").touch()
        elif is_optional:
            baseline.delete_entries(worktree.path, created_paths, spec.trash_directory)
            _restore_from_index(worktree, tracked_paths.intersection(changed_paths))
            entries = baseline.scan_entries(worktree)
        baseline.end_recording(worktree, entries)
        if (has_passed and not changed_paths) or is_optional:
            fingerprint = compute_fingerprint(worktree.git, spec.prefix, command)
            filesystem.write_atomically(get_marker_path(worktree, "fingerprint"), fingerprint)
        if not has_passed or changed_paths or (lock_files and keep_lock_files):
            # The next `setup` would start from these files, and might not read all of its inputs again.
            setup_record.disable_recording(spec)
        elif inputs and setup_inputs.is_reusable(worktree.path, command, inputs, created_paths):
            setup_record.record_setup(spec, worktree, command, inputs)
        return changed_paths


def list_modified_lock_files(spec: WorktreeSpec) -> list[str]:
    with lock_worktree(spec.worktree) as worktree:
        return list(filter(is_lock_file, staging.read_status(worktree.git, untracked=False).changed))


def list_copied_files(spec: WorktreeSpec) -> frozenset[str]:
    """Return every path that `copy` has copied into the worktree of `spec`."""
    if not spec.copy_patterns:
        return frozenset()
    with lock_worktree(spec.worktree) as worktree:
        return _read_copied_files(worktree)


def is_setup_optional(spec: WorktreeSpec) -> bool:
    """Return whether the `setup` of `spec` may fail, which holds if it is inferred and has never succeeded in
    the worktree.

    A failure after a success is caused by a change in the worktree.
    """
    with lock_worktree(spec.worktree) as worktree:
        return _is_setup_optional(spec, worktree)


def isolate_commit(spec: WorktreeSpec, env: Mapping[str, str], *, keep_files: bool) -> list[str]:
    """Remove every file except the commit and the baseline from the worktree of `spec`, and mark `setup` as
    stale if the baseline was modified. Any repeated provisioning uses the environment `env`.

    With `keep_files`, the removed files are moved to `spec.ignored_directory`, and their names are returned.
    """
    with lock_worktree(spec.worktree) as worktree:
        baseline.abort_recording(worktree)
        delete_markers(worktree, "tracing")
        extra_paths, is_baseline_modified = _compare_to_baseline(spec, worktree)
        dependency_directories = baseline.load_baseline(worktree).find_entries(
            directory
            for path in extra_paths
            if not untracked.is_cache_path(path) and (directory := untracked.find_dependency_directory(path))
        )
        for path in extra_paths:
            if (
                keep_files
                and not untracked.is_cache_path(path)
                and untracked.find_dependency_directory(path) not in dependency_directories
            ):
                filesystem.make_paths_removable(worktree.path, [path])
                filesystem.move_tree(worktree.path / path, spec.ignored_directory / path)
            else:
                baseline.delete_entries(worktree.path, [path], spec.trash_directory)
        was_set_up = get_marker_path(worktree, "fingerprint").exists()
    has_lost_lock_file = was_set_up and not get_setup_command(spec)
    # Reinstall fully, since an incremental install keeps a package that the manifest no longer lists.
    if is_baseline_modified or has_lost_lock_file or is_setup_stale(spec):
        with lock_worktree(spec.worktree) as worktree:
            delete_markers(worktree, "fingerprint", "provisioned")
            baseline.clear_baseline(worktree, spec.trash_directory)
    provision_worktree(spec, env)
    return [
        *list_ignored_files(spec),
        *sorted(f"{directory}/" for directory in dependency_directories),
    ]


def list_ignored_files(spec: WorktreeSpec) -> list[str]:
    if not spec.ignored_directory.exists():
        return []
    with lock_worktree(spec.worktree) as worktree:
        directories = untracked.list_parent_directories(untracked.list_tracked_files(worktree.git))
        return untracked.list_preserved_files(spec.ignored_directory, directories)


def delete_check_files(spec: WorktreeSpec) -> None:
    """Delete the ignored files that checks created in the worktree of `spec`, so that they are not attributed
    to the agent.
    """
    with lock_worktree(spec.worktree) as worktree:
        extra_paths = set(_compare_to_baseline(spec, worktree)[0])
        modified_entries = baseline.load_baseline(worktree).find_entries(extra_paths)
        baseline.delete_entries(worktree.path, extra_paths - modified_entries.keys(), spec.trash_directory)


def restore_ignored_files(spec: WorktreeSpec) -> None:
    """Move an agent's ignored files back to the worktree of `spec`, except those whose path is now
    tracked.
    """
    if spec.ignored_directory.exists():
        with lock_worktree(spec.worktree) as worktree:
            tracked = untracked.list_tracked_files(worktree.git)
            occupied = {worktree.path / path for path in tracked | untracked.list_parent_directories(tracked)}
            filesystem.move_tree(spec.ignored_directory, worktree.path, skip=occupied)


def release_worktree(spec: WorktreeSpec) -> None:
    """Return the removed worktree of `spec` to the run's pool, and discard its auxiliary files, except those
    that an agent may have authored.

    Directories are deleted in the background, so the caller may hold a lock.
    """
    with translate_os_errors():
        pool.add_slot(spec)
        for directory in (
            spec.support_directory,
            *untracked.iter_dependency_directories(spec.ignored_directory),
        ):
            trash.discard_path(directory, spec.trash_directory)


def _provision_locked_worktree(
    spec: WorktreeSpec, worktree: LockedWorktree, env: Mapping[str, str]
) -> list[str]:
    checkouts = [spec.checkout, *([spec.run_worktree] if spec.run_worktree else [])]
    warnings = submodules.populate_submodules(worktree.git, checkouts, spec.base)
    variables.write_support_files(spec, env)
    needs_copy = bool(spec.copy_patterns) and not get_marker_path(worktree, "provisioned").exists()
    overlay = python_overlay.plan_overlay(spec, env, has_setup=bool(get_setup_command(spec)))
    if overlay and (overlay.is_current or not _is_unused_path(worktree, overlay.path)):
        overlay = None
    if needs_copy or overlay:
        baseline.begin_recording(worktree)
        if needs_copy:
            paths = _read_copied_files(worktree).union(copying.copy_ignored_files(spec, worktree.git))
            filesystem.write_atomically(
                get_marker_path(worktree, "copied"), "".join(f"{path}\0" for path in paths), durable=True
            )
            _retarget_written_links(spec, worktree)
        # `copy` may have copied the environment itself, including symlinks that point out of it.
        if overlay and not overlay.is_current:
            python_overlay.create_overlay(spec, overlay)
        baseline.end_recording(worktree, baseline.scan_entries(worktree))
        get_marker_path(worktree, "provisioned").touch()
    return warnings


def _retarget_written_links(spec: WorktreeSpec, worktree: LockedWorktree) -> dict[str, untracked.Signature]:
    """Retarget the symlinks into the checkout of `spec` that were written in `worktree` during the current
    recording, and return the untracked entries that `worktree` then has.
    """
    entries, tracked = baseline.scan_entries(worktree), untracked.list_tracked_files(worktree.git)
    links = untracked.list_symlinks(baseline.select_written_entries(worktree, entries))
    if copying.retarget_links(spec, links, tracked | untracked.list_parent_directories(tracked)):
        return baseline.scan_entries(worktree)
    return entries


def _compare_to_baseline(spec: WorktreeSpec, worktree: LockedWorktree) -> tuple[list[str], bool]:
    return baseline.compare_to_baseline(worktree, setup_record.find_changed_directories(spec))


def _read_copied_files(worktree: LockedWorktree) -> frozenset[str]:
    return frozenset(read_text_or_empty(get_marker_path(worktree, "copied")).split("\0")[:-1])


def _restore_from_index(worktree: LockedWorktree, paths: Iterable[str]) -> None:
    worktree.git("checkout-index", "--force", "-z", "--stdin", stdin="".join(f"{path}\0" for path in paths))


def _is_unused_path(worktree: LockedWorktree, path: Path) -> bool:
    """Return whether `path` in `worktree` contains no tracked file and passes through no symlink.

    An agent could otherwise have committed a symlink at or below `path`.
    """
    relative = os.path.relpath(path, worktree.path.parent.resolve() / worktree.path.name)
    is_direct = path.resolve() == worktree.path / relative
    return is_direct and not worktree.git.read_fields("ls-files", "-z", "--", f":(literal){relative}")


def _is_setup_optional(spec: WorktreeSpec, worktree: LockedWorktree) -> bool:
    return spec.should_infer_setup and not get_marker_path(worktree, "succeeded").exists()


def _read_optional_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
