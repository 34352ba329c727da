"""The memory that fused kernels work in. Each layout states its size before it is allocated, for the planner."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.layers import ceil_div
from quantized.formats.matrix import Stored
from quantized.kernels.fused import scratch_values

ALIGNMENT = 256  # Kernels may assume this of whatever torch allocates, so each tensor here starts at a multiple of it.
Shapes = Mapping[str, Stored]


def size_of(shapes: Shapes) -> int:
    return sum(_aligned_bytes(stored) for stored in shapes.values())


def carve(memory: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """View some bytes as tensors that follow each other from their start."""
    tensors = {}
    offset = 0
    for name, stored in shapes.items():
        tensors[name] = memory[offset : offset + stored.nbytes].view(stored.dtype).view(stored.shape)
        offset += _aligned_bytes(stored)
    return tensors


def allocate_together(shapes: Shapes, device: torch.device) -> dict[str, Tensor]:
    """Zeroed tensors that share one allocation."""
    return carve(torch.zeros(size_of(shapes), dtype=torch.uint8, device=device), shapes)


def _aligned_bytes(stored: Stored) -> int:
    return ceil_div(stored.nbytes, ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Activations:
    """What one block passes from kernel to kernel. All but the scratch have a row for each token."""

    normed: Tensor  # the input of attention or of the MLP
    branch: Tensor  # the output of either, before it is added to the residual stream
    dynamic: Tensor  # the part of DFlash 2's convolutions that depends on the row. Other blocks have no columns here.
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
    """Attention's tensors and the MLP's are never live together, so they share their memory."""

    config: TextConfig | DrafterConfig
    rows: int
    dtype: torch.dtype
    on_gpu: bool

    @property
    def nbytes(self) -> int:
        return size_of(self._common_shapes()) + max(size_of(self._attention_shapes()), size_of(self._mlp_shapes()))

    def allocate(self, device: torch.device) -> Activations:
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        common = self._common_shapes()
        shared = memory[size_of(common) :]
        return Activations(
            **carve(memory, common),
            **carve(shared, self._attention_shapes()),
            **carve(shared, self._mlp_shapes()),
        )

    def _common_shapes(self) -> Shapes:
        state = self._rows_of(self.config.width)
        dynamic_width = self.config.dynamic_width if isinstance(self.config, DrafterConfig) else 0
        return {"normed": state, "branch": state, "dynamic": self._rows_of(dynamic_width)}

    def _attention_shapes(self) -> Shapes:
        config = self.config
        queries = self._rows_of(config.heads * config.head_size)
        keys = self._rows_of(config.kv_heads * config.head_size)
        scratch = Stored(torch.float32, (scratch_values(self.rows, config.heads, config.head_size, self.on_gpu),))
        return {"attended": queries, "q": queries, "gate": queries, "k": keys, "v": keys, "scratch": scratch}

    def _mlp_shapes(self) -> Shapes:
        hidden = self._rows_of(self.config.mlp_width)
        return {"hidden": hidden, "up": hidden}

    def _rows_of(self, width: int) -> Stored:
        return Stored(self.dtype, (self.rows, width))
