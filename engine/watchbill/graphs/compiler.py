"""Compiles lists of tasks with their control flow: typed outputs, conditions, sub-graphs and loops.

`GraphFiles` has already bounded the nesting, and so the recursion of this module.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from watchbill.catalog.project import Project
from watchbill.catalog.settings import RunLimits
from watchbill.graphs.assignment import AssignmentResolver, ModelSetting
from watchbill.graphs.branch_validation import check_enum_coverage, check_reachability
from watchbill.graphs.dependency_validation import check_dependencies
from watchbill.graphs.inclusion import GraphFile, GraphFiles, get_inline_tasks
from watchbill.graphs.inputs import InputResolver
from watchbill.graphs.loops import resolve_loop, wrap_repeated_task
from watchbill.graphs.output_schemas import OutputSchemaLoader
from watchbill.graphs.plan import Subgraph, Task
from watchbill.graphs.references import ReferenceChecker, parse_condition
from watchbill.graphs.schema import Graph, GraphTask
from watchbill.graphs.subgraph_settings import (
    apply_graph_defaults,
    bind_declared_inputs,
    check_run_wide_keys,
    resolve_bindings,
)
from watchbill.graphs.task_resolver import InheritedSettings, TaskResolver, TaskScope, has_for_each
from watchbill.parsing.document import KeyPath

_CONTROL_FLOW_FIELDS = frozenset({"output", "if_", "until", "max_iterations", "graph", "tasks"})


@dataclass(frozen=True, slots=True)
class GraphContext:
    """The file, defaults and resolvers of the top-level graph, an included file or a `graph:` mapping."""

    file: GraphFile
    defaults: RunLimits
    assignment_resolver: AssignmentResolver
    task_resolver: TaskResolver


@dataclass(frozen=True, slots=True)
class _TaskList:
    tasks: tuple[Task, ...]
    checker: ReferenceChecker
    is_valid: bool
    """False if an error leaves the type of the list's output unknown."""


