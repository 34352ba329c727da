"""Streams blocks through fixed slots, fetching the next while the last is in use.

Two waits keep it right. Compute waits until a slot is *ready*, and a copy waits until the slot is *released*.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from offload.bank import Bank
from offload.device import Device, Event, Queue


def transfer(device: Device, bank: Bank, into: Tensor) -> Event:
    """Queue a copy behind all compute issued so far, and return its ready event.

    The released event is recorded here, not when a block's use ends, so an abandoned pass has nothing to release.
    """
    device.wait(Queue.COPY, device.record(Queue.COMPUTE))
    device.copy(bank, into)
    return device.record(Queue.COPY)


class Counter:
    """A running total of streamed bytes. It is apart from the staging memory, so that a report can outlive that."""

    nbytes = 0

    def __call__(self) -> int:
        return self.nbytes


class Fetched(NamedTuple):
    """What has been queued into a slot."""

    block: int
    ready: Event


class Staging:
    """The memory that all streamers take turns with. It is allocated once, so no late copy can hit freed memory."""

    def __init__(self, device: Device, buffer: Tensor) -> None:
        self.device = device
        self.buffer = buffer
        self.owner: object = None
        self.held: dict[int, Fetched] = {}  # by the number of the owner's slot
        self.streamed = Counter()

    def hand_to(self, owner: object) -> None:
        """A new owner divides the memory into other slots, so what they held is forgotten."""
        if owner is not self.owner:
            self.held = {}
            self.owner = owner

    def drain(self) -> None:
        """Wait for the copies under way, and forget what the slots hold."""
        self.hand_to(None)
        self.device.wait(Queue.COMPUTE, self.device.record(Queue.COPY))


class Streamer:
    """Passes over `count` blocks, of which those in `banks` are streamed and the rest are resident elsewhere.

    Each streamed block always lands in the same slot, so views of it can be built once. With `repeats`, the first
    blocks of the next pass are fetched as this one ends.
    """

    def __init__(self, staging: Staging, count: int, banks: Mapping[int, Bank], slots: int, repeats: bool) -> None:
        self._staging = staging
        self._count = count
        self._banks = banks
        order = sorted(banks)
        slot_bytes = max((bank.nbytes for bank in banks.values()), default=0)
        assert min(slots, len(order)) * slot_bytes <= len(staging.buffer)
        self._slot = {block: turn % slots for turn, block in enumerate(order)}
        self.buffers: dict[int, Tensor] = {}
        for block, slot in self._slot.items():
            offset = slot * slot_bytes
            self.buffers[block] = staging.buffer[offset : offset + banks[block].nbytes]

        self._first_in_slot = order[:slots]
        self._next_in_slot = dict(zip(order, order[slots:], strict=False))
        if repeats:
            # A slot's last block is followed by its own first. Counting `slots` ahead around the end of the pass
            # would hit a live slot when the number of blocks is odd.
            for block in order[-slots:]:
                self._next_in_slot[block] = self._first_in_slot[self._slot[block]]

    def __iter__(self) -> Iterator[int]:
        """Block numbers, in order. A block's buffer may be read until the next number is asked for."""
        if self._banks:
            self._staging.hand_to(self)
        for block in self._first_in_slot:
            self._fetch(block)
        for block in range(self._count):
            if block in self._banks:
                self._wait_until_ready(block)
            yield block
            if block in self._next_in_slot:
                self._fetch(self._next_in_slot[block])

    def _wait_until_ready(self, block: int) -> None:
        staging = self._staging
        fetched = staging.held[self._slot[block]]
        try:
            staging.device.wait(Queue.COMPUTE, fetched.ready)
        except BaseException:
            staging.hand_to(None)  # A failed read must be tried again, not taken for the block.
            raise

    def _fetch(self, block: int) -> None:
        staging = self._staging
        slot = self._slot[block]
        if slot in staging.held and staging.held[slot].block == block:
            return
        staging.held.pop(slot, None)  # The old block is forgotten first, in case the transfer is interrupted.
        bank = self._banks[block]
        ready = transfer(staging.device, bank, self.buffers[block])
        staging.held[slot] = Fetched(block, ready)
        staging.streamed.nbytes += bank.nbytes
