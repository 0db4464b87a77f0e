"""Measure every feature through each interface that offers it, at several sizes, in milliseconds.

`uv run benchmarks/interfaces.py [FEATURE ...] [--sizes 10 10000] [--rounds 3]`

A size is the number of tasks in a run. The home also has a tenth as many sessions, schedules, agents and
changed files, and a hundredth as many groups, workspaces and runs for `prune`. All interfaces use one daemon.
HTTP lists return their first page. `turns.py` measures process turns.
"""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
from mcp import Client, StdioServerParameters

from watchbill import Engine, connect
from watchbill.catalog.lint import STANDARD_SECTIONS
from watchbill.catalog.project import load_project
from watchbill.client.daemon_control import ensure_engine, stop_engine
from watchbill.runtime import requests
from watchbill.schedules.recurrence import Recurrence
from watchbill.schedules.schedule import ScheduleTarget

WATCHBILL = [sys.executable, "-m", "watchbill"]
INTERFACES = ("cli", "python", "http", "mcp")
Feature = namedtuple("Feature", (*INTERFACES, "before"), defaults=[None] * 4)
"""One feature. `cli`, `http` and `mcp` are command templates with attributes of the `set_up_state` namespace
in braces. The other fields are functions of that namespace.
"""
DAILY = Recurrence(zone="UTC", every=86400, since=time.time())


def build_control_feature(verb, target, before, **fields):
    """Return the feature for the control command `verb` with the arguments `fields`.

    `target` is the state attribute that holds a run or ticket id. `before` is the setup coroutine function,
    or None.
    """
    return Feature(
        " ".join([verb, f"{{{target}}}", *fields.values()]),
        lambda state: getattr(state.client, verb)(getattr(state, target), *fields.values()),
        " ".join([f"POST /operations/{verb} id={{{target}}}", *map("=".join, fields.items())]),
        f"stop id={{{target}}}" if verb == "stop" else None,
        before,
    )


async def resume_run(state):
    await state.client.wait_until_quiescent(await state.client.resume(state.blocked_run))


async def pause_run(state):
    await resume_run(state)
    await state.client.pause(state.blocked_run)


async def select_unapproved_ticket(state):
    await resume_run(state)
    state.ticket = f"{state.blocked_run}/{next(state.approval_indexes)}"


async def fail_next_ticket(state):
    await select_unapproved_ticket(state)
    await state.client.resolve(state.ticket, "fail")


async def finish_new_run(state):
    Path("edited.yaml").write_text(graph_text := Path("done.yaml").read_text())
    state.new_run = (await state.client.run("edited.yaml")).id
    Path("edited.yaml").write_text(graph_text + "- {id: added, run: 'true'}\n")


async def undo_merge(state):
    run_git("reset", "--hard", "start")


async def toggle_agent_enabled(state):
    state.enabled = "true" if getattr(state, "enabled", None) == "false" else "false"


async def stop_missions(state):
    """Stop the missions of earlier rounds through `state.client`, since they would otherwise compete for
    CPU.
    """
    for run in await state.client.runs():
        if run.kind == "mission":
            await state.client.wait_until_quiescent(await state.client.stop(run.id))


