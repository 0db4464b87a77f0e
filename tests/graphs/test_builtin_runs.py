"""The built-in graphs that branch, loop and nest, run by script agents in a repository."""

import pytest

from tests.support.cli_runner import get_ticket_states
from watchbill.errors import RequestError

ACCEPT_COMMAND = """watchbill tool verdict '{"action": "accept", "reason": "Fine."}'"""
CLEAN_REVIEW = """echo '{"clean": true, "findings": []}'"""
FAILED_REVIEW = """echo '{"clean": false, "findings": ["A typo"]}'"""


@pytest.mark.parametrize(
    ("kind", "branch", "expected_result"),
    [("bug", "fix", "Did fix."), ("feature", "feature", "Did build."), ("question", "answer", "Did answer.")],
)
def test_triage_runs_only_the_selected_branch(cli_runner, git, kind, branch, expected_result):
    cli_runner.set_agent_script(f"""case $WATCHBILL_AGENT:$WATCHBILL_TASK in
        explorer:triage) echo '{{"kind": "{kind}", "summary": "Export."}}'; exit;;
        review:*) {ACCEPT_COMMAND};;
        implement:*) echo changed > export;;
    esac; echo "Did $WATCHBILL_TASK." """)
    arguments = ("run", "triage", "--input", "issue=Export", "--input", "check=test -s export")
    run = cli_runner.run_json(*arguments, status=3 if kind == "feature" else 0)
    if kind == "feature":
        assert get_ticket_states(run)["feature/build"] == "needs_human"
        cli_runner.run_command("approve", run["id"])
        run = cli_runner.run_json("wait", run["id"])
    states = get_ticket_states(run)
    expected_states = dict.fromkeys(("fix", "feature", "answer"), "skipped") | {branch: "done"}
    assert {name: states[name] for name in expected_states} == expected_states
    assert expected_result in cli_runner.run_command("logs", f"{run['id']}/result").stdout


def test_polish_fixes_findings_until_a_review_is_clean(cli_runner, git):
    cli_runner.set_agent_script(f"""case $WATCHBILL_TASK in
        audit) if grep -qs 2 fixes && grep -q typo "$WATCHBILL_OUTPUTS/previous.audit"
            then {CLEAN_REVIEW}; else {FAILED_REVIEW}; fi;;
        fix) echo "$WATCHBILL_ITERATION" >> fixes;;
    esac""")
    run = cli_runner.run_json("run", "polish", "--input", "scope=Everything")
    states = get_ticket_states(run)
    assert [states[f"polish@{iteration}/fix"] for iteration in (1, 2, 3)] == ["done", "done", "skipped"]
    assert git("show", f"{run['branch']}:fixes").split() == ["1", "2"]


def test_migrate_runs_its_steps_in_order_for_each_package(cli_runner, git):
    cli_runner.set_agent_script(
        'echo "$WATCHBILL_TASK" >> "$WATCHBILL_ITEM/file"; echo "Moved $WATCHBILL_ITEM"'
    )
    for name in ("a", "b c"):
        cli_runner.write_file(f"packages/{name}/file", "old\n")
    git("add", "packages")
    git("commit", "-qm", "Add packages")
    inputs = {
        "change": "Renew",
        "check": 'grep change "$WATCHBILL_ITEM/file"',
        "then": "Document it",
        "finish": 'echo finish >> "$WATCHBILL_ITEM/file"',
    }
    run = cli_runner.run_json(
        "run", "migrate", *(f"--input={name}={value}" for name, value in inputs.items())
    )
    assert (
        git("grep", "-h", ".", run["branch"], "--", "packages").split()
        == ["old", "change", "then", "finish"] * 2
    )
    assert "Moved packages/b c/" in cli_runner.run_command("logs", f"{run['id']}/migrate[2]/result").stdout


async def test_a_run_pins_an_included_file_and_its_key_rejects_an_edit(cli_runner, engine):
    part = cli_runner.write_file("part.yaml", "- {id: write, run: echo original >> effects}")
    graph = [{"id": "part", "graph": str(part), "approval": True}]
    run = await engine.run(graph, key="release")
    assert await engine.submit(graph, key="release") == run.id
    part.write_text("- {id: write, run: echo edited >> effects}")
    with pytest.raises(RequestError, match=r"KEY_IN_USE.*the graph of part"):
        await engine.submit(graph, key="release")
    await engine.approve(run.id)
    await engine.wait(run.id)
    assert cli_runner.read_lines("effects") == ["original"]
