"""A dry-run script: the simulated results of each task's turns, checks and reviews."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

from watchbill.dry_run.schema import (
    CheckEntry,
    Condition,
    LoopTest,
    ScriptFile,
    TaskEntry,
    TurnEntry,
    VerdictEntry,
    normalize_script,
)
from watchbill.dry_run.script_keys import iterate_keyed_tasks, list_matching_keys, to_script_key
from watchbill.formatting import quote_value
from watchbill.graphs.for_each import parse_item_id
from watchbill.graphs.plan import Plan, Task
from watchbill.parsing import limits
from watchbill.parsing.document import Document, KeyPath
from watchbill.parsing.validation import validate_document

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptedTurn:
    action: Literal["output", "fail", "hang", "crash", "quota"] = "output"
    text: str = ""
    """The output, or the failure's message."""
    pause_seconds: float = 0
    """The time until the quota resets."""
    duration_seconds: float | None = None
    """The delay before the action. None selects the dry run's default."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptedCheck:
    """The simulated result of one round of all of a task's checks."""

    passes: bool = True
    output: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptedVerdict:
    action: Literal["accept", "revise", "respawn", "reassign", "escalate"] = "accept"
    reason: str = ""
    assignee: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskScript:
    """The script of one task.

    Each sequence is non-empty and its last element repeats. The defaults all succeed.
    """

    turns: tuple[ScriptedTurn, ...] = (ScriptedTurn(),)
    checks: tuple[ScriptedCheck, ...] = (ScriptedCheck(),)
    verdicts: tuple[ScriptedVerdict, ...] = (ScriptedVerdict(),)
    when: Condition = "run"
    loop_tests: tuple[LoopTest, ...] = ("done",)
    """The results of the `until` command."""

    def get_turn(self, index: int) -> ScriptedTurn:
        return _get_step_or_last(self.turns, index)

    def get_check(self, index: int) -> ScriptedCheck:
        return _get_step_or_last(self.checks, index)

    def get_verdict(self, index: int) -> ScriptedVerdict:
        return _get_step_or_last(self.verdicts, index)

    def get_loop_test(self, index: int) -> LoopTest:
        return _get_step_or_last(self.loop_tests, index)


@dataclass(frozen=True, slots=True, kw_only=True)
class DryRunScript:
    tasks: Mapping[str, TaskScript] = field(default_factory=dict)

    def get_task_script(self, task_id: str) -> TaskScript:
        """Return the script for `task_id`.

        A `forEach` item without its own script uses that of its parent task.
        """
        keys = list_matching_keys(to_script_key(task_id))
        return next((self.tasks[key] for key in keys if key in self.tasks), TaskScript())


def load_script(source: Path | Mapping[str, object], plan: Plan) -> DryRunScript:
    """Load the script in `source`.

    Raise `InvalidFilesError` with all errors, including steps that `plan` would never execute.
    """
    document = (
        Document.from_file(source, limits.MAX_GRAPH_BYTES) if isinstance(source, Path) else Document(source)
    )
    normalize_script(document)
    entries = validate_document(document, ScriptFile).tasks
    tasks_by_key: dict[str, list[Task]] = defaultdict(list)
    for key, task in iterate_keyed_tasks(plan.tasks):
        tasks_by_key[key].append(task)
    scripts: dict[str, TaskScript] = {}
    script = DryRunScript(tasks=scripts)
    # Parent tasks sort before their items.
    for key in sorted(entries, key=lambda key: key.count("[")):
        if tasks := _find_tasks(document, key, tasks_by_key):
            _check_steps_reachable(document, ("tasks", key), entries[key], tasks)
            scripts[key] = _merge_task_script(script.get_task_script(key), entries[key])
    document.raise_errors()
    return script


def _get_step_or_last(steps: Sequence[T], index: int) -> T:
    return steps[min(index, len(steps) - 1)]