async def submit_prunable_runs(state):
    for _ in range(max(1, state.size // 100)):
        await state.client.submit([{"id": str(n), "run": "true", "status": "done"} for n in range(100)])


FEATURES = {
    "validate": Feature("validate done.yaml", mcp="validate graph=done.yaml"),
    "compile": Feature(
        "compile --project {team}", lambda state: state.client.publish(load_project(state.team))
    ),
    "lint": Feature("lint --project {team}"),
    "generations": Feature(
        "generations list --project {team}", lambda state: state.client.list_generations(state.team)
    ),
    "generation": Feature(
        "generations show {generation}",
        lambda state: state.client.get_generation(state.generation),
        "GET /api/generations/{generation}",
    ),
    "config-get": Feature("config get --project {team}"),
    "config-set": Feature(
        "config set agents.a0.enabled {enabled} --project {team}", before=toggle_agent_enabled
    ),
    "team": Feature("team --project {team}", http="GET /api/team?project={team}"),
    "import": Feature("import tasks.md --out {scratch}/{new}"),
    "rehearse": Feature("run layers.yaml --rehearse"),
    "submit": Feature(
        "run done.yaml --detach",
        lambda state: state.client.submit("done.yaml"),
        "POST /api/runs project={project} graph=done.yaml",
        "submit_graph graph=done.yaml",
    ),
    "run": Feature("run done.yaml", lambda state: state.client.run("done.yaml")),
    "mission": Feature(
        "mission Go --detach",
        lambda state: state.client.start_mission("Go"),
        "POST /api/runs project={project} goal=Go",
        "start_mission goal=Go",
        before=stop_missions,
    ),
    "wait": Feature(
        "wait {done_run}", lambda state: state.client.wait(state.done_run), mcp="wait id={done_run}"
    ),
    "runs": Feature("status", lambda state: state.client.runs(), "GET /api/runs", "list_runs"),
    "status": Feature(
        "status {done_run}",
        lambda state: state.client.status(state.done_run),
        "GET /api/runs/{done_run}/tickets",
        "status id={done_run}",
    ),
    "why": Feature(
        "why {blocked_run}", lambda state: state.client.why(state.blocked_run), "GET /api/why/{blocked_run}"
    ),
    "why-ticket": Feature(
        "why {done_run}/1", lambda state: state.client.why(f"{state.done_run}/1"), "GET /api/why/{last}"
    ),
    "logs": Feature("logs {done_run}", http="GET /api/transcripts/{done_run}"),
    "report": Feature(
        "report {done_run}",
        lambda state: state.client.report(state.done_run),
        "GET /api/runs/{done_run}/report",
        "report id={done_run}",
    ),
    "diff": Feature("diff {branched}", http="GET /api/diff/{branched}"),
    "merge": Feature("merge {branched}", before=undo_merge),
    "inbox": Feature("inbox", lambda state: state.client.inbox(), "GET /api/inbox", "inbox"),
    "answer": build_control_feature("answer", "asker", resume_run, text="yes"),
    "approve": build_control_feature("approve", "ticket", select_unapproved_ticket),
    "resolve": build_control_feature("resolve", "ticket", select_unapproved_ticket, action="fail"),
    "retry": build_control_feature("retry", "ticket", fail_next_ticket),
    "pause": build_control_feature("pause", "blocked_run", resume_run),
    "resume": build_control_feature("resume", "blocked_run", pause_run),
    "stop": build_control_feature("stop", "blocked_run", resume_run),
    "amend": Feature(
        "amend {new_run}",
        lambda state: state.client.amend(state.new_run),
        "POST /api/runs/{new_run}/amend graph={project}/edited.yaml",
        before=finish_new_run,
    ),
    "drop": Feature(
        "drop {new_run}/a",
        lambda state: state.client.drop(f"{state.new_run}/a"),
        "POST /operations/drop id={new_run}/a",
        before=finish_new_run,
    ),
    "discard": Feature(
        "discard {new_run} --yes",
        lambda state: state.client.discard(state.new_run),
        "POST /operations/discard id={new_run}",
        before=finish_new_run,
    ),
    "usage": Feature("usage", lambda state: state.client.get_usage(), "GET /api/usage"),
    "limits": Feature("limits show", lambda state: state.client.limits(), "GET /api/limits"),
    "sessions": Feature("sessions", lambda state: state.client.sessions(), "GET /api/sessions"),
    "session-new": Feature(
        "sessions new", lambda state: state.client.new_session(), "POST /api/runs project={project} chat=true"
    ),
    "send": build_control_feature("send", "session", None, text="hello"),
    "lead": Feature(
        "lead on {lead}",
        lambda state: state.client.perform(requests.Lead(id=state.lead, action="on")),
        "POST /operations/lead id={lead} action=on",
    ),
    "groups": Feature("group list", lambda state: state.client.groups(), "GET /api/groups"),
    "dispatch": Feature(
        "group dispatch g0 {member} Go",
        lambda state: state.client.perform(requests.Dispatch(group="g0", member=state.member, text="Go")),
        "POST /operations/dispatch group=g0 member={member} text=Go",
    ),
    "workspaces": Feature("workspace list", http="GET /api/workspaces"),
    "schedules": Feature("schedule list", lambda state: state.client.schedules(), "GET /api/schedules"),
    "schedule-add": Feature(
        "schedule add {new} --graph done.yaml --every 24h",
        lambda state: state.client.add_schedule(
            state.new, ScheduleTarget(graph=f"{state.project}/done.yaml"), DAILY
        ),
    ),
    "backup": Feature("backup {scratch}/{new}"),
    "prune": Feature(
        "prune --older-than 0",
        lambda state: state.client.send_request(requests.Prune(older_than=0)),
        "POST /operations/prune olderThan=0",
        before=submit_prunable_runs,
    ),
}


def run_git(*arguments):
    subprocess.run(
        ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments, "-q"], check=True
    )


def write_project_files(team_directory, size):
    """Write a project of `size` tasks to the current directory, and its agents to `team_directory`."""
    question_command = [*WATCHBILL, "tool", "report", '{"kind": "question", "text": "May I?"}']
    backends = {"quick": ["true"], "asking": question_command}
    settings = {
        "backend": "quick",
        "backends": {name: {"type": "command", "command": command} for name, command in backends.items()},
        "defaults": {"maxCost": None, "assignee": "explorer"},
    }
    files = {
        "watchbill.yaml": json.dumps(settings),
        "one.yaml": "- {id: a, run: 'true'}",
        "done.yaml": "- {id: a, run: 'true'}\n"
        + "".join(f"- {{id: t{n}, run: 'true', status: done}}\n" for n in range(size - 1)),
        "layers.yaml": "maxConcurrency: 10\ntasks:\n"
        + "".join(f"- {{id: t{n}, dependencies: [{f't{n - 10}' * (n >= 10)}]}}\n" for n in range(size)),
        "tasks.md": "# Tasks\n\n## Phase 1: All\n\n"
        + "".join(f"- [ ] T{n + 1:03} Do part {n}\n" for n in range(size)),
    }
    child = {"instructions": "".join(f"# {section}\nWork.\n" for section in STANDARD_SECTIONS)}
    for n in range(size // 10):
        files[team_directory / f"agents/a{n}.yaml"] = json.dumps(
            {"id": f"a{n}", "description": "Works.", "child": child}
        )
    (team_directory / "agents").mkdir(parents=True)
    for name, text in files.items():
        Path(name).write_text(text)
    run_git("init")
    subprocess.run(["git", "add", "."], check=True)
    run_git("commit", "-m", "Start")
    subprocess.run(["git", "branch", "start"], check=True)


async def populate_home(state, approval_count):
    async def run_task(task):
        return task.id.rjust(200, ".")

    async with Engine(functions={"work": run_task}) as engine:
        tasks = [{"id": str(n), "call": "work"} for n in range(state.size)]
        done_run = await engine.run({"maxConcurrency": 1000, "tasks": tasks})
        state.done_run, state.last = done_run.id, done_run.tickets[-1].id
        tasks = [
            {"id": str(n), "run": "true", "approval": True} for n in range(max(state.size, approval_count))
        ]
        state.blocked_run = (await engine.run([{"id": "asker", "assignee": "asking"}, *tasks])).id
        state.asker, state.approval_indexes = f"{state.blocked_run}/asker", iter(range(approval_count))
        writer_task = {"id": "a", "run": f"for n in $(seq {state.size // 10}); do echo $n > f$n; done"}
        state.branched = (await engine.run({"isolation": "worktree", "tasks": [writer_task]})).id
        for n in range(state.size // 10):
            state.session = await engine.new_session("explorer")
            await engine.add_schedule(f"s{n}", ScheduleTarget(graph=f"{state.project}/one.yaml"), DAILY)
        for n in reversed(range(max(1, state.size // 100))):
            state.lead, state.member = await engine.new_session(), await engine.new_session("explorer")
            await engine.perform(
                requests.Group(action="create", group=f"g{n}", lead=state.lead, members=[state.member])
            )
            await engine.perform(requests.AddWorkspace(path=f"{state.scratch}/w{n}", create=True))


@asynccontextmanager
async def set_up_state(scratch, size, rounds):
    state = SimpleNamespace(size=size, scratch=scratch, project=scratch / "project", team=scratch / "team")
    state.project.mkdir()
    os.chdir(state.project)
    os.environ["WATCHBILL_HOME"] = str(scratch / "home")
    write_project_files(state.team, size)
    await populate_home(state, approval_count=3 * rounds * len(INTERFACES))
    server = StdioServerParameters(command=WATCHBILL[0], args=[*WATCHBILL[1:], "mcp"], env=dict(os.environ))
    async with connect() as state.client, Client(server) as state.mcp:
        address = ensure_engine(state.client.home, "standing")
        headers = {"Authorization": f"Bearer {address.token}"}
        try:
            async with httpx2.AsyncClient(
                base_url=address.url, headers=headers, trust_env=False, timeout=120
            ) as state.http:
                state.generation = await state.client.publish(load_project(state.team))
                # The engine loads these routes on first request.
                await state.http.get("/api/runs")
                yield state
        finally:
            stop_engine(state.client.home)


async def invoke_feature(state, interface, invocation):
    if interface == "python":
        await invocation(state)
        return
    arguments = [argument.format_map(vars(state)) for argument in shlex.split(invocation)]
    fields = dict(
        argument.split("=", 1) for argument in arguments[1 + (interface == "http") :] if "=" in argument
    )
    if interface == "cli":
        process = subprocess.run([*WATCHBILL, *arguments], capture_output=True, text=True)
        assert not process.returncode, process.stderr
    elif interface == "http":
        response = await state.http.request(*arguments[:2], json=fields or None)
        assert response.is_success, response.text
    else:
        response = await state.mcp.call_tool(arguments[0], fields)
        assert not response.is_error, response.content


async def measure_feature(state, feature, interface, rounds):
    times = []
    for _ in range(rounds):
        state.new = secrets.token_hex(4)
        if feature.before:
            await feature.before(state)
        start_time = time.perf_counter()
        await invoke_feature(state, interface, getattr(feature, interface))
        times.append(time.perf_counter() - start_time)
    return f"{statistics.median(times) * 1000:,.0f}"


async def main(features, sizes, rounds):
    for size in sizes:
        print(f"{size:<14,}", *(f"{interface:>8}" for interface in INTERFACES))
        with tempfile.TemporaryDirectory() as scratch:
            async with set_up_state(Path(scratch).resolve(), size, rounds) as state:
                for name in features or FEATURES:
                    feature = FEATURES[name]
                    cells = [
                        await measure_feature(state, feature, interface, rounds)
                        if getattr(feature, interface)
                        else ""
                        for interface in INTERFACES
                    ]
                    print(f"{name:14}", *(f"{cell:>8}" for cell in cells), flush=True)
            os.chdir("/")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed program has its bytecode.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", help=", ".join(FEATURES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 10_000])
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(**vars(parser.parse_args())))
