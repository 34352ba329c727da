"""DFlash: a small decoder that fills a block of masks in one pass, reading the target's states as its context."""

from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.model.attention import Attention, flat, grouped
from glimmer_local.model.cache import Ring
from glimmer_local.model.config import DrafterConfig
from glimmer_local.model.decoder import block_matrices, block_stacks
from glimmer_local.model.layers import Rotation, rms_norm, swiglu
from glimmer_local.model.weights import Unit, Weights

OBSERVED_ROWS = 256  # the most rows of the target's states that the drafter takes in at once
DRAFT_DEPTHS = (0, 3, 7, 15)  # They make passes of 1, 4, 8 and 16 rows, which fill the kernels' tiles.


def drafter_units(c: DrafterConfig) -> list[Unit]:
    """The encoder of the context, and then the blocks."""
    norms = {f"{name}_layernorm.weight": (c.width,) for name in ("input", "post_attention")}
    norms |= {f"self_attn.{name}_norm.weight": (c.head_size,) for name in "qk"}
    outer_norms = dict.fromkeys(("encoder.output_norm_enc.weight", "norm.weight"), (c.width,))
    encoder = Unit("", {"encoder.fc": (c.width, len(c.taps) * c.width)}, outer_norms)
    stacks = block_stacks(gated=False)
    return [encoder, *(Unit(f"layers.{n}.", block_matrices(c), norms, stacks=stacks) for n in range(c.layers))]


@dataclass(frozen=True)
class Drafter:
    config: DrafterConfig
    units: list[Weights]
    rings: list[Ring]  # of the context's keys and values, for each block
    attention: Attention

    def observe(self, taps: Tensor, start: int) -> None:
        """Take in the target's states [rows, taps * width] at positions `start` on."""
        encoder, *blocks = self.units
        context = self._norm(encoder, "encoder.output_norm_enc", encoder.linear("encoder.fc", taps))
        rotation = self._rotation(start, taps)
        for w, ring in zip(blocks, self.rings, strict=True):
            ring.store(ring.rounded(*self._keys_and_values(w, context, rotation)), start)

    def __call__(self, x: Tensor, start: int) -> Tensor:
        """From the embeddings of the last token and the masks after it, each mask's state, for the head."""
        c, (encoder, *blocks), rotation = self.config, self.units, self._rotation(start, x)
        for w, ring in zip(blocks, self.rings, strict=True):
            normed = self._norm(w, "input_layernorm", x)
            q = rotation(
                self._norm(w, "self_attn.q_norm", w.linear("self_attn.q_proj", normed).view(len(x), c.heads, -1))
            )
            own = ring.rounded(*self._keys_and_values(w, normed, rotation))
            rows = torch.cat([*ring.span(max(0, start - c.window), start), own], dim=2)
            attended = self.attention.around(grouped(q, c.kv_heads), rows, c.window)
            x = x + w.linear("self_attn.o_proj", flat(attended, x.dtype))
            x += swiglu(w, self._norm(w, "post_attention_layernorm", x))
        return self._norm(encoder, "norm", x[1:])

    def _keys_and_values(self, w: Weights, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        k, v = (w.linear(f"self_attn.{name}_proj", x).view(len(x), self.config.kv_heads, -1) for name in "kv")
        return rotation(self._norm(w, "self_attn.k_norm", k)), v

    def _norm(self, w: Weights, name: str, x: Tensor) -> Tensor:
        return rms_norm(x, self.config.eps, w.tensors[f"{name}.weight"])

    def _rotation(self, start: int, x: Tensor) -> Rotation:
        return Rotation.at(start, len(x), self.config.head_size, self.config.rope_theta, x.device)
