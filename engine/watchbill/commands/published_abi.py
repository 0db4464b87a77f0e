"""Lookup of the ABI that a project last published."""

from pathlib import Path
from typing import TYPE_CHECKING

from watchbill.catalog.abi import Abi

if TYPE_CHECKING:
    from watchbill.ledger.database import Ledger


def find_published_abi(ledger: "Ledger", project_root: Path | None) -> Abi | None:
    """Return the ABI in `ledger` of the project at `project_root`, or None if the project has published
    nothing.
    """
    with ledger.open_snapshot() as records:
        project = records.get_project(str(project_root or ""))
    return project.abi if project else None
