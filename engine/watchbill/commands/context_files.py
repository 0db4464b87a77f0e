"""The contents of a plan's `context` files, which `amend` compares by digest."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from watchbill.core.model.run import Run
from watchbill.graphs.plan import Task, iterate_tasks


def compute_context_digests(tasks: Iterable[Task]) -> dict[str, str]:
    """Return the SHA-256 digest, by path, of each readable `context` file of `tasks` and their sub-graphs."""
    digests = {}
    for path in filter(os.path.isfile, {path for task in iterate_tasks(tasks) for path in task.context}):
        with suppress(OSError), open(path, "rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def find_exclusion_reason(run: Run, workspace: str, path: str) -> str | None:
    """Return why a change of the `context` file `path` reruns no task of `run` in `workspace`, or None."""
    if not Path(path).is_relative_to(workspace):
        return None
    if checkout := run.repository:
        from watchbill.git.command import Git  # Every submission imports this module, and not all need git.

        name = Path(checkout.prefix, Path(path).relative_to(workspace)).as_posix()
        git = Git.from_git_directory(checkout.git_dir)
        is_tracked = git("ls-tree", "--name-only", run.tip or checkout.base, "--", f":(literal){name}")
        return "the run's branch has its own version of the file" if is_tracked else None
    is_later_edit = run.quiesced_at is not None and os.path.getmtime(path) > run.quiesced_at
    return None if is_later_edit else "one of the run's tasks may have written it"
