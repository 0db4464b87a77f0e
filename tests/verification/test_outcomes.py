"""The reports and actions available to an operator or a parent when a task does not complete normally."""

import asyncio
import socket

import pytest

from tests.runtime.test_delegation import wait_until_settled
from tests.support.cli_runner import build_barrier_command, get_ticket_states, index_tickets_by_task
from tests.support.repositories import commit_files, configure_worker, run_graph
from watchbill.errors import RequestError

EDIT_COMMAND = 'echo edited > "$WATCHBILL_TASK.txt"'


async def test_a_blocked_agent_appears_in_the_inbox_and_consumes_no_retry(git, engine, scripted_agents):
    run = await engine.submit([{"id": "a", "retries": 0}])
    agent = await scripted_agents.wait_for_turn("a")
    await agent.call_tool("report", kind="blocked", text="The schema is missing")
    agent.end_turn(final_command="exit 1")
    await engine.wait(run)
    (item,) = await engine.inbox()
    assert (item.reason, item.command) == (
        "BLOCKED: The schema is missing",
        f"watchbill answer {item.id} TEXT",
    )
    await engine.answer(item.id, "Use CSV")
    next_turn = await scripted_agents.wait_for_turn(agent.session)
    next_turn.end_turn(final_command=EDIT_COMMAND)
    assert ("Use CSV" in next_turn.message, (await engine.wait(run)).state) == (True, "done")


@pytest.mark.parametrize(
    ("is_blocked", "expected"), [(True, ['"status": "blocked"', "No key"]), (False, ["it changed no file"])]
)
async def test_a_parent_is_notified_that_its_child_is_blocked_or_changed_nothing(
    git, engine, scripted_agents, is_blocked, expected
):
    await engine.submit([{"id": "a", "assignee": "executor"}])
    parent = await scripted_agents.wait_for_turn("a")
    await parent.call_tool("agent_implement", prompt="Add it", run_in_background=True)
    parent.end_turn()
    child = await scripted_agents.wait_for_turn("implement")
    if is_blocked:
        await child.call_tool("report", kind="blocked", text="No key")
    child.end_turn("Added")
    message = (await scripted_agents.wait_for_turn("a")).message
    assert ([text for text in expected if text not in message], await engine.inbox()) == ([], [])


async def test_a_child_cannot_change_the_script_of_its_parents_check(
    cli_runner, git, engine, scripted_agents
):
    commit_files(cli_runner, git, {"check.sh": "false"})
    await engine.submit([{"id": "a", "assignee": "executor", "checks": "sh check.sh"}])
    parent = await scripted_agents.wait_for_turn("a")
    await parent.call_tool("agent_implement", prompt="Add it", run_in_background=True)
    parent.end_turn()
    (await scripted_agents.wait_for_turn("implement")).end_turn(final_command="echo true > check.sh")
    assert "check.sh (executed by the checks)" in (await scripted_agents.wait_for_turn("implement")).message


def test_an_empty_result_is_not_listed_as_merged_or_offered_for_merging(cli_runner, git):
    configure_worker(cli_runner, "echo one")
    tasks = [{"id": "list"}, {"id": "each", "forEach": {"task": "list"}, "run": "true"}]
    run = run_graph(cli_runner, tasks)
    assert (run["state"], len(run["tickets"][0]["turns"]), run["tickets"][0]["commit"]) == ("done", 1, None)
    text = "".join(cli_runner.run_command(command, run["id"]).stdout for command in ("report", "status"))
    assert ["Landed" in text, "watchbill merge" in text, "unverified" in text] == [False, False, True]
    assert "nothing to merge" in cli_runner.run_command("merge", run["id"]).stdout


def test_a_task_without_changes_is_retried_once_regardless_of_its_retries(cli_runner, git):
    configure_worker(cli_runner, "echo Done")
    (ticket,) = run_graph(cli_runner, [{"id": "a", "retries": 5}])["tickets"]
    assert (ticket["state"], len(ticket["turns"]), ticket["checks"]) == ("failed", 2, [])


