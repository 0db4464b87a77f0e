"""The graph shapes that every engine runs, and the verification of their execution order."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field

LAYER_WIDTH = 50


@dataclass
class Workload:
    """No-op tasks in waves. Each task depends only on tasks of the previous wave."""

    waves: list[range]
    get_dependencies: Callable[[int], list[int]]
    execution_order: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.waves[-1].stop

    @property
    def is_chain(self) -> bool:
        return len(self.waves) == self.size

    def run_task(self, task: int) -> str:
        self.execution_order.append(task)
        return str(task).rjust(200, ".")

    def verify_execution(self) -> None:
        finished: set[int] = set()
        for task in self.execution_order:
            assert task not in finished, f"task {task} ran twice"
            assert finished.issuperset(self.get_dependencies(task)), f"task {task} ran too early"
            finished.add(task)
        assert len(finished) == self.size, "a task never ran"


def build_chain(size: int) -> Workload:
    return Workload([range(n, n + 1) for n in range(size)], lambda n: [n - 1] if n else [])


def build_fan_out(size: int) -> Workload:
    return Workload([range(size), range(size, size + 1)], lambda n: list(range(size)) if n == size else [])


def build_layers(size: int) -> Workload:
    def get_dependencies(n: int) -> list[int]:
        previous_layer_start = n - n % LAYER_WIDTH - LAYER_WIDTH
        return (
            [previous_layer_start + (n + offset) % LAYER_WIDTH for offset in (0, 11, 23)]
            if previous_layer_start >= 0
            else []
        )

    return Workload(
        [range(n, min(n + LAYER_WIDTH, size)) for n in range(0, size, LAYER_WIDTH)], get_dependencies
    )


SHAPES = {"chain": build_chain, "fan-out": build_fan_out, "layers": build_layers}


def start_clock() -> float:
    """Collect the garbage left by imports, so that it is not timed, and return the start time."""
    gc.collect()
    return time.perf_counter()
