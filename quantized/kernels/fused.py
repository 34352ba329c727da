"""What the fused kernels of a decode step are given, on either kind of device.

A kernel is *bound* once to tensors that stay where they are, which gives a launch that takes no arguments. All that
changes from step to step, the position included, is in those tensors, so a CUDA graph can replay the launches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quantized.kvarn import Codec

Launch = Callable[[], object]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    offset: float = 0.0  # added to the weight


@dataclass(frozen=True)
class Keys:
    """A layer's cache. The query at t reads position s exactly if t - window < s <= t or s < sink, and the positions
    between those from the records. Position s is in row sink + s % (the other rows), and if s < sink, in row s too.
    """

    rows: Tensor  # [2 (keys, values), kv heads, rows, size]
    window: int
    sink: int = 0
    records: Tensor | None = None  # [kv heads, tiles, bytes], from position `sink` on
    codec: Codec | None = None


@dataclass(frozen=True)
class Attend:
    """From a block's projections to its gated attention: norms, rope and the cache's write are part of it."""

    q: Tensor  # [rows, heads * size], as are gate and out
    k: Tensor  # [rows, kv heads * size], as is v
    v: Tensor
    gate: Tensor | None
    out: Tensor
    keys: Keys
    place: Tensor  # int32: the first row's position, and how many of the rows are in use
    rotation: Tensor | None  # float32 [rows, 2 (cos, signed sin), size]
    eps: float | None  # of the norm of queries and keys, if they have one
    query_scale: float
    interleaved: bool  # each channel of q and k lies beside the one that it turns with, as llama.cpp has them
    scratch: Tensor  # float32, of `scratch_values`


class FusedKernels(Protocol):
    def add_norm(
        self, x: Tensor, branch: Tensor | None, after: Norm | None, before: Norm | None, out: Tensor | None
    ) -> Launch:
        """x += after(branch), and then out = before(x). Each part may be left out. All are [rows, width]."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Launch:
        """gate = silu(gate) * up."""

    def attention(self, a: Attend) -> list[Launch]: ...


def splits_for(rows: int) -> int:
    """The stretches that a step's keys are divided into, at most. More rows fill a device with fewer."""
    return 64 if rows == 1 else 16


def scratch_values(rows: int, heads: int, size: int) -> int:
    """For each query: itself, plain and rotated, and two sets of splits with a sum, a highest score and a total."""
    return rows * heads * (2 * size + 2 * splits_for(rows) * (size + 2))
