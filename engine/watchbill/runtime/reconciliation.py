"""Reconciliation of uncertain tickets with late evidence. No turn is started."""

import time
from functools import partial

from watchbill.core import event_handlers
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.events import TurnEnded
from watchbill.core.model.outcome import SOURCE_OTHER_HOME, Outcome, TurnResult
from watchbill.core.model.turn import Turn
from watchbill.execution.process.process_turn import recover_result
from watchbill.execution.turn_spec_builder import TurnSpecBuilder
from watchbill.home import Home
from watchbill.ledger import factory
from watchbill.ledger.database import Ledger
from watchbill.ledger.run_loader import load_run
from watchbill.runtime.batch_processor import BatchProcessor


async def find_evidence(home: Home, ledger: Ledger, run_id: str) -> list[TurnEnded]:
    with ledger.open_snapshot() as records:
        if not records.count_tickets_by_state(run_id).get("uncertain"):
            return []
        run_context = load_run(records, run_id)
    spec_builder = TurnSpecBuilder(home, ledger, None)
    # A remote turn's local directory holds only a copy of its logs, which cannot prove that its changes were
    # transferred.
    local_turns = [
        turn
        for turn in run_context.lost_turns.values()
        if turn.home in (None, ledger.home_name) and not turn.runs_on
    ]
    lost_turns = [
        turn
        for turn in local_turns
        if turn.kind != "call" and spec_builder.get_turn_directory(turn).path.exists()
    ]
    events = [
        await recover_result(
            spec_builder.build_process_spec(run_context, turn), spec_builder.turn_io.change_detector
        )
        for turn in lost_turns
    ]
    return [event for event in events if event.result.outcome is not Outcome.LOST]


def build_other_home_result(turn: Turn) -> TurnEnded:
    """Return the lost result for `turn`, which another home launched.

    A local directory with the same name may be left from a failed commit, so it is not evidence.
    """
    detail = (
        f"it was launched by the engine of {turn.home}, and may still be running there. "
        "Its result is collected if that home becomes the leader again."
    )
    return TurnEnded(turn.run, turn.id, TurnResult(Outcome.LOST, SOURCE_OTHER_HOME, detail=detail))


def apply_evidence(events: list[TurnEnded], engine_state: EngineState) -> None:
    for event in events:
        engine_state.activate_run(event.run)
        event_handlers.apply_event(engine_state, event)


def apply_evidence_without_engine(home: Home, events: list[TurnEnded]) -> None:
    """Commit `events` to the ledger of `home`, whose lock the caller holds.

    Ready tickets wait for the next engine.
    """
    ledger = factory.open_ledger_for_writing(home)
    batch_processor = BatchProcessor(ledger)
    batch_processor.can_launch = False
    try:
        batch_processor.commit_batch(time.time(), (), [partial(apply_evidence, events)])
    finally:
        batch_processor.writer.close()
        ledger.close()
