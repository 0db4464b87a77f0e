"""The `queue` scenario of `chaos.py`: killing the engine while it lands batches and bisects failed ones."""

import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

from scripted_repository import ScriptedRepository, ScriptedTask

from watchbill import connect
from watchbill.client.daemon_control import ensure_engine, stop_engine
from watchbill.runtime.engine_lock import is_home_locked

TASK_COUNT = 12
CHECK_SECONDS = 0.3


def build_tasks(run_index: int, rng: random.Random) -> list[ScriptedTask]:
    """Return the tasks of the run `run_index`, in an order and with durations drawn from `rng`.

    Two pairs are incompatible, and only one pair's agents correct that. Two tasks depend on another.
    """
    ids = [f"run{run_index}-task{index}" for index in range(TASK_COUNT)]
    tasks = [
        ScriptedTask(
            task_id,
            rng.choice([0, 0, rng.random()]),
            shared_resource=f"pair{index // 2}" if index < 4 else None,
            is_fixable=index < 2,
            dependencies=(ids[index - 2],) if index >= TASK_COUNT - 2 else (),
        )
        for index, task_id in enumerate(ids)
    ]
    return rng.sample(tasks, len(tasks))


def count_violations(
    repository: ScriptedRepository, run, tasks: list[ScriptedTask], observed_tips: set[str]
) -> dict[str, int]:
    """Return the count of each kind of violation in the finished `run` of `tasks` in `repository`.

    The branch's tips are those in its reflog, and the `observed_tips` that it had when the engine was killed.
    """
    base, branch = repository.run_git("rev-parse", "HEAD")[0], run.branch
    logged_tips = set(repository.run_git("log", "--walk-reflogs", "--format=%H", branch, "--"))
    tips = (logged_tips | observed_tips) - {base}
    history = repository.run_git("rev-list", f"{base}..{branch}")
    changed_paths = [repository.run_git("show", "--name-only", "--format=", commit) for commit in history]
    commit_counts = Counter(Path(path).name for paths in changed_paths for path in paths)
    passed_entries = set(repository.list_checked_entries("passed"))
    landed_ids = repository.list_landed_tasks(branch)
    done_ids = {ticket.task for ticket in run.tickets if ticket.state == "done"} & {task.id for task in tasks}
    unfixable_ids = {task.id for task in tasks if task.shared_resource and not task.is_fixable}
    turn_counts = Counter(task_id for task_id, _ in repository.list_agent_turns())
    return {
        "tasks landed twice": sum(count > 1 for count in commit_counts.values()),
        "commits that are not one task": sum(len(paths) != 1 for paths in changed_paths),
        "merge commits": len(repository.run_git("rev-list", "--merges", f"{base}..{branch}")),
        "unchecked tips": sum(repository.read_entries(tip) not in passed_entries for tip in tips),
        "tips removed from the branch": len(tips.difference(history)),
        "tips missing from the reflog": len(observed_tips - logged_tips - {base}),
        "tasks done but not landed, or the reverse": len(done_ids ^ landed_ids),
        "compatible tasks not landed": len({task.id for task in tasks} - unfixable_ids - landed_ids),
        "incompatible pairs not resolved": len(unfixable_ids & landed_ids) != 1,
        "compatible tasks repeated": sum(
            turn_counts[task.id] > 1 for task in tasks if not task.shared_resource
        ),
    }


async def wait_for_kill_point(client, repository: ScriptedRepository, rng: random.Random) -> None:
    """Return at a time drawn from `rng`, shortly after a check in `repository` starts or ends, a ticket of
    the latest run of `client` changes state, or that run becomes quiescent.

    A delay from the engine's start alone would, on a slow machine, kill it before it launches any turn.
    """

    async def sample_progress() -> object:
        run = (await client.runs(1))[0]
        return None if run.rested else (run.counts, repository.get_check_log_size())

    for _ in range(rng.randint(1, 4)):
        initial_progress = await sample_progress()
        while initial_progress and await sample_progress() == initial_progress:
            time.sleep(0.02)
    time.sleep(rng.random() ** 2 * CHECK_SECONDS)


async def run_queue_with_kills(directory: Path, kill_count: int, rng: random.Random) -> Counter[str]:
    """Kill the engine of a home in `directory` at times drawn from `rng`, until `kill_count` kills have
    interrupted a landing. Return the count of each kind of violation.
    """
    repository = ScriptedRepository(directory, f"sleep {CHECK_SECONDS}")
    violations, landing_kill_count, total_kill_count, run_count = Counter[str](), 0, 0, 0
    async with connect(directory / "home") as client:
        while landing_kill_count < kill_count:
            tasks, observed_tips = build_tasks(run_count, rng), set[str]()
            (graph_path := directory / "graph.yaml").write_text(json.dumps(repository.build_graph(tasks)))
            run_id = await client.submit(graph_path, project=repository.path)
            while landing_kill_count < kill_count and (run := (await client.runs(1))[0]).rested is None:
                engine = ensure_engine(client.home)
                await wait_for_kill_point(client, repository, rng)
                os.kill(engine.pid, signal.SIGKILL)
                while is_home_locked(client.home):
                    time.sleep(0.001)
                observed_tips.update(repository.run_git("rev-parse", run.branch))
                total_kill_count += 1
                landing_kill_count += "merging" in (await client.runs(1))[0].counts
            violations.update(count_violations(repository, await client.wait(run_id), tasks, observed_tips))
            run_count += 1
        stop_engine(client.home)
    turns = repository.list_agent_turns()
    violations["turns repeated"] = len(turns) - len(set(turns))
    failed_count = len(repository.list_checked_entries("failed"))
    print(
        f"{total_kill_count} kills, {landing_kill_count} of them during a landing, in {run_count} runs of "
        f"{TASK_COUNT} tasks; {repository.count_check_runs()} check runs, of which {failed_count} failed"
    )
    return violations
