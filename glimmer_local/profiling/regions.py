"""Which part of a model each buffer belongs to, and how much of each part is really in memory."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from offload import heap


class _Region(NamedTuple):
    """It holds only an address, and so never keeps a weight alive."""

    part: str
    address: int
    nbytes: int
    within: str | None = None


class Regions:
    """`is_paged` means that the buffers are in RAM, where a page counts from when it is touched until it is dropped.

    A GPU's buffers take their memory as they are allocated, so there each counts at its size.
    """

    def __init__(self, is_paged: bool) -> None:
        self._is_paged = is_paged
        self._regions: list[_Region] = []

    def add(self, part: str, buffer: Tensor, within: str | None = None) -> None:
        """The buffer is contiguous. `within` names a part whose memory includes it, and must not count it again."""
        self._regions.append(_Region(part, buffer.data_ptr(), buffer.nbytes, within))

    def add_allocation(self, part: str, view: Tensor) -> None:
        """Adds the whole allocation that this is a view of."""
        storage = view.untyped_storage()
        self._regions.append(_Region(part, storage.data_ptr(), storage.nbytes()))

    def clear(self) -> None:
        self._regions = []

    def measure(self) -> dict[str, int]:
        held: Counter[str] = Counter()
        for region in self._regions:
            nbytes = heap.resident_bytes(region.address, region.nbytes) if self._is_paged else region.nbytes
            held[region.part] += nbytes
            if region.within:
                held[region.within] -= nbytes
        return {part: max(0, nbytes) for part, nbytes in held.items()}
