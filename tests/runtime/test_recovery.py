"""An engine's recovery from the turns, ledger and disk state that a previous engine left."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.cli_runner import (
    build_barrier_command,
    get_ticket_states,
    index_tickets_by_task,
    wait_until_async,
)
from watchbill import Engine, connect
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.process import turn_directory as turn_directory_module
from watchbill.execution.process.shim import Shim
from watchbill.execution.process.turn_directory import TurnDirectory
from watchbill.runtime.effect_runner import EffectRunner
from watchbill.runtime.engine_lock import is_home_locked

SIDE_EFFECT_TASK = {
    "id": "a",
    "run": f"echo effect >> effects; {build_barrier_command()}; echo result",
    "retries": 3,
}
DEPENDENT_TASK = {"id": "b", "run": 'cat "$WATCHBILL_OUTPUTS/a"', "dependencies": "a"}


async def create_running_turn(cli_runner, tasks=(SIDE_EFFECT_TASK, DEPENDENT_TASK)):
    async with Engine() as engine:
        run = await engine.submit(list(tasks))
        await wait_until_async(lambda: cli_runner.read_lines("effects"))
    return run, cli_runner.list_turn_directories(run)[0]


async def create_finished_turn(cli_runner):
    run, directory = await create_running_turn(cli_runner)
    cli_runner.write_file("go", "")
    await wait_until_async(lambda: not cli_runner.list_processes(run))
    return run, directory


async def create_unlaunched_turn(cli_runner, monkeypatch):
    cli_runner.write_file("go", "")
    with monkeypatch.context() as patch:
        patch.setattr(EffectRunner, "run_effects", lambda *_, **__: None)
        async with Engine() as engine:
            run = await engine.submit([SIDE_EFFECT_TASK])
    return run, cli_runner.list_turn_directories(run)[0]


async def finish_run(run):
    async with Engine() as engine:
        return await engine.wait(run)


def execute_sql(cli_runner, statement, *arguments):
    with closing(sqlite3.connect(cli_runner.home.ledger_path)) as connection, connection:
        return connection.execute(statement, arguments).fetchall()


async def test_a_running_turn_is_adopted(cli_runner):
    run, _ = await create_running_turn(cli_runner)
    async with Engine() as engine:
        assert get_ticket_states(await engine.status(run))["a"] == "running"
        cli_runner.write_file("go", "")
        assert index_tickets_by_task(await engine.wait(run))["b"].output == "result\n"
    assert cli_runner.read_lines("effects") == ["effect"]


async def test_a_turn_that_ended_while_the_engine_was_down_is_collected(cli_runner):
    run, _ = await create_finished_turn(cli_runner)
    view = index_tickets_by_task(await finish_run(run))
    assert (view["b"].output, view["a"].turns[0].evidence, cli_runner.read_lines("effects")) == (
        "result\n",
        "exit status",
        ["effect"],
    )


@pytest.mark.parametrize(
    "removed", ["exit", "stdout", "exit claim", "exit claim stdin stdout stderr", "*", "."]
)
async def test_with_its_evidence_removed_a_turn_is_uncertain_and_not_repeated(cli_runner, removed):
    run, directory = await create_finished_turn(cli_runner)
    for pattern in removed.split():
        shutil.rmtree(directory) if pattern == "." else [path.unlink() for path in directory.glob(pattern)]
    view = await finish_run(run)
    assert (view.state, get_ticket_states(view), cli_runner.read_lines("effects")) == (
        "blocked",
        {"a": "uncertain", "b": "pending"},
        ["effect"],
    )
    assert "Files changed since the turn started: effects, go" in view.tickets[0].reason


async def test_an_unstarted_turn_is_replaced_and_a_late_shim_cannot_start_it(cli_runner, monkeypatch):
    run, directory = await create_unlaunched_turn(cli_runner, monkeypatch)
    (ticket,) = (await finish_run(run)).tickets
    assert [(turn.outcome, turn.evidence) for turn in ticket.turns] == [
        ("unstarted", "claim"),
        ("completed", "exit status"),
    ]
    (directory / "stdin").touch()
    late_shim = Shim(
        TurnDirectory(directory),
        ["touch", "late"],
        os.environ,
        cli_runner.directory,
        output_mode="result",
        on_exit=lambda: None,
    )
    await wait_until_async(lambda: late_shim.has_exited)
    late_shim.release_process()
    assert (cli_runner.read_lines("effects"), (cli_runner.directory / "late").exists()) == (["effect"], False)


@pytest.mark.parametrize("change", ["reboot", "copy"])
async def test_a_missing_claim_is_inconclusive_after_a_reboot_or_in_a_copy_of_the_home(
    cli_runner, monkeypatch, change
):
    run, directory = await create_unlaunched_turn(cli_runner, monkeypatch)
    if change == "reboot":
        monkeypatch.setattr(turn_directory_module, "_read_boot_id", lambda: "another boot")
    else:
        shutil.copytree(directory.rename(directory.with_name("original")), directory)
    assert (get_ticket_states(await finish_run(run)), cli_runner.read_lines("effects")) == (
        {"a": "uncertain"},
        [],
    )


async def test_when_only_the_shim_dies_the_turn_becomes_uncertain_after_its_process_exits(cli_runner):
    async with Engine() as engine:
        run = await engine.submit([SIDE_EFFECT_TASK])
        await wait_until_async(lambda: cli_runner.read_lines("effects"))
        os.kill(TurnDirectory(cli_runner.list_turn_directories(run)[0]).read_shim_pid(), signal.SIGKILL)
        await engine.run([{"id": "meanwhile", "run": "sleep 0.5"}])
        assert get_ticket_states(await engine.status(run)) == {"a": "running"}
        cli_runner.write_file("go", "")
        (ticket,) = (await engine.wait(run)).tickets
        assert (ticket.state, "Last output: result" in ticket.reason) == ("uncertain", True)
        accepted = await engine.wait(await engine.resolve(ticket.id, "accept"))
    assert (accepted.state, accepted.tickets[0].output, cli_runner.read_lines("effects")) == (
        "done",
        "result\n",
        ["effect"],
    )


async def create_uncertain_run_with_evidence(cli_runner):
    run, directory = await create_finished_turn(cli_runner)
    hidden = (directory / "exit").rename(directory / "hidden")
    assert (await finish_run(run)).state == "blocked"
    hidden.rename(directory / "exit")
    return run


async def test_viewing_a_run_reconciles_it_with_late_evidence_without_starting_the_engine(cli_runner):
    run = await create_uncertain_run_with_evidence(cli_runner)
    async with connect() as client:
        assert get_ticket_states(await client.status(run)) == {"a": "done", "b": "ready"}
    assert not is_home_locked(cli_runner.home)
    assert (await finish_run(run)).state == "done"


async def test_an_operator_retry_does_not_repeat_work_that_has_since_proved_complete(cli_runner):
    run = await create_uncertain_run_with_evidence(cli_runner)
    async with Engine() as engine:
        with pytest.raises(RequestError, match="is done"):
            await engine.resolve(f"{run}/a", "retry")
        assert ((await engine.wait(run)).state, cli_runner.read_lines("effects")) == ("done", ["effect"])


@pytest.fixture
def small_disk(cli_runner):
    cli_runner.home.path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "none", cli_runner.home.path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield cli_runner.home.path
    subprocess.run(["umount", "--lazy", cli_runner.home.path], check=True)


async def test_a_full_disk_rejects_submissions_loses_nothing_and_recovers(cli_runner, small_disk):
    async def fill_disk(task):
        subprocess.run(f"cat /dev/zero > {small_disk}/filler", shell=True, capture_output=True)
        return "kept" * 100_000

    async with Engine(functions={"fill": fill_disk}) as engine:
        run = await engine.submit(
            [{"id": "a", "call": "fill"}, {**DEPENDENT_TASK, "run": "wc -c < $WATCHBILL_OUTPUTS/a"}]
        )
        await wait_until_async((small_disk / "filler").exists)
        for graph in ([{"id": "refused", "run": "touch ran"}], [{"id": "refused", "call": "fill"}]):
            with pytest.raises(UnavailableError, match="COMMIT_FAILED"):
                await engine.submit(graph)
        assert get_ticket_states(await engine.status(run)) == {"a": "running", "b": "pending"}
        (small_disk / "filler").unlink()
        assert index_tickets_by_task(await engine.wait(run))["b"].output.strip() == "400000"
        assert (len(await engine.runs()), (cli_runner.directory / "ran").exists()) == (1, False)


async def test_a_failed_commit_launches_no_turn_and_is_retried(cli_runner):
    async with Engine() as engine:
        run = await engine.submit([SIDE_EFFECT_TASK, DEPENDENT_TASK])
        await wait_until_async(lambda: cli_runner.read_lines("effects"))
        execute_sql(
            cli_runner, "CREATE TRIGGER broken BEFORE INSERT ON journal BEGIN SELECT RAISE(ABORT, 'no'); END"
        )
        cli_runner.write_file("go", "")
        await wait_until_async(lambda: not cli_runner.list_processes(run))
        with pytest.raises(UnavailableError, match="COMMIT_FAILED"):
            await engine.stop(run)
        assert get_ticket_states(await engine.status(run)) == {"a": "running", "b": "pending"}
        execute_sql(cli_runner, "DROP TRIGGER broken")
        view = await engine.wait(run)
    assert (view.state, [len(ticket.turns) for ticket in view.tickets]) == ("done", [1, 1])


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE tickets SET body = x'00' WHERE run = ? AND seq = 0",
        "DELETE FROM tickets WHERE run = ? AND seq = 0",
        "UPDATE turns SET body = '{}' WHERE run = ?",
        "UPDATE sessions SET body = 'null' WHERE run = ?",
        "UPDATE runs SET body = '' WHERE id = ?",
    ],
)
async def test_a_corrupt_record_quarantines_only_its_own_run_until_it_is_reset(cli_runner, damage):
    cli_runner.set_agent_script(SIDE_EFFECT_TASK["run"])
    run, _ = await create_running_turn(cli_runner, [{"id": "a"}, DEPENDENT_TASK])
    execute_sql(cli_runner, damage, run)
    async with Engine() as engine:
        healthy = await engine.run([{"id": "other", "run": "true"}])
        assert healthy.state == "done"
        for operation in (engine.status, engine.wait, engine.resume):
            with pytest.raises(UnavailableError, match=f"DAMAGED_RECORD.*watchbill reset {run}"):
                await operation(run)
        assert [item.command for item in await engine.inbox()] == [f"watchbill reset {run}"]
        assert [summary.state for summary in await engine.runs()] == ["done", "blocked"]
        with pytest.raises(RequestError, match="NOT_DAMAGED"):
            await engine.reset(healthy.id)
        view = await engine.wait(await engine.reset(run))
        assert (view.state, cli_runner.list_processes(run), cli_runner.read_lines("effects")) == (
            "stopped",
            [],
            ["effect"],
        )
        cli_runner.write_file("go", "")
        # A ticket whose own records are intact is resumed, as after any stop.
        if "runs" not in damage:
            await engine.resolve(run, "accept")
        assert (await engine.wait(await engine.resume(run))).state == "done"


async def test_a_reset_keeps_the_result_of_an_intact_finished_ticket(cli_runner):
    run, _ = await create_finished_turn(cli_runner)
    execute_sql(cli_runner, "UPDATE tickets SET body = '' WHERE seq = 1")
    async with Engine() as engine:
        view = await engine.wait(await engine.reset(run))
    assert (get_ticket_states(view), view.tickets[0].output) == ({"a": "done", "b": "uncertain"}, "result\n")


async def test_a_process_that_replaced_its_environment_is_still_adopted_and_stopped(cli_runner):
    command = "echo effect >> effects; exec env -i /bin/sleep 600"
    run, _ = await create_running_turn(cli_runner, [{"id": "a", "run": command, "idempotent": True}])
    for process in cli_runner.list_processes(run):
        if "sleep" not in process.cmdline()[0]:
            process.kill()
    async with Engine() as engine:
        await engine.run([{"id": "meanwhile", "run": "sleep 0.5"}])
        assert (len(cli_runner.list_processes(run)), cli_runner.read_lines("effects")) == (1, ["effect"])
        await engine.stop(run)
    assert cli_runner.list_processes(run) == []


async def test_a_run_with_a_corrupt_plan_is_reset_to_failed(cli_runner):
    run, _ = await create_running_turn(cli_runner)
    execute_sql(cli_runner, "UPDATE tasks SET body = ''")
    async with Engine() as engine:
        await engine.reset(run)
        assert (
            [summary.state for summary in await engine.runs()],
            await engine.inbox(),
            cli_runner.list_processes(run),
        ) == (
            ["failed"],
            [],
            [],
        )
