"""Execution of a commit's effects, and posting of the resulting events."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from watchbill.cluster import require_extra
from watchbill.core.model.change_set import (
    AdoptTurn,
    ChangeSet,
    InspectTurn,
    KillRunProcesses,
    KillTurn,
    LaunchTurn,
    SampleRunProgress,
    SendAlert,
    StashChanges,
    TurnEffect,
    VerifyBranch,
)
from watchbill.core.model.events import AlertSent, Event, RunProcessesKilled, RunProgressSampled, TurnEnded
from watchbill.core.model.run import DONE, STOPPED, Run
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.turn import Turn
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.background_tasks import (
    RETRY_DELAY_SECONDS,
    BackgroundTasks,
    retry_in_thread,
    stop_idle_threads,
)
from watchbill.execution.executor import Executor, dispatch_turn_effect
from watchbill.execution.function_executor import FunctionExecutor
from watchbill.execution.function_turn import Function
from watchbill.execution.git_executor import GitExecutor
from watchbill.execution.internal_steps import InternalSteps
from watchbill.execution.process.process_turn import build_launch_failure
from watchbill.execution.process_executor import ProcessExecutor
from watchbill.execution.turn_spec_builder import TurnSpecBuilder
from watchbill.git.cancellation import CancelScope
from watchbill.provisioning import pool, trash
from watchbill.runtime import alerts
from watchbill.runtime.dashboard_links import append_item_link
from watchbill.runtime.reconciliation import build_other_home_result

if TYPE_CHECKING:
    from watchbill.cluster.remote_executor import TemporalExecutor

_AGENT_START_DELAY_SECONDS = 0.005
"""The delay before an agent starts.

