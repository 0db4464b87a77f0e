"""Behaviour in a large home: queries are paginated, and pruning does not block other operations."""

import asyncio

import pytest
from sqlalchemy import event

from watchbill import Engine
from watchbill.queries import id_resolution
from watchbill.queries.logs import LogReader
from watchbill.runtime import requests


async def return_task_id(task):
    return task.id


async def list_inbox_tasks(engine, run):
    return [item.task for item in await engine.inbox() if item.run == run]


async def list_logged_tasks(engine, run):
    with engine.open_snapshot() as records:
        lines = list(
            LogReader(engine.home, id_resolution.resolve_reference(records, run)).read_new_lines(records)
        )
    assert all(line.task in line.text for line in lines)
    return [line.task for line in lines]


@pytest.mark.parametrize(("read", "approval"), [(list_inbox_tasks, True), (list_logged_tasks, False)])
async def test_many_tickets_are_read_in_few_queries(cli_runner, monkeypatch, read, approval):
    monkeypatch.setattr(id_resolution, "_PAGE_SIZE", 40)
    names, queries = [f"t{n}" for n in range(100)], []
    async with Engine(functions={"echo": return_task_id}) as engine:
        run = await engine.run([{"id": name, "call": "echo", "approval": approval} for name in names])
        event.listen(engine.ledger.engine, "before_cursor_execute", lambda *_: queries.append(1))
        assert await read(engine, run.id) == names
    assert len(queries) < len(names) / 2


async def test_an_operation_does_not_wait_for_a_prune_and_a_run_retried_meanwhile_is_kept(engine):
    for _ in range(5):
        await engine.run([{"id": "a", "run": "true", "status": "done"}])
    last = await engine.run([{"id": "a", "run": "test -e again && sleep 600; touch again; exit 1"}])
    pruning = asyncio.create_task(engine.send_request(requests.Prune(older_than=0)))
    await asyncio.sleep(0)
    await engine.retry(last.id)
    assert not pruning.done()
    assert (await pruning).id == "5"
    assert [(run.id, run.state) for run in await engine.runs()] == [(last.id, "running")]