class GraphCompiler:
    def __init__(self, project: Project, files: GraphFiles) -> None:
        """Create a compiler for the graphs in `files`, with the agents and settings of `project`."""
        self._project = project
        self._files = files
        self._output_schemas = OutputSchemaLoader()
        self._included_lists: dict[tuple[GraphFile, RunLimits, InheritedSettings], _TaskList] = {}

    def compile_graph(self, context: GraphContext, inputs: InputResolver) -> tuple[Task, ...]:
        """Return the top-level tasks of the graph of `context`, with `inputs` substituted."""
        task_list = self._compile_tasks(context, ("tasks",), context.file.graph.tasks, TaskScope(inputs))
        check_enum_coverage(task_list.checker, task_list.tasks, None)
        return task_list.tasks

    def _compile_tasks(
        self,
        context: GraphContext,
        list_path: KeyPath,
        entries: Sequence[GraphTask],
        scope: TaskScope,
        enclosing_ids: Container[str] = (),
    ) -> _TaskList:
        document, error_count = context.file.document, len(context.file.document.errors)
        ids = [entry.id or f"t{index + 1}" for index, entry in enumerate(entries)]
        item_sources = {entry.for_each.task for entry in entries if entry.for_each}
        sibling_ids, invalid_ids, tasks = frozenset(ids), set[str](), []
        for index, entry in enumerate(entries):
            key_path, is_valid = (*list_path, index), True
            task = context.task_resolver.resolve_task(key_path, entry, ids[index], scope, item_sources)
            if not _CONTROL_FLOW_FIELDS.isdisjoint(entry.model_fields_set):
                task, is_valid = self._add_control_flow(context, key_path, entry, task, scope, sibling_ids)
            if not (is_valid and (task.target or task.graph)) or (
                document.errors and document.has_error((*key_path, "output"))
            ):
                invalid_ids.add(task.id)
            tasks.append(task)
        check_dependencies(document, tasks, list_path, enclosing_ids)
        checker = ReferenceChecker(document, list_path, tasks, invalid_ids)
        for index, task in enumerate(tasks):
            if task.condition or task.for_each or task.graph:
                tasks[index] = checker.resolve_references(index, task)
        if any(task.condition for task in tasks):
            check_reachability(document, list_path, tasks)
        is_valid = bool(tasks) and not invalid_ids and len(document.errors) == error_count
        return _TaskList(tuple(tasks), checker, is_valid)

    def _add_control_flow(
        self,
        context: GraphContext,
        key_path: KeyPath,
        entry: GraphTask,
        task: Task,
        scope: TaskScope,
        sibling_ids: Container[str],
    ) -> tuple[Task, bool]:
        """Return `task` with the `output`, sub-graph, `until` and `if` of `entry`, and whether the type of
        its output is known. `entry` is at `key_path` in `scope`, beside the tasks with `sibling_ids`.
        """
        document, members, is_valid = context.file.document, None, True
        if task.kind == "graph":
            task, members = self._add_subgraph(context, key_path, entry, task, scope, sibling_ids)
            is_valid = bool(members and members.is_valid)
        else:
            if entry.output is not None:
                schema = self._output_schemas.load_schema(context.file, (*key_path, "output"), entry.output)
                task, is_valid = replace(task, output_schema=schema), schema is not None
            if entry.until:
                member_scope = TaskScope(
                    scope.inputs.build_deferred_resolver(), scope.has_item, scope.settings
                )
                member = context.task_resolver.resolve_task(key_path, entry, task.id, member_scope, ())
                task, member = wrap_repeated_task(task, member)
                checker = ReferenceChecker(document, key_path, (member,), set() if is_valid else {task.id})
                members = _TaskList((member,), checker, is_valid)
        if members:
            loop = resolve_loop(document, key_path, entry, task, members.checker, scope.inputs)
            check_enum_coverage(members.checker, members.tasks, loop.condition if loop else None)
            task = replace(task, loop=loop)
        if "max_iterations" in entry.model_fields_set and not (entry.until or document.has_error(key_path)):
            message = "the task does not repeat; add `until`, or remove the key"
            document.add_error((*key_path, "max_iterations"), "CONFLICTING_KEYS", message)
        condition = entry.if_ and parse_condition(document, (*key_path, "if_"), entry.if_)
        sources = [condition.source] if condition else []
        sources += [binding.source for binding in task.graph.bindings if binding.source] if task.graph else []
        dependencies = dict.fromkeys((*task.dependencies, *(source.task for source in sources)))
        return replace(task, condition=condition, dependencies=tuple(dependencies)), is_valid

    def _add_subgraph(
        self,
        context: GraphContext,
        key_path: KeyPath,
        entry: GraphTask,
        task: Task,
        scope: TaskScope,
        sibling_ids: Container[str],
    ) -> tuple[Task, _TaskList | None]:
        """Return `task` with the sub-graph of `entry`, and the sub-graph's tasks if they could be loaded.

        `entry` is at `key_path` in `scope`, beside the tasks with `sibling_ids`.
        """
        document, graph = context.file.document, None
        if entry.graph and entry.tasks is not None:
            message = "the task has both `graph` and `tasks`; remove one of the keys"
            document.add_error((*key_path, "tasks"), "CONFLICTING_KEYS", message)
        has_item = scope.has_item or has_for_each(document, key_path, entry)
        model = (
            ModelSetting(document, (*key_path, "model"), entry.model) if entry.model else scope.settings.model
        )
        settings = InheritedSettings(model, task.sandbox, task.priority)
        bindings = resolve_bindings(document, key_path, entry, scope.inputs, has_item=has_item)
        if inline_tasks := get_inline_tasks(key_path, entry):
            (list_path, entries), source = inline_tasks, None
            if isinstance(entry.graph, Graph):
                graph = entry.graph
                context = self._build_context(context, context.file, (*key_path, "graph"), graph)
            if graph and graph.inputs:
                bindings += bind_declared_inputs(
                    document, key_path, entry, graph.inputs, scope.inputs.declared
                )
            if not entries and not document.has_error(key_path):
                document.add_error(list_path, "NO_TASKS", "the sub-graph has no tasks; add a task")
            names = dict.fromkeys(
                (*scope.inputs.declared, *(graph.inputs if graph else ()), *(entry.with_ or ()))
            )
            inputs = InputResolver(document, names, None, (*key_path, "with_"), is_deferred=True)
            member_scope = TaskScope(inputs, has_item, settings)
            members = self._compile_tasks(context, list_path, entries, member_scope, sibling_ids)
        elif file := self._files.get_included_file(context.file, source := str(entry.graph)):
            graph, members = file.graph, self._compile_file(context, file, settings)
            if not file.document.has_error(("inputs",)):
                bindings += bind_declared_inputs(document, key_path, entry, graph.inputs, {})
        else:
            return task, None
        max_costs = [task.max_cost, graph.get_explicit_fields().get("max_cost") if graph else None]
        subgraph = Subgraph(tasks=members.tasks, bindings=tuple(bindings), source=source)
        return replace(task, graph=subgraph, max_cost=min(filter(None, max_costs), default=None)), members

    def _compile_file(self, parent: GraphContext, file: GraphFile, settings: InheritedSettings) -> _TaskList:
        key = (file, parent.defaults, settings)
        if key not in self._included_lists:
            context = self._build_context(parent, file, (), file.graph)
            scope = TaskScope(
                InputResolver(file.document, file.graph.inputs, None, is_deferred=True), settings=settings
            )
            self._included_lists[key] = self._compile_tasks(context, ("tasks",), file.graph.tasks, scope)
        return self._included_lists[key]

    def _build_context(
        self, parent: GraphContext, file: GraphFile, graph_path: KeyPath, graph: Graph
    ) -> GraphContext:
        """Return the context of the sub-graph `graph`, at `graph_path` in `file`, that `parent` includes."""
        check_run_wide_keys(self._files.root, file, graph_path, graph)
        project, document = self._project, file.document
        defaults = apply_graph_defaults(parent.defaults, graph)
        assignment_resolver = AssignmentResolver(
            document, graph, project, parent.assignment_resolver, graph_path
        )
        inputs = InputResolver(document, {}, None)  # The resolver only validates commands with it.
        task_resolver = TaskResolver(
            document, project.settings, defaults, inputs, assignment_resolver, file.directory
        )
        return GraphContext(file, defaults, assignment_resolver, task_resolver)