def _find_tasks(document: Document, key: str, tasks_by_key: Mapping[str, list[Task]]) -> list[Task]:
    """Return the tasks in `tasks_by_key` that `key` refers to: one task, or a loop and its repeated task.

    Add an error to `document` if there is no such task or item.
    """
    key_path, path = ("tasks", key), ""
    for segment in key.split("/"):
        task_id, number = parse_item_id(segment) or (segment, 0)
        path = f"{path}/{task_id}" if path else task_id
        if f"{path}{segment.removeprefix(task_id)}" in tasks_by_key:  # A declared id may look like an item's.
            path += segment.removeprefix(task_id)
        elif path not in tasks_by_key:
            document.report_unknown_name(key_path, "UNKNOWN_TASK", "task", path, tasks_by_key)
            return []
        elif not (for_each := tasks_by_key[path][0].for_each):
            message = f"{quote_value(path)} has no forEach; drop the number"
            document.add_error(key_path, "UNKNOWN_TASK", message)
        elif not for_each.task and number > len(for_each.items):
            message = f"the items of {quote_value(path)} end at {len(for_each.items)}; correct the number"
            document.add_error(key_path, "UNKNOWN_TASK", message)
    return tasks_by_key[path]


def _check_steps_reachable(
    document: Document, key_path: KeyPath, entry: TaskEntry, tasks: Sequence[Task]
) -> None:
    """Add an error to `document`, under `key_path`, for each part of `entry` that none of `tasks` would
    execute.

    Ignoring those parts could let a test pass for the wrong reason.
    """
    task = tasks[-1]  # Of a loop and its repeated task, the latter has the turns.
    requirements = (
        ("when", entry.when, any(candidate.when for candidate in tasks), "`when`"),
        (
            "until",
            entry.until,
            any(candidate.loop and candidate.loop.command for candidate in tasks),
            "`until` command",
        ),
        ("turns", entry.turns, not task.graph, f"turns (its tasks have keys like `{key_path[-1]}/ID`)"),
        ("checks", entry.checks, task.checks, "checks"),
        ("verdicts", entry.verdicts, task.reviewer or task.default_reviewer, "reviewer"),
        ("turns", any(turn.quota for turn in entry.turns), task.kind == "agent", "backend to hit a quota"),
    )
    for key, is_scripted, is_present, description in requirements:
        if is_scripted and not is_present:
            document.add_error(
                (*key_path, key), "NEVER_PLAYED", f"task {task.id} has no {description}; remove `{key}`"
            )


def _merge_task_script(base: TaskScript, entry: TaskEntry) -> TaskScript:
    return TaskScript(
        turns=tuple(map(_to_scripted_turn, entry.turns)) or base.turns,
        checks=tuple(map(_to_scripted_check, entry.checks)) or base.checks,
        verdicts=tuple(map(_to_scripted_verdict, entry.verdicts)) or base.verdicts,
        when=entry.when or base.when,
        loop_tests=entry.until or base.loop_tests,
    )


def _to_scripted_turn(entry: TurnEntry) -> ScriptedTurn:
    turn = ScriptedTurn(text=entry.fail or entry.output or "", duration_seconds=entry.takes)
    if entry.quota:
        return replace(turn, action="quota", pause_seconds=entry.quota)
    if entry.hang or entry.crash:
        return replace(turn, action="hang" if entry.hang else "crash")
    return replace(turn, action="fail") if entry.fail else turn


def _to_scripted_check(entry: CheckEntry) -> ScriptedCheck:
    return ScriptedCheck(passes=not entry.fail, output=entry.fail or "")


def _to_scripted_verdict(entry: VerdictEntry) -> ScriptedVerdict:
    if entry.reassign:
        return ScriptedVerdict(action="reassign", assignee=entry.reassign)
    for action in ("revise", "respawn", "escalate"):
        if reason := getattr(entry, action):
            return ScriptedVerdict(action=action, reason=reason)
    return ScriptedVerdict()
