"""The engine's internal steps: those of control flow, and the git steps.

Each step is idempotent, so it can be repeated after a crash. Its inputs are read from the run first, and the
work then runs in a thread.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from watchbill.core.model.events import BranchVerified, StashFailed, StashSucceeded, StepResult, TurnEnded
from watchbill.core.model.outcome import FailureCode, Outcome, TurnResult
from watchbill.core.model.run import PendingStash, Run
from watchbill.core.model.run_context import RunContext
from watchbill.core.model.ticket import PipelineStep, Ticket
from watchbill.core.model.turn import Turn
from watchbill.core.pipeline.control_flow import FLOW_STEPS
from watchbill.core.pipeline.work_locations import RUN_WORKTREE
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution import worktree_paths
from watchbill.execution.flow_steps import prepare_flow_step
from watchbill.execution.git_steps import prepare_git_step
from watchbill.execution.unexpected_errors import report_unexpected_errors
from watchbill.git import refs, run_branch, worktree_operations
from watchbill.git.cancellation import GitCancelledError
from watchbill.home import Home
from watchbill.ledger.database import Ledger
from watchbill.ledger.errors import DatabaseUnreachableError

StepFunction = Callable[[], StepResult]

_FAILURE_BY_ERROR_CODE = {
    "CONFLICT_MARKERS": FailureCode.CONFLICT,
    "CONFLICT": FailureCode.CONFLICT,
    "OUT_OF_SCOPE": FailureCode.OUT_OF_SCOPE,
    "PROTECTED": FailureCode.PROTECTED,
    "STASHED": FailureCode.STASHED,
    "BRANCH_RESET": FailureCode.BRANCH_RESET,
}


class InternalSteps:
    def __init__(self, home: Home, ledger: Ledger) -> None:
        self._home = home
        self._ledger = ledger

    def prepare_step(self, run_context: RunContext, turn: Turn) -> Callable[[], TurnEnded]:
        ticket = run_context.tickets[turn.ticket]
        if turn.step in FLOW_STEPS:
            return prepare_flow_step(self._ledger, run_context, turn)
        step_function: StepFunction = prepare_git_step(self._home, run_context, ticket, turn.step)
        step_function = report_unexpected_errors()(step_function)
        if self._ledger.home_name:
            step_function = self._add_home_guard(run_context, ticket, turn.step, step_function)
        return partial(_run_step, turn, step_function, FailureCode.GIT_FAILED)

    def prepare_stash(
        self, run_context: RunContext, pending_stash: PendingStash
    ) -> Callable[[], StashSucceeded | StashFailed]:
        run_id = run_context.run.id
        run_worktree, stash_worktree = (
            worktree_paths.get_worktree_ref(self._home, run_context.run, name)
            for name in (RUN_WORKTREE, pending_stash.name)
        )

        def stash_changes() -> StashSucceeded | StashFailed:
            try:
                worktree_operations.create_worktree(run_worktree, pending_stash.base_commit)
                worktree_operations.stash_to_branch(
                    run_worktree, stash_worktree.branch, pending_stash.base_commit
                )
            except WatchbillError as error:
                return StashFailed(run_id, pending_stash.name, error.message)
            if self._ledger.home_name:
                self._get_stash_marker_path(run_id, pending_stash.name).parent.mkdir(exist_ok=True)
                self._get_stash_marker_path(run_id, pending_stash.name).touch()
            return StashSucceeded(run_id, pending_stash.name)

        return stash_changes

    def prepare_branch_verification(self, run: Run) -> Callable[[], BranchVerified]:
        worktree, tip = worktree_paths.get_worktree_ref(self._home, run), run.tip
        expected_tips = [tip] if tip and run.kind == "graph" else []

        def verify_branch() -> BranchVerified:
            try:
                worktree_operations.require_merged_commit(worktree, tip)
                run_branch.require_expected_tip(worktree, expected_tips)
            except WatchbillError as error:
                return BranchVerified(run.id, error.message)
            return BranchVerified(run.id, None)

        return verify_branch

    def _add_home_guard(
        self, run_context: RunContext, ticket: Ticket, step: PipelineStep, step_function: StepFunction
    ) -> StepFunction:
        """Wrap `step_function`, which implements `step`, so that the step fails if the uncommitted changes of
        `ticket` are in another home.

        A local turn's uncommitted changes exist only in its home; any other home would see no changes.
        """
        assert ticket.location and ticket.location.worktree
        run_id, seq, stash_name = ticket.run, ticket.seq, ticket.merge and ticket.merge.stash_name
        worktree, merge_target = (
            worktree_paths.get_worktree_ref(self._home, run_context.run, ticket.location.worktree),
            ticket.location.merge_target,
        )

        def find_work_home() -> str | None:
            with self._ledger.open_snapshot() as records:
                turns = [turn for turn in records.list_turns(run_id, seq) if turn.step is PipelineStep.WORK]
            last_turn = max(turns, key=lambda turn: turn.number, default=None)
            return last_turn.home if last_turn and not last_turn.runs_on else None

        def run_guarded_step() -> StepResult:
            current_home = self._ledger.home_name
            if step is PipelineStep.WORKTREE and not merge_target:
                worktree_operations.restore_worktree(worktree)
            elif step is PipelineStep.WORKTREE and stash_name:
                home = find_work_home()
                was_stashed_here = home is None or (
                    home == current_home and self._get_stash_marker_path(run_id, stash_name).exists()
                )
                if not (was_stashed_here or refs.find_branch_tip(worktree.refs, worktree.branch)):
                    raise RequestError(
                        "GIT_FAILED",
                        f"any changes of ticket {seq} are still in the run's worktree in the home {home}; "
                        f"commit them to a new branch {worktree.branch} (with no commit if there are none)",
                    )
            elif (
                step in (PipelineStep.INSPECT, PipelineStep.COMMIT)
                and not stash_name
                and (home := find_work_home()) not in (None, current_home)
            ):
                raise RequestError(
                    "GIT_FAILED",
                    f"the changes of ticket {seq} are in the home {home}; "
                    "wait until the engine of that home is the leader",
                )
            return step_function()

        return run_guarded_step

    def _get_stash_marker_path(self, run_id: str, name: str) -> Path:
        return self._home.runs_directory / run_id / f"{name}.set-aside"


def _run_step(turn: Turn, step_function: StepFunction, default_failure: FailureCode) -> TurnEnded:
    try:
        result = step_function()
    except DatabaseUnreachableError:
        raise  # The step is retried once the ledger is reachable.
    except GitCancelledError as error:  # The step is idempotent, and runs again when the run is resumed.
        return TurnEnded(turn.run, turn.id, TurnResult(Outcome.LOST, "engine", detail=error.message))
    except WatchbillError as error:
        return TurnEnded(
            turn.run,
            turn.id,
            TurnResult(
                Outcome.FAILED,
                "engine",
                _FAILURE_BY_ERROR_CODE.get(error.code, default_failure),
                error.message,
            ),
        )
    turn_result = TurnResult(Outcome.COMPLETED, "engine")
    if result.conflict:
        turn_result = TurnResult(Outcome.FAILED, "engine", FailureCode.CONFLICT, result.conflict)
    return TurnEnded(turn.run, turn.id, turn_result, step_result=result)
