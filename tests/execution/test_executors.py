"""Tests of the specs that executors receive, and of the timeouts and cancellation of their git commands."""

import gc
from types import FunctionType, ModuleType

import psutil

from tests.support.cli_runner import wait_until_async
from watchbill import Engine
from watchbill.core.model.engine_state import EngineState
from watchbill.core.model.run import Run
from watchbill.core.model.run_context import RunContext
from watchbill.execution.process.processes import is_alive
from watchbill.execution.turn_spec_builder import TurnSpecBuilder
from watchbill.git import cancellation, command

EVERY_GIT_STEP = {
    "setup": "true",
    "tasks": [
        {"id": "gate", "run": "true", "approval": True},
        {"id": "agent", "checks": "true", "when": "true", "dependencies": "gate"},
        {"id": "command", "run": "touch made", "checks": "true", "dependencies": "agent"},
        {"id": "failing", "run": "touch stray; false", "retries": 0, "dependencies": "command"},
    ],
}


def collect_reachable_types(root):
    """Return the types of all objects reachable from `root` through attributes, items and closures, but not
    module globals.
    """
    visited, pending = {}, [root]
    while pending:
        value = pending.pop()
        if id(value) not in visited and not isinstance(value, type | ModuleType):
            visited[id(value)] = value
            pending += (
                (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
            )
    return set(map(type, visited.values()))


async def test_no_spec_refers_to_the_engines_state(cli_runner, git, monkeypatch):
    types_by_kind, build_spec = {}, TurnSpecBuilder.build_spec

    def record_spec(builder, run_context, turn, **options):
        spec = build_spec(builder, run_context, turn, **options)
        assert spec.turn is not turn
        types_by_kind.setdefault(turn.kind, set()).update(collect_reachable_types(spec))
        return spec

    monkeypatch.setattr(TurnSpecBuilder, "build_spec", record_spec)
    cli_runner.set_agent_script("touch new")
    tasks = [{"id": "a", "checks": "true"}, {"id": "b", "run": "true"}, {"id": "c", "call": "work"}]
    async with Engine(functions={"work": lambda call: "result"}) as engine:
        assert (await engine.run(tasks)).state == "done"
    assert {kind: types & {RunContext, EngineState, Run} for kind, types in types_by_kind.items()} == {
        kind: set() for kind in ("agent", "run", "call", "shell", "chore")
    }


async def test_every_git_command_of_a_run_can_be_cancelled(cli_runner, git, engine, monkeypatch):
    scopes_by_command, run_git_process = [], command.run_git_process

    def record_scope(arguments, *other_arguments):
        scopes_by_command.append((arguments[0], cancellation.current_scope.get()))
        return run_git_process(arguments, *other_arguments)

    cli_runner.set_agent_script("touch new")
    run = await engine.run(EVERY_GIT_STEP)
    monkeypatch.setattr(command, "run_git_process", record_scope)
    await engine.approve(run.id)
    run = await engine.wait(run.id)
    assert [ticket.state for ticket in run.tickets] == ["done", "done", "done", "failed"]
    assert {"read-tree", "status", "commit-tree"} <= {name for name, _ in scopes_by_command}
    assert [name for name, scope in scopes_by_command if scope is None] == []


async def test_a_git_step_that_times_out_is_killed_and_resumed_without_repeating_work(
    cli_runner, git, engine, monkeypatch, tmp_path
):
    pid_file = tmp_path / "filter.pid"
    git("config", "--global", "filter.slow.clean", f"echo $$ > {pid_file}; sleep 600")
    cli_runner.write_file(".git/info/attributes", "*.dat filter=slow\n")
    cli_runner.set_agent_script(f"echo once >> {tmp_path}/effects; echo x > a.dat")
    run_id = await engine.submit([{"id": "a"}])
    process = psutil.Process(int(await wait_until_async(lambda: pid_file.exists() and pid_file.read_text())))
    with monkeypatch.context() as patch:
        patch.setattr(cancellation, "TIMEOUT_SECONDS", 0.5)
        (ticket,) = (await engine.wait(run_id)).tickets
    assert ticket.reason.startswith("GIT_FAILED")
    assert "did not finish within 0.5 s" in ticket.reason
    await wait_until_async(lambda: not is_alive(process))
    git("config", "--global", "filter.slow.clean", "cat")
    run = await engine.wait(await engine.resolve(ticket.id, "resume"))
    assert (run.state, git("show", f"{run.branch}:a.dat")) == ("done", "x")
    assert (tmp_path / "effects").read_text() == "once\n"


async def test_a_function_does_not_inherit_the_git_scope_of_the_turn_before_it(cli_runner):
    async def has_git_scope(call):
        return cancellation.current_scope.get() is not None

    tasks = [{"id": "a", "run": "true"}, {"id": "b", "call": "probe", "dependencies": "a"}]
    async with Engine(functions={"probe": has_git_scope}) as engine:
        run = await engine.run(tasks)
    assert run.tickets[1].output is False
