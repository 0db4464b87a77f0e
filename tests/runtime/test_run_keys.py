"""A key matches only an equivalent graph, and stays reserved after its run is pruned."""

import pytest

from watchbill.errors import RequestError
from watchbill.runtime import requests

FIRST_TASK = {"id": "first", "run": "echo first >> effects"}
SECOND_TASK = {"id": "second", "run": "echo second >> effects"}
AGENT_TASK = {"id": "agent", "dependencies": ["first", "second"]}


async def test_a_key_is_rejected_for_a_changed_task_and_the_error_names_the_difference(cli_runner, engine):
    cli_runner.set_agent_script("echo finished")
    run = await engine.run([FIRST_TASK, SECOND_TASK, AGENT_TASK], key="release")
    differences = {
        "checks": {"checks": ["true"]},
        "dependencies": {"dependencies": ["first"]},
        "when": {"when": "true"},
        "approval": {"approval": True},
        "always": {"always": True},
        "idempotent": {"idempotent": True},
        "criteria": {"acceptanceCriteria": ["It works"]},
        "for_each": {"forEach": ["one"]},
        "model": {"model": "large"},
        "limits": {"retries": 7},
        "protect": {"protect": ["tests/"]},
        "requires_changes": {"changes": "optional"},
    }
    for field, change in differences.items():
        with pytest.raises(RequestError, match=f"KEY_IN_USE.*{run.id}.*the {field} of agent"):
            await engine.submit([FIRST_TASK, SECOND_TASK, AGENT_TASK | change], key="release")
    reordered = AGENT_TASK | {"dependencies": ["second", "first"]}
    assert await engine.submit([FIRST_TASK, SECOND_TASK, reordered], key="release") == run.id
    assert sorted(cli_runner.read_lines("effects")) == ["first", "second"]


async def test_a_key_rejoins_a_run_in_a_worktree_unless_its_setup_differs(cli_runner, git, engine):
    graph = {"isolation": "worktree", "setup": "true", "tasks": [FIRST_TASK]}
    run = await engine.run(graph, key="release")
    assert await engine.submit(graph, key="release") == run.id
    with pytest.raises(RequestError, match=r"KEY_IN_USE.*differs in setup"):
        await engine.submit(graph | {"setup": "echo other"}, key="release")


@pytest.mark.parametrize("force", [False, True])
async def test_the_key_of_a_pruned_run_starts_no_new_run(cli_runner, engine, force):
    run = await engine.run([FIRST_TASK], key="release")
    assert (await engine.send_request(requests.Prune(older_than=0, force=force))).id == "1"
    with pytest.raises(RequestError, match=f"KEY_PRUNED.*{run.id}, which ended as done"):
        await engine.submit([FIRST_TASK], key="release")
    assert (cli_runner.read_lines("effects"), await engine.runs()) == (["first"], [])


async def test_a_key_compares_isolation_and_base_as_they_were_requested(cli_runner, git, engine):
    graph = {"isolation": "worktree", "tasks": [FIRST_TASK]}
    run = await engine.run(graph, key="release", base="main")
    git("commit", "--quiet", "--allow-empty", "-m", "Move main")
    assert await engine.submit(graph, key="release", base="main") == run.id
    for base in (None, "main~1"):
        with pytest.raises(RequestError, match=r"KEY_IN_USE.*differs in base"):
            await engine.submit(graph, key="release", base=base)
    with pytest.raises(RequestError, match=r"KEY_IN_USE.*differs in isolation"):
        await engine.submit(graph | {"isolation": "none"}, key="release", base="main")


async def test_a_key_compares_a_missions_model_and_isolation(git, engine, scripted_agents):
    options = {"key": "release", "model": "large", "isolation": "none"}
    run_id = await engine.start_mission("Goal", **options)
    assert await engine.start_mission("Goal", **options) == run_id
    for change, field in (({"model": "small"}, "lead_model"), ({"isolation": None}, "isolation")):
        with pytest.raises(RequestError, match=f"KEY_IN_USE.*differs in {field}"):
            await engine.start_mission("Goal", **options | change)
