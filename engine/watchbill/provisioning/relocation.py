"""Rewriting of the worktree path that installers embed in shebangs, shims, `.pth` files and symlinks.

The paths of a run's task worktrees differ only in their last component, a random id of fixed length.
Replacing that id therefore preserves every offset and length prefix, and works in any escaping of the path.
"""

import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from watchbill.core.model.ids import ID_BYTES
from watchbill.provisioning import file_search, untracked
from watchbill.provisioning.file_loops import serialize_file_loop
from watchbill.provisioning.untracked import Signature

_WORKTREE_ID_PATTERN = re.compile(f"[0-9a-f]{{{2 * ID_BYTES}}}")
# ELF files and static libraries have no checksum. A Mach-O signature or a zip CRC would become invalid.
_REWRITABLE_SIGNATURES = (b"\x7fELF", b"!<arch>\n")


class NotRelocatableError(Exception):
    """A file contains the id of its worktree and cannot be rewritten."""


def is_worktree_id(name: str) -> bool:
    return bool(_WORKTREE_ID_PATTERN.fullmatch(name))


def find_references(root: Path, entries: Mapping[str, Signature], worktree_id: str) -> list[str]:
    """Return the files and symlinks among `entries`, relative to `root`, that contain `worktree_id`.

    Raise `NotRelocatableError` if one of them cannot be rewritten.
    """
    if named_path := next((path for path in entries if worktree_id in path), None):
        raise NotRelocatableError(f"the name of {named_path} contains {worktree_id}")
    files = entries.keys() & file_search.list_files_containing(root, worktree_id)
    with serialize_file_loop():
        links = [
            path for path in untracked.list_symlinks(entries) if worktree_id in os.readlink(f"{root}/{path}")
        ]
    references = sorted(files.union(links))
    for path in references:
        _require_rewritable(root, path, worktree_id.encode())
    return references


def rewrite_reference(path: str, old_id: str, new_id: str) -> os.stat_result:
    """Replace `old_id` with `new_id` in the file or symlink `path`, preserving its mode and mtime, and return
    its new status.
    """
    status = os.lstat(path)
    content = _read_content(path, status).replace(old_id.encode(), new_id.encode())
    if stat.S_ISLNK(status.st_mode):
        os.unlink(path)
        os.symlink(content, path)
        return os.lstat(path)
    # Writing in place is several times faster, but would also change a hard link in a package store.
    is_replaced = status.st_nlink > 1 or not status.st_mode & stat.S_IWUSR
    if is_replaced:
        os.unlink(path)
    with open(path, "xb" if is_replaced else "r+b") as file:
        file.write(content)
    os.chmod(path, stat.S_IMODE(status.st_mode))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return os.lstat(path)


def _require_rewritable(root: Path, path: str, encoded_id: bytes) -> None:
    content = _read_content(f"{root}/{path}", os.lstat(f"{root}/{path}"))
    if b"\0" in content and not (content.startswith(_REWRITABLE_SIGNATURES) or path.endswith(".pyc")):
        raise NotRelocatableError(f"the binary file {path} contains the path of its worktree")
    # An id that is not a path component may name an external resource, such as a database. In a dependency
    # directory it is the prompt of a virtual environment.
    is_only_in_paths = content.count(encoded_id) == content.count(b"/" + encoded_id)
    if not (is_only_in_paths or untracked.find_dependency_directory(path)):
        raise NotRelocatableError(f"{path} contains a value derived from the name of its worktree")


def _read_content(path: str, status: os.stat_result) -> bytes:
    """Return the content of the file `path`, or its target if `status` is that of a symlink."""
    return os.fsencode(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else Path(path).read_bytes()
