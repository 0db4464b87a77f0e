"""Supervision of a process turn until it ends, shared by the engine and workers."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from msgspec import structs

from watchbill.core.model.events import ProgressSampled, TurnEnded, TurnEvent
from watchbill.execution.background_tasks import RETRY_DELAY_SECONDS
from watchbill.execution.process.change_detection import ChangeDetector
from watchbill.execution.process.process_spec import ProcessSpec
from watchbill.execution.process.process_turn import ProcessTurn
from watchbill.execution.process.processes import ProcessScanner

log = logging.getLogger("watchbill")
T = TypeVar("T")


class TurnSupervisor:
    """The supervisor of a turn's `process`, which is replaced whenever monitoring raises an exception."""

    def __init__(
        self,
        build_process_spec: Callable[[], ProcessSpec],
        process_scanner: ProcessScanner,
        change_detector: ChangeDetector,
        post_event: Callable[[TurnEvent], None],
    ) -> None:
        self._build_process_spec = build_process_spec
        self._post_event = post_event
        process_spec = build_process_spec()
        self._turn = process_spec.turn
        self.process = ProcessTurn(process_spec, process_scanner, change_detector, self._handle_turn_event)

    async def supervise_turn(
        self, finalize: Callable[[TurnEnded], Awaitable[T]], *, should_launch: bool
    ) -> T:
        """Launch the turn if `should_launch`, otherwise adopt it, and return the result of `finalize` for the
        turn's `TurnEnded` event.

        After any exception, such as on a full disk, the turn is adopted again. The turn is never launched
        twice.
        """
        while True:
            try:
                return await finalize(await self.process.run_turn(should_launch=should_launch))
            except Exception:
                log.exception("Monitoring of turn %s failed; adopting it again", self._turn.id)
            await asyncio.sleep(RETRY_DELAY_SECONDS)
            self.process = self.process.create_replacement(
                replace(self._build_process_spec(), turn=self._turn)
            )
            should_launch = False

    def _handle_turn_event(self, event: TurnEvent) -> None:
        if isinstance(event, ProgressSampled):  # The next monitor's clocks continue from the latest sample.
            self._turn = structs.replace(self._turn, progress=event.progress)
        self._post_event(event)
