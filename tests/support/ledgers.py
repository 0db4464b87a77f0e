"""Empty SQLite ledgers copied from a cached template, because running the migrations takes longer than most
tests.
"""

import tempfile
from functools import cache
from pathlib import Path

from watchbill.ledger.database import Ledger


def ensure_empty_ledger(path):
    """Write an empty ledger in the current format to `path` unless the file exists, and return `path`."""
    if not path.exists():
        path.touch(mode=0o600)
        path.write_bytes(_build_ledger_template())
    return path


@cache
def _build_ledger_template():
    with tempfile.TemporaryDirectory() as directory:
        Ledger.open_for_writing(path := Path(directory, "ledger.db")).close()
        return path.read_bytes()
