"""A worker's slots, shared by all of its labels."""

import asyncio

_LEASE_SECONDS = 30.0
"""The time for which a slot stays reserved for a turn whose specification has not arrived."""


class SlotPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._leases: dict[str, asyncio.TimerHandle | None] = {}
        self._slot_released = asyncio.Event()

    async def reserve_slot(self, turn_id: str) -> None:
        while turn_id not in self._leases and len(self._leases) >= self._capacity:
            self._slot_released.clear()
            await self._slot_released.wait()
        if turn_id not in self._leases:
            self._leases[turn_id] = asyncio.get_running_loop().call_later(
                _LEASE_SECONDS, self.release_slot, turn_id
            )

    def acquire_slot(self, turn_id: str) -> None:
        """Assign a slot to `turn_id`, even above capacity, since a turn that had a reservation cannot run on
        another worker.
        """
        if lease := self._leases.get(turn_id):
            lease.cancel()
        self._leases[turn_id] = None

    def release_slot(self, turn_id: str) -> None:
        if lease := self._leases.pop(turn_id, None):
            lease.cancel()
        self._slot_released.set()
