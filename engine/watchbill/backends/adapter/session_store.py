"""Storage for the files that an adapter persists between turns of a session."""

import os

from watchbill.backends.paths import get_session_directory
from watchbill.backends.protocol import TurnRequest

END_EVENT_FILE = "end.json"
"""The file with the last turn's end event. Unlike stdout, it is synced to disk."""


class SessionStore:
    def __init__(self, request: TurnRequest) -> None:
        self._directory = get_session_directory(request)

    def read_file(self, name: str) -> bytes | None:
        try:
            return (self._directory / name).read_bytes()
        except FileNotFoundError:
            return None

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically replace the file `name` with `content`, so that a kill or power failure cannot truncate
        it.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self._directory / "draft"
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(self._directory / name)
