"""Reconciliation of a restored run with the home and the repository, which both changed after the backup."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.run import Run
from watchbill.core.model.ticket import Ticket
from watchbill.core.pipeline import worktree_setup
from watchbill.core.pipeline.step_event import StepOutcome
from watchbill.core.pipeline.step_table import apply_outcome
from watchbill.core.pipeline.work_locations import RUN_WORKTREE
from watchbill.errors import RequestError, WatchbillError
from watchbill.execution import worktree_paths
from watchbill.git import refs, worktree_operations
from watchbill.graphs.plan import Plan
from watchbill.ledger.reader import IdMatch, LedgerReader
from watchbill.provisioning import preparation
from watchbill.runtime.commit_loop import CommitLoop

_TURN_ID_PATTERN = re.compile(r"([0-9a-f]{12})\.(\d+)")


@dataclass
class _RebuildResult:
    run_tip: str | None = None
    rebuilt_worktrees: list[str] = field(default_factory=list)
    tickets_without_branch: list[int] = field(default_factory=list)


async def prepare_resolution(loop: CommitLoop, target: IdMatch, action: str) -> None:
    """If the run of `target` has restored tickets, prepare its turn directories and worktrees for `action`,
    and commit the result through `loop`.
    """
    if action == "fail":
        return
    with loop.ledger.open_snapshot() as records:
        if not records.count_tickets_by_state(target.run).get("uncertain"):
            return
        restored_tickets = [
            (ticket, task) for ticket, task in records.list_resident_tickets(target.run) if ticket.is_restored
        ]
        if not restored_tickets:
            return
        run, plan = records.get_run(target.run), records.get_plan(target.run)
        descendants = [] if target.ticket is None else records.list_descendant_tickets(run.id, target.ticket)
        descendant_seqs = {descendant.seq for descendant in descendants}
        _rename_unknown_turns(records, run.id, loop.home.runs_directory / run.id)
    runs_checks = action == "accept" and any(
        task.checks
        for ticket, task in restored_tickets
        if target.ticket in (None, ticket.seq) or ticket.seq in descendant_seqs
    )
    # A check that cannot start would fail the ticket, and `retry` would then repeat the accepted work.
    if runs_checks and loop.environment_store.load(run.id) is None:
        raise RequestError(
            "ENVIRONMENT_LOST",
            "the checks need the run's environment, which no backup holds; "
            f"run `watchbill resume {run.id} --refresh-env`, then accept again",
        )
    if run.repository:
        rebuild_result = await asyncio.to_thread(
            _rebuild_worktrees, loop, run, plan, [ticket for ticket, _ in restored_tickets]
        )
        await loop.execute_action(partial(_record_rebuild_result, run.id, rebuild_result))


def _rename_unknown_turns(records: LedgerReader, run_id: str, run_directory: Path) -> None:
    """Rename the turn directories in `run_directory` that were created after the backup, and so are missing
    from `records` for `run_id`.

    Otherwise a new turn with the same ID would adopt the directory.
    """
    turn_counts = {ticket.id: ticket.turn_count for ticket in records.list_tickets(run_id)}
    for path in list(run_directory.glob("*.*")):
        if (match := _TURN_ID_PATTERN.fullmatch(path.name)) and int(match[2]) > turn_counts.get(match[1], 0):
            path.rename(path.with_name(f"{path.name}.before-restore-{time.time_ns()}"))


def _rebuild_worktrees(loop: CommitLoop, run: Run, plan: Plan, tickets: list[Ticket]) -> _RebuildResult:
    rebuild_result = _RebuildResult()

    def rebuild_worktree(worktree_name: str) -> None:
        spec = worktree_paths.get_run_worktree(loop.home, run, plan, worktree_name)
        if not spec.worktree.path.exists():
            worktree_operations.restore_worktree(spec.worktree)
            rebuild_result.rebuilt_worktrees.append(worktree_name)
            preparation.provision_worktree(spec, loop.environment_store.load_shell(run.id))

    with suppress(WatchbillError):  # The ticket's next git step reports the same error.
        rebuild_worktree(RUN_WORKTREE)
        run_worktree = worktree_paths.get_worktree_ref(loop.home, run)
        for ticket in tickets:
            if ticket.merge and ticket.location and ticket.location.worktree:
                worktree_name = ticket.merge.stash_name or ticket.location.worktree
                if not refs.find_branch_tip(
                    run_worktree.refs, worktree_paths.get_worktree_ref(loop.home, run, worktree_name).branch
                ):
                    rebuild_result.tickets_without_branch.append(ticket.seq)
                elif ticket.location.merge_target:
                    rebuild_worktree(worktree_name)
        worktree_operations.require_merged_commit(run_worktree, run.tip)
        rebuild_result.run_tip = worktree_operations.get_tip(run_worktree)
    return rebuild_result


def _record_rebuild_result(run_id: str, rebuild_result: _RebuildResult, engine_state: EngineState) -> None:
    run_context = engine_state.activate_run(run_id)
    run = run_context.run
    assert run.repository
    # A command that is running may have made commits that are yet to be verified.
    if rebuild_result.run_tip not in (None, run.tip or run.repository.base) and not run_context.turns:
        run.tip, run.tip_tree, run.has_changes = rebuild_result.run_tip, None, None
        run_context.save_run()
    for worktree_name in rebuild_result.rebuilt_worktrees if run_context.plan.setup else ():
        worktree_setup.mark_worktree_stale(run_context, worktree_name)
    for seq in rebuild_result.tickets_without_branch:
        if (ticket := run_context.tickets.get(seq)) and ticket.is_restored:
            ticket.merge = None
            apply_outcome(run_context, ticket, StepOutcome.RESET)
            run_context.save_ticket(ticket)
