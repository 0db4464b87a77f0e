import asyncio
import subprocess
import sys
import threading
import time

import pytest

from tests.support.cli_runner import get_ticket_states, index_tickets_by_task, wait_until_async
from watchbill import Engine, Graph, connect
from watchbill.errors import RequestError, UnavailableError


def build_task_chain(*names):
    return [
        {"id": name, "call": name, "dependencies": list(names[:index][-1:])}
        for index, name in enumerate(names)
    ]


async def test_functions_receive_inputs_and_outputs_and_a_sync_function_runs_in_a_thread(cli_runner):
    async def convert_to_uppercase(task):
        return task.outputs["fetch"].upper() + task.inputs["mark"]

    def describe_call(task):
        return {
            "task": task.id,
            "seen": dict(task.outputs),
            "main": threading.current_thread() is threading.main_thread(),
        }

    tasks = [{"id": "fetch", "run": "printf hi"}, *build_task_chain("fetch", "shout", "measure", "last")[1:]]
    functions = {
        "shout": convert_to_uppercase,
        "measure": describe_call,
        "last": lambda task: asyncio.sleep(0, task.outputs["measure"]["task"]),
    }
    async with Engine(functions=functions) as engine:
        run = await engine.run(Graph.model_validate({"inputs": {"mark": "!"}, "tasks": tasks}))
    assert [ticket.output for ticket in run.tickets] == [
        "hi",
        "HI!",
        {"task": "measure", "seen": {"shout": "HI!"}, "main": False},
        "measure",
    ]


class UnprintableError(Exception):
    def __str__(self):
        raise self

    def raise_in_thread(self, task):
        raise self

    async def raise_on_event_loop(self, task):
        raise self


@pytest.mark.parametrize(
    ("function", "reason", "turns"),
    [
        (UnprintableError().raise_in_thread, "EXCEPTION: UnprintableError", 2),
        (UnprintableError().raise_on_event_loop, "EXCEPTION: UnprintableError", 2),
        (lambda task: 1 / 0, "EXCEPTION: ZeroDivisionError", 2),
        (lambda task: sys.exit("\udcff"), "EXCEPTION: SystemExit", 2),
        (lambda task: object(), "BAD_RESULT", 1),
    ],
)
async def test_a_failing_function_fails_its_task_and_not_the_engine(cli_runner, function, reason, turns):
    async with Engine(functions={"f": function}) as engine:
        (ticket,) = (await engine.run([{"id": "a", "call": "f", "retries": 1}])).tickets
    assert (ticket.reason[: len(reason)], len(ticket.turns)) == (reason, turns)


async def test_a_task_with_an_unregistered_function_waits_and_reports_the_reason(cli_runner):
    async with Engine() as engine:
        run = await engine.run(build_task_chain("later"))
    assert (run.state, get_ticket_states(run)) == ("blocked", {"later": "ready"})
    assert "later is not registered" in run.tickets[0].reason
    async with Engine(functions={"later": lambda task: "here"}) as engine:
        assert (await engine.wait(run.id)).tickets[0].output == "here"


async def test_a_key_returns_the_existing_run_and_is_rejected_for_another_graph(cli_runner):
    calls = []
    async with Engine(functions={"f": calls.append}) as engine:
        runs = await asyncio.gather(*(engine.run(build_task_chain("f"), key="k") for _ in range(3)))
        with pytest.raises(RequestError, match="KEY_IN_USE"):
            await engine.run({"inputs": {"v": "2"}, "tasks": build_task_chain("f")}, key="k")
    assert (len({run.id for run in runs}), len(calls)) == (1, 1)


SCRIPT = """
import asyncio, os, sys
from watchbill import Engine

def work(task):
    with open("effects", "a") as file:
        print(task.id, file=file)
    if task.id == "second" and sys.argv[1] == "crash":
        os.kill(os.getpid(), 9)

async def main():
    tasks = [{"id": "first", "call": "work"},
             {"id": "second", "call": "work", "dependencies": "first", "idempotent": %s}]
    async with Engine(functions={"work": work}) as engine:
        print((await engine.run(tasks, key="nightly")).state)

asyncio.run(main())
"""


@pytest.mark.parametrize(("idempotent", "state", "effects"), [(False, "blocked", 2), (True, "done", 3)])
def test_restarting_a_crashed_script_repeats_only_idempotent_tasks(cli_runner, idempotent, state, effects):
    script = cli_runner.write_file("script.py", SCRIPT % idempotent)
    assert subprocess.run([sys.executable, script, "crash"]).returncode == -9
    assert subprocess.check_output([sys.executable, script, "again"], text=True).strip() == state
    assert cli_runner.read_lines("effects") == ["first", "second", "second"][:effects]


async def test_a_stopped_function_is_uncertain_even_if_it_returns(cli_runner):
    started_task_ids = []

    def return_when_stopping(task):
        started_task_ids.append(task.id)
        while not task.stopping:
            time.sleep(0.01)
        return "half done"

    async def sleep_until_cancelled(task):
        started_task_ids.append(task.id)
        await asyncio.sleep(600)

    async with Engine(
        functions={"cooperative": return_when_stopping, "sleeper": sleep_until_cancelled}
    ) as engine:
        run_id = await engine.submit([*build_task_chain("cooperative"), *build_task_chain("sleeper")])
        await wait_until_async(lambda: len(started_task_ids) == 2)
        assert set(get_ticket_states(await engine.status(await engine.stop(run_id))).values()) == {
            "uncertain"
        }


async def test_a_second_engine_on_one_home_does_not_become_a_writer(cli_runner):
    async with Engine():
        with pytest.raises(UnavailableError, match="ENGINE_RUNNING"):
            await Engine().__aenter__()


async def test_connect_has_the_same_api_and_its_idle_engine_exits_for_an_embedded_engine(cli_runner):
    async with connect() as client:
        run = await client.run([{"id": "a", "run": "echo there"}])
    async with Engine() as engine:
        assert index_tickets_by_task(await engine.status(run.id))["a"].output == "there\n"
