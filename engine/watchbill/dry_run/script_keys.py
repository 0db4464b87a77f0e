"""The keys by which a dry-run script refers to tasks.

A key is a task's path without iteration numbers, such as `move[2]/build`. An item number may be omitted to
refer to every item. A loop and its task of the same id share one key.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import product

from watchbill.graphs.for_each import parse_item_id
from watchbill.graphs.plan import Task
from watchbill.graphs.task_paths import ITERATION_SEPARATOR

_ITERATION_SUFFIX = re.compile(rf"{ITERATION_SEPARATOR}\d+$")


def to_script_key(task_id: str) -> str:
    """Return the key of the running task `task_id`, which is the same in every iteration."""
    *container_ids, local_id = task_id.split("/")
    segments: list[str] = []
    loop_id = None
    for segment in container_ids:
        name, is_loop = _ITERATION_SUFFIX.subn("", segment)
        if name != loop_id:
            segments.append(name)
        loop_id = remove_item_number(name) if is_loop else None
    return "/".join(segments if local_id == loop_id else [*segments, local_id])


def remove_item_number(segment: str) -> str:
    """Return the path element `segment` without its item number."""
    return (parse_item_id(segment) or (segment,))[0]


def list_matching_keys(key: str) -> list[str]:
    """Return `key` and its variants that omit item numbers, the most specific first."""
    variants = (dict.fromkeys((segment, remove_item_number(segment))) for segment in key.split("/"))
    return sorted(map("/".join, product(*variants)), key=lambda variant: -variant.count("["))


def build_member_key(container_key: str, container: Task, member_id: str) -> str:
    """Return the key of the task `member_id` in `container`, whose key is `container_key`."""
    return container_key if container.loop and member_id == container.id else f"{container_key}/{member_id}"


def iterate_keyed_tasks(tasks: Iterable[Task]) -> Iterator[tuple[str, Task]]:
    """Yield each of `tasks` and of their sub-graphs' tasks with its key, which has no item numbers."""
    for task in tasks:
        yield from _iterate_subtree(task.id, task)


def _iterate_subtree(key: str, task: Task) -> Iterator[tuple[str, Task]]:
    yield key, task
    for member in task.graph.tasks if task.graph else ():
        yield from _iterate_subtree(build_member_key(key, task, member.id), member)
