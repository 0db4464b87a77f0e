"""Searches of a whole worktree with `find` and `grep`.

An installation has tens of thousands of files. A walk in Python is several times slower, and holds the GIL
against every other step. The options are those that the GNU and BSD programs share.
"""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path


def list_changed_paths(root: Path, reference_path: Path) -> list[str]:
    """Return the paths under `root` whose ctime is later than the mtime of `reference_path`."""
    return _run_search(root, ["find", ".", "-cnewer", str(reference_path), "-print0"])


def list_files_containing(root: Path, text: str) -> list[str]:
    """Return the regular files under `root` whose content contains `text`."""
    return _run_search(root, ["grep", "-rlaF", "-D", "skip", "--null", "-e", text, "."], (0, 1))


def _run_search(root: Path, argv: list[str], allowed_statuses: Collection[int] = (0,)) -> list[str]:
    """Run `argv` in `root` and return the paths that it prints, relative to `root`.

    Raise `OSError` if its exit status is not in `allowed_statuses`.
    """
    env = {"PATH": os.pathsep.join(filter(os.path.isabs, os.get_exec_path())), "LC_ALL": "C"}
    result = subprocess.run(
        argv, cwd=root, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if result.returncode not in allowed_statuses:
        raise OSError(f"`{argv[0]}` failed in {root}: {os.fsdecode(result.stderr).strip()}")
    return [path.removeprefix("./") for path in os.fsdecode(result.stdout).split("\0")[:-1] if path != "."]
