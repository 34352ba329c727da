"""Makes the resident set follow the tensors that are alive. Only Linux needs this, and only there does it act."""

import ctypes
import mmap
import os
import sys
from functools import cache

from torch import Tensor

CAN_DISCARD = sys.platform == "linux"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TIGHT_BYTES, ROOMY_BYTES = 2 << 20, 32 << 20  # the largest freed block that is kept for reuse


def keep_small(tight: bool) -> None:
    """Freed blocks that glibc keeps leave holes in the heap. Mapping each anew costs a small model up to a quarter of
    its speed, so that is for when memory is tight. oneDNN, left alone, keeps code for 1,024 shapes.
    """
    largest = TIGHT_BYTES if tight else ROOMY_BYTES
    _call("mallopt", M_MMAP_THRESHOLD, largest)
    _call("mallopt", M_TRIM_THRESHOLD, 4 * largest)
    for setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(setting, "16")


def trim() -> None:
    _call("malloc_trim", 0)


def discard(buffer: Tensor) -> None:
    """Give back the pages of a page-aligned buffer. It stays mapped, and reads as zeros until it is written."""
    if CAN_DISCARD:
        whole_pages = buffer.nbytes // mmap.PAGESIZE * mmap.PAGESIZE
        _call("madvise", ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(whole_pages), mmap.MADV_DONTNEED)


def _call(name: str, *arguments: object) -> None:
    if sys.platform == "linux" and (function := getattr(_libc(), name, None)):  # musl has no malloc_trim
        function(*arguments)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
