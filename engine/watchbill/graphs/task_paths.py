"""The ids of the tasks in sub-graphs, which are paths such as `move[2]/build` and `polish@3/audit`.

A declared id contains no slash, so the last segment of a path is the id within the task's own graph.
"""

ITERATION_SEPARATOR = "@"


def build_scope_prefix(container_id: str, iteration: int | None) -> str:
    """Return the prefix of the ids in the sub-graph `container_id`. `iteration` is None unless it loops."""
    return f"{container_id}/" if iteration is None else f"{container_id}{ITERATION_SEPARATOR}{iteration}/"


def get_local_id(task_id: str) -> str:
    """Return the id by which the other tasks of its own graph refer to the task `task_id`."""
    return task_id.rpartition("/")[2]
