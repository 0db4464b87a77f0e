"""Graphs of real commands and scripted agents, on an engine in this process."""

import os
import subprocess
import time
from contextlib import AsyncExitStack

import pytest

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)
from watchbill import Engine
from watchbill.errors import RequestError
from watchbill.execution.process import background_processes
from watchbill.execution.process.turn_directory import MAX_LOG_BYTES, TurnDirectory


async def test_tasks_run_concurrently_up_to_the_limit(cli_runner, engine):
    barrier_command = "touch $WATCHBILL_TASK; " + "; ".join(build_barrier_command(name) for name in "abc")
    run = await engine.run(
        {"maxConcurrency": 3, "tasks": [{"id": name, "run": barrier_command} for name in "abc"]}
    )
    assert run.state == "done"


async def test_inputs_are_passed_to_commands_as_variables_and_to_prompts_as_text(cli_runner, engine):
    cli_runner.set_agent_script("cat")
    injection_text = "$(touch pwned) '\"\n{{ inputs.v }}"
    tasks = [
        {"id": "say", "run": 'printf %s "$WATCHBILL_INPUT_V"'},
        {"id": "tell", "title": "Use {{ inputs.v }}"},
    ]
    run = index_tickets_by_task(
        await engine.run({"inputs": {"v": None}, "tasks": tasks}, inputs={"v": injection_text})
    )
    assert run["say"].output == injection_text
    assert injection_text in run["tell"].output
    assert not (cli_runner.directory / "pwned").exists()


async def test_five_megabytes_of_binary_output_reach_the_next_task_unchanged(cli_runner, engine):
    content = b"'\"$HOME `x` \\n\r\n\xff\x00" * 300_000
    (cli_runner.directory / "sent").write_bytes(content)
    cli_runner.set_agent_script('cat > brief; cp "$WATCHBILL_OUTPUTS/make" seen-by-agent')
    await engine.run(
        [
            {"id": "make", "run": "cat sent"},
            {"id": "command", "run": 'cp "$WATCHBILL_OUTPUTS/make" seen-by-command', "dependencies": "make"},
            {"id": "agent", "dependencies": "make"},
        ]
    )
    assert (
        (cli_runner.directory / "seen-by-command").read_bytes()
        == content
        == (cli_runner.directory / "seen-by-agent").read_bytes()
    )
    prompt = (cli_runner.directory / "brief").read_text()
    assert len(prompt) < 32_000
    assert ".outputs/make" in prompt


async def test_an_agent_receives_its_prompt_persona_and_ids(cli_runner, engine):
    cli_runner.write_file("notes.txt", "from the notes")
    cli_runner.set_agent_script(
        'cat; cat "$WATCHBILL_PERSONA"; env | grep -e ^WATCHBILL_ -e ^OWN=', backend={"env": {"OWN": "1"}}
    )
    task = {
        "title": "T",
        "description": "D",
        "acceptanceCriteria": ["Is good"],
        "reviewer": False,
        "context": "notes.txt",
        "checks": "true",
    }
    run = await engine.run([task])
    (ticket,) = run.tickets
    (turn,) = ticket.turns
    for expected in (
        "# T\n\nD\n",
        "- Is good",
        "from the notes",
        f"turn {turn.id}",
        "# Role",
        f"WATCHBILL_RUN={run.id}",
        f"WATCHBILL_TICKET={ticket.id}",
        f"WATCHBILL_SESSION={turn.session}",
        f"WATCHBILL_TURN={turn.id}",
        "WATCHBILL_AGENT=implement",
        "OWN=1",
    ):
        assert expected in ticket.output


async def test_a_failed_checks_output_is_sent_to_the_same_session(cli_runner, engine):
    cli_runner.set_agent_script(
        'if grep -q "2 of 3 tests fail"; then touch mended; fi',
        checks={"tests": "test -e mended || { echo $((1+1)) of 3 tests fail; false; }"},
    )
    (ticket,) = (await engine.run([{"title": "Mend it", "checks": "tests"}])).tickets
    assert ticket.state == "done"
    assert [check.outcome for check in ticket.checks] == ["failed", "completed"]
    assert ticket.turns[0].session == ticket.turns[1].session


