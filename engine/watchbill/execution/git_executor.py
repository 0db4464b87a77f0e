"""The executor of the engine's own steps: git operations, and expanding and gathering a `forEach`."""

from collections.abc import Awaitable, Callable
from functools import partial

from watchbill.core.model.events import TurnEvent
from watchbill.core.model.turn import Turn
from watchbill.execution.background_tasks import BackgroundTasks, retry_in_thread
from watchbill.execution.turn_spec import InternalWork, TurnSpec
from watchbill.git.cancellation import CancelScope


class GitExecutor:
    """An executor that runs each internal step in a thread.

    Steps are idempotent, so an adopted step is run again.
    """

    def __init__(
        self, wait_for_leadership: Callable[[], Awaitable[None]], post_event: Callable[[TurnEvent], None]
    ) -> None:
        self._wait_for_leadership = wait_for_leadership
        self._post_event = post_event
        self._tasks = BackgroundTasks()
        self._steps: dict[str, tuple[Turn, CancelScope]] = {}

    def start_turn(self, spec: TurnSpec[InternalWork]) -> None:
        if spec.turn.id not in self._steps:
            git_scope = CancelScope()
            self._steps[spec.turn.id] = spec.turn, git_scope
            self._tasks.start_task(spec.turn.id, partial(self._run_step, spec), git_scope)

    adopt_turn = start_turn

    def kill_turn(self, turn_id: str, grace_seconds: float | None) -> None:
        """Limit each remaining git command of the step `turn_id` to `grace_seconds`.

        If a command is killed, the turn's outcome is `lost`.
        """
        if turn_id in self._steps:
            self._steps[turn_id][1].set_cancellation(True, grace_seconds)

    def sample_progress(self, turn_id: str) -> None:
        """Ignore the request for `turn_id`: a step has no idle timeout, since each git command has its own
        timeout.
        """

    def list_turns(self) -> list[Turn]:
        return [turn for turn, _ in self._steps.values()]

    async def close(self) -> None:
        for turn_id in self._steps:  # The interpreter waits for their threads before it exits.
            self.kill_turn(turn_id, None)
        await self._tasks.close()

    async def _run_step(self, spec: TurnSpec[InternalWork]) -> None:
        event = await retry_in_thread(spec.work, self._wait_for_leadership)
        del self._steps[spec.turn.id]
        self._post_event(event)
