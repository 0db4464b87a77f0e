"""Access to loose refs and objects without a git subprocess.

Starting git costs more than most operations that a ticket needs, and a ticket's objects are recent, so they
are loose. The formats are those of gitrepository-layout, and a ref is updated under git's own lock. Any
function may return None or False without changing a ref; the caller then falls back to git.
"""

import fcntl
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from watchbill.git.command import Git, read_text_or_empty

_OBJECT_ID_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_COMMIT_HEADER_PATTERN = re.compile(rb"commit \d+\0tree (?P<tree>\w+)\n(?P<parents>(parent \w+\n)*)")
# Stricter than git's own rule for ref names.
_SIMPLE_REF_PATTERN = re.compile(r"refs/heads/watchbill/[\w-]+(\.[\w-]+)*(?<!\.lock)", re.ASCII)


def get_object_path(git: Git, object_id: str) -> Path:
    return git.common_directory.joinpath("objects", object_id[:2], object_id[2:])


def read_tree_id(git: Git, object_id: str) -> str | None:
    """Return the tree id of the commit `object_id`, or `object_id` itself if it is a tree.

    Return None if `object_id` is not a loose object in the repository of `git`.
    """
    header = _read_object_header(git, object_id)
    if header.startswith(b"tree "):
        return object_id
    match = _COMMIT_HEADER_PATTERN.match(header)
    return match["tree"].decode() if match else None


def is_parent(git: Git, parent: str, child: str) -> bool:
    """Return True if `child` is a loose commit in the repository of `git` and lists `parent` as a parent.

    False is inconclusive.
    """
    match = _COMMIT_HEADER_PATTERN.match(_read_object_header(git, child))
    return match is not None and f"parent {parent}\n".encode() in match["parents"]


def read_ref(git: Git, ref: str) -> str | None:
    """Return the object id in the loose `ref` in the repository of `git`, or None.

    A loose ref overrides a packed one.
    """
    text = read_text_or_empty(git.common_directory / ref).strip()
    return text if _OBJECT_ID_PATTERN.fullmatch(text) else None


def is_checked_out(private_directory: Path, ref: str) -> bool:
    return read_text_or_empty(private_directory / "HEAD") == f"ref: {ref}\n"


def is_packed(git: Git, ref: str) -> bool:
    return f" {ref}\n" in read_text_or_empty(git.common_directory / "packed-refs")


def format_reflog_entry(old_commit: str | None, new_commit: str) -> str:
    return (
        f"{old_commit or '0' * len(new_commit)} {new_commit} Watchbill <> {int(time.time())} "
        f"+0000\twatchbill\n"
    )


def swap_ref(git: Git, ref: str, old_commit: str | None, new_commit: str) -> bool:
    """Update `ref` in the repository of `git` from `old_commit` to `new_commit` with the steps of `git
    update-ref --no-deref`, and return whether `ref` was updated.
    """
    if not (
        _SIMPLE_REF_PATTERN.fullmatch(ref)
        and _COMMIT_HEADER_PATTERN.match(_read_object_header(git, new_commit))
    ):
        return False
    path = git.common_directory / ref
    with suppress(OSError), _lock_ref(path) as (lock_path, descriptor):
        if read_ref(git, ref) != old_commit if old_commit else _is_ref_name_used(git, ref):
            return False
        # Git created the directory, so its mode reflects `core.sharedRepository`.
        mode = path.parent.stat().st_mode & 0o666
        _write_text(descriptor, f"{new_commit}\n", mode)
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
        if not _is_lock_owned(lock_path, descriptor):
            return False
        _append_reflog_entry(
            git.common_directory / "logs" / ref, format_reflog_entry(old_commit, new_commit), mode
        )
        if is_checked_out(git.private_directory, ref):
            _append_reflog_entry(
                git.private_directory / "logs/HEAD", format_reflog_entry(old_commit, new_commit), mode
            )
        lock_path.replace(path)
        return True
    return False


def delete_ref(git: Git, ref: str, old_commit: str) -> bool:
    """Delete `ref` from the repository of `git` if it is at `old_commit`, like `git update-ref -d`, and
    return whether `ref` was deleted.

    A `git pack-refs` that starts concurrently can preserve the branch.
    """
    if not _SIMPLE_REF_PATTERN.fullmatch(ref):
        return False
    with suppress(OSError), _lock_ref(git.common_directory / ref):
        if (
            read_ref(git, ref) != old_commit
            or (git.common_directory / "packed-refs.lock").exists()
            or is_packed(git, ref)
        ):
            return False
        (git.common_directory / "logs" / ref).unlink(missing_ok=True)
        (git.common_directory / ref).unlink()
        return True
    return False


def _read_object_header(git: Git, object_id: str) -> bytes:
    with suppress(OSError, zlib.error), get_object_path(git, object_id).open("rb") as file:
        return zlib.decompressobj().decompress(file.read(4096), 256)
    return b""


def _is_ref_name_used(git: Git, ref: str) -> bool:
    """Return whether `ref`, or a ref above or below it in the hierarchy, exists in the repository of `git`.

    Loose refs are checked first, since git packs a ref before unlinking it.
    """
    if os.path.lexists(git.common_directory / ref):
        return True
    packed = read_text_or_empty(git.common_directory / "packed-refs")
    return any(name in packed for name in (f" {ref}\n", f" {ref}/", " refs/heads/watchbill\n"))


@contextmanager
def _lock_ref(ref_path: Path) -> Iterator[tuple[Path, int]]:
    lock_path = ref_path.with_name(f"{ref_path.name}.lock")
    descriptor = os.open(lock_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield lock_path, descriptor
    finally:
        if _is_lock_owned(lock_path, descriptor):
            lock_path.unlink(missing_ok=True)
        os.close(descriptor)


def _is_lock_owned(lock_path: Path, descriptor: int) -> bool:
    """Return whether `lock_path` is still the file of `descriptor`.

    While this engine was suspended, another engine may have removed the lock and acquired it again.
    """
    with suppress(FileNotFoundError):
        return os.path.samestat(lock_path.lstat(), os.fstat(descriptor))
    return False


def _append_reflog_entry(reflog_path: Path, entry: str, mode: int) -> None:
    descriptor = os.open(reflog_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        _write_text(descriptor, entry, mode)
    finally:
        os.close(descriptor)


def _write_text(descriptor: int, text: str, mode: int) -> None:
    os.fchmod(descriptor, mode)
    # A file object writes everything or raises, whereas `os.write` may write partially on a full disk.
    with open(descriptor, "wb", closefd=False) as file:
        file.write(text.encode())
