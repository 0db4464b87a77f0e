"""A reference interpreter of the graph language. It reads a graph's source, and imports no engine code."""

import json
from typing import Any, NamedTuple

NO_OUTPUT = object()


class Result(NamedTuple):
    state: str
    """A ticket state, or `branch` for a skip by `if`. A task that waits behind a failure is `pending`."""
    output: Any = NO_OUTPUT
    stored_output: Any = ""
    """What a dependant receives, which for a failed loop is the output of its last complete iteration."""


class MissingValueError(Exception):
    pass


class Interpreter:
    def __init__(self, scenario):
        self.scenario = scenario
        self.states = {}
        """The final state of every task, by path."""
        self.contexts = {}
        """What each command that runs receives, by path."""
        self._run_graph(scenario.graph["tasks"], "", {"x": "top", "item": None, "iteration": None}, {}, {})

    def _run_graph(self, tasks, prefix, scope, inherited_outputs, previous_outputs):
        results = {}
        for task in tasks:  # The generator lists each task after its dependencies.
            sources = {name: results[name] for name in _list_dependencies(task)}
            outputs = {name: source.stored_output for name, source in sources.items()} or inherited_outputs
            path = prefix + task["id"]
            results[task["id"]] = self._record(
                path, self._run_task, task, scope, sources, outputs | previous_outputs
            )
        return results

    def _record(self, path, function, *arguments):
        try:
            result = function(path, *arguments)
        except MissingValueError:
            result = Result("failed")
        self.states[path] = "skipped" if result.state == "branch" else result.state
        return result

    def _run_task(self, path, task, scope, sources, outputs):
        states = {source.state for source in sources.values()}
        if not task.get("always"):
            if states & {"failed", "pending"}:
                return Result("pending")
            if "branch" in states and not (task.get("join") == "any" and "done" in states):
                return Result("branch")
        if "if" in task and not _is_true(task["if"], sources):
            return Result("branch")
        if "forEach" not in task:
            return self._run_instance(path, task, scope, sources, outputs)
        items = task["forEach"] if isinstance(task["forEach"], list) else _select(task["forEach"], sources)
        results = [
            self._record(
                f"{path}[{number}]", self._run_instance, task, scope | {"item": item}, sources, outputs
            )
            for number, item in enumerate(items, 1)
        ]
        if _has_failure(results):
            return Result("pending")
        if _is_branch_skipped(results):
            return Result("branch")
        default = None if self._is_typed(task) else ""
        return _build_done([default if item.output is NO_OUTPUT else item.output for item in results])

    def _run_instance(self, path, task, scope, sources, outputs):
        if "when" in task and not self.scenario.is_when_true(path):
            return Result("skipped")
        if "run" in task and "until" not in task:
            self.contexts[path] = context = scope | {"outputs": outputs}
            if self.scenario.has_failure(path) and not self.scenario.retries_failures:
                return Result("failed")
            return _build_done(self.scenario.compute_output(path, "output" in task, context))
        inner_scope = scope | {"x": "default", "item": None} if "graph" in task else dict(scope)
        if isinstance(value := task.get("with", {}).get("x"), dict):
            value = _select(value, sources)
            inner_scope["x"] = value if isinstance(value, str) else json.dumps(value)
        elif value:
            inner_scope["x"] = scope["item"] if value == "{{ item }}" else scope["x"] + "+"
        if "until" in task:
            return self._run_loop(path, task, inner_scope, outputs)
        return self._gather(
            task, self._run_graph(self._get_members(task), f"{path}/", inner_scope, outputs, {})
        )

    def _run_loop(self, path, task, scope, outputs):
        resolutions, previous_outputs, stored_output = iter(self.scenario.list_resolutions(path)), {}, ""
        for iteration in range(1, 100):
            results = self._run_graph(
                self._get_members(task),
                f"{path}@{iteration}/",
                scope | {"iteration": iteration},
                outputs,
                previous_outputs,
            )
            if (result := self._gather(task, results)).state == "pending":
                return Result("pending", stored_output=stored_output)
            stored_output = result.stored_output
            member_outputs = {name: member.stored_output for name, member in results.items()}
            try:
                is_command = isinstance(task["until"], str)
                if (
                    self.scenario.is_until_true(path, outputs | member_outputs)
                    if is_command
                    else _is_true(task["until"], results)
                ):
                    return result
            except MissingValueError:
                return Result("failed", stored_output=stored_output)
            if iteration % task["maxIterations"] == 0 and (action := next(resolutions)) in ("accept", "fail"):
                return result if action == "accept" else Result("failed", stored_output=stored_output)
            previous_outputs = {f"previous.{name}": output for name, output in member_outputs.items()}
        raise AssertionError(f"the loop {path} never ends")

    def _gather(self, task, results):
        if _has_failure(results.values()):
            return Result("pending")
        final_ids = [member["id"] for member in self._list_final_tasks(task)]
        if "until" not in task and _is_branch_skipped([results[name] for name in final_ids]):
            return Result("branch")
        outputs = {name: results[name].output for name in final_ids if results[name].output is not NO_OUTPUT}
        if len(final_ids) > 1:
            return _build_done(outputs)
        return _build_done(outputs[final_ids[0]]) if outputs else Result("done")

    def _get_members(self, task):
        if "run" in task:
            return [{key: task[key] for key in ("id", "run", "output") if key in task}]
        return task.get("tasks") or self.scenario.files[task["graph"]]["tasks"]

    def _list_final_tasks(self, task):
        members = self._get_members(task)
        dependencies = {name for member in members for name in _list_dependencies(member)}
        return [member for member in members if member["id"] not in dependencies]

    def _is_typed(self, task):
        if "run" in task:
            return "output" in task
        final_task, *other_final_tasks = self._list_final_tasks(task)
        return bool(other_final_tasks) or self._is_typed(final_task)


def _list_dependencies(task):
    references = [task.get("if"), task.get("forEach"), task.get("with", {}).get("x")]
    return [
        *task.get("dependencies", ()),
        *(value["task"] for value in references if isinstance(value, dict)),
    ]


def _build_done(output):
    return Result("done", output, output)


def _has_failure(results):
    return any(result.state in ("failed", "pending") for result in results)


def _is_branch_skipped(results):
    return {result.state for result in results} - {"skipped"} == {"branch"}


def _select(reference, results):
    output = results[reference["task"]].output
    if output is NO_OUTPUT or reference["field"] not in output:
        raise MissingValueError
    return output[reference["field"]]


def _is_true(condition, results):
    return _select(condition, results) in (condition["in"] if "in" in condition else [condition["equals"]])
