"""The differences between the pinned and the edited version of a task, grouped by what they invalidate."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import compress
from operator import ne
from os.path import basename

from msgspec.structs import astuple

from watchbill.catalog.generation import Agent, Generation
from watchbill.graphs.plan import Task, get_input_variable_name
from watchbill.parsing.key_matching import to_camel_case


class Impact(IntEnum):
    """The part of a task's execution that a changed key invalidates."""

    WORK = auto()
    """The instructions or inputs of the work."""
    ASSIGNEE = auto()
    """The agent definition or model that does the work."""
    GATE = auto()
    """The conditions under which the work starts."""
    COMMIT = auto()
    """The rules that an attempt's diff must satisfy."""
    CHECKS = auto()
    REVIEW = auto()
    EXPANSION = auto()
    """The members of a container."""
    LOOP = auto()
    """The exit test of a loop."""
    NONE = auto()
    """The key affects only the steps that have yet to start."""


TaskDifference = Mapping[Impact, list[str]]
"""The changed keys of a task, as a graph file names them, by impact. Empty if nothing changed."""

_IMPACT_BY_FIELD = {
    **dict.fromkeys(Task.__struct_fields__, Impact.NONE),
    **dict.fromkeys(("kind", "target", "description", "dependencies", "context", "item"), Impact.WORK),
    **dict.fromkeys(("output_schema", "env", "cwd"), Impact.WORK),
    **dict.fromkeys(("backend", "model"), Impact.ASSIGNEE),
    **dict.fromkeys(("condition", "join", "when", "approval", "always", "finished"), Impact.GATE),
    **dict.fromkeys(("requires_changes", "protect"), Impact.COMMIT),
    "checks": Impact.CHECKS,
    **dict.fromkeys(("criteria", "reviewer"), Impact.REVIEW),
    **dict.fromkeys(("for_each", "graph"), Impact.EXPANSION),
    "loop": Impact.LOOP,
}
_KEY_BY_FIELD = {
    **{field: to_camel_case(field) for field in Task.__struct_fields__},
    "kind": "type of task",
    "is_json_item": "item",
    "output_schema": "output",
    "backend": "model",
    "condition": "if",
    "finished": "status",
    "requires_changes": "`changes`",
    "criteria": "acceptanceCriteria",
    "loop": "until",
    "scope_values": "inputs",
}
_INPUT_VARIABLE = re.compile(r"WATCHBILL_INPUT_\w+")


@dataclass(frozen=True, slots=True)
class TaskComparator:
    """Compares the tasks of two versions of a plan."""

    old_inputs: Mapping[str, str]
    new_inputs: Mapping[str, str]
    changed_agents: frozenset[str] = frozenset()
    """The result of `find_changed_agents`."""
    changed_files: frozenset[str] = frozenset()
    """The paths of the `context` files whose contents changed."""

    def compare_tasks(self, old_task: Task, new_task: Task) -> TaskDifference:
        """Return the differences between `old_task` and `new_task`, including those in the inputs, the
        files and the agent that they use.
        """
        difference: dict[Impact, list[str]] = {}
        changes = [] if old_task == new_task else [*_iterate_changed_keys(old_task, new_task)]
        if new_task.kind == "agent" and new_task.target in self.changed_agents:
            changes.append((Impact.ASSIGNEE, f"agent {new_task.target}"))
        if self.changed_files:
            paths = filter(self.changed_files.__contains__, new_task.context)
            changes += [(Impact.WORK, f"the file {basename(path)}") for path in paths]
        old_inputs = old_task.scope_values.inputs if old_task.scope_values else self.old_inputs
        new_inputs = new_task.scope_values.inputs if new_task.scope_values else self.new_inputs
        if old_inputs != new_inputs:
            changes += _iterate_changed_inputs(new_task, old_inputs, new_inputs)
        for impact, key in dict.fromkeys(changes):
            difference.setdefault(impact, []).append(key)
        return difference


def find_changed_agents(
    old_generation: Generation, new_generation: Generation, *, is_upgrade: bool
) -> frozenset[str]:
    """Return the agents that would do a task differently in `new_generation` than in `old_generation`.

    If Watchbill's version differs, as `is_upgrade` says, the built-in agents are ignored.
    """
    return frozenset(
        name
        for name, new_agent in new_generation.agents.items()
        if (old_agent := old_generation.agents.get(name))
        and not (is_upgrade and new_agent.built_in)
        and _get_behaviour(old_agent) != _get_behaviour(new_agent)
    )


def _get_behaviour(agent: Agent) -> object:
    """Return the properties of `agent` that determine its work on a task."""
    role = agent.child
    return role and (
        role.persona,
        {*role.tools},
        {*role.extra_tools},
        role.write_scope,
        role.model,
        agent.backend,
    )


def iterate_changed_fields(old_task: Task, new_task: Task) -> Iterator[str]:
    """Yield the name of each field that differs between `old_task` and `new_task`."""
    return compress(Task.__struct_fields__, map(ne, astuple(old_task), astuple(new_task)))


def _iterate_changed_keys(old_task: Task, new_task: Task) -> Iterable[tuple[Impact, str]]:
    """Yield the impact and the key of each field that differs between `old_task` and `new_task`."""
    for field in iterate_changed_fields(old_task, new_task):
        impact, key = _IMPACT_BY_FIELD[field], _KEY_BY_FIELD[field]
        if field == "target":
            key = "assignee" if new_task.kind == "agent" else new_task.kind
        elif field in ("dependencies", "env") and {*getattr(old_task, field)} == {*getattr(new_task, field)}:
            impact, key = Impact.NONE, f"order of {key}"
        elif field == "description" and new_task.kind != "agent":  # Only an agent reads it.
            impact = Impact.NONE
        elif field == "criteria" and not new_task.reviewer:
            impact = Impact.WORK if new_task.kind == "agent" else Impact.NONE
        yield impact, key


def _iterate_changed_inputs(
    task: Task, old_inputs: Mapping[str, str], new_inputs: Mapping[str, str]
) -> Iterable[tuple[Impact, str]]:
    """Yield an impact and a key for each input that differs between `old_inputs` and `new_inputs`, and that
    `task` reads.

    A command reads the inputs whose variables it names, and a function receives all of them. Text fields have
    their inputs substituted already.
    """
    commands = {
        Impact.WORK: task.target if task.kind == "run" else "",
        Impact.GATE: task.when or "",
        Impact.CHECKS: "\n".join(check.command for check in task.checks),
        Impact.LOOP: (task.loop and task.loop.command) or "",
    }
    variables = {impact: {*_INPUT_VARIABLE.findall(command)} for impact, command in commands.items()}
    for name in {**old_inputs, **new_inputs}:
        if old_inputs.get(name) != new_inputs.get(name):
            for impact in commands:
                is_function = impact is Impact.WORK and task.kind == "call"
                if is_function or get_input_variable_name(name) in variables[impact]:
                    yield impact, f"input {name}"