async def test_a_run_keeps_its_pinned_generation_after_its_files_are_deleted(cli_runner, engine):
    cli_runner.write_file(
        "agents/poet.yaml",
        {"id": "poet", "description": "d", "child": {"instructions": "First", "tools": "read"}},
    )
    cli_runner.set_agent_script('cat "$WATCHBILL_PERSONA"')
    graph = cli_runner.write_file(
        "graph.json",
        [
            {"id": "wait", "run": build_barrier_command()},
            {"id": "poem", "assignee": "poet", "dependencies": "wait"},
        ],
    )
    run = await engine.submit(graph)
    for path in (graph, cli_runner.directory / "agents/poet.yaml", cli_runner.directory / "watchbill.yaml"):
        path.unlink()
    cli_runner.write_file("go", "")
    assert index_tickets_by_task(await engine.wait(run))["poem"].output.startswith("First\n")


async def test_a_missing_program_is_rejected_before_anything_runs(cli_runner, engine):
    cli_runner.set_agent_script("", backend={"command": ["no-such-program"]})
    with pytest.raises(RequestError, match="PROGRAM_MISSING"):
        await engine.run([{"title": "x"}])
    assert await engine.runs() == []


async def test_a_deleted_workspace_fails_the_task_with_launch_failed(cli_runner, engine):
    (cli_runner.directory / "work").mkdir()
    tasks = [{"id": "a", "run": "rmdir ../work"}, {"id": "b", "run": "true", "dependencies": "a"}]
    assert "LAUNCH_FAILED" in index_tickets_by_task(await engine.run(tasks, workspace="work"))["b"].reason


async def test_the_environment_is_stored_privately_until_the_run_is_done(cli_runner, engine, monkeypatch):
    monkeypatch.setenv("API_KEY", "shell-secret")
    cli_runner.set_agent_script(build_barrier_command(), backend={"env": {"OTHER": "backend-secret"}})
    run = await engine.submit([{"title": "x"}])
    await wait_until_async(lambda: cli_runner.list_processes(run))
    secret_files = [
        file_path
        for file_path in cli_runner.home.path.rglob("*")
        if file_path.is_file() and b"-secret" in file_path.read_bytes()
    ]
    assert [(path.parent, os.stat(path).st_mode & 0o777) for path in secret_files] == [
        (cli_runner.home.secrets_directory, 0o600)
    ]
    cli_runner.write_file("go", "")
    await engine.wait(run)
    assert not secret_files[0].exists()


async def test_retry_keeps_the_first_environment_unless_asked_to_refresh_it(cli_runner, engine, monkeypatch):
    monkeypatch.setenv("API_KEY", "bad")
    run = await engine.run([{"id": "a", "run": 'test "$API_KEY" = good'}])
    monkeypatch.setenv("API_KEY", "good")
    assert (await engine.wait(await engine.retry(run.id))).state == "failed"
    assert (await engine.wait(await engine.retry(run.id, refresh_env=True))).state == "done"


