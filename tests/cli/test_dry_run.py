from tests.support.cli_runner import get_ticket_states, index_tickets_by_task

GRAPH = """
maxConcurrency: 3
tasks:
  - {id: list, run: touch ran}
  - {id: each, title: 'Move {{ item }}', forEach: {task: list}, checks: touch ran}
  - {id: judged, acceptanceCriteria: Is fine, dependencies: each}
  - {id: publish, run: touch ran, approval: true, dependencies: judged}
"""
SCRIPT = """
list: [{output: "a\\nb\\nc"}]
each[1]: [hang, {output: second try}]
each[2]: [{quota: 3h}, {output: later}]
publish: [crash]
"""


def test_a_dry_run_shows_order_concurrency_and_prompts_without_side_effects(cli_runner, git):
    cli_runner.write_file("graph.yaml", GRAPH)
    stdout = cli_runner.run_command("run", "graph.yaml", "--rehearse").stdout
    assert stdout.startswith("Dry run")
    assert all(
        expected in stdout
        for expected in ("# Move first item", "(2 at once)", "# Review: judged", "publish: done")
    )
    assert (git("status", "--porcelain"), git("branch"), cli_runner.home.path.exists()) == (
        "?? graph.yaml",
        "* main",
        False,
    )


def test_a_script_makes_tasks_hang_crash_or_hit_a_quota_on_a_simulated_clock(cli_runner):
    cli_runner.write_file("graph.yaml", GRAPH)
    run = cli_runner.run_json(
        "run", "graph.yaml", "--rehearse", "--script", cli_runner.write_file("script.yaml", SCRIPT), status=3
    )
    tickets = index_tickets_by_task(run)
    assert (run["rehearsal"], get_ticket_states(run)["publish"], tickets["each"]["output"][:2]) == (
        True,
        "uncertain",
        ["second try", "later"],
    )
    assert [tickets[f"each[{index}]"]["turns"][0]["reason"].split(":")[0] for index in (1, 2)] == [
        "IDLE_TIMEOUT",
        "USAGE_LIMIT",
    ]
    assert run["timeline"][-1]["at"] > 3 * 3600
