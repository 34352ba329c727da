"""The memory that fused kernels work in. Each layout states its size before it is allocated, for the planner."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.model.config import DrafterConfig, TextConfig
from quantized.formats.matrix import Stored
from quantized.kernels.fused import scratch_values

ALIGNMENT = 256  # of each tensor, as kernels may assume of whatever torch allocates
Shapes = Mapping[str, Stored]


def size_of(shapes: Shapes) -> int:
    return sum(-(-stored.nbytes // ALIGNMENT) * ALIGNMENT for stored in shapes.values())


def carve(memory: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """Tensors that follow each other from the start of some bytes."""
    tensors = {}
    for name, stored in shapes.items():
        tensors[name] = memory[: stored.nbytes].view(stored.dtype).view(stored.shape)
        memory = memory[size_of({name: stored}) :]
    return tensors


@dataclass(frozen=True)
class Activations:
    """What one block passes from kernel to kernel. All but the scratch have a row for each token."""

    normed: Tensor
    branch: Tensor
    attended: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    scratch: Tensor
    hidden: Tensor
    up: Tensor

    def __getitem__(self, rows: slice) -> "Activations":
        sliced = {name: tensor[rows] for name, tensor in vars(self).items() if name != "scratch"}
        return Activations(scratch=self.scratch, **sliced)


@dataclass(frozen=True)
class ActivationLayout:
    """Attention's tensors and the MLP's are never live together, and share their memory."""

    config: TextConfig | DrafterConfig
    rows: int
    dtype: torch.dtype
    on_gpu: bool

    @property
    def nbytes(self) -> int:
        common, attention, mlp = map(size_of, self._shapes())
        return common + max(attention, mlp)

    def allocate(self, device: torch.device) -> Activations:
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        common, attention, mlp = self._shapes()
        shared = memory[size_of(common) :]
        return Activations(**carve(memory, common), **carve(shared, attention), **carve(shared, mlp))

    def _shapes(self) -> tuple[Shapes, Shapes, Shapes]:
        c = self.config

        def each(width: int, *names: str) -> dict[str, Stored]:
            return dict.fromkeys(names, Stored(self.dtype, (self.rows, width)))

        scratch = Stored(torch.float32, (scratch_values(self.rows, c.heads, c.head_size, self.on_gpu),))
        attention = each(c.heads * c.head_size, "attended", "q", "gate") | each(c.kv_heads * c.head_size, "k", "v")
        return each(c.width, "normed", "branch"), attention | {"scratch": scratch}, each(c.mlp_width, "hidden", "up")
