"""Registration of logging, counters and optional tracing as listeners on an engine's commits."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from watchbill.runtime.commit_loop import CommitLoop
from watchbill.telemetry.counters import Counters
from watchbill.telemetry.logs import log_commit

if TYPE_CHECKING:
    from watchbill.telemetry.tracing import Tracing

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@asynccontextmanager
async def enable_telemetry(loop: CommitLoop) -> AsyncIterator[Counters]:
    counters, tracing = Counters(), _create_tracing(loop)
    loop.listeners += [counters.record_batch, log_commit, *([tracing.record_batch] if tracing else [])]
    try:
        yield counters
    finally:
        if tracing:
            await asyncio.to_thread(tracing.close)


def _create_tracing(loop: CommitLoop) -> "Tracing | None":
    if not any(map(os.environ.get, _ENDPOINT_VARIABLES)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from watchbill.telemetry.tracing import Tracing
    except ImportError:
        logging.getLogger("watchbill").warning("No traces are sent; install watchbill[otel]")
        return None
    return Tracing(loop.ledger)
