"""The inbox item for a home whose disk is full.

The item cannot be stored, so each reader detects the condition.
"""

import shlex

from watchbill.home import Home
from watchbill.queries.views import InboxItem
from watchbill.runtime.full_disk import is_home_full

_REASON_CODE = "DISK_FULL"


def list_disk_items(home: Home) -> list[InboxItem]:
    """Return one inbox item if the disk of `home` is full, otherwise an empty list."""
    if not is_home_full(home):
        return []
    reason = (
        f"{_REASON_CODE}: the disk is full at {home.path}, so no task starts and no result is committed; "
        "free some space, and runs continue with the results of the commands that finished meanwhile"
    )
    command = f"df -h {shlex.quote(str(home.path))}"
    return [InboxItem("disk", str(home.path), None, None, "full", reason, command)]