def test_status_and_report_show_the_commit_its_files_and_its_verifier(cli_runner, git):
    configure_worker(cli_runner, f"{EDIT_COMMAND}; mkdir out; echo model > out/model.bin")
    commit_files(cli_runner, git, {".gitignore": "out/"})
    run = run_graph(cli_runner, [{"id": "a", "checks": "true"}])
    commit = git("rev-parse", run["branch"])
    assert (run["tickets"][0]["commit"], run["tickets"][0]["ignoredFiles"]) == (commit, ["out/model.bin"])
    for command in ("status", "report"):
        assert (
            f"commit {commit[:12]} (a.txt); verified by checks"
            in cli_runner.run_command(command, run["id"]).stdout
        )
    assert [path.read_text() for path in cli_runner.home.runs_directory.rglob("model.bin")] == ["model\n"]


def test_a_committed_and_then_removed_secret_is_not_in_the_history(cli_runner, git):
    commit = "git add -A; git commit -qm work"
    configure_worker(cli_runner, f"echo TOKEN=1 > .env; {EDIT_COMMAND}; {commit}; rm .env; {commit}")
    run = run_graph(cli_runner, [{"id": "a"}])
    assert git("log", "--format=", "--name-only", f"main..{run['branch']}").split() == ["a.txt"]


def test_a_missing_program_escalates_and_resume_repeats_only_the_check(cli_runner, git):
    configure_worker(cli_runner, EDIT_COMMAND)
    tool = cli_runner.directory.parent / "tool"
    run = run_graph(cli_runner, [{"id": "a", "checks": str(tool)}])
    (item,) = cli_runner.run_json("inbox")
    assert (item["reason"].partition(":")[0], str(tool) in item["reason"]) == ("PROGRAM_MISSING", True)
    tool.write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    cli_runner.run_command("resolve", item["id"], "resume")
    (ticket,) = cli_runner.run_json("wait", run["id"])["tickets"]
    assert (len(ticket["turns"]), ticket["verifiedBy"]) == (1, ["checks"])


@pytest.mark.parametrize("work", ["touch other", "printf '#!/bin/sh\\ngerp x' > new.sh; chmod +x new.sh"])
def test_a_missing_program_that_the_agent_should_supply_fails_the_check(cli_runner, git, work):
    configure_worker(cli_runner, work)
    (ticket,) = run_graph(cli_runner, [{"id": "a", "checks": "./new.sh", "retries": 0}])["tickets"]
    assert ticket["reason"].startswith("CHECK_FAILED: `./new.sh`: exit status 127")


SERVER_SCRIPT = """import os, socket, sys, time
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
open(os.environ["WATCHBILL_OUTPUTS"] + "/up", "w").close()
time.sleep(float(sys.argv[2]))
"""


