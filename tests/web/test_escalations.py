"""Tests of reviewer escalations on the dashboard."""

from playwright.async_api import expect


async def test_an_escalated_ticket_can_be_accepted_as_well_as_answered(engine, scripted_agents, page):
    run = await engine.submit([{"id": "paint", "acceptanceCriteria": "Is shipshape"}])
    (await scripted_agents.wait_for_turn("paint")).end_turn()
    reviewer = await scripted_agents.wait_for_turn("review")
    await reviewer.call_tool("verdict", action="escalate", reason="A matter of taste")
    reviewer.end_turn()

    await expect(page.get_by_label("Your answer")).to_be_visible()
    await page.get_by_role("button", name="Accept").click()
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert (await engine.wait(run)).state == "done"
