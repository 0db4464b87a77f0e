"""The script that regenerates the snapshot: `uv run python -m tests.support.public_interface`."""

from tests.support.public_interface import SNAPSHOT_PATH, collect_names

SNAPSHOT_PATH.write_text("".join(f"{name}\n" for name in collect_names()), "utf-8")
