"""File change detection in a turn's working directory, to measure progress and to describe a lost turn."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

_MAX_LISTED_FILES = 20
TIMESTAMP_LAG_SECONDS = 0.01
"""The margin for file timestamps, which come from a coarser clock than `time.time`."""

ListChanges = Callable[[Path, float], tuple[list[str], list[str]] | None]
"""A function that returns git's changed and ignored paths in a directory, or None outside a repository."""


class ChangeDetector:
    """A tracker of the turns and the last file change in each working directory.

    The detector scans a directory only on request.
    """

    def __init__(self, home: Path, list_changes: ListChanges | None = None) -> None:
        self._list_changes = list_changes
        self._home = str(home)
        self._turn_counts: Counter[Path] = Counter()
        self._last_exit_times: dict[Path, float] = {}
        self._scans: dict[Path, asyncio.Future[float]] = {}

    def register_turn(self, directory: Path) -> None:
        self._turn_counts[directory] += 1

    def unregister_turn(self, directory: Path) -> None:
        self._turn_counts[directory] -= 1
        self._last_exit_times[directory] = time.time()
        if not self._turn_counts[directory]:
            del self._turn_counts[directory], self._last_exit_times[directory]

    def is_shared(self, directory: Path, since: float) -> bool:
        """Return whether a second turn has used `directory` since the time `since`."""
        return self._turn_counts[directory] > 1 or self._last_exit_times.get(directory, 0) >= since

    async def get_last_change_time(self, directory: Path) -> float:
        """Return the latest ctime under `directory`. Concurrent callers share one scan."""
        if directory not in self._scans:
            change_times = (changed_at for _, changed_at in self._walk_change_times(directory))
            self._scans[directory] = asyncio.ensure_future(asyncio.to_thread(max, change_times, default=0.0))
            self._scans[directory].add_done_callback(lambda _: self._scans.pop(directory))
        return await asyncio.shield(self._scans[directory])

    async def format_changed_files(self, directory: Path, since: float) -> str:
        """Return the names of the files in `directory` changed after `since`, as display text; empty if there
        are none.
        """

        names = await asyncio.to_thread(self._list_changed_files, directory, since)
        suffix = f" and {len(names) - _MAX_LISTED_FILES} more" if len(names) > _MAX_LISTED_FILES else ""
        return ", ".join(names[:_MAX_LISTED_FILES]) + suffix

    def _list_changed_files(self, directory: Path, since: float) -> list[str]:
        """List the files in `directory` changed after `since`, ignored files last so that they cannot
        displace git's changes.
        """
        cutoff = since - TIMESTAMP_LAG_SECONDS
        changes = self._list_changes(directory, since) if self._list_changes else None
        if changes is None:
            return self._scan_files(directory, directory, cutoff)
        changed, ignored = changes
        # Older changes are the user's, or an earlier turn's.
        names = [name for name in changed if _get_change_time(directory / name) >= cutoff]
        for name in ignored:
            if not (path := directory / name).is_dir():
                names += [name] if _get_change_time(path) >= cutoff else []
            elif str(path) != self._home and (files := self._scan_files(path, directory, cutoff)):
                names += files if len(files) == 1 else [f"{name}/"]
        return names

    def _scan_files(self, directory: Path, root: Path, cutoff: float) -> list[str]:
        """Return the files under `directory` that changed at or after `cutoff`, relative to `root`."""
        recent_paths = (
            path for path, changed_at in self._walk_change_times(directory) if changed_at >= cutoff
        )
        return sorted(os.path.relpath(path, root) for path in recent_paths if not os.path.isdir(path))

    def _walk_change_times(self, directory: Path) -> Iterator[tuple[str, float]]:
        """Yield each path under `directory` with its ctime.

        Directories are included, since only a directory's ctime records a deletion. `.git` is excluded, since
        editors poll git.
        """
        for parent, subdirectories, files in os.walk(directory):
            subdirectories[:] = [
                name for name in subdirectories if name != ".git" and f"{parent}/{name}" != self._home
            ]
            for path in (parent, *(f"{parent}/{name}" for name in files)):
                with suppress(OSError):
                    yield path, os.lstat(path).st_ctime


def _get_change_time(path: Path) -> float:
    """Return the ctime of `path`, or of its nearest existing ancestor if it was deleted."""
    for candidate in (path, *path.parents):
        with suppress(OSError):
            return candidate.lstat().st_ctime
    return 0.0
