"""A git repository whose agent and check are shell scripts that log each of their runs.

A task writes the file `tasks/ID`, with its id and the name of a resource. The check fails if two files name
the same resource, so two tasks can each pass it, merge without a conflict, and fail it together.
"""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

_AGENT_SCRIPT = """read seconds resource revised_resource < {specs}/$WATCHBILL_TASK
echo $WATCHBILL_TASK $WATCHBILL_TURN >> {log}
sleep $seconds
[ -e tasks/$WATCHBILL_TASK ] && resource=$revised_resource
echo $WATCHBILL_TASK:$resource > tasks/$WATCHBILL_TASK
echo Wrote tasks/$WATCHBILL_TASK
"""
_CHECK_SCRIPT = """entries=$(cat tasks/*)
echo started >> {log}
{delay_command}
if [ -n "$(echo "$entries" | cut -d: -f2 | sort | uniq -d)" ]; then
  echo failed $entries >> {log}
  echo two tasks use the same resource
  exit 1
fi
echo passed $entries >> {log}
"""


@dataclass(frozen=True)
class ScriptedTask:
    id: str
    work_seconds: float
    shared_resource: str | None = None
    """The resource that makes the task incompatible with any other task that names it."""
    is_fixable: bool = False
    """Whether the task's second turn stops using `shared_resource`."""
    dependencies: tuple[str, ...] = ()


class ScriptedRepository:
    def __init__(self, directory: Path, delay_command: str) -> None:
        """Create the repository and its logs in `directory`. Each check runs `delay_command`."""
        self.path, self._spec_directory = directory / "repository", directory / "specs"
        self._turn_log, self._check_log = directory / "turns.log", directory / "checks.log"
        for path in (self.path / "tasks", self._spec_directory):
            path.mkdir(parents=True)
        settings = {
            "backend": "sh",
            "backends": {"sh": {"type": "command", "command": ["sh", "agent.sh"]}},
            "defaults": {"maxCost": None},
        }
        for name, content in {
            "watchbill.yaml": json.dumps(settings),
            "agent.sh": _AGENT_SCRIPT.format(
                specs=quote(str(self._spec_directory)), log=quote(str(self._turn_log))
            ),
            "check.sh": _CHECK_SCRIPT.format(delay_command=delay_command, log=quote(str(self._check_log))),
            "tasks/base": "base:base\n",
        }.items():
            (self.path / name).write_text(content)
        self._turn_log.touch()
        self._check_log.touch()
        self.run_git("init")
        self.run_git("config", "user.name", "Benchmark")
        self.run_git("config", "user.email", "benchmark@localhost")
        self.run_git("config", "core.logAllRefUpdates", "true")
        self.run_git("add", "--all")
        self.run_git("commit", "-m", "Start")

    def run_git(self, *arguments: str) -> list[str]:
        """Run git with `arguments` in the repository, and return the lines of its output."""
        process = subprocess.run(
            ["git", *arguments], cwd=self.path, check=True, capture_output=True, text=True
        )
        return process.stdout.splitlines()

    def build_graph(self, tasks: list[ScriptedTask]) -> dict[str, Any]:
        """Store the agent's instructions for `tasks`, and return a graph that can run all of them at once."""
        for task in tasks:
            resource = task.shared_resource or task.id
            (self._spec_directory / task.id).write_text(
                f"{task.work_seconds:.3f} {resource} {task.id if task.is_fixable else resource}\n"
            )
        return {
            "maxConcurrency": len(tasks),
            "tasks": [
                {"id": task.id, "checks": ["sh check.sh"], "retries": 1, "dependencies": [*task.dependencies]}
                for task in tasks
            ],
        }

    def read_entries(self, revision: str) -> frozenset[str]:
        """Return the lines of the files in `tasks/` at `revision`."""
        return frozenset(self.run_git("grep", "-h", "", revision, "--", "tasks"))

    def list_landed_tasks(self, branch: str) -> set[str]:
        return {entry.partition(":")[0] for entry in self.read_entries(branch)} - {"base"}

    def list_checked_entries(self, event: str) -> list[frozenset[str]]:
        """Return the lines of `tasks/` that each check saw when it logged `event`, `passed` or `failed`."""
        rows = map(str.split, self._check_log.read_text().splitlines())
        return [frozenset(entries) for logged_event, *entries in rows if logged_event == event]

    def count_check_runs(self) -> int:
        """Return the number of checks that started, including any that were killed."""
        return self._check_log.read_text().splitlines().count("started")

    def get_check_log_size(self) -> int:
        return self._check_log.stat().st_size

    def list_agent_turns(self) -> list[tuple[str, ...]]:
        """Return the task id and the turn id of each run of the agent."""
        return [tuple(line.split()) for line in self._turn_log.read_text().splitlines()]
