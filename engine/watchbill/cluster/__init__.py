"""Running turns on other machines through Temporal. See docs/workers.md; `workflows` defines the protocol."""

from importlib.util import find_spec

from watchbill.errors import RequestError


def require_extra() -> None:
    if find_spec("temporalio") is None:
        raise RequestError("EXTRA_MISSING", "workers need Temporal's library; install `watchbill[cluster]`")