A start blocks the event loop, so the command's response is sent first.
"""


class EffectRunner:
    """The dispatcher of effects to executors.

    An effect may be repeated after the engine's state is reloaded, but a running one is not started twice.
    """

    def __init__(
        self,
        spec_builder: TurnSpecBuilder,
        functions: Mapping[str, Function],
        post_event: Callable[[Event], None],
    ) -> None:
        self._spec_builder = spec_builder
        self._home, self._ledger = spec_builder.home, spec_builder.ledger
        self._post_event = post_event
        self._internal_steps = InternalSteps(spec_builder.home, spec_builder.ledger)
        self._tasks = BackgroundTasks()
        self._git_scopes: WeakValueDictionary[str, CancelScope] = WeakValueDictionary()
        self._function_executor = FunctionExecutor(functions, spec_builder.ledger, post_event)
        self._git_executor = GitExecutor(spec_builder.ledger.wait_for_leadership, post_event)
        self.process_executor = ProcessExecutor(spec_builder.turn_io, self._get_git_scope, post_event)

    @cached_property
    def temporal_executor(self) -> "TemporalExecutor":
        """The executor of remote turns. Temporal's client is imported only when a run needs a worker."""
        require_extra()
        from watchbill.cluster.remote_executor import TemporalExecutor

        return TemporalExecutor(self._spec_builder.turn_io, self._post_event)

    def reserve_turn_directories(self, changes: ChangeSet) -> None:
        """Reserve a directory for each process turn that `changes` launches.

        The reservation precedes the commit, so that every committed turn has evidence that it has not started
        yet.
        """
        for effect in changes.effects:
            if isinstance(effect, LaunchTurn):
                effect.turn.home = self._ledger.home_name
                if effect.turn.kind not in ("call", "chore"):
                    self._spec_builder.get_turn_directory(effect.turn).reserve_turn()

    def run_effects(
        self, changes: ChangeSet, runs: Mapping[str, RunContext], *, has_pending_reply: bool
    ) -> None:
        for effect in changes.effects:
            match effect:
                case LaunchTurn() | AdoptTurn() | KillTurn() | InspectTurn():
                    if not effect.turn.outcome:  # Otherwise its run may have finished, and left `runs`.
                        self._run_turn_effect(
                            effect, runs[effect.turn.run], has_pending_reply=has_pending_reply
                        )
                case KillRunProcesses(run_id):
                    self._tasks.start_task(effect, partial(self._kill_run_processes, runs[run_id].run))
                case SampleRunProgress(run_id):
                    self._tasks.start_task(effect, partial(self._sample_run_progress, run_id))
                case StashChanges(run_id) if run_id in runs and (
                    pending_stash := runs[run_id].run.pending_stash
                ):
                    stash_changes = self._internal_steps.prepare_stash(runs[run_id], pending_stash)
                    work = partial(
                        self._post_result, stash_changes, RETRY_DELAY_SECONDS * pending_stash.failure_count**2
                    )
                    self._tasks.start_task((effect, pending_stash.name), work, self._get_git_scope(run_id))
                case VerifyBranch(run_id) if run_id in runs:
                    verify_branch = self._internal_steps.prepare_branch_verification(runs[run_id].run)
                    work = partial(self._post_result, verify_branch)
                    self._tasks.start_task(effect, work, self._get_git_scope(run_id))
                case SendAlert(run_id, text) if run_id in runs and text in runs[run_id].run.alerts:
                    self._tasks.start_task(
                        effect, partial(self._post_result, partial(self._send_alert, effect))
                    )
        self._cancel_git_of_stopped_runs(runs)

    async def close(self) -> None:
        """Stop all effects. Local and remote processes keep running, for the next engine to adopt."""
        # The interpreter waits for git's threads before it exits.
        for git_scope in self._git_scopes.values():
            git_scope.set_cancellation(True)
        await asyncio.gather(
            self._function_executor.close(),
            self._git_executor.close(),
            self.process_executor.close(),
            self._tasks.close(),
        )
        if self._has_temporal_executor:
            await self.temporal_executor.close()
        await asyncio.to_thread(trash.wait_for_deletions, self._home.trash_directory)
        stop_idle_threads()

    @property
    def _has_temporal_executor(self) -> bool:
        return "temporal_executor" in vars(self)

    def _select_executor(self, turn: Turn) -> Executor[Any]:
        if turn.runs_on:
            return self.temporal_executor
        if turn.kind == "call":
            return self._function_executor
        return self._git_executor if turn.kind == "chore" else self.process_executor

    def _run_turn_effect(
        self, effect: TurnEffect, run_context: RunContext, *, has_pending_reply: bool
    ) -> None:
        turn, is_launch = effect.turn, isinstance(effect, LaunchTurn)
        if turn.home not in (None, self._ledger.home_name) and not turn.runs_on and turn.kind != "chore":
            if isinstance(effect, LaunchTurn | AdoptTurn):
                self._post_event(build_other_home_result(turn))
            return
        build_spec = partial(
            self._spec_builder.build_spec,
            run_context,
            can_launch=is_launch,
            start_delay_seconds=_AGENT_START_DELAY_SECONDS
            * (has_pending_reply and is_launch and turn.kind == "agent"),
        )
        try:
            dispatch_turn_effect(effect, self._select_executor(turn), build_spec)
        except (OSError, ValueError, RequestError, UnavailableError) as error:
            if not is_launch:
                raise
            self._post_event(TurnEnded(turn.run, turn.id, build_launch_failure(error)))

    def _get_git_scope(self, run_id: str) -> CancelScope:
        """Return the cancel scope for the git commands of the run `run_id` that belong to no git step."""
        return self._git_scopes.setdefault(run_id, CancelScope())

    def _cancel_git_of_stopped_runs(self, runs: Mapping[str, RunContext]) -> None:
        """Cancel the git commands of each stopped run in `runs`.

        The core does not kill git steps, because they normally finish quickly.
        """
        for run_id, git_scope in self._git_scopes.items():
            if run_id in runs:
                git_scope.set_cancellation(runs[run_id].run.state is STOPPED)
        for turn in self._git_executor.list_turns():
            if turn.run in runs and runs[turn.run].run.state is STOPPED:
                self._git_executor.kill_turn(turn.id, None)

    async def _post_result(self, work: Callable[[], Event], delay_seconds: float = 0) -> None:
        await asyncio.sleep(delay_seconds)
        self._post_event(await retry_in_thread(work, self._ledger.wait_for_leadership))

    def _send_alert(self, alert: SendAlert) -> AlertSent:
        text = append_item_link(self._home, alert.text, alert.subject or alert.run)
        alerts.send_run_alert(self._home, alert.run, text)
        return AlertSent(alert.run, alert.text)

    async def _kill_run_processes(self, run: Run) -> None:
        await self.process_executor.kill_run_processes(run.id)
        if run.worker_ids:
            is_done = run.state is DONE and run.kind != "chat"
            await self.temporal_executor.kill_run_processes(run.id, run.worker_ids, is_done=is_done)
        if run.repository or run.session_count:
            run_directory = self._home.get_run_build_directory(run.id)
            await asyncio.to_thread(pool.discard_pool, run_directory, self._home.trash_directory)
        self._post_event(RunProcessesKilled(run.id))

    async def _sample_run_progress(self, run_id: str) -> None:
        progress = await self.process_executor.sample_run_progress(run_id)
        if self._has_temporal_executor:
            progress |= self.temporal_executor.get_run_progress(run_id)
        self._post_event(RunProgressSampled(run_id, progress))
