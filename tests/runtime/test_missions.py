"""A mission's tools and exported files on a real engine."""

import json

import pytest

from tests.support.scripted_agents import ToolCallError


async def test_a_mission_enforces_its_preconditions_and_checks_and_exports_its_history(
    cli_runner, git, engine, scripted_agents
):
    cli_runner.write_file("README.md", "Read me")
    git("add", "README.md")
    git("commit", "--quiet", "-m", "Add a README")
    run = await engine.start_mission("Make a thing", checks=["test -e thing"])
    lead = await scripted_agents.wait_for_turn("supervisor")
    assert (await lead.call_tool("get_goal"))["request"] == "Make a thing"
    for grounding in (
        [],
        ["shared.txt"],
        ["RUNBOOK.md"],
        [str(cli_runner.home.get_mission_directory(run) / "GOAL.md")],
    ):
        with pytest.raises(ToolCallError, match=r"NOT_GROUNDED.*README.md"):
            await lead.call_tool("start_goal", objective="A thing", grounding=grounding)
    await lead.call_tool(
        "start_goal", objective="A thing", milestones=["Draft"], outOfScope=["Paint"], grounding=["README.md"]
    )
    with pytest.raises(ToolCallError, match="BAD_REQUEST"):
        await lead.call_tool("update_goal", action="resume", revision=1, objective="Something easier")
    with pytest.raises(ToolCallError, match=r"CHECK_FAILED.*test -e thing"):
        await lead.call_tool("update_goal", action="complete", revision=1)
    await lead.call_tool("note", text="Things are hard")
    question = (await lead.call_tool("ask_user", question="How big?", assumption="Small"))["question"]
    assert [item.command for item in await engine.inbox()] == [f"watchbill answer {question} TEXT"]
    await engine.answer(question, "Large")
    await lead.call_tool("agent_implement", prompt="Make it", run_in_background=True)
    worker = await scripted_agents.wait_for_turn("implement")

    await engine.stop(worker.session)
    assert cli_runner.list_processes(run) == []
    await engine.send(run, "Carry on")
    lead = await scripted_agents.wait_for_turn("supervisor")
    assert ("Large" in lead.message, "Carry on" in lead.message) == (True, True)
    lead.end_turn()
    (await scripted_agents.wait_for_turn(worker.session)).end_turn("Made", final_command="touch thing")
    lead = await scripted_agents.wait_for_turn("supervisor")
    assert (await lead.call_tool("get_goal"))["notes"] == ["note: Things are hard", "answer: Large"]
    assert (await lead.call_tool("update_goal", action="complete", revision=1))["status"] == "complete"
    lead.end_turn("I checked it myself.")
    view = await engine.wait(run)
    assert (view.state, "thing" in git("ls-tree", "--name-only", view.branch)) == ("done", True)

    directory = cli_runner.home.get_mission_directory(run)
    assert "Paint" in (directory / "GOAL.md").read_text()
    assert "Things are hard" in (directory / "NOTES.md").read_text()
    assert "Made" in (directory / f"workers/{worker.ticket}.md").read_text()
    log = [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]
    assert {"goal", "question", "answer", "action", "complete"} <= {line["event"] for line in log}
    assert (directory / "REPORT.md").read_text() == (await engine.report(run)).text
    assert "## Landed\n\n- implement" in (directory / "REPORT.md").read_text()
    assert "I checked it myself." in (directory / "REPORT.md").read_text()


async def test_a_graph_report_lists_done_failed_and_blocked_tasks(engine):
    tasks = [
        {"id": "good", "run": "echo fine"},
        {"id": "bad", "run": "echo broke >&2; false"},
        {"id": "ask", "run": "true", "approval": True},
    ]
    text = (await engine.report((await engine.run(tasks)).id)).text
    for expected in (
        "## Done\n\n- good: fine",
        "## Failed\n\n- bad: EXIT_STATUS: exit status 1: broke",
        "watchbill approve",
    ):
        assert expected in text
