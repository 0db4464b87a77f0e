"""The executor of turns that are processes on the engine's own machine."""

import asyncio
from collections.abc import Callable
from functools import partial

from watchbill.core.model.events import TurnEnded, TurnEvent
from watchbill.core.model.turn import TurnProgress
from watchbill.execution.background_tasks import BackgroundTasks
from watchbill.execution.process.background_processes import BackgroundProcessMonitor
from watchbill.execution.process.processes import ProcessScanner
from watchbill.execution.supervision import TurnSupervisor
from watchbill.execution.turn_finalization import finalize_turn
from watchbill.execution.turn_io import TurnIO
from watchbill.execution.turn_spec import ProcessWork, TurnSpec
from watchbill.git.cancellation import CancelScope


class ProcessExecutor:
    """An executor that runs each turn under a shim, so that the turn survives the engine.

    The git commands that prepare and finalize a turn run in the scope that `get_git_scope` returns for its
    run. `kill_turn` does not cancel that scope, since a turn that timed out must still be fully finalized.
    """

    def __init__(
        self,
        turn_io: TurnIO,
        get_git_scope: Callable[[str], CancelScope],
        post_event: Callable[[TurnEvent], None],
    ) -> None:
        self._turn_io = turn_io
        self._get_git_scope = get_git_scope
        self._post_event = post_event
        self._process_scanner = ProcessScanner(turn_io.ledger.wait_for_leadership)
        self._tasks = BackgroundTasks()
        self._supervisors: dict[str, TurnSupervisor] = {}
        self.background_processes = BackgroundProcessMonitor(
            self._process_scanner, turn_io.home.runs_directory
        )
        self.background_processes.start_monitoring()

    def start_turn(self, spec: TurnSpec[ProcessWork]) -> None:
        self._start_supervisor(spec, should_launch=True)

    def adopt_turn(self, spec: TurnSpec[ProcessWork]) -> None:
        self._start_supervisor(spec, should_launch=False)

    def kill_turn(self, turn_id: str, grace_seconds: float | None) -> None:
        if turn_id in self._supervisors:
            self._supervisors[turn_id].process.request_kill(grace_seconds)

    def sample_progress(self, turn_id: str) -> None:
        if turn_id in self._supervisors:
            self._supervisors[turn_id].process.request_progress_sample()

    async def sample_run_progress(self, run_id: str) -> dict[str, TurnProgress]:
        """Return the progress of each running turn of the run `run_id`, by turn id."""
        processes = {
            turn_id: supervisor.process
            for turn_id, supervisor in self._supervisors.items()
            if supervisor.process.turn_directory.parent.name == run_id
        }
        samples = await asyncio.gather(*(process.sample_progress() for process in processes.values()))
        return dict(zip(processes, samples, strict=True))

    def get_idle_seconds(self) -> dict[str, float]:
        """Return the time in seconds since each running turn last made progress, by turn ID."""
        return {turn_id: supervisor.process.idle_seconds for turn_id, supervisor in self._supervisors.items()}

    async def kill_run_processes(self, run_id: str) -> None:
        await self._process_scanner.kill_processes(self._turn_io.home.runs_directory / run_id)
        self._turn_io.output_copier.delete_pools(run_id)

    async def close(self) -> None:
        """Stop monitoring all turns. The turns' processes keep running, for the next engine to adopt."""
        await self._tasks.close()
        await self.background_processes.close()

    def _start_supervisor(self, spec: TurnSpec[ProcessWork], *, should_launch: bool) -> None:
        turn, turn_io = spec.turn, self._turn_io
        if turn.id in self._supervisors:
            return
        self._supervisors[turn.id] = TurnSupervisor(
            partial(turn_io.build_process_spec, spec),
            self._process_scanner,
            turn_io.change_detector,
            self._post_event,
        )
        work = partial(self._run_turn, spec, should_launch=should_launch)
        self._tasks.start_task(turn.id, work, self._get_git_scope(turn.run))

    async def _run_turn(self, spec: TurnSpec[ProcessWork], *, should_launch: bool) -> None:
        supervisor = self._supervisors[spec.turn.id]

        async def finalize_end_event(event: TurnEnded) -> TurnEnded:
            event = await finalize_turn(
                self._turn_io.prepend_earlier_answer(spec, event), spec.work.finalizers
            )
            if supervisor.process.can_leave_processes:
                self.background_processes.start_monitoring(supervisor.process.turn_directory)
            return event

        if spec.work.start_delay_seconds:
            await asyncio.sleep(spec.work.start_delay_seconds)
        event = await supervisor.supervise_turn(finalize_end_event, should_launch=should_launch)
        del self._supervisors[spec.turn.id]
        self._post_event(event)
