"""The executor of `call:` tasks."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from watchbill.core.model.events import TurnEnded, TurnEvent
from watchbill.execution.function_turn import LOST_CALL_RESULT, Call, Function, FunctionTurn
from watchbill.execution.process.processes import KILL_GRACE_SECONDS
from watchbill.execution.process.thread_pool import ThreadPool
from watchbill.execution.turn_spec import FunctionWork, TurnSpec
from watchbill.ledger.database import Ledger


class FunctionExecutor:
    """An executor that runs functions in the engine's process, so none survives the engine."""

    def __init__(
        self, functions: Mapping[str, Function], ledger: Ledger, post_event: Callable[[TurnEvent], None]
    ) -> None:
        self._functions = functions
        self._ledger = ledger
        self._post_event = post_event
        self._thread_pool = ThreadPool()
        self._turns: dict[str, FunctionTurn] = {}

    def start_turn(self, spec: TurnSpec[FunctionWork]) -> None:
        turn, work = spec.turn, spec.work
        if turn.id not in self._turns:
            outputs = _DependencyOutputs(self._ledger, turn.run, work.dependencies)
            item = json.loads(work.item) if work.item and work.is_json_item else work.item
            call = Call(work.task_id, work.inputs, outputs, item, False, work.worktree, work.branch)
            self._turns[turn.id] = function_turn = FunctionTurn(turn, call, self._handle_turn_event)
            function_turn.start_function(self._functions[work.function_name], self._thread_pool)

    def adopt_turn(self, spec: TurnSpec[FunctionWork]) -> None:
        if spec.turn.id not in self._turns:
            self._post_event(TurnEnded(spec.turn.run, spec.turn.id, LOST_CALL_RESULT))

    def kill_turn(self, turn_id: str, grace_seconds: float | None) -> None:
        if turn_id in self._turns:
            self._turns[turn_id].request_kill(grace_seconds)

    def sample_progress(self, turn_id: str) -> None:
        if turn_id in self._turns:
            self._turns[turn_id].request_progress_sample()

    async def close(self) -> None:
        """Report every running function as lost, and wait up to `KILL_GRACE_SECONDS` for the cancelled
        coroutines to exit.
        """
        self._thread_pool.close()
        function_turns = list(self._turns.values())
        for function_turn in function_turns:
            function_turn.request_kill()
            function_turn.report_lost_call()
        if tasks := [function_turn.task for function_turn in function_turns if function_turn.task]:
            await asyncio.wait(tasks, timeout=KILL_GRACE_SECONDS)

    def _handle_turn_event(self, event: TurnEvent) -> None:
        if isinstance(event, TurnEnded):
            del self._turns[event.turn]
        self._post_event(event)


class _DependencyOutputs(Mapping[str, Any]):
    """Outputs by task id, read from the ledger on demand so that memory never holds a run's outputs."""

    def __init__(self, ledger: Ledger, run_id: str, dependencies: Mapping[str, int]) -> None:
        self._ledger = ledger
        self._run_id = run_id
        self._dependencies = dependencies

    def __getitem__(self, task_id: str) -> Any:
        if task_id not in self._dependencies:
            raise KeyError(f"{task_id} is not a dependency of the calling task")
        return self._ledger.read_output(self._run_id, self._dependencies[task_id]).value

    def __iter__(self) -> Iterator[str]:
        return iter(self._dependencies)

    def __len__(self) -> int:
        return len(self._dependencies)
