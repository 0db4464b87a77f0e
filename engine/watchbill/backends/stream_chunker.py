"""Splitting of a streamed response into fixed-size chunks that the watchdog can compare."""

_CHUNK_LENGTH = 256
"""The chunk length in characters."""


class StreamChunker:
    """A text splitter that uses fixed offsets, so that repeated text gives equal chunks regardless of network
    fragmentation.
    """

    def __init__(self) -> None:
        self._buffer = ""

    def append_text(self, fragment: str) -> list[str]:
        """Append `fragment` to the buffer, and return the chunks that are now complete."""
        text = self._buffer + fragment
        complete_length = len(text) - len(text) % _CHUNK_LENGTH
        self._buffer = text[complete_length:]
        return [text[start : start + _CHUNK_LENGTH] for start in range(0, complete_length, _CHUNK_LENGTH)]
