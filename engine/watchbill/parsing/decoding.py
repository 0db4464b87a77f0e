"""Size-limited file reading and strict UTF-8 decoding, with an optional byte-order mark."""

import stat
from pathlib import Path

from watchbill.parsing.diagnostics import build_file_error, format_path
from watchbill.parsing.limits import format_size


def read_text(path: Path, max_bytes: int) -> str:
    return decode_utf8(read_bytes(path, max_bytes), path)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        stat_result = path.stat()
        if not stat.S_ISREG(stat_result.st_mode):  # Opening a FIFO would block indefinitely.
            raise build_file_error(
                format_path(path),
                None,
                "UNREADABLE",
                "the path is not a regular file; specify a regular file",
            )
        if stat_result.st_size > max_bytes:
            message = f"the file is larger than its limit of {format_size(max_bytes)}; shorten or split it"
            raise build_file_error(format_path(path), 1, "TOO_LARGE", message)
        return path.read_bytes()
    except OSError as error:
        message = f"{error.strerror}; check the path and its permissions"
        raise build_file_error(format_path(path), None, "UNREADABLE", message) from None


def decode_utf8(content: bytes, path: Path) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    else:
        if "\0" not in text:
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
    raise build_file_error(
        format_path(path), line, "BAD_ENCODING", "the file is not UTF-8 text; save the file as UTF-8"
    )
