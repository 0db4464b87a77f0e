"""Tests of the query API and the dashboard with a PostgreSQL ledger."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import expect

from tests.support.cli_runner import TIMEOUT_SECONDS
from watchbill.home import DATABASE_URL_VARIABLE


@pytest.fixture(autouse=True)
def shared_ledger(database, monkeypatch, home):
    monkeypatch.setenv(DATABASE_URL_VARIABLE, database)


async def test_every_list_paginates_and_the_dashboard_follows_a_run(
    cli_runner, engine, scripted_agents, http, page
):
    assert "PostgreSQL" in engine.ledger.location
    tasks = [{"id": f"t{index}", "run": "true", "dependencies": "gate"} for index in range(13)]
    failed_run = (await engine.run([{"id": "a", "run": r"printf 'a\0b' >&2; exit 1"}])).id
    run = await engine.submit(
        {"name": "voyage", "tasks": [{"id": "gate", "run": "true", "approval": True}, *tasks]}
    )
    await engine.wait(run)
    sessions = [await engine.new_session(agent) for agent in ("implement", "explorer")]

    async def fetch_field_values(path, field, **parameters):
        values, cursor = [], {}
        while cursor is not None:
            body = (await http.get(f"/api/{path}", params={"limit": 1} | parameters | cursor)).json()
            values += [item[field] for item in body["items"]]
            cursor = body["next"] and {"cursor": body["next"]}
        return values

    assert (await fetch_field_values("runs", "id"))[-2:] == [run, failed_run]
    assert failed_run not in await fetch_field_values("runs", "id", unfinished=True)
    assert await fetch_field_values("sessions", "id") == sessions[::-1]
    assert await fetch_field_values(f"runs/{run}/tickets", "task", state="pending") == [
        task["id"] for task in tasks
    ]
    assert "failed" in await fetch_field_values("journal", "state", run=failed_run)
    assert await fetch_field_values("journal", "cursor", cursor=2**62) == []
    assert (await http.get("/api/projects")).json()["items"] == [str(cli_runner.directory)]
    assert 'watchbill_tickets{state="pending"} 13' in (await http.get("/metrics")).text

    await page.get_by_role("link", name="voyage").click()
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".node")).to_contain_text(["done", "13/13"])


@pytest.mark.slow
async def test_concurrent_readers_do_not_exhaust_the_connection_pool(engine, http):
    run = (await engine.run([{"id": "a", "run": "true", "approval": True}])).id

    async def read_tickets():
        return [(await http.get(f"/api/runs/{run}/tickets")).status_code for _ in range(3)]

    async def pause_run():
        return [(await http.post("/operations/pause", json={"id": run})).status_code for _ in range(10)]

    async with asyncio.timeout(TIMEOUT_SECONDS), AsyncExitStack() as streams:
        for _ in range(25):
            await streams.enter_async_context(http.stream("GET", "/api/events"))
        status_lists = await asyncio.gather(pause_run(), *(read_tickets() for _ in range(60)))
    assert {status for statuses in status_lists for status in statuses} == {200}
