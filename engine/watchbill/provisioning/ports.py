"""Allocation of WATCHBILL_PORT: a free port that is unique among the home's existing worktrees."""

import os
import socket
import zlib
from contextlib import suppress
from pathlib import Path

from watchbill.errors import UnavailableError
from watchbill.provisioning.spec import WorktreeSpec

# Below the ephemeral ranges of Linux and macOS, so no outgoing connection binds a reserved port.
_PORT_RANGE = range(20000, 32000)


def reserve_port(spec: WorktreeSpec, claims_directory: Path) -> int:
    """Return the port of the worktree in `spec`, which is stable while the worktree exists.

    Each reservation is a symlink in `claims_directory` to its worktree.
    """
    worktree, port_link = str(spec.worktree.path), spec.support_directory / "port"
    with suppress(OSError):
        if os.readlink(claims_directory / (claimed_port := os.readlink(port_link))) == worktree:
            return int(claimed_port)
    for directory in (claims_directory, spec.support_directory):
        directory.mkdir(parents=True, exist_ok=True)
    start = zlib.crc32(os.fsencode(worktree))
    for offset in range(len(_PORT_RANGE)):
        port = _PORT_RANGE[(start + offset) % len(_PORT_RANGE)]
        claim = claims_directory / str(port)
        if not claim.exists() and _is_port_free(port):
            for link, target in ((claim, worktree), (port_link, str(port))):
                link.unlink(missing_ok=True)
                link.symlink_to(target)
            return port
    raise UnavailableError(
        "NO_FREE_PORT", f"no port from {_PORT_RANGE[0]} to {_PORT_RANGE[-1]} is free; run `watchbill prune`"
    )


def _is_port_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.bind(("127.0.0.1", port))
        return True
    return False
