"""Detection of a SQLite ledger whose files were restored by cp, rsync, tar or a backup program.

Those programs can restore a file's content and mtime, but not its ctime. Each writer therefore creates an
empty marker file in the ledger's directory, and commits the marker's name and ctime. A crash or a reboot
changes neither.
"""

import os
import secrets
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from watchbill.core.model.change_set import ChangeSet
from watchbill.ledger.database import Ledger
from watchbill.ledger.writer import LedgerWriter


@dataclass(frozen=True, slots=True)
class FileOrigin:
    marker_name: str
    marker_ctime_ns: int
    marker_inode: int
    ledger_inode: int


def is_copied(ledger: Ledger, path: Path) -> bool:
    """Return whether the file at `path`, which `ledger` has open, is a copy of the file that an engine last
    wrote.
    """
    with ledger.open_snapshot() as reader:
        origin = reader.get_shared_records(FileOrigin, "").get("")
    if origin is None:
        return False
    try:
        marker = path.with_name(origin.marker_name).stat()
    except FileNotFoundError:
        return True
    # rsync skips an unchanged marker, but replaces the ledger. Some filesystems renumber all inodes at mount.
    is_replaced = marker.st_ino == origin.marker_inode and path.stat().st_ino != origin.ledger_inode
    return is_replaced or marker.st_ctime_ns != origin.marker_ctime_ns


def renew_origin(ledger: Ledger, path: Path) -> None:
    """Create a new marker file beside `path`, and commit its identity to `ledger`.

    The old marker is deleted only after the commit, so a crash at any step leaves a valid marker.
    """
    prefix = f"{path.stem}.origin-"
    marker = path.with_name(prefix + secrets.token_hex(8))
    marker.touch(mode=0o600, exist_ok=False)
    for synced_path in (marker, path.parent):
        descriptor = os.open(synced_path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    status, changes = marker.stat(), ChangeSet(time.time())
    changes.shared[FileOrigin, ""] = FileOrigin(
        marker.name, status.st_ctime_ns, status.st_ino, path.stat().st_ino
    )
    with closing(LedgerWriter(ledger)) as writer:
        writer.commit_changes(changes)
    for old_marker in set(path.parent.glob(f"{prefix}*")) - {marker}:
        old_marker.unlink()
