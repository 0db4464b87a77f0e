"""Tests that engine commands block only on commands for the same run, idempotency key or schedule."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from tests.support.cli_runner import build_barrier_command, wait_until_async
from watchbill.catalog.project import load_project
from watchbill.commands.locks import KeyedLock
from watchbill.errors import RequestError
from watchbill.runtime import requests
from watchbill.schedules.recurrence import Recurrence
from watchbill.schedules.schedule import ScheduleTarget

ISOLATED_GRAPH = {"isolation": "worktree", "tasks": [{"id": "a", "run": "true"}]}
ENDLESS_GRAPH = [{"id": "a", "run": build_barrier_command("never")}]


@pytest.fixture
def blocked_submission(cli_runner, engine, git, tmp_path):
    """A context manager factory: on entry a submission is blocked in its checkout, and on exit it has
    returned.
    """
    started_path, release_path = tmp_path / "started", tmp_path / "release"
    cli_runner.write_file(".gitattributes", "shared.txt filter=barrier\n")
    cli_runner.write_file("watchbill.yaml", "")
    git("add", ".")
    git("commit", "--quiet", "-m", "Add a filter")
    git(
        "config",
        "--global",
        "filter.barrier.smudge",
        f"touch {started_path}; {build_barrier_command(release_path)}; cat",
    )

    @asynccontextmanager
    async def block_submission(**options):
        submission = asyncio.create_task(engine.submit(ISOLATED_GRAPH, **options))
        try:
            await wait_until_async(lambda: started_path.exists() or submission.done())
            yield submission
            assert not submission.done()
        finally:
            release_path.touch()
            await submission

    return block_submission


async def test_a_checkout_does_not_delay_commands_on_other_runs(engine, blocked_submission):
    other_run_id = await engine.submit(ENDLESS_GRAPH)
    async with blocked_submission() as submission:
        await engine.stop(other_run_id)
        assert (await engine.status(other_run_id)).state == "stopped"
        assert (await engine.run([{"id": "a", "run": "true"}], key="other")).state == "done"
        assert (await engine.send_request(requests.Prune(older_than=0))).id == "1"
    assert (await engine.wait(submission.result())).state == "done"


async def test_a_submission_with_the_same_key_rejoins_the_run_that_is_being_checked_out(
    cli_runner, engine, blocked_submission
):
    async with blocked_submission(key="nightly") as first_submission:
        second_submission = asyncio.create_task(engine.submit(ISOLATED_GRAPH, key="nightly"))
        await asyncio.sleep(0)
    run_id = first_submission.result()
    assert await second_submission == run_id
    assert (
        [run.id for run in await engine.runs()]
        == list(cli_runner.home.list_runs_with_worktrees())
        == [run_id]
    )


async def test_a_run_does_not_revert_settings_that_were_published_during_its_checkout(
    cli_runner, engine, blocked_submission
):
    async with blocked_submission():
        cli_runner.write_file("watchbill.yaml", {"maxParallelWorkers": 3})
        new_settings = load_project(cli_runner.directory).live_settings
        await engine.perform(requests.Configure(project=str(cli_runner.directory), live=new_settings))
    with engine.open_snapshot() as records:
        assert records.get_project(str(cli_runner.directory)).live == new_settings


async def test_only_one_of_two_concurrent_schedules_with_the_same_name_is_added(cli_runner, engine):
    target = ScheduleTarget(graph=str(cli_runner.write_file("graph.json", ENDLESS_GRAPH)))
    calendar = Recurrence(zone="UTC", at=time.time() + 3600)
    name, error = await asyncio.gather(
        *(engine.add_schedule("nightly", target, calendar) for _ in range(2)), return_exceptions=True
    )
    assert (name, error.code) == ("nightly", "SCHEDULE_EXISTS")


async def test_a_command_that_waited_for_prune_raises_not_found(engine):
    run_id = (await engine.run([{"id": "a", "run": "false"}])).id
    prune_task = asyncio.create_task(engine.send_request(requests.Prune(older_than=0)))
    for _ in range(2):  # `prune` yields once before it takes the run's lock.
        await asyncio.sleep(0)
    with pytest.raises(RequestError, match="NOT_FOUND"):
        await engine.retry(run_id)
    assert (await prune_task).id == "1"


async def test_keys_that_are_requested_in_opposite_orders_do_not_deadlock():
    locks, events = KeyedLock(), []
    keys = [("run", "a"), ("run", "b")]

    async def hold_locks(name, ordered_keys):
        async with locks.acquire(*ordered_keys):
            events.append(f"{name} enters")
            await asyncio.sleep(0)
            events.append(f"{name} exits")

    async with locks.acquire(*keys):
        holders = asyncio.gather(hold_locks("first", keys), hold_locks("second", keys[::-1]))
        await asyncio.sleep(0)
    await holders
    assert events == ["first enters", "first exits", "second enters", "second exits"]
