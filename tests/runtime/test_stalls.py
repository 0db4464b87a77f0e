"""Real agent processes that hang, repeat output, write without limit or ignore SIGTERM."""

import subprocess
import sys

import psutil
import pytest

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)
from watchbill import Engine
from watchbill.execution.process import process_turn, processes
from watchbill.execution.process.monitor import TurnMonitor
from watchbill.execution.process.turn_directory import MAX_LOG_BYTES

FIRST_TURN_ONLY_PREFIX = 'test -e "$WATCHBILL_SESSION" && exec cat; touch "$WATCHBILL_SESSION"; '
"""A script prefix: the rest runs only in a session's first turn, and later turns print their message."""
IDLE_TIMEOUT_SETTINGS = {"idleTimeout": "1s", "maxConcurrency": 8}
needs_io_counters = pytest.mark.skipif(
    not hasattr(psutil.Process, "io_counters"),
    reason="only Linux reports the bytes that a process has written",
)


@pytest.fixture
async def engine(cli_runner, monkeypatch):
    monkeypatch.setattr(processes, "KILL_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(process_turn, "EXIT_TIMEOUT_SECONDS", 0.3)
    async with Engine() as engine:
        yield engine


def list_reason_codes(ticket):
    return [(turn.reason or "").partition(":")[0] for turn in ticket.turns]


async def test_an_idle_agents_process_tree_is_killed_before_its_session_resumes_with_the_reason(
    cli_runner, engine
):
    escape = f"{sys.executable} -c 'import os,time; os.setsid(); time.sleep(600)'"
    cli_runner.set_agent_script(
        "test -e pids && { for p in $(cat pids); do ps -o stat= -p $p | grep -v Z; done >alive; exec cat; }\n"
        f"({escape} & echo $! >> pids); env -i sleep 600 & echo $! >> pids\n"
        "echo $$ >> pids; trap '' TERM; while :; do sleep 1; done"
    )
    (ticket,) = (await engine.run({**IDLE_TIMEOUT_SETTINGS, "tasks": [{"title": "x"}]})).tickets
    assert (ticket.state, list_reason_codes(ticket)) == ("done", ["IDLE_TIMEOUT", ""])
    assert ticket.turns[0].session == ticket.turns[1].session
    assert "no progress" in ticket.output
    assert (len(cli_runner.read_lines("pids")), cli_runner.read_lines("alive")) == (3, [])
    assert "quiet" in [line.event for line in (await engine.why(ticket.id)).history]


async def test_an_agent_that_claims_success_and_hangs_is_never_done(cli_runner, engine):
    cli_runner.set_agent_script("cat >> messages; trap 'exit 0' TERM; echo All tests pass; sleep 600 & wait")
    tasks = [
        {"id": "liar", "maxStalledRestarts": 1, "idleTimeout": "400ms"},
        {"id": "next", "run": "true", "dependencies": "liar"},
    ]
    run = await engine.run(tasks)
    assert (run.state, get_ticket_states(run)) == ("blocked", {"liar": "needs_human", "next": "pending"})
    first, resumed, respawned = (turn.session for turn in run.tickets[0].turns)
    assert first == resumed != respawned
    handoff_summary = (cli_runner.directory / "messages").read_text().partition("## Hand-over")[2]
    assert "All tests pass" in handoff_summary
    assert "messages" in handoff_summary
    assert [item.command for item in await engine.inbox()] == [
        f"watchbill resolve {run.tickets[0].id} accept|fail|resume|retry"
    ]


@pytest.mark.parametrize(
    ("activity", "stalls"),
    [
        ("echo line $n", False),
        ("echo $n > file", False),
        ("mkdir -p deep/er; touch deep/er/file", False),
        ("echo the same line", True),
        ("echo still alive $n", True),
        ("echo line $n >&2", True),
    ],
)
async def test_only_new_content_and_changed_files_are_progress(cli_runner, engine, activity, stalls):
    cli_runner.set_agent_script(
        f"{FIRST_TURN_ONLY_PREFIX} for n in $(seq 12); do {activity}; sleep 0.2; done",
        backend={"heartbeat": "^still alive"},
    )
    (ticket,) = (await engine.run({**IDLE_TIMEOUT_SETTINGS, "tasks": [{"title": "x"}]})).tickets
    assert list_reason_codes(ticket) == (["IDLE_TIMEOUT", ""] if stalls else [""])


@needs_io_counters
async def test_a_server_from_an_earlier_task_does_not_count_as_a_hung_agents_progress(cli_runner, engine):
    cli_runner.set_agent_script("grep -q IDLE_TIMEOUT || sleep 600")
    server = {"id": "serve", "run": "(while :; do echo x >> log; sleep 0.1; done) &"}
    run = await engine.run(
        {**IDLE_TIMEOUT_SETTINGS, "tasks": [server, {"id": "hung", "dependencies": "serve"}]}
    )
    assert list_reason_codes(run.tickets[1]) == ["IDLE_TIMEOUT", ""]


async def test_an_error_in_one_poll_does_not_disable_the_watchdog(cli_runner, engine, monkeypatch):
    original_method = TurnMonitor.sample_progress

    def fail_once(*_):
        monkeypatch.setattr(TurnMonitor, "sample_progress", original_method)
        raise OSError("a transient fault")

    monkeypatch.setattr(TurnMonitor, "sample_progress", fail_once)
    cli_runner.set_agent_script("grep -q IDLE_TIMEOUT || sleep 600")
    assert list_reason_codes(
        (await engine.run({**IDLE_TIMEOUT_SETTINGS, "tasks": [{"id": "hung"}]})).tickets[0]
    ) == ["IDLE_TIMEOUT", ""]


@needs_io_counters
async def test_one_agents_edits_do_not_count_as_a_hung_agents_progress(cli_runner, engine):
    cli_runner.write_file(
        "agents/implement.yaml", {"id": "implement", "child": {"tools": "exec"}}
    )  # Writers would run one at a time.
    cli_runner.set_agent_script(
        "case $WATCHBILL_TASK in editor) until test -e resumed; do echo x >> file; sleep 0.1; done;; *)\n"
        "  grep -q IDLE_TIMEOUT && exec touch resumed; while :; do echo still alive; sleep 0.1; done;; esac"
    )
    run = index_tickets_by_task(
        await engine.run({**IDLE_TIMEOUT_SETTINGS, "tasks": [{"id": "editor"}, {"id": "hung"}]})
    )
    assert (list_reason_codes(run["editor"]), list_reason_codes(run["hung"])) == ([""], ["IDLE_TIMEOUT", ""])


async def test_a_continuously_active_turn_is_killed_at_max_runtime(cli_runner, engine):
    cli_runner.set_agent_script(f"{FIRST_TURN_ONLY_PREFIX} n=0; while :; do echo $((n+=1)); sleep 0.05; done")
    (ticket,) = (await engine.run([{"title": "x", "maxRuntime": "700ms"}])).tickets
    assert list_reason_codes(ticket) == ["RUNTIME_EXCEEDED", ""]


async def test_a_command_has_an_idle_limit_only_if_its_task_sets_one(cli_runner, engine):
    tasks = [
        {"id": "slow", "run": "sleep 1"},
        {"id": "hung", "run": "sleep 600", "idleTimeout": "300ms", "retries": 2},
    ]
    run = await engine.run({"idleTimeout": "200ms", "tasks": tasks})
    assert (get_ticket_states(run), list_reason_codes(run.tickets[1])) == (
        {"slow": "done", "hung": "uncertain"},
        ["IDLE_TIMEOUT"],
    )


async def test_a_long_line_invalid_bytes_and_oversized_stderr_lose_no_result(cli_runner, engine):
    cli_runner.set_agent_script(
        r"head -c 40000000 /dev/zero >&2; "
        r"head -c 20000000 /dev/zero | tr '\0' x; printf '\n\377\376 the result\n'"
    )
    run = await engine.run([{"title": "x"}])
    assert run.tickets[0].output.endswith("x\n�� the result\n")
    assert (
        sum(path.stat().st_size for path in cli_runner.list_turn_directories(run.id)[0].glob("stderr*"))
        < 2 * MAX_LOG_BYTES
    )


async def test_unbounded_output_is_stopped_at_the_limit_and_removed_from_disk(cli_runner, engine):
    run = await engine.run([{"id": "a", "run": "yes", "retries": 3}])
    assert (run.state, list_reason_codes(run.tickets[0])) == ("failed", ["OUTPUT_LIMIT"])
    assert (cli_runner.list_turn_directories(run.id)[0] / "stdout").stat().st_size == 64 * 2**20 + 1


async def test_a_usage_limit_pauses_one_backend_and_work_resumes_automatically(cli_runner, engine):
    other_backends = {
        "other": {
            "type": "command",
            "command": ["sh", "-c", "echo no usage limit here"],
            "quota": "usage limit",
        }
    }
    cli_runner.set_agent_script(
        f"{FIRST_TURN_ONLY_PREFIX} echo usage limit reached >&2; exit 1",
        backend={"quota": "usage limit", "pause": "1s"},
        backends=other_backends,
    )
    run = await engine.run(
        {"maxRetriesPerTask": 0, "tasks": [{"id": "limited"}, {"id": "free", "assignee": "other"}]}
    )
    limited, free = run.tickets
    assert (run.state, list_reason_codes(limited), list_reason_codes(free)) == (
        "done",
        ["USAGE_LIMIT", ""],
        [""],
    )
    assert (limited.turns[1].started - limited.turns[0].ended).total_seconds() >= 0.99


async def test_stop_kills_all_processes_of_the_run_and_no_others(cli_runner, engine):
    cli_runner.set_agent_script(f"{FIRST_TURN_ONLY_PREFIX} touch agent; sleep 600")
    other_run = await engine.submit([{"id": "other", "run": build_barrier_command()}])
    tasks = [
        {"id": "agent"},
        {"id": "command", "run": "trap 'exit 0' TERM; touch command; sleep 600 & wait"},
        {"id": "again", "run": "test -e again || { touch again; sleep 600; }", "idempotent": True},
        {
            "id": "checked",
            "run": "echo once >> effects",
            "checks": "test -e check || { touch check; sleep 600; }",
        },
        {"id": "left", "run": "sleep 600 & touch left"},
        {"id": "backing-off", "run": "test -e go", "retries": 9},
    ]
    run = await engine.submit({"maxConcurrency": 9, "tasks": tasks})
    await wait_until_async(
        lambda: all(
            (cli_runner.directory / name).exists() for name in ("agent", "command", "again", "check", "left")
        )
    )
    with subprocess.Popen(
        ["sleep", "600"], env={"WATCHBILL_RUN": run}, start_new_session=True
    ) as unrelated_process:
        await engine.stop(run)
        assert unrelated_process.poll() is None
        unrelated_process.kill()
    assert (cli_runner.list_processes(run), (await engine.status(run)).state) == ([], "stopped")
    assert cli_runner.list_processes(other_run)
    cli_runner.write_file("go", "")
    resumed = await engine.wait(await engine.resume(run))
    assert {task for task, state in get_ticket_states(resumed).items() if state != "done"} <= {
        "command",
        "backing-off",
    }
    assert (get_ticket_states(resumed)["command"], cli_runner.read_lines("effects")) == (
        "uncertain",
        ["once"],
    )