async def test_a_background_server_serves_later_tasks_and_is_killed_when_the_run_ends(cli_runner, engine):
    tasks = [
        {"id": "serve", "run": "sleep 600 & echo $!"},
        {"id": "use", "run": "kill -0 $(cat $WATCHBILL_OUTPUTS/serve)", "dependencies": "serve"},
    ]
    run = await engine.run(tasks)
    assert (get_ticket_states(run), cli_runner.list_processes(run.id)) == (
        {"serve": "done", "use": "done"},
        [],
    )


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_commands_background_server_cannot_fill_the_disk(cli_runner, monkeypatch, restarts):
    monkeypatch.setattr(background_processes, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(background_processes, "MAX_STDOUT_BYTES", 1000)
    output_command = (
        f"head -c 5000 /dev/zero; head -c {MAX_LOG_BYTES + 1} /dev/zero >&2; touch flooded; sleep 600"
    )
    tasks = [
        {"id": "serve", "run": f"echo up; ({build_barrier_command('flood')}; {output_command}) &"},
        {"id": "use", "run": f"touch using; {build_barrier_command('end')}", "dependencies": "serve"},
    ]
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(Engine())
        run = await engine.submit(tasks)
        await wait_until_async((cli_runner.directory / "using").exists)
        if restarts:
            await stack.aclose()
            engine = await stack.enter_async_context(Engine())
        [turn] = (await engine.status(run)).tickets[0].turns
        directory = TurnDirectory(cli_runner.home.get_turn_directory(run, turn.id))
        cli_runner.write_file("flood", "")
        await wait_until_async((cli_runner.directory / "flooded").exists)
        await wait_until_async(
            lambda: (directory.get_file_size("stdout"), directory.get_file_size("stderr")) == (1001, 0)
        )
        cli_runner.write_file("end", "")
        assert (await engine.wait(run)).tickets[0].output.strip() == "up"


async def test_a_server_started_by_a_condition_with_an_empty_environment_cannot_fill_the_disk(
    cli_runner, engine, monkeypatch
):
    monkeypatch.setattr(background_processes, "POLL_INTERVAL_SECONDS", 0.05)
    output_command = f"{build_barrier_command()}; head -c {MAX_LOG_BYTES + 1} /dev/zero; sleep 600"
    tasks = [
        {"id": "serve", "run": "true", "when": f"env -i sh -c '{output_command}' &"},
        {"id": "ask", "run": "true", "approval": True, "dependencies": "serve"},
    ]
    run = await engine.run(tasks)
    condition_directory = TurnDirectory(cli_runner.list_turn_directories(run.id)[0])
    cli_runner.write_file("go", "")
    await wait_until_async(lambda: condition_directory.get_file_size("stderr.earlier"))
    assert condition_directory.get_file_size("stderr") == 0


async def test_an_engine_is_not_idle_while_it_must_truncate_a_servers_output(engine):
    tasks = [
        {"id": "serve", "run": "sleep 600 &"},
        {"id": "ask", "run": "true", "approval": True, "dependencies": "serve"},
    ]
    assert (await engine.run(tasks)).state == "blocked"
    quiesced_at = time.monotonic()
    assert await wait_until_async(lambda: engine.idle_seconds < time.monotonic() - quiesced_at - 0.5)


async def test_ids_may_be_prefixes_and_an_ambiguous_one_lists_the_candidates(cli_runner, engine):
    run = await engine.run([{"id": f"n{index}", "run": "true"} for index in range(17)])
    ticket = run.tickets[3]
    for reference in (ticket.id[:8], ticket.id.upper(), f"{run.id[:8]}/n3", ticket.turns[0].id):
        assert (await engine.why(reference)).id == ticket.id
    first_characters = [ticket.id[0] for ticket in run.tickets]
    with pytest.raises(RequestError, match=r"AMBIGUOUS_ID.*ticket \w+, ticket"):
        await engine.why(max(first_characters, key=first_characters.count))
    with pytest.raises(RequestError, match="NOT_FOUND"):
        await engine.why("%")


async def test_output_is_complete_when_a_program_opens_dev_stdout(cli_runner, engine):
    run = await engine.run([{"id": "a", "run": "echo first; echo second > /dev/stdout; echo third"}])
    assert run.tickets[0].output == "first\nsecond\nthird\n"


async def test_a_killed_command_is_uncertain_and_has_no_surviving_child_process(cli_runner, engine):
    run = await engine.run([{"id": "a", "run": "sleep 600 & kill -9 $$", "retries": 1}])
    assert (get_ticket_states(run), len(run.tickets[0].turns), cli_runner.list_processes(run.id)) == (
        {"a": "uncertain"},
        1,
        [],
    )


async def test_an_external_daemon_that_runs_a_job_for_a_turn_is_not_killed(cli_runner, engine):
    daemon = (
        f"{build_barrier_command('marker')}; env WATCHBILL_MARKER=$(cat marker) sh "
        "-c 'touch working; exec sleep 600' & sleep 600"
    )
    with subprocess.Popen(daemon, shell=True, start_new_session=True) as process:
        await engine.run(
            [
                {
                    "id": "a",
                    "run": f"echo $WATCHBILL_MARKER > m; mv m marker; {build_barrier_command('working')}",
                }
            ]
        )
        assert process.poll() is None
        os.killpg(process.pid, 9)


@pytest.mark.parametrize("mess", ["true", "mkdir $O/folder", 'rm -r $O; ln -s "$PWD/own" $O'])
async def test_only_the_output_copies_are_deleted_when_a_turn_ends(cli_runner, engine, mess):
    cli_runner.write_file("own/a", "the user's")
    reader = {"id": "b", "run": f"O=$WATCHBILL_OUTPUTS; cat $O/a; {mess}", "dependencies": "a"}
    run = await engine.run([{"id": "a", "run": "echo first"}, reader])
    copies = TurnDirectory(
        cli_runner.home.get_turn_directory(run.id, run.tickets[1].turns[0].id)
    ).outputs_directory
    assert run.tickets[1].output.strip() == "first"
    assert copies.is_symlink() or not list(copies.glob("*"))
    assert (cli_runner.directory / "own/a").read_text() == "the user's"
