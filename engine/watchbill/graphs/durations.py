"""The record of how long a graph's tasks took."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskDurations:
    """The latest durations of one graph's tasks in seconds. `core/model/task_durations.py` has the keys."""

    by_task: Mapping[str, float] = field(default_factory=dict)
    by_target: Mapping[str, float] = field(default_factory=dict)
    """The mean duration of the tasks of each agent, command and function."""
