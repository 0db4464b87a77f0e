"""Pruning of old runs. A run that holds the only copy of some work is kept, unless the request sets
`force`.
"""

import asyncio
import time
from contextlib import suppress

from watchbill.commands import run_removal
from watchbill.commands.context import CommandContext
from watchbill.core import discard
from watchbill.core.model.group import Group
from watchbill.core.model.run import ENDED, Run
from watchbill.errors import WatchbillError
from watchbill.git import filesystem
from watchbill.ledger import pruning
from watchbill.ledger.reader import LedgerReader
from watchbill.provisioning import trash
from watchbill.runtime import requests
from watchbill.runtime.commit_loop import CommitLoop
from watchbill.runtime.registry import register_handler
from watchbill.runtime.requests import Accepted

_FORCE_HINT = (
    "`watchbill prune --force` also removes the runs that were kept, including the data listed above."
)


@register_handler(requests.Prune)
async def prune_runs(context: CommandContext, request: requests.Prune) -> Accepted:
    loop, notes, removed_count, cutoff_time = context.loop, [], 0, time.time() - request.older_than
    with context.open_snapshot() as records:
        ended_run_ids = records.list_ended_run_ids()
    for run_id in ended_run_ids:
        await asyncio.sleep(0)  # Acquiring a free lock does not yield to the event loop.
        async with context.locks.acquire(("run", run_id)):
            with context.open_snapshot() as records:
                run = records.try_get_run(run_id)
                if not (run and _can_prune(records, run, cutoff_time)):
                    continue
                contents = run_removal.read_contents(records, run)
            losses = await asyncio.to_thread(run_removal.list_losses, loop.home, contents)
            if losses and not request.force:
                notes += [f"Kept run {run_id}: {loss}" for loss in losses]
                continue
            if run_id in loop.engine_state.runs:
                continue
            try:
                await asyncio.to_thread(run_removal.remove_worktrees, loop.home, run, force=request.force)
            except WatchbillError as error:
                notes += [
                    f"Could not remove all of run {run_id}: {detail}" for detail in (error.message, *losses)
                ]
                continue
            await _delete_run(loop, run_id)
            notes += [f"Removed run {run_id}, although {loss}" for loss in losses]
            removed_count += 1
    if notes and not request.force:
        notes.append(_FORCE_HINT)
    generation_count = pruning.delete_unused_generations(loop.ledger)
    await asyncio.to_thread(run_removal.remove_dangling_ports, loop.home)
    await asyncio.to_thread(trash.empty_trash, loop.home.trash_directory)
    return Accepted(
        str(removed_count),
        (*notes, f"Runs removed: {removed_count}. Generations removed: {generation_count}."),
    )


async def _delete_run(loop: CommitLoop, run_id: str) -> None:
    pruning.delete_run(loop.ledger, run_id)
    await loop.execute_action(lambda engine_state: discard.delete_lead_modes(engine_state, run_id))
    loop.environment_store.delete(run_id)
    home = loop.home
    run_directories = home.runs_directory / run_id, home.get_build_path(home.runs_directory / run_id)
    for directory in (
        *run_directories,
        home.get_mission_directory(run_id),
        home.get_worktree_path(run_id, ""),
    ):
        if directory.exists():
            with suppress(OSError):
                await asyncio.to_thread(filesystem.delete_path, directory)


def _can_prune(records: LedgerReader, run: Run, cutoff_time: float) -> bool:
    if run.state not in ENDED or run.is_active or run.quiesced_at is None or run.quiesced_at > cutoff_time:
        return False
    group_addresses = (
        address for group in records.list_readable_records(Group) for address in (group.lead, *group.members)
    )
    if any(address.run == run.id for address in group_addresses):
        return False
    if run.kind != "chat" or run.is_discarded:
        return True
    return run.lead is not None and records.get_session(run.id, run.lead).archived
