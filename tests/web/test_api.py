"""Tests of starting runs, querying and streaming events over HTTP."""

import json

from watchbill.catalog.project import load_project
from watchbill.commands.dispatcher import ENGINE_COMMANDS


async def fetch_all_pages(http, path, **parameters):
    items, cursor = [], {}
    while True:
        page = (await http.get(path, params=parameters | cursor)).json()
        assert len(page["items"]) <= parameters["limit"]
        items += page["items"]
        if page["next"] is None:
            return items
        cursor = {"cursor": page["next"]}


async def read_events_until_done(stream):
    events = []
    async for line in stream.aiter_lines():
        if line.startswith("data:"):
            events.append(event := json.loads(line.removeprefix("data:")))
            if (event["kind"], event["state"]) == ("run", "done"):
                break
    return events


async def test_a_run_starts_from_a_graph_or_its_file_with_the_callers_environment(
    cli_runner, engine, http, monkeypatch
):
    monkeypatch.setenv("STARTERS_KEY", "theirs")
    graph = {
        "inputs": {"x": None},
        "tasks": [{"id": "a", "run": "echo $WATCHBILL_INPUT_X $MINE $STARTERS_KEY"}],
    }
    cli_runner.write_file("graph.json", graph)
    for source in (graph, "graph.json"):
        body = {
            "project": str(cli_runner.directory),
            "graph": source,
            "inputs": {"x": "1"},
            "env": {"MINE": "2"},
        }
        run = (await http.post("/api/runs", json=body)).json()["id"]
        ticket = (await engine.wait(run)).tickets[0]
        assert (await http.get(f"/api/tickets/{ticket.id}/output")).json() == {
            "text": "1 2\n",
            "nextOffset": None,
        }


async def test_a_mission_starts_from_a_goal_and_its_key_is_idempotent(cli_runner, scripted_agents, http):
    body = {"project": str(cli_runner.directory), "goal": "Chart the bay", "wake": "1m", "key": "bay"}
    first_id, second_id = [(await http.post("/api/runs", json=body)).json()["id"] for _ in range(2)]
    assert first_id == second_id
    assert "Chart the bay" in (await scripted_agents.wait_for_turn("supervisor")).message
    assert (await http.get(f"/api/runs/{first_id}/mission")).json()["request"] == "Chart the bay"


async def test_invalid_input_is_rejected_with_a_code(cli_runner, http):
    project = str(cli_runner.directory)
    cycle = [{"id": "a", "run": "true", "dependencies": "a"}, {"id": "b", "rnu": "true"}]
    invalid_response = await http.post("/api/runs", json={"project": project, "graph": cycle})
    assert (invalid_response.status_code, len(invalid_response.json()["errors"]) > 1) == (422, True)
    draft = {"project": project, "revision": "", "changes": {"sandbox": False}}
    responses = [
        ("BAD_REQUEST", await http.post("/api/runs", json={"project": "here", "goal": "x"})),
        ("BAD_REQUEST", await http.post("/api/runs", json={"project": project})),
        ("BAD_REQUEST", await http.post("/api/runs", json={"project": project, "goal": "x", "wake": "soon"})),
        ("BAD_REQUEST", await http.get("/api/runs?cursor=x")),
        ("BAD_REQUEST", await http.get("/api/journal?limit=501")),
        ("NOT_FOUND", await http.get("/api/events?run=abc")),
        ("NOT_FOUND", await http.get("/api/nothing")),
        ("NOT_LIVE", await http.patch("/api/settings", json=draft)),
    ]
    assert [response.json()["code"] for _, response in responses] == [code for code, _ in responses]


async def test_pagination_returns_each_item_once_and_a_large_graph_is_grouped(engine, http):
    tasks = [
        {"id": f"t{index}", "call": "absent", "dependencies": [f"t{index - 20}"] * (index >= 20)}
        for index in range(400)
    ]
    runs = [await engine.submit(graph) for graph in (tasks[:1], tasks[:2], tasks)]
    assert [run["id"] for run in await fetch_all_pages(http, "/api/runs", limit=2)] == runs[::-1]
    path = f"/api/runs/{runs[-1]}"
    assert [task["task"] for task in await fetch_all_pages(http, f"{path}/tickets", limit=150)] == [
        task["id"] for task in tasks
    ]

    nodes = (await http.get(f"{path}/graph")).json()
    assert [sum(node["counts"].values()) for node in nodes] == [80] * 5
    assert [node["needs"] for node in nodes] == [[], *([node["id"]] for node in nodes[:-1])]
    assert len(await fetch_all_pages(http, f"{path}/tickets", stage=0, state="pending", limit=25)) == 60


