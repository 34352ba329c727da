"""A bank is one block's tensors in one contiguous run of bytes, so that a single copy moves the block."""

import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Protocol

import torch
from torch import Tensor

ALIGNMENT = 256  # This is what cudaMalloc guarantees, and so what GPU kernels assume.


@dataclass(frozen=True)
class Field:
    """Where one tensor lies in a bank."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.offset + self.nbytes].view(self.dtype).view(self.shape)


class Layout:
    """Where each tensor lies in a bank. Host banks, slots and resident blocks all use the same one."""

    def __init__(self, tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> None:
        self.fields: dict[str, Field] = {}
        self.nbytes = 0
        for name, (dtype, shape) in tensors.items():
            field = Field(self.nbytes, dtype, shape)
            self.fields[name] = field
            padding = -field.nbytes % ALIGNMENT
            self.nbytes += field.nbytes + padding

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: field.view(buffer) for name, field in self.fields.items()}


class Bank(Protocol):
    @property
    def nbytes(self) -> int: ...

    def read(self, start: int, into: Tensor) -> None:
        """Fill a uint8 host tensor with the bank's bytes from `start` on."""


class HostBank:
    """Page-aligned host memory of exactly the size asked for, which goes back to the system when dropped.

    torch's own pinned allocator rounds up to a power of two, which would turn a 260 MiB block into 512.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        # Windows commits an unnamed mapping as it is made, and would charge for a copy-on-write view of it again.
        access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
        self._pages = mmap.mmap(-1, max(nbytes, 1), access=access)
        if sys.platform == "linux":
            with suppress(OSError):  # The kernel may be built without huge pages.
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)[:nbytes]

    def read(self, start: int, into: Tensor) -> None:
        # NumPy copies, so that a reading thread stays out of torch's thread pool.
        into.numpy()[:] = self.bytes[start : start + len(into)].numpy()
