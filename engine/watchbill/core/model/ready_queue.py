"""The priority queue of tickets whose next step can start, partitioned by the resource that blocks them."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from heapq import heappop, heappush
from typing import Literal, TypeGuard, get_args

from watchbill.core.model.resource_pool import Resource, ResourceKind
from watchbill.core.model.ticket import Ticket
from watchbill.graphs.plan import Task

Precondition = tuple[
    Literal[
        "session",
        "attachment",
        "credential",
        "function",
        "merge queue",
        "audit",
        "daily cost",
        "backlog",
        "revision",
    ],
    str,
]
"""A condition that a step waits for but does not acquire."""
SlotRequest = tuple[Literal["agent slot", "program slot"], str]
"""An agent turn's request for its `agents` resources, with the name of its backend.

A `program slot` is for an agent program on the engine's machine.
"""
BlockingResource = Resource | Precondition | SlotRequest
_RESOURCE_KINDS = get_args(ResourceKind)
_SLOT_KINDS = ("agent slot", "program slot")


def is_resource(resource: BlockingResource) -> TypeGuard[Resource]:
    return resource[0] in _RESOURCE_KINDS


def is_slot_request(resource: BlockingResource) -> TypeGuard[SlotRequest]:
    return resource[0] in _SLOT_KINDS


class QueueClass(IntEnum):
    FINISHING = 0
    """The WORK step is complete. The ticket already has a slot, and proceeds even while the run is paused."""
    NEEDS_NO_SLOT = 1
    NEEDS_SLOT = 2


StartOrder = tuple[float, bool, int]
"""The sort key of tickets that have the same priority. Its last element is the ticket's `seq`."""
_HeapEntry = tuple[QueueClass, int, StartOrder, int]
"""The queue class, the priority, the start order, and the ticket's revision, which identifies stale
entries.
"""


def build_start_order(ticket: Ticket, task: Task) -> StartOrder:
    """Return the sort key of `ticket`, whose task is `task`: the longest remaining path is first.

    Default durations give the last task of a chain the same path as every independent task, so a task with
    dependencies wins a tie. A ticket that has no path length keeps its creation order.
    """
    return -ticket.path_seconds, not (ticket.path_seconds and task.dependencies), ticket.seq


class ReadyQueue:
    def __init__(self, tickets: Mapping[int, Ticket], tasks: Mapping[int, Task]) -> None:
        self._tickets = tickets
        self._tasks = tasks
        self._heaps: dict[BlockingResource | None, list[_HeapEntry]] = {}

    def enqueue(
        self,
        ticket: Ticket,
        queue_class: QueueClass,
        priority: int,
        blocked_by: BlockingResource | None = None,
    ) -> None:
        entry = (queue_class, priority, build_start_order(ticket, self._tasks[ticket.seq]), ticket.revision)
        heappush(self._heaps.setdefault(blocked_by, []), entry)

    def dequeue(
        self, max_queue_class: QueueClass, is_available: Callable[[BlockingResource], bool]
    ) -> Ticket | None:
        """Remove and return the first unblocked ticket, or return None if there is none or its class exceeds
        `max_queue_class`.

        `is_available` returns whether a blocking resource is available.
        """
        heap = self._find_first_heap(max_queue_class, is_available)
        return self._tickets[heappop(heap)[2][-1]] if heap else None

    def has_next(self, max_queue_class: QueueClass, is_available: Callable[[BlockingResource], bool]) -> bool:
        return self._find_first_heap(max_queue_class, is_available) is not None

    def peek(self, resource: BlockingResource, max_queue_class: QueueClass) -> Ticket | None:
        """Return the first ticket that waits for `resource`, unless its class exceeds `max_queue_class`."""
        if self.is_blocking(resource) and (entry := self._heaps[resource][0])[0] <= max_queue_class:
            return self._tickets[entry[2][-1]]
        return None

    def is_blocking(self, resource: BlockingResource) -> bool:
        """Return whether a ticket waits for `resource`."""
        return resource in self.list_blocking_resources()

    def unblock_backend_waiters(self) -> bool:
        """Unblock the tickets that wait for a particular backend, so that each selects its backend again.

        Return whether there were any.
        """
        resources = [key for key in self._heaps if key and key[0] in ("backend", "credential", *_SLOT_KINDS)]
        for resource in resources:
            for entry in self._heaps.pop(resource):
                heappush(self._heaps.setdefault(None, []), entry)
        return bool(resources)

    def list_blocking_resources(self) -> list[BlockingResource | None]:
        """Discard stale entries and return each resource that a ticket waits for. None represents a slot."""
        for resource, heap in list(self._heaps.items()):
            while heap and not self._is_current(heap[0]):
                heappop(heap)
            if not heap:
                del self._heaps[resource]
        return list(self._heaps)

    def _find_first_heap(
        self, max_queue_class: QueueClass, is_available: Callable[[BlockingResource], bool]
    ) -> list[_HeapEntry] | None:
        first_heap: list[_HeapEntry] | None = None
        for resource in self.list_blocking_resources():
            heap = self._heaps[resource]
            if (first_heap is None or heap[0] < first_heap[0]) and (
                resource is None or is_available(resource)
            ):
                first_heap = heap
        return first_heap if first_heap and first_heap[0][0] <= max_queue_class else None

    def _is_current(self, entry: _HeapEntry) -> bool:
        ticket = self._tickets.get(entry[2][-1])
        return ticket is not None and ticket.revision == entry[3]