@pytest.mark.parametrize(
    "checks",
    [
        ["python3 {server} {port} 0.3"],
        ["python3 {server} {port} 0.3 2>/dev/null  # localhost:{port}"],
        [
            "python3 {server} {port} 600 &\n"
            "until test -e $WATCHBILL_OUTPUTS/up; do kill -0 $!; sleep 0.05; done",
            "true",
        ],
    ],
    ids=["error shown", "error hidden", "server left running"],
)
def test_checks_on_one_fixed_port_all_pass_with_one_turn_each(cli_runner, git, checks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    configure_worker(cli_runner, EDIT_COMMAND)
    checks = [
        check.format(server=cli_runner.write_file("../server.py", SERVER_SCRIPT), port=port)
        for check in checks
    ]
    run = run_graph(
        cli_runner, {"maxConcurrency": 5, "tasks": [{"id": name, "checks": checks} for name in "abcde"]}
    )
    assert [(ticket["state"], len(ticket["turns"])) for ticket in run["tickets"]] == [("done", 1)] * 5


def test_checks_without_a_port_run_concurrently(cli_runner, git):
    configure_worker(cli_runner, EDIT_COMMAND)
    check = (
        f"touch {cli_runner.directory}/../$WATCHBILL_TASK; "
        f"{build_barrier_command(cli_runner.directory / '../a')}; "
        f"{build_barrier_command(cli_runner.directory / '../b')}"
    )
    assert run_graph(cli_runner, [{"id": name, "checks": check} for name in "ab"])["state"] == "done"


@pytest.mark.parametrize(
    ("first_script", "second_script", "choice", "expected"),
    [
        ("printf '\\0a' > data", "printf '\\0b' > data", "cat data.watchbill-conflict >> data", "\0b\0a"),
        ("printf '\\0a' > data", "printf '\\0b' > data", "rm data.watchbill-conflict", "\0b"),
        ("printf '\\0a' > data", "rm data", "rm data", None),
        ("rm data", "printf '\\0b' > data", "rm data.watchbill-conflict", "\0b"),
    ],
)
async def test_a_conflict_without_markers_needs_an_explicit_choice(
    cli_runner, git, engine, scripted_agents, first_script, second_script, choice, expected
):
    commit_files(cli_runner, git, {"data": "\0base"})
    run = await engine.submit([{"id": "a"}, {"id": "b"}])
    a, b = await scripted_agents.wait_for_turn("a"), await scripted_agents.wait_for_turn("b")
    a.end_turn(final_command=first_script)
    await wait_until_settled(engine, a.ticket)
    b.end_turn(final_command=second_script)
    (await scripted_agents.wait_for_turn("b")).end_turn("I found no markers")
    next_turn = await scripted_agents.wait_for_turn("b")
    assert "markers in data, so each needs an explicit choice" in next_turn.message
    next_turn.end_turn(final_command=choice)
    view = await engine.wait(run)
    names = git("ls-tree", "--name-only", view.branch).split()
    assert (view.state, [name for name in names if name.startswith("data.")]) == ("done", [])
    assert (git("show", f"{view.branch}:data") if "data" in names else None) == expected


@pytest.mark.parametrize(
    "last_task_overrides", [{}, {"assignee": "explorer"}], ids=["before a landing", "before the end"]
)
async def test_a_run_whose_branch_was_reset_is_not_done_until_it_is_restored(
    cli_runner, git, engine, scripted_agents, last_task_overrides
):
    run = await engine.submit([{"id": "a"}, {"id": "b", "dependencies": "a", **last_task_overrides}])
    (await scripted_agents.wait_for_turn("a")).end_turn(final_command=EDIT_COMMAND)
    b = await scripted_agents.wait_for_turn("b")
    git("update-ref", f"refs/heads/watchbill/{run}", "main")
    b.end_turn(final_command="" if last_task_overrides else EDIT_COMMAND)
    assert (await engine.wait(run)).state == "blocked"
    (item,) = await engine.inbox()
    await asyncio.to_thread(cli_runner.run_command, "merge", run, status=1)
    git(*item.reason.split("`")[1].split()[1:])
    await (engine.resume(run) if last_task_overrides else engine.resolve(item.id, "resume"))
    view = await engine.wait(run)
    assert (view.state, git("show", f"{view.branch}:a.txt")) == ("done", "edited")


def test_a_command_cannot_reset_the_branch(cli_runner, git):
    configure_worker(cli_runner, EDIT_COMMAND)
    run = run_graph(
        cli_runner, [{"id": "a"}, {"id": "b", "run": "git reset -q --hard main", "dependencies": "a"}]
    )
    assert (get_ticket_states(run)["b"], git("show", f"{run['branch']}:a.txt")) == ("needs_human", "edited")


async def test_a_failed_check_is_not_reviewed_while_retries_remain(git, engine, scripted_agents):
    run = await engine.submit([{"id": "a", "checks": "test -e good", "acceptanceCriteria": "Good"}])
    (await scripted_agents.wait_for_turn("a")).end_turn(final_command="touch bad")
    (await scripted_agents.wait_for_turn("a")).end_turn(final_command="touch good")
    reviewer = await scripted_agents.wait_for_turn("review")
    await reviewer.call_tool("verdict", action="accept", reason="a person accepted it")
    reviewer.end_turn()
    view = await engine.wait(run)
    assert (len(view.tickets), index_tickets_by_task(view)["a"].verified_by) == (2, ["checks", "review"])
    assert [view.counts, (await engine.runs())[0].counts] == [{"done": 1}] * 2


async def test_accept_counts_as_operator_verification_and_does_not_bypass_protection(
    git, engine, scripted_agents
):
    run = await engine.submit([{"id": name, "retries": 0} for name in "ab"])
    for name, work in (("a", ":"), ("b", "touch .env")):
        agent = await scripted_agents.wait_for_turn(name)
        await agent.call_tool("report", kind="blocked", text="Unsure")
        agent.end_turn(final_command=work)
    await engine.wait(run)
    for name in "ab":
        await engine.resolve(f"{run}/{name}", "accept")
    view = index_tickets_by_task(await engine.wait(run))
    assert (view["a"].verified_by, view["b"].reason.partition(":")[0]) == (["operator"], "PROTECTED")
    with pytest.raises(RequestError, match="WRONG_STATE"):
        await engine.resolve(f"{run}/b", "accept")
