"""The text decoder: Llama, and with `config.glimmer` set, Muse Glimmer."""

import torch
from torch import Tensor

from glimmer_local.model.cache import LayerCache
from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.layers import Rotation, rms_norm, swiglu
from glimmer_local.model.weights import Unit, Weights

SMALL_MATRIX_VALUES = 1 << 23  # below this a model is quick anyway, and rounding costs it more


def block_matrices(c: TextConfig | DrafterConfig) -> dict[str, tuple[int, int]]:
    q_width, kv_width = c.heads * c.head_size, c.kv_heads * c.head_size
    return {
        "self_attn.q_proj": (q_width, c.width),
        "self_attn.k_proj": (kv_width, c.width),
        "self_attn.v_proj": (kv_width, c.width),
        "self_attn.o_proj": (c.width, q_width),
        "mlp.gate_proj": (c.mlp_width, c.width),
        "mlp.up_proj": (c.mlp_width, c.width),
        "mlp.down_proj": (c.width, c.mlp_width),
    }


def block_stacks(gated: bool) -> tuple[tuple[str, ...], ...]:
    """The value projection comes last, because a GGUF file often has it in another format than the rest."""
    names = ("q", "k", "gate", "v") if gated else ("q", "k", "v")
    return tuple(f"self_attn.{name}_proj" for name in names), ("mlp.gate_proj", "mlp.up_proj")


class Decoder:
    def __init__(self, config: TextConfig) -> None:
        self.config = config
        self.embedding_name = f"{config.prefix}embed_tokens.weight"
        self.head_module = f"{config.prefix}embed_tokens" if config.tied_head else "lm_head"
        self.final_norm = f"{config.prefix}norm.weight"

    def block_units(self) -> list[Unit]:
        c = self.config
        listed = list(block_matrices(c).items())
        if c.glimmer:
            listed.insert(3, ("self_attn.gate_proj", listed[0][1]))  # in the order of their use
        matrices = dict(listed)
        norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if c.glimmer else [])]
        tensors = {f"{norm}_layernorm.weight": (c.width,) for norm in norms}
        # A sharp softmax magnifies rounding. Attention is a sixth of the weights, and care there halves the error.
        small = c.width * c.mlp_width < SMALL_MATRIX_VALUES
        sensitive = frozenset(module for module in matrices if small or module.startswith("self_attn"))
        stacks = block_stacks(gated=c.glimmer is not None)
        return [Unit(f"{c.prefix}layers.{n}.", matrices, tensors, sensitive, stacks) for n in range(len(c.layers))]

    def head_unit(self) -> Unit:
        c = self.config
        matrices = {self.head_module: (c.vocabulary, c.width)}
        return Unit("", matrices, {self.final_norm: (c.width,)}, sensitive=frozenset(matrices))

    def normalize_inputs(self, x: Tensor) -> Tensor:
        """Embedding rows and image features alike enter through this."""
        return rms_norm(x, self.config.eps) if self.config.glimmer else x

    def rotation(self, start: int, rows: int, device: torch.device) -> Rotation:
        return Rotation.at(start, rows, self.config.head_size, self.config.rope_theta, device)

    def block(
        self, w: Weights, layer: int, x: Tensor, start: int, rotation: Rotation, cache: LayerCache, unwanted: int = 0
    ) -> None:
        """Advance x [rows, width], at positions `start` on, through one block, in place.

        The first `unwanted` rows go only as far as the cache needs them to.
        """
        glimmer, eps = self.config.glimmer, self.config.eps

        def norm(name: str, x: Tensor, eps: float) -> Tensor:
            weight = w.tensors[f"{name}_layernorm.weight"]
            return rms_norm(x, eps, 1 + weight.float() if glimmer else weight)

        rotate = rotation if self.config.layers[layer].rotary else None
        attended = self._attend(w, norm("input", x, eps), start, rotate, cache)
        x += norm("post_attention", attended, glimmer.post_norm_eps) if glimmer else attended
        del attended
        if len(x := x[unwanted:]):
            fed = swiglu(w, norm("pre_feedforward" if glimmer else "post_attention", x, eps))
            x += norm("post_feedforward", fed, glimmer.post_norm_eps) if glimmer else fed

    def logits(self, head: Weights, x: Tensor) -> Tensor:
        """x [rows, width] -> float32 [rows, vocabulary]."""
        normed = rms_norm(x, self.config.eps, head.tensors[self.final_norm])
        return self.cap(head.linear(self.head_module, normed).float())

    def cap(self, logits: Tensor) -> Tensor:
        """In place."""
        if glimmer := self.config.glimmer:
            logits.mul_(glimmer.logit_scale / glimmer.logit_cap).tanh_().mul_(glimmer.logit_cap)
        return logits

    def _attend(self, w: Weights, x: Tensor, start: int, rotate: Rotation | None, cache: LayerCache) -> Tensor:
        c = self.config
        q, k, v = (w.linear(f"self_attn.{name}_proj", x).view(len(x), -1, c.head_size) for name in "qkv")
        if c.glimmer:
            q, k = rms_norm(q, c.eps).mul_(c.glimmer.query_scale), rms_norm(k, c.eps)
        if rotate:
            q, k = rotate(q), rotate(k)
        out = cache.attend(q, k, v, start)
        if c.glimmer:
            out *= w.linear("self_attn.gate_proj", x).sigmoid_()
        return w.linear("self_attn.o_proj", out)
