"""The drafter as fused launches on a GPU. `Drafter` is its reference.

A turn has two parts. The intake encodes the taps of the target's last step into the rings, and the block drafts.
The block's own keys go into the rings' slack, at the positions that they draft. The next intake overwrites them before
any later block could take them for context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout, Shapes, allocate_together, size_of
from glimmer_local.model.config import DrafterConfig
from glimmer_local.model.drafting.drafter import ENCODER, Drafter
from glimmer_local.model.fused_block import FusedBlock, Rows
from glimmer_local.model.step import Inputs
from quantized.formats.matrix import Stored
from quantized.kernels.fused import GpuKernels, Keys, Launch, in_turn


@dataclass(frozen=True)
class DrafterLayout:
    """All that a drafter's turn reads or writes, but for weights, the rings and the target's buffers."""

    config: DrafterConfig
    rows: int  # of the target's widest step, which a block never exceeds
    dtype: torch.dtype

    @property
    def activations(self) -> ActivationLayout:
        return ActivationLayout(self.config, self.rows, self.dtype, on_gpu=True)

    @property
    def taps_and_ids(self) -> Shapes:
        config = self.config
        return {
            "taps": Stored(self.dtype, (self.rows, len(config.taps) * config.width)),
            "ids": Stored(torch.int64, (config.block,)),
        }

    @property
    def nbytes(self) -> int:
        inputs = Inputs.shapes(self.config, self.rows, self.dtype)
        return size_of(inputs) + self.activations.nbytes + size_of(self.taps_and_ids)


class DrafterStep:
    """The buffers of a drafter's turn, and the launches that work in them."""

    def __init__(self, layout: DrafterLayout, kernels: GpuKernels, device: torch.device) -> None:
        self._kernels = kernels
        self._work = layout.activations.allocate(device)
        buffers = allocate_together(layout.taps_and_ids, device)
        self._taps = buffers["taps"]
        self.ids = buffers["ids"]
        self.inputs = Inputs(layout.config, layout.rows, layout.dtype, device)
        self.states = self._work.normed[: layout.config.block]  # what `block` leaves for the head

    def intake(self, drafter: Drafter, taps: Sequence[Tensor]) -> list[Launch]:
        """The launches that take the target's states, each [rows, width], into the rings."""
        work = self._work
        inputs = self.inputs.first(len(self._taps))
        gather = partial(torch.cat, list(taps), 1, out=self._taps)
        gathered = Rows(self._taps, inputs.rotation, inputs.place)
        return [gather, *self._bind_encoder(drafter, gathered, work.normed, work.k, work.v)]

    def block(self, drafter: Drafter) -> list[Launch]:
        """The launches that turn the embeddings in `inputs` into `states`."""
        encoder, *blocks = drafter.units
        rows = self.inputs.first(drafter.config.block)
        work = self._work[: drafter.config.block]
        launches = []
        for weights, keys in zip(blocks, _ring_keys(drafter), strict=True):
            launches += FusedBlock(drafter.block_spec, weights, self._kernels).launches(rows, work, keys)
        launches.append(self._kernels.add_norm(rows.x, None, None, drafter.final_norm.bind(encoder), self.states))
        return launches

    def observe(self, drafter: Drafter, taps: Tensor, start: int) -> None:
        """Do as `Drafter.observe` does, for the rows of a prompt, which are too many for these buffers."""
        config = drafter.config
        rotation = drafter.rotation(start, len(taps), taps.device).stacked()
        context = taps.new_empty(len(taps), config.width)
        k = taps.new_empty(len(taps), config.kv_heads * config.head_size)
        v = torch.empty_like(k)
        in_turn(self._bind_encoder(drafter, Rows.at(taps, rotation, start), context, k, v))

    def _bind_encoder(self, drafter: Drafter, taps: Rows, context: Tensor, k: Tensor, v: Tensor) -> list[Launch]:
        """The launches that encode taps and store each block's keys and values, working in `context`, k and v."""
        encoder, *blocks = drafter.units
        key_norm = drafter.block_spec.key_norm
        assert key_norm
        launches = encoder.bind(taps.x, {ENCODER: context})
        launches.append(self._kernels.add_norm(context, None, None, drafter.context_norm.bind(encoder), context))
        for weights, keys in zip(blocks, _ring_keys(drafter), strict=True):
            launches += weights.bind(context, {"self_attn.k_proj": k, "self_attn.v_proj": v})
            launches.append(self._kernels.store(k, v, key_norm.bind(weights), taps.rotation, taps.place, keys))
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
        choose_ids = partial(torch.argmax, scores, 1, out=step.ids)
        drafting: list[Launch] = [*step.block(drafter), *bind_head(step.states, scores), choose_ids]
        intake = step.intake(drafter, taps)
        return cls(drafter, step, scores, partial(in_turn, intake), partial(in_turn, drafting))

    def observe(self, taps: Tensor, start: int) -> None:
        """Take in the taps of some rows of a prompt."""
        self.step.observe(self.drafter, taps, start)

    def observe_step(self, start: int, count: int) -> None:
        """Take in the taps of the step that the target has just made."""
        self.step.inputs.send(start, count)
        self.intake()

    def draft(self, x: Tensor, start: int) -> list[int]:
        """Draft a token for each mask. x is on the host, and has the embeddings of the last token and the masks."""
        self.step.inputs.send(start, len(x), x)
        self.drafting()
        return self.step.ids[1:].tolist()


def _ring_keys(drafter: Drafter) -> list[Keys]:
    """A drafter's window is a distance, and so holds one key more than a decoder's."""
    return [Keys(ring.rows, drafter.config.window + 1) for ring in drafter.rings]
