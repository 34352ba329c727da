"""GGUF tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import torch

from glimmer_local.checkpoint.tensors import Index, StoredTensor

_ATTENTION = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"} | {"attn_output": "self_attn.o_proj"}
_BLOCK = (
    _ATTENTION
    | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    | {"attn_norm": "input_layernorm"}
)

TEXT = {
    "token_embd": "model.language_model.embed_tokens",
    "output_norm": "model.language_model.norm",
    "output": "lm_head",
}
TEXT_BLOCK = _BLOCK | {
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
VISION = {
    "v.patch_embd": "model.vision_tower.patch_embedder.patch_embedding",
    "v.position_embd": "model.vision_tower.patch_embedder.position_embedding_table",
    "v.pre_ln": "model.vision_tower.ln_pre",
    "v.post_ln": "model.vision_tower.ln_post",
    "mm.0": "model.vision_adapter.fc1",
    "mm.1": "model.vision_adapter.fc2",
    "mm.2": "model.vision_projection",
}
VISION_BLOCK = {f"attn_{name}": f"attn.{name}_proj" for name in "qkv"} | {
    "attn_out": "attn.proj", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2", "ln1": "norm1", "ln2": "norm2",
}  # fmt: skip
DRAFTER = {"fc": "encoder.fc", "enc.output_norm": "encoder.output_norm_enc", "output_norm": "norm"}
DRAFTER_BLOCK = _BLOCK | {
    "ffn_norm": "post_attention_layernorm", "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
}  # fmt: skip
# The converter invents these, to carry the factor on queries. The model has no such weights.
QK_NORM = re.compile(r"blk\.\d+\.attn_([qk])_norm\.weight")


def text_tensors(tensors: Index, heads: int, kv_heads: int) -> dict[str, StoredTensor]:
    real = {name: tensor for name, tensor in tensors.items() if not QK_NORM.fullmatch(name)}
    index = _renamed(real, TEXT, "blk", "model.language_model.layers", TEXT_BLOCK)
    for name, tensor in index.items():
        if name.endswith("_layernorm.weight") and not tensor.format:  # stored with the 1 that the model adds
            index[name] = tensor.converted(lambda weight: weight.float() - 1, torch.float32, tensor.shape)
    return _uninterleaved(index, {"q_proj": heads, "k_proj": kv_heads})


def vision_tensors(tensors: Index, heads: int) -> dict[str, StoredTensor]:
    index = _renamed(tensors, VISION, "v.blk", "model.vision_tower.layers", VISION_BLOCK)
    # The patch embedding's time slots were summed, which is exact for stills. The config gives it one slot.
    if patches := index.get(name := f"{VISION['v.patch_embd']}.weight"):
        index[name] = replace(patches, shape=(patches.shape[0], prod(patches.shape[1:])))
    return _uninterleaved(index, {"q_proj": heads, "k_proj": heads})


def drafter_tensors(tensors: Index) -> dict[str, StoredTensor]:
    """These were only renamed."""
    return _renamed(tensors, DRAFTER, "blk", "layers", DRAFTER_BLOCK)


def _renamed(
    tensors: Index, modules: Mapping[str, str], blocks: str, layers: str, in_block: Mapping[str, str]
) -> dict[str, StoredTensor]:
    """A name that we do not know is kept, to be reported as unexpected."""

    def renamed(name: str) -> str:
        module, _, kind = name.rpartition(".")
        if (block := re.fullmatch(rf"{re.escape(blocks)}\.(\d+)\.(\w+)", module)) and block[2] in in_block:
            return f"{layers}.{block[1]}.{in_block[block[2]]}.{kind}"
        return f"{modules[module]}.{kind}" if module in modules else name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _uninterleaved(index: dict[str, StoredTensor], heads: Mapping[str, int]) -> dict[str, StoredTensor]:
    """llama.cpp's rope turns neighbouring channels. Reordering the outputs lets a matrix stream as it lies."""
    for name, tensor in index.items():
        *_, module, kind = ["", *name.split(".")]
        if (count := heads.get(module)) and kind == "weight":
            index[name] = replace(tensor, interleaved_heads=count)
        elif count:
            index[name] = tensor.converted(lambda bias, n=count: bias.view(n, -1, 2).mT, tensor.dtype, tensor.shape)  # type: ignore[misc]
    return index
