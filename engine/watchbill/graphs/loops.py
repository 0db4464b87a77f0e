"""Compiles `until`. Only a sub-graph repeats, so a repeated task is wrapped in one."""

from msgspec.structs import replace

from watchbill.formatting import quote_value
from watchbill.graphs.inputs import InputResolver
from watchbill.graphs.plan import PREVIOUS_OUTPUT_PREFIX, Loop, Subgraph, Task
from watchbill.graphs.references import ReferenceChecker, parse_condition
from watchbill.graphs.schema import GraphTask
from watchbill.graphs.subgraphs import list_final_tasks
from watchbill.parsing.document import Document, KeyPath


def wrap_repeated_task(task: Task, template: Task) -> tuple[Task, Task]:
    """Return a sub-graph task with the keys of `task` that apply to the whole loop, and its only member.

    `template` is `task` with its placeholders retained.
    """
    member = replace(
        template,
        dependencies=(),
        join="all",
        for_each=None,
        when=None,
        approval=False,
        always=False,
        finished=False,
        env=(),
        cwd=None,
        max_cost=None,
        output_schema=task.output_schema,
        requires_changes=task.requires_changes,
    )
    container = Task(
        id=task.id,
        title=task.title,
        kind="graph",
        target="",
        description=task.title,
        graph=Subgraph(tasks=(member,)),
        dependencies=task.dependencies,
        join=task.join,
        for_each=task.for_each,
        when=task.when,
        approval=task.approval,
        always=task.always,
        finished=task.finished,
        env=task.env,
        cwd=task.cwd,
        max_cost=task.max_cost,
        priority=task.priority,
        sandbox=task.sandbox,
        limits=replace(task.limits, retries=0),
    )
    return container, member


def resolve_loop(
    document: Document,
    task_path: KeyPath,
    entry: GraphTask,
    task: Task,
    checker: ReferenceChecker,
    inputs: InputResolver,
) -> Loop | None:
    """Return the loop of `entry`, at `task_path` in `document`, or None if it has no valid `until`.

    `task` is the sub-graph task, `checker` knows its members, and `inputs` validates a command.
    """
    if not (entry.until and task.graph):
        return None
    key_path, member_ids = (*task_path, "until"), [member.id for member in task.graph.tasks]
    for task_id in (*member_ids, *task.dependencies):
        if task_id.startswith(PREVIOUS_OUTPUT_PREFIX):
            description = f"a loop reserves the prefix {PREVIOUS_OUTPUT_PREFIX!r} for the previous outputs"
            document.add_error(key_path, "BAD_ID", f"{description}; rename {quote_value(task_id)}")
    if isinstance(entry.until, str):
        return Loop(
            command=inputs.validate_command(key_path, entry.until), max_iterations=entry.max_iterations
        )
    final_ids = [member.id for member in list_final_tasks(task.graph)]
    condition = parse_condition(
        document, key_path, entry.until, final_ids[0] if len(final_ids) == 1 else None
    )
    if condition and condition.source.task not in member_ids:
        document.report_unknown_name(
            (*key_path, "task"), "UNKNOWN_DEPENDENCY", "repeated task", condition.source.task, member_ids
        )
    elif condition and (condition := checker.resolve_condition(document, key_path, condition)):
        return Loop(condition=condition, max_iterations=entry.max_iterations)
    return None
