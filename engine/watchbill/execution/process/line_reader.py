"""Reading a growing file line by line, in bounded memory."""

from pathlib import Path

MAX_LINE_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**16


class LineReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial_line = bytearray()
        self.offset = 0

    def read_lines(self, end_offset: int) -> list[bytes]:
        """Read one chunk, up to byte `end_offset`, and return the lines that it completes.

        Lines are truncated to `MAX_LINE_BYTES`.
        """
        with self._path.open("rb", buffering=0) as file:
            file.seek(self.offset)
            chunk = file.read(min(_CHUNK_BYTES, end_offset - self.offset))
        self.offset = self.offset + len(chunk) if chunk else end_offset
        first_segment, *other_segments = chunk.split(b"\n")
        self._partial_line += first_segment[: MAX_LINE_BYTES - len(self._partial_line)]
        if not other_segments:
            return []
        lines = [bytes(self._partial_line), *other_segments[:-1]]
        self._partial_line = bytearray(other_segments[-1])
        return lines

    def flush_partial_line(self) -> list[bytes]:
        """Return the final unterminated line, if any, and clear the buffer."""
        partial_line, self._partial_line = self._partial_line, bytearray()
        return [bytes(partial_line)] if partial_line else []
