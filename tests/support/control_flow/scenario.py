"""Random graphs, and the seeded results of their commands and of the operator's decisions."""

import hashlib
import json
from random import Random

OUTPUT_SCHEMA = {
    "type": "object",
    "required": ["kind", "ok", "count", "parts", "digest"],
    "properties": {
        "kind": {"enum": ["a", "b", "c"]},
        "ok": {"type": "boolean"},
        "count": {"type": "integer"},
        "parts": {"type": "array", "items": {"type": "string"}},
        "digest": {"type": "string"},
        "optional": {"type": "boolean"},
    },
}
_COMPARISONS = [
    {"field": "kind", "equals": "a"},
    {"field": "kind", "in": ["a", "b"]},
    {"field": "kind", "in": ["b", "c"]},
    {"field": "ok", "equals": True},
    {"field": "ok", "equals": False},
    {"field": "count", "equals": 0},
    {"field": "optional", "equals": True},
]
_MAX_DEPTH = 2


class Scenario:
    """One graph, as a user would write it, with the files that it includes.

    For an even seed the graph has `always` tasks and failures are final. For an odd seed a command fails
    only once, and the operator retries it.
    """

    def __init__(self, seed, attempt):
        """Generate the graph number `attempt` for `seed`. The compiler may reject it."""
        self.seed, self.retries_failures = seed, bool(seed % 2)
        self._random = Random(f"{seed}/{attempt}")
        self.files = {}
        tasks = self._generate_tasks(0, self._random.randint(4, 6), has_item=False)
        self.graph = {"inputs": {"x": "top"}, "maxRetriesPerTask": 0, "maxConcurrency": 4, "tasks": tasks}

    def compute_output(self, path, is_typed, context):
        """Return the output of the task `path`, which depends on all that it received in `context`."""
        digest = hashlib.sha256(json.dumps([self.seed, path, context], sort_keys=True).encode()).hexdigest()
        if not is_typed:
            return digest[:8]
        random = Random(digest)
        return {
            "kind": random.choice("abc"),
            "ok": random.random() < 0.5,
            "count": random.randrange(2),
            "parts": ["p", "q"][: random.choice([0, 1, 2, 2])],
            "digest": digest[:8],
            **({"optional": random.random() < 0.5} if random.random() < 0.7 else {}),
        }

    def has_failure(self, path):
        return self._draw(path, "work") < 0.06

    def is_when_true(self, path):
        return self._draw(path, "when") < 0.5

    def is_until_true(self, path, outputs):
        return self._draw(path, json.dumps(outputs, sort_keys=True)) < 0.4

    def list_resolutions(self, path):
        """Return the operator's action for each time that the loop `path` reaches `maxIterations`."""
        choices = [["accept"], ["fail"], ["resume", "accept"], ["retry", "accept"]]
        return choices[int(self._draw(path, "resolve") * len(choices))]

    def _draw(self, path, purpose):
        return Random(f"{self.seed}/{path}/{purpose}").random()

    def _draw_flag(self, probability):
        return self._random.random() < probability

    def _generate_tasks(self, depth, task_count, has_item):
        tasks = []
        for index in range(task_count):
            tasks.append(self._generate_task(f"{'tuv'[depth]}{index}", tasks, depth, has_item))
        return tasks

    def _generate_task(self, task_id, earlier_tasks, depth, has_item):
        random = self._random
        dependencies = [task["id"] for task in earlier_tasks if self._draw_flag(0.4)]
        task = {"id": task_id, "dependencies": dependencies}
        sources = _list_typed_ids(earlier_tasks)
        if sources and self._draw_flag(0.35):
            task["if"] = self._generate_condition(sources)
        if len(dependencies) > 1 and self._draw_flag(0.6):
            task["join"] = "any"
        if self._draw_flag(0.2):
            is_dynamic = sources and self._draw_flag(0.7)
            task["forEach"] = {"task": random.choice(sources), "field": "parts"} if is_dynamic else ["m", "n"]
        if self._draw_flag(0.08):
            task["when"] = "condition"
        if dependencies and not self.retries_failures and self._draw_flag(0.15):
            task["always"] = True
        if depth < _MAX_DEPTH and self._draw_flag(0.35 - 0.1 * depth):
            members = self._add_subgraph(task, sources, depth, has_item or "forEach" in task)
        else:
            task |= {"run": "work"} | ({"output": OUTPUT_SCHEMA} if self._draw_flag(0.85) else {})
            members = [{key: task[key] for key in ("id", "output") if key in task}]
        if self._draw_flag(0.15 if "run" in task else 0.4):
            sources = _list_typed_ids(members)
            task["until"] = self._generate_condition(sources) if sources and self._draw_flag(0.7) else "test"
            task["maxIterations"] = random.randint(1, 3)
        return task

    def _add_subgraph(self, task, sources, depth, has_item):
        """Make `task` an inline or included sub-graph, and return the tasks of that sub-graph."""
        is_inline = self._draw_flag(0.6)
        members = self._generate_tasks(depth + 1, self._random.randint(1, 3), has_item and is_inline)
        values = ["{{ inputs.x }}+", *(["{{ item }}"] if has_item else [])]
        if sources:
            values += [{"task": self._random.choice(sources), "field": name} for name in ("digest", "parts")]
        if self._draw_flag(0.7):
            task["with"] = {"x": self._random.choice(values)}
        if is_inline:
            task["tasks"] = members
        else:
            task["graph"] = f"graph{len(self.files)}.yaml"
            self.files[task["graph"]] = {"inputs": {"x": "default"}, "tasks": members}
        return members

    def _generate_condition(self, sources):
        return {"task": self._random.choice(sources), **self._random.choice(_COMPARISONS)}


def _list_typed_ids(tasks):
    """Return the ids of those of `tasks` whose output matches `OUTPUT_SCHEMA`."""
    return [
        task["id"]
        for task in tasks
        if "forEach" not in task
        and ("output" in task or (len(task.get("tasks", ())) == 1 and _list_typed_ids(task["tasks"])))
    ]
