"""The transaction of a command that may give a finished run more work."""

from collections.abc import Callable
from typing import TypeVar

from watchbill.commands import run_admission
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.run_context import RunContext
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution.environment_store import Environment
from watchbill.runtime.batch_processor import RollbackRequiredError
from watchbill.runtime.commit_loop import CommitLoop

ResultT = TypeVar("ResultT")


async def commit_with_environment(
    loop: CommitLoop, run_id: str, environment: Environment, action: Callable[[RunContext], ResultT]
) -> ResultT:
    """Commit `action` on the run `run_id` in `loop`, make `environment` the run's, and return the result.

    The engine deletes a run's environment when the run is done, possibly just before this commit. Therefore
    `environment` is stored in the same batch as `action`, before any turn is launched. If either fails,
    neither has an effect. The caller must hold the run's lock.
    """

    def apply_action(engine_state: EngineState) -> ResultT:
        result = action(engine_state.activate_run(run_id))
        if loop.environment_store.load(run_id) != environment:
            try:
                run_admission.save_environment(loop, run_id, environment)
            except WatchbillError as error:
                raise RollbackRequiredError(RequestError(error.code, error.message)) from None
        return result

    return await loop.execute_action(apply_action)
