"""The recorded and the expected durations of tasks.

A duration is stored under two kinds of key. A task key identifies one task across the runs of a graph. A
target key identifies all of a graph's tasks that have the same agent, command or function.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from itertools import chain
from math import ceil
from typing import TypeVar
from zlib import crc32

from watchbill.graphs.durations import TaskDurations
from watchbill.graphs.plan import Plan, Task, get_task_item

NodeT = TypeVar("NodeT", bound=Hashable)

DEFAULT_SECONDS_BY_KIND = {"agent": 300.0, "run": 10.0, "call": 1.0}
_DEFAULT_ITEM_COUNT = 10
"""The assumed length of a `forEach` list that another task has yet to print."""
_MEMBER_NUMBER_PATTERN = re.compile(r"\[\d+\]|@\d+")


def build_target_key(kind: str, target: str) -> str:
    return f"{kind}:{crc32(target.encode()):x}"


def build_task_key(task: Task) -> str:
    """Return a key for `task` that depends on its id, target and item, but not on the number of its item or
    iteration.
    """
    if task.item is None and task.scope_values is None:
        return build_target_key(task.id, task.target)
    task_id = _MEMBER_NUMBER_PATTERN.sub("[]", task.id)
    return build_target_key(task_id, f"{task.target}\0{get_task_item(task)[0]}")


def compute_path_lengths(
    durations: Mapping[NodeT, float], edges: Mapping[NodeT, Collection[NodeT]]
) -> dict[NodeT, float]:
    """Return the length of the longest path that starts at each node of `durations`, including the node.

    `edges` has the sources of each target. It is acyclic, and names only nodes of `durations`.
    """
    lengths, dependant_counts = dict(durations), dict(Counter(chain.from_iterable(edges.values())))
    final_nodes = [node for node in edges if node not in dependant_counts]
    for node in final_nodes:  # The list grows, in reverse topological order.
        node_length = lengths[node]
        for source in edges[node]:
            if (length := durations[source] + node_length) > lengths[source]:
                lengths[source] = length
            dependant_counts[source] = dependant_count = dependant_counts[source] - 1
            if not dependant_count and source in edges:
                final_nodes.append(source)
    return lengths


def compute_makespan_bound(
    durations: Mapping[NodeT, float], edges: Mapping[NodeT, Collection[NodeT]], slot_count: int
) -> float:
    """Return the least time in which `slot_count` slots can run the graph with `durations` and `edges`."""
    longest_path = max(compute_path_lengths(durations, edges).values(), default=0)
    return max(longest_path, sum(durations.values()) / slot_count)


class DurationEstimator:
    """The expected durations of the tasks of `plan`, from `durations` and otherwise from defaults."""

    def __init__(self, plan: Plan, durations: TaskDurations) -> None:
        self._slot_count = plan.max_concurrency
        self._by_task, self._by_target = durations.by_task, durations.by_target

    def estimate_seconds(self, task: Task) -> float:
        """Return the expected duration of `task`, including its items or its sub-graph."""
        if task.finished:
            return 0
        if self._by_task and (seconds := self._by_task.get(build_task_key(task))) is not None:
            return seconds
        if task.graph:
            durations = {member.id: self.estimate_seconds(member) for member in task.graph.tasks}
            edges = {member.id: member.dependencies for member in task.graph.tasks}
            seconds = compute_makespan_bound(durations, edges, self._slot_count)
        else:
            seconds = DEFAULT_SECONDS_BY_KIND[task.kind]
            if self._by_target:
                seconds = self._by_target.get(build_target_key(task.kind, task.target), seconds)
        if task.for_each:
            item_count = _DEFAULT_ITEM_COUNT if task.for_each.task else len(task.for_each.items)
            return seconds * ceil(item_count / self._slot_count)
        return seconds

    def is_recorded(self, task: Task) -> bool:
        """Return whether the expected duration of `task` involves no default."""
        if task.finished or build_task_key(task) in self._by_task:
            return True
        if task.for_each and task.for_each.task:
            return False
        if task.graph:
            return all(map(self.is_recorded, task.graph.tasks))
        return build_target_key(task.kind, task.target) in self._by_target