async def test_the_event_stream_is_live_and_resumes_from_a_cursor(engine, http):
    async with http.stream("GET", "/api/events") as stream:
        run_id = await engine.submit([{"id": "a", "run": "true"}, {"id": "b", "run": "true"}])
        streamed_events = await read_events_until_done(stream)
    assert (
        streamed_events
        == (await fetch_all_pages(http, "/api/journal", run=run_id, limit=3))[: len(streamed_events)]
    )
    resume_headers = {"Last-Event-ID": str(streamed_events[2]["cursor"])}
    async with http.stream("GET", "/api/events?cursor=0", headers=resume_headers) as stream:
        assert await read_events_until_done(stream) == streamed_events[3:]


async def test_openapi_describes_every_operation_and_its_references_resolve(http):
    document = (await http.get("/api/openapi.json")).json()
    assert {f"/operations/{name}" for name in ENGINE_COMMANDS} <= document["paths"].keys()
    referenced_schemas = {
        part.partition('"')[0] for part in json.dumps(document).split("#/components/schemas/")[1:]
    }
    assert referenced_schemas <= document["components"]["schemas"].keys()
    assert "costIsPartial" in document["components"]["schemas"]["RunSummary"]["properties"]


async def test_a_paused_backend_is_in_the_inbox_and_its_command_resumes_it(engine, scripted_agents, http):
    scripted_agents.configure_project(backend={"quota": "usage limit"})
    run = await engine.submit([{"id": "a"}])
    async with http.stream("GET", "/api/changes") as stream:
        (await scripted_agents.wait_for_turn("a")).end_turn("usage limit", final_command="exit 1")
        async for _ in stream.aiter_lines():
            if items := (await http.get("/api/inbox")).json()["items"]:
                break
    assert [(item["kind"], item["id"], item["command"]) for item in items] == [
        ("backend", "mine", f"watchbill resume {run}")
    ]
    await http.post("/operations/resume", json={"id": run})
    await scripted_agents.wait_for_turn("a")
    assert (await http.get("/api/inbox")).json()["items"] == []


async def test_the_team_shows_generations_and_retired_agents_but_no_backends_key(
    cli_runner, engine, scripted_agents, http
):
    scripted_agents.configure_project(backend={"env": {"KEY": "hush"}})
    file = cli_runner.write_file(
        "agents/cook.yaml", {"id": "cook", "description": "Cooks.", "child": {"instructions": "Cook."}}
    )
    old_hash = await engine.publish(load_project(cli_runner.directory))
    file.unlink()
    new_hash = await engine.publish(load_project(cli_runner.directory))
    (project,) = await fetch_all_pages(http, "/api/projects", limit=1)
    team = await http.get("/api/team", params={"project": project})
    assert [entry["generation"] for entry in team.json()["generations"]] == [new_hash, old_hash]
    assert (team.json()["retired"], "hush" in team.text) == (["cook"], False)
    assert (await http.get(f"/api/generations/{old_hash}/diff/{new_hash}")).json()["text"] == "- cook"


async def test_a_missing_function_is_reported_in_the_inbox(engine, http):
    await engine.run([{"id": "a", "run": "true"}, {"id": "b", "call": "absent"}])
    (item,) = (await http.get("/api/inbox")).json()["items"]
    assert item["reason"].startswith("FUNCTION_MISSING: absent is not registered")


async def test_a_wrong_method_or_path_is_rejected_with_a_code(http):
    responses = [await http.get("/operations/stop"), await http.post("/operations")]
    assert [response.json()["code"] for response in responses] == ["BAD_METHOD", "NOT_FOUND"]


async def test_an_invalid_path_or_key_is_rejected_with_a_code(cli_runner, http):
    document = "tasks:\n" + "- run: echo hello\n" * 20
    for fields in (
        {"graph": document},
        {"graph": "a\0b"},
        {"chat": True, "workspace": "/\ud800"},
        {"chat": True, "key": "\udcff"},
    ):
        body = json.dumps({"project": str(cli_runner.directory)} | fields)
        response = await http.post("/api/runs", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code == 400, fields


async def test_the_inbox_lists_a_full_disk(disk, http):
    disk.fill()
    items = (await http.get("/api/inbox")).json()["items"]
    disk.free_space()
    assert [(item["kind"], item["state"]) for item in items] == [("disk", "full")]
