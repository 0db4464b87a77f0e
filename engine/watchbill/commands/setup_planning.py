"""The part of a worktree's `setup` and `copy` that depends on the repository, resolved at submission."""

from dataclasses import replace
from pathlib import Path

from watchbill.core.model.run import RunRepository
from watchbill.git.command import Git, translate_os_errors
from watchbill.graphs.plan import Plan
from watchbill.provisioning import copying, inference


def resolve_provisioning(plan: Plan, checkout: RunRepository) -> tuple[Plan, list[str]]:
    """Return `plan` with the `setup` and `copy` inferred from `checkout`, and notes for the user."""
    notes, root = [], Path(checkout.root)
    with translate_os_errors():
        if plan.infers_setup and (inferred := _infer_from_base(checkout)):
            plan = replace(plan, setup=inferred.command)
            notes.append(
                f"Setup: `{inferred.command}`, inferred from {' and '.join(inferred.lock_files)}. "
                "`setup` in watchbill.yaml overrides it."
            )
        if plan.copy is None:
            return replace(plan, copy=copying.read_include_file(root, checkout.prefix)), notes
        notes += [
            f"`copy` names {pattern}, which is not in {root / checkout.prefix}."
            for pattern in plan.copy
            if not (set(pattern) & set("*?[!") or (root / checkout.prefix / pattern.lstrip("/")).exists())
        ]
    return plan, notes


def apply_workspace_settings(plan: Plan, workspace: Path) -> Plan:
    """Return `plan` with the `setup` and `copy` that apply to a session's worktree of `workspace`.

    A lead can register any directory, whose contents an agent may have written. The project's settings
    therefore apply only to the run's own workspace; for any other, `setup` is inferred from the lock file.
    """
    if workspace != Path(plan.workspace):
        return replace(plan, setup=None, infers_setup=True, copy=None)
    return plan


def _infer_from_base(checkout: RunRepository) -> inference.InferredSetup | None:
    git, candidates = (
        Git.from_git_directory(checkout.git_dir),
        inference.list_candidate_paths(checkout.prefix),
    )
    existing_paths = git.read_fields(
        "--literal-pathspecs", "ls-tree", "-z", "--name-only", checkout.base, "--", *candidates
    )
    return inference.infer_setup(
        checkout.prefix,
        lambda path: (
            git.run_command("cat-file", "blob", f"{checkout.base}:{path}").stdout
            if path in existing_paths
            else None
        ),
    )
