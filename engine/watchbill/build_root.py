"""The directory for a home's worktrees and caches when the home's own path contains whitespace.

`make` and many scripts split a path at a space. A symlink to the home would not help, since they get their
working directory from the kernel. So the files are stored elsewhere, and a symlink in the home points to
them.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

_FALLBACK_PARENT = Path("/var/tmp")
"""The default parent of the build root. Unlike /tmp, it persists across reboots."""


def ensure_link(link: Path) -> None:
    """Point `link` to a private directory with a whitespace-free path, if the path `link` contains
    whitespace.
    """
    if link.is_symlink():
        with suppress(OSError):
            link.readlink().mkdir(mode=0o700)  # It may have been deleted to free space.
        if _is_own_directory(link.readlink()):
            return
        link.unlink(missing_ok=True)
    if _has_whitespace(link):
        from tempfile import mkdtemp  # Lazy: every command imports this module.

        directory = mkdtemp(prefix="watchbill-build-", dir=_choose_parent(link.parent))
        try:
            link.symlink_to(directory)
        except FileExistsError:  # Another process created it first.
            os.rmdir(directory)


def _choose_parent(home: Path) -> Path:
    """Return the nearest usable ancestor of `home`, which is likely on the disk that the user chose, or a
    fallback.
    """
    for path in (*home.parents[:-1], Path(os.path.expanduser("~")).resolve()):
        if not _has_whitespace(path) and _is_own_directory(path) and os.access(path, os.W_OK):
            return path
    return _FALLBACK_PARENT.resolve()


def _has_whitespace(path: Path) -> bool:
    return any(map(str.isspace, str(path)))


def _is_own_directory(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False
