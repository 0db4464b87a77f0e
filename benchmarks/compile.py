"""Measure loading a project, planning a graph, and rejecting input that exceeds a limit.

`uv run python benchmarks/compile.py`

Each figure is the median of several runs in one process, so it excludes interpreter start-up and imports.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from watchbill.catalog.delegation_depth import find_unreachable_agents
from watchbill.catalog.project import load_project
from watchbill.graphs.planner import plan_graph
from watchbill.parsing import limits
from watchbill.parsing.diagnostics import InvalidFilesError

REPEAT_COUNT = 3
TARGET_SECONDS = 2.0


def write_team(root: Path, agent_count: int, persona: str = "Work.\n" * 300) -> Path:
    """Write `agent_count` agents under `root`, each with the text `persona`.

    Each agent may call the next eleven, so the number of delegation paths is exponential.
    """
    (root / "agents").mkdir(parents=True)
    for n in range(agent_count):
        children = ", ".join(f"a{child}" for child in range(n + 1, min(n + 12, agent_count)))
        role_config = f"{{persona: a{n}.md, tools: [read, search, edit]}}"
        lead = f"main: {role_config}\n" if n % 10 == 0 else ""
        text = f"id: a{n}\ndescription: Works.\nallowedChildren: [{children}]\nchild: {role_config}\n{lead}"
        (root / f"agents/a{n}.yaml").write_text(text)
        (root / f"a{n}.md").write_text(persona)
    return root


def generate_tasks(task_count: int) -> Iterator[dict[str, object]]:
    """Yield `task_count` tasks in reverse dependency order, so that cycle detection cannot be skipped."""
    for n in range(task_count):
        dependencies = [f"t{index}" for index in range(n + 1, min(n + 3, task_count))]
        yield {"id": f"t{n}", "title": f"Do part {n}", "assignee": "implement", "dependencies": dependencies}


def build_yaml_graph(task_count: int) -> str:
    items = (
        "\n    ".join(f"{key}: {value}" for key, value in task.items()) for task in generate_tasks(task_count)
    )
    return "tasks:\n" + "".join(f"  - {item}\n" for item in items)


def generate_cases(root: Path) -> Iterator[tuple[str, str | None, Callable[[], object]]]:
    """Yield the label, the expected error code or None, and the operation of each case, writing the input
    files under `root`.
    """
    (root / "watchbill.yaml").write_text("backend: claude")
    plan = partial(plan_graph, project=load_project(root), inputs={}, workspace=None, env={})

    def prepare_graph_case(name: str, text: str) -> Callable[[], object]:
        (root / name).write_text(text)
        return partial(plan, root / name)

    chain = [{"id": f"t{n}", "call": "f", "dependencies": [f"t{n - 1}"] if n else []} for n in range(1000)]
    large_project = write_team(root / "large", 1000)
    alias_bomb = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
    excess_task_count = limits.MAX_TASK_COUNT + 1
    yield "the built-in team", None, partial(load_project, root)
    yield "1,000 call tasks, a mapping", None, partial(plan, chain)
    yield "1,000 agents, 10,934 edges", None, lambda: find_unreachable_agents(load_project(large_project))
    yield "10,000 tasks, YAML", None, prepare_graph_case("g.yaml", build_yaml_graph(10_000))
    yield (
        "10,000 tasks, JSON",
        None,
        prepare_graph_case("g.json", json.dumps(list(generate_tasks(10_000)), indent=2)),
    )
    yield (
        "200,001 tasks, YAML",
        "TOO_MANY_TASKS",
        prepare_graph_case("many.yaml", build_yaml_graph(excess_task_count)),
    )
    yield (
        "200,001 tasks, JSON",
        "TOO_MANY_TASKS",
        prepare_graph_case("many.json", json.dumps(list(generate_tasks(excess_task_count)))),
    )
    yield (
        "a graph over 64 MiB",
        "TOO_LARGE",
        prepare_graph_case("large.yaml", "#" * (limits.MAX_GRAPH_BYTES + 1)),
    )
    yield "nesting a million deep", "TOO_DEEP", prepare_graph_case("deep.yaml", "[" * 10**6)
    yield "aliases that multiply", "ALIASES_TOO_LARGE", prepare_graph_case("laughs.yaml", alias_bomb)
    yield (
        "1,025 agents",
        "TOO_MANY_AGENTS",
        partial(load_project, write_team(root / "many", limits.MAX_AGENT_COUNT + 1)),
    )
    yield (
        "personas over 16 MiB",
        "PERSONAS_TOO_LARGE",
        partial(load_project, write_team(root / "long", 300, "x" * 60_000)),
    )


def measure_seconds(operation: Callable[[], object], expected_code: str | None) -> float:
    code, start = None, time.perf_counter()
    try:
        operation()
    except InvalidFilesError as error:
        code = error.code
    if code != expected_code:
        sys.exit(f"expected {expected_code}, got {code}")
    return time.perf_counter() - start


def main() -> None:
    max_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        for label, expected_code, operation in generate_cases(Path(directory)):
            seconds = statistics.median(
                measure_seconds(operation, expected_code) for _ in range(REPEAT_COUNT)
            )
            max_seconds = max(max_seconds, seconds)
            print(f"{label:30}{seconds * 1000:9.1f} ms  {expected_code or ''}", flush=True)
    if max_seconds > TARGET_SECONDS:
        sys.exit(f"slower than the target of {TARGET_SECONDS:g} s")


if __name__ == "__main__":
    main()
