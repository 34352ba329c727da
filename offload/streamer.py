"""Streams blocks through fixed slots, fetching the next while the last is in use.

Two waits keep it right. Compute waits until a slot is *ready*, and a copy waits until the slot is *released*.
"""

from collections.abc import Iterator, Mapping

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
    """Apart from the staging memory, so that a report can outlive it."""

    nbytes = 0

    def __call__(self) -> int:
        return self.nbytes


class Staging:
    """The memory that all streamers take turns with. It is allocated once, so no late copy can hit freed memory."""

    def __init__(self, device: Device, buffer: Tensor) -> None:
        self.device, self.buffer = device, buffer
        self.owner: object = None
        self.held: dict[int, tuple[int, Event]] = {}  # the owner's slot -> the block queued into it, and its ready
        self.streamed = Counter()

    def hand_to(self, owner: object) -> None:
        if owner is not self.owner:
            self.owner, self.held = owner, {}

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
        self._staging, self._count, self._banks = staging, count, banks
        order = sorted(banks)
        slot_bytes = max((bank.nbytes for bank in banks.values()), default=0)
        assert min(slots, len(order)) * slot_bytes <= len(staging.buffer)
        self._first = order[:slots]
        self._slot = {block: turn % slots for turn, block in enumerate(order)}
        self.buffers = {
            block: staging.buffer[slot * slot_bytes :][: banks[block].nbytes] for block, slot in self._slot.items()
        }
        # The next block *of the same slot*. Counting two ahead would hit a live slot when an odd count wraps.
        self._next = dict(zip(order, order[slots:], strict=False))
        if repeats:
            self._next |= {block: order[self._slot[block]] for block in order[-slots:]}

    def __iter__(self) -> Iterator[int]:
        """Block numbers, in order. A block's buffer may be read until the next number is asked for."""
        staging = self._staging
        if self._banks:
            staging.hand_to(self)
        for block in self._first:
            self._fetch(block)
        for block in range(self._count):
            if block in self._banks:
                _, ready = staging.held[self._slot[block]]
                try:
                    staging.device.wait(Queue.COMPUTE, ready)
                except BaseException:
                    staging.hand_to(None)  # a failed read must be tried again, not taken for the block
                    raise
            yield block
            if block in self._next:
                self._fetch(self._next[block])

    def _fetch(self, block: int) -> None:
        staging, slot = self._staging, self._slot[block]
        if slot in staging.held and staging.held[slot][0] == block:
            return
        staging.held.pop(slot, None)  # first, in case of an interrupt before the next line ends
        staging.held[slot] = block, transfer(staging.device, self._banks[block], self.buffers[block])
        staging.streamed.nbytes += self._banks[block].nbytes
