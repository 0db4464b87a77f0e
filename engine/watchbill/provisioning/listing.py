"""A stored map from paths to signatures, of which only the directories that are read are decoded.

An installation has tens of thousands of files, and a step usually compares a few directories. Paths are
stored as bytes, since they need not be valid UTF-8.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from msgspec import Raw, Struct, msgpack

from watchbill.provisioning.untracked import Signature

_DIRECTORY_DECODER = msgpack.Decoder(dict[bytes, Signature])


class FileListing(Struct, frozen=True):
    directories: dict[bytes, Raw] = {}
    """The encoded entries of each directory that has any."""
    roots: frozenset[bytes] = frozenset()
    """The `directories` that are not entries themselves."""

    @classmethod
    def from_entries(cls, entries: Mapping[str, Signature]) -> Self:
        directories = _encode_directories(entries)
        return cls(directories, frozenset(path for path in directories if os.fsdecode(path) not in entries))

    def list_roots(self) -> set[str]:
        return set(map(os.fsdecode, self.roots))

    def read_entries(self, directories: Iterable[str] | None = None) -> dict[str, Signature]:
        """Return the entries that are directly in `directories`, or all entries if that is None."""
        keys = self.directories.keys()
        return {
            os.fsdecode(path): signature
            for key in (keys if directories is None else keys & map(os.fsencode, directories))
            for path, signature in _DIRECTORY_DECODER.decode(self.directories[key]).items()
        }

    def find_entries(self, paths: Iterable[str]) -> dict[str, Signature]:
        """Return the entries that are among `paths`."""
        path_set = set(paths)
        entries = self.read_entries(_list_direct_parents(path_set))
        return {path: entries[path] for path in path_set & entries.keys()}

    def update_entries(self, changes: Mapping[str, Signature | None]) -> Self:
        """Return a copy in which each existing entry in `changes` has that signature, or is absent if it is
        None. If a directory is removed, `changes` must remove its contents too.
        """
        parents = _list_direct_parents(changes)
        entries = {
            path: signature
            for path, old_signature in self.read_entries(parents).items()
            if (signature := changes.get(path, old_signature))
        }
        directories = self.directories.copy()
        for parent in parents:
            directories.pop(os.fsencode(parent), None)
        directories |= _encode_directories(entries)
        return type(self)(directories, frozenset(root for root in self.roots if root in directories))


def _list_direct_parents(paths: Iterable[str]) -> set[str]:
    return {path.rpartition("/")[0] for path in paths}


def _encode_directories(entries: Mapping[str, Signature]) -> dict[bytes, Raw]:
    entries_by_directory: dict[bytes, dict[bytes, Signature]] = defaultdict(dict)
    for path, signature in zip(map(os.fsencode, entries), entries.values(), strict=True):
        entries_by_directory[path.rpartition(b"/")[0]][path] = signature
    return {directory: Raw(msgpack.encode(children)) for directory, children in entries_by_directory.items()}
