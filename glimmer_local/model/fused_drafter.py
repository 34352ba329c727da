"""The drafter as fused launches on a GPU. `Drafter` is its twin.

Its block's own keys go into the rings' slack, at the positions that they draft. The next intake overwrites them before
any later block could take them for context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout, Shapes, carve, size_of
from glimmer_local.model.config import DrafterConfig
from glimmer_local.model.drafter import Drafter
from glimmer_local.model.fused_block import BlockSpec, FusedBlock, Rows
from glimmer_local.model.layers import Rotation
from glimmer_local.model.step import Inputs
from quantized.formats.matrix import Stored
from quantized.kernels.fused import GpuKernels, Keys, Launch, Norm, in_turn


@dataclass(frozen=True)
class DrafterLayout:
    config: DrafterConfig
    rows: int  # of the target's widest step, which a block never exceeds
    dtype: torch.dtype

    @property
    def activations(self) -> ActivationLayout:
        return ActivationLayout(self.config, self.rows, self.dtype, on_gpu=True)

    @property
    def own(self) -> Shapes:
        c = self.config
        return {"taps": Stored(self.dtype, (self.rows, len(c.taps) * c.width)), "ids": Stored(torch.int64, (c.block,))}

    @property
    def nbytes(self) -> int:
        return size_of(Inputs.shapes(self.config, self.rows, self.dtype)) + self.activations.nbytes + size_of(self.own)


class DrafterStep:
    """The buffers of a drafter's turn, and the launches that work in them."""

    def __init__(self, layout: DrafterLayout, kernels: GpuKernels, device: torch.device) -> None:
        self._kernels = kernels
        self._work = layout.activations.allocate(device)
        own = carve(torch.zeros(size_of(layout.own), dtype=torch.uint8, device=device), layout.own)
        self._taps = own["taps"]
        self.inputs = Inputs(layout.config, layout.rows, layout.dtype, device)
        self.states = self._work.normed[: layout.config.block]  # what `block` leaves for the head
        self.ids = own["ids"]

    def intake(self, drafter: Drafter, taps: Sequence[Tensor]) -> list[Launch]:
        """From the target's states, each [rows, width], into the rings."""
        work, rows = self._work, self.inputs.first(len(self._taps))
        encoding = self._encoding(drafter, Rows(self._taps, rows.rotation, rows.place), work.normed, work.k, work.v)
        return [partial(torch.cat, list(taps), 1, out=self._taps), *encoding]

    def block(self, drafter: Drafter) -> list[Launch]:
        """From the embeddings in `inputs` to `states`."""
        c, (encoder, *blocks) = drafter.config, drafter.units
        rows = self.inputs.first(c.block)
        launches = []
        for w, keys in zip(blocks, _keys(drafter), strict=True):
            block = FusedBlock(BlockSpec.of_drafter(c), w, self._kernels)
            launches += block.launches(rows, self._work[: c.block], keys)
        final_norm = Norm(encoder.tensors["norm.weight"], c.eps)
        return [*launches, self._kernels.add_norm(rows.x, None, None, final_norm, self.states)]

    def observe(self, drafter: Drafter, taps: Tensor, start: int) -> None:
        """`Drafter.observe` for the rows of a prompt, which are too many for these buffers."""
        c = drafter.config
        rotation = Rotation.at(start, len(taps), c.head_size, c.rope_theta, taps.device).stacked()
        context = taps.new_empty(len(taps), c.width)
        k, v = (taps.new_empty(len(taps), c.kv_heads * c.head_size) for _ in "kv")
        in_turn(self._encoding(drafter, Rows.at(taps, rotation, start), context, k, v))

    def _encoding(self, drafter: Drafter, taps: Rows, context: Tensor, k: Tensor, v: Tensor) -> list[Launch]:
        c, (encoder, *blocks) = drafter.config, drafter.units
        context_norm = Norm(encoder.tensors["encoder.output_norm_enc.weight"], c.eps)
        launches = encoder.bind(taps.x, {"encoder.fc": context})
        launches.append(self._kernels.add_norm(context, None, None, context_norm, context))
        for w, keys in zip(blocks, _keys(drafter), strict=True):
            key_norm = Norm(w.tensors["self_attn.k_norm.weight"], c.eps)
            launches += w.bind(context, {"self_attn.k_proj": k, "self_attn.v_proj": v})
            launches.append(self._kernels.store(k, v, key_norm, taps.rotation, taps.place, keys))
        return launches


@dataclass(frozen=True)
class FusedDrafter:
    """A turn is two launches, or graphs, each after one copy of its inputs, and then one copy of the drafted ids."""

    drafter: Drafter
    step: DrafterStep
    scores: Tensor  # [block, vocabulary]
    intake: Launch
    drafting: Launch

    @classmethod
    def bound(
        cls,
        drafter: Drafter,
        step: DrafterStep,
        taps: Sequence[Tensor],
        scores: Tensor,
        bind_head: Callable[[Tensor, Tensor], list[Launch]],
    ) -> "FusedDrafter":
        """`taps` and `scores` are buffers of the target's step, and `bind_head` multiplies by the target's head."""
        scores = scores[: drafter.config.block]
        drafting = [*step.block(drafter), *bind_head(step.states, scores)]
        drafting.append(partial(torch.argmax, scores, 1, out=step.ids))
        return cls(drafter, step, scores, partial(in_turn, step.intake(drafter, taps)), partial(in_turn, drafting))

    def observe(self, taps: Tensor, start: int) -> None:
        self.step.observe(self.drafter, taps, start)

    def observe_step(self, start: int, count: int) -> None:
        """Take in the taps of the step that the target has just made."""
        self.step.inputs.send(start, count)
        self.intake()

    def draft(self, x: Tensor, start: int) -> list[int]:
        """From the embeddings of the last token and the masks after it, on the host."""
        self.step.inputs.send(start, len(x), x)
        self.drafting()
        return self.step.ids[1:].tolist()


def _keys(drafter: Drafter) -> list[Keys]:
    """A drafter's window is a distance, and so holds one key more than a decoder's."""
    return [Keys(ring.rows, drafter.config.window + 1) for ring in drafter.rings]
