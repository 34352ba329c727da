"""A decoder's or a drafter's block as a list of fused launches. `Decoder.block` and `Drafter` are its twins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from glimmer_local.model.buffers import Activations
from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.decoder import block_stacks
from glimmer_local.model.weights import Weights
from quantized.kernels.fused import Attend, FusedKernels, Keys, Launch, Norm


@dataclass(frozen=True)
class BlockSpec:
    """All in which the blocks of Llama, Muse Glimmer and DFlash differ."""

    eps: float
    rotary: bool
    head_norms: Literal["none", "plain", "weighted"] = "none"  # of each query and key
    norm_offset: float = 0.0  # added to the weights of the block's own norms
    branch_eps: float | None = None  # if each branch is normed again before it is added
    query_scale: float = 1.0
    gated: bool = False
    ahead: int = 0  # how many of the rows after its own a query sees

    @classmethod
    def of_decoder(cls, config: TextConfig, layer: int) -> "BlockSpec":
        rotary = config.layers[layer].rotary
        if not (glimmer := config.glimmer):
            return cls(config.eps, rotary)
        return cls(
            config.eps,
            rotary,
            head_norms="plain",
            norm_offset=1.0,
            branch_eps=glimmer.post_norm_eps,
            query_scale=glimmer.query_scale,
            gated=True,
        )

    @classmethod
    def of_drafter(cls, config: DrafterConfig) -> "BlockSpec":
        return cls(config.eps, rotary=True, head_norms="weighted", ahead=config.window)


@dataclass(frozen=True)
class Rows:
    """The tokens that go through a block, on the device."""

    x: Tensor  # [rows, width], which the block advances in place
    rotation: Tensor  # float32 [rows, 2 (cos, signed sin), head size]
    place: Tensor  # int32: the first row's position, and how many of the rows are in use

    @classmethod
    def at(cls, x: Tensor, rotation: Tensor, start: int) -> "Rows":
        return cls(x, rotation, torch.tensor([start, len(x)], dtype=torch.int32).to(x.device, non_blocking=True))


@dataclass(frozen=True)
class FusedBlock:
    spec: BlockSpec
    weights: Weights
    kernels: FusedKernels

    def launches(self, rows: Rows, work: Activations, keys: Keys, tap: Tensor | None = None) -> list[Launch]:
        """`tap` receives a copy of the block's output."""
        return [*self.attend(rows, work, keys, self.kernels.attention), *self.finish(rows.x, work, tap)]

    def attend(
        self, rows: Rows, work: Activations, keys: Keys, attention: Callable[[Attend], list[Launch]]
    ) -> list[Launch]:
        """As far as `work.attended`, which is all that the cache needs."""
        spec, w = self.spec, self.weights
        outputs = {"q_proj": work.q, "k_proj": work.k, "gate_proj": work.gate, "v_proj": work.v}
        projections = {module: outputs[module.removeprefix("self_attn.")] for module in block_stacks(spec.gated)[0]}
        norm_weights = None
        if spec.head_norms == "weighted":
            norm_weights = w.tensors["self_attn.q_norm.weight"], w.tensors["self_attn.k_norm.weight"]
        attend = Attend(
            q=work.q,
            k=work.k,
            v=work.v,
            gate=work.gate if spec.gated else None,
            out=work.attended,
            keys=keys,
            place=rows.place,
            rotation=rows.rotation if spec.rotary else None,
            eps=None if spec.head_norms == "none" else spec.eps,
            query_scale=spec.query_scale,
            interleaved=w.products["self_attn.q_proj"].interleaved_heads > 0,
            scratch=work.scratch,
            norm_weights=norm_weights,
            ahead=spec.ahead,
        )
        return [
            self.kernels.add_norm(rows.x, None, None, self._norm("input", spec.eps), work.normed),
            *w.bind(work.normed, projections),
            *attention(attend),
        ]

    def finish(self, x: Tensor, work: Activations, tap: Tensor | None = None) -> list[Launch]:
        """From `work.attended` on."""
        spec, w, kernels = self.spec, self.weights, self.kernels
        if spec.branch_eps is None:
            after_attention = after_mlp = None
            before_mlp = self._norm("post_attention", spec.eps)
        else:
            after_attention = self._norm("post_attention", spec.branch_eps)
            before_mlp = self._norm("pre_feedforward", spec.eps)
            after_mlp = self._norm("post_feedforward", spec.branch_eps)
        return [
            *w.bind(work.attended, {"self_attn.o_proj": work.branch}),
            kernels.add_norm(x, work.branch, after_attention, before_mlp, work.normed),
            *w.bind(work.normed, {"mlp.gate_proj": work.hidden, "mlp.up_proj": work.up}),
            kernels.swiglu(work.hidden, work.up),
            *w.bind(work.hidden, {"mlp.down_proj": work.branch}),
            # Not fused with the next block's first norm, since by then this block's slot may be filling again.
            kernels.add_norm(x, work.branch, after_mlp, None, tap),
        ]

    def _norm(self, name: str, eps: float) -> Norm:
        return Norm(self.weights.tensors[f"{name}_layernorm.weight"], eps, self.spec.norm_offset)
