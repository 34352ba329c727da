"""Which part of a model each buffer belongs to, and how much of each part is really in memory."""

import ctypes
import errno
import mmap
import sys
from collections import Counter
from typing import NamedTuple

from torch import Tensor

from offload import heap

PAGES_AT_ONCE = 1 << 16  # The kernel's answer takes a byte for each page.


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
        self._counts_pages = is_paged and sys.platform == "linux"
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
            nbytes = _resident_bytes(region) if self._counts_pages else region.nbytes
            held[region.part] += nbytes
            if region.within:
                held[region.within] -= nbytes
        return {part: max(0, nbytes) for part, nbytes in held.items()}


def _resident_bytes(region: _Region) -> int:
    """By mincore(2). A region that has been unmapped has no pages, and one that a sandbox will not tell of has all."""
    first_page = region.address // mmap.PAGESIZE
    end_page = -(-(region.address + region.nbytes) // mmap.PAGESIZE)
    resident_pages = 0
    for page in range(first_page, end_page, PAGES_AT_ONCE):
        count = min(PAGES_AT_ONCE, end_page - page)
        flags = ctypes.create_string_buffer(count)
        address = ctypes.c_void_p(page * mmap.PAGESIZE)
        if heap.libc().mincore(address, ctypes.c_size_t(count * mmap.PAGESIZE), flags) == 0:
            resident_pages += count - flags.raw.count(0)
        elif ctypes.get_errno() != errno.ENOMEM:
            return region.nbytes
    return min(resident_pages * mmap.PAGESIZE, region.nbytes)  # Its first and last pages may be shared.
