"""GGUF tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod

import torch
from torch import Tensor

from glimmer_local.checkpoint.tensors import Index, StoredTensor

# Each table maps llama.cpp's name for a module to transformers'. The `_BLOCK` tables name modules within a block.
_LLAMA_BLOCK = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_norm": "input_layernorm",
}
TEXT = {
    "token_embd": "model.language_model.embed_tokens",
    "output_norm": "model.language_model.norm",
    "output": "lm_head",
}
TEXT_BLOCK = _LLAMA_BLOCK | {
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
VISION_BLOCK = {
    "attn_q": "attn.q_proj",
    "attn_k": "attn.k_proj",
    "attn_v": "attn.v_proj",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    "ln1": "norm1",
    "ln2": "norm2",
}
DRAFTER = {
    "fc": "encoder.fc",
    "enc.output_norm": "encoder.output_norm_enc",
    "output_norm": "norm",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
}
DRAFTER_BLOCK = _LLAMA_BLOCK | {
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_conv": "attention_conv",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv": "mlp_conv",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
# The converter invents these, to carry the factor on queries. The model has no such weights.
QK_NORM = re.compile(r"blk\.\d+\.attn_(?P<kind>[qk])_norm\.weight")


def text_tensors(tensors: Index, heads: int, kv_heads: int) -> dict[str, StoredTensor]:
    weights = {name: tensor for name, tensor in tensors.items() if not QK_NORM.fullmatch(name)}
    index = _rename(weights, TEXT, TEXT_BLOCK, gguf_blocks="blk", layers="model.language_model.layers")
    for name, tensor in index.items():
        # The model adds 1 to these weights, and the converter has already added it.
        if name.endswith("_layernorm.weight") and not tensor.format:
            index[name] = tensor.converted(lambda weight: weight.float() - 1, torch.float32, tensor.shape)
    _undo_rope_interleaving(index, {"q_proj": heads, "k_proj": kv_heads})
    return index


def vision_tensors(tensors: Index, heads: int) -> dict[str, StoredTensor]:
    index = _rename(tensors, VISION, VISION_BLOCK, gguf_blocks="v.blk", layers="model.vision_tower.layers")
    # The converter sums the patch embedding's time slots, which is exact for stills, and the config gives it one slot.
    # It is stored as a convolution, [width, 3, patch, patch], and the model wants a matrix.
    embedding_name = VISION["v.patch_embd"] + ".weight"
    if embedding := index.get(embedding_name):
        index[embedding_name] = replace(embedding, shape=(embedding.shape[0], prod(embedding.shape[1:])))
    _undo_rope_interleaving(index, {"q_proj": heads, "k_proj": heads})
    return index


def drafter_tensors(tensors: Index) -> dict[str, StoredTensor]:
    """The converter only renames a drafter's tensors. A convolution's base is the one that is not called `weight`."""
    tensors = {name.replace("_conv_base", "_conv.base_kernel"): tensor for name, tensor in tensors.items()}
    return _rename(tensors, DRAFTER, DRAFTER_BLOCK, gguf_blocks="blk", layers="layers")


def _rename(
    tensors: Index, modules: Mapping[str, str], block_modules: Mapping[str, str], gguf_blocks: str, layers: str
) -> dict[str, StoredTensor]:
    """`gguf_blocks` and `layers` are what stands before a block's number, in the old names and in the new.

    A name that is in neither table is kept, to be reported as unexpected.
    """
    block_pattern = re.compile(rf"{re.escape(gguf_blocks)}\.(?P<number>\d+)\.(?P<module>\w+)")

    def new_name(name: str) -> str:
        module, _, parameter = name.rpartition(".")
        block = block_pattern.fullmatch(module)
        if block and block["module"] in block_modules:
            return f"{layers}.{block['number']}.{block_modules[block['module']]}.{parameter}"
        if module in modules:
            return f"{modules[module]}.{parameter}"
        return name

    return {new_name(name): tensor for name, tensor in tensors.items()}


def _undo_rope_interleaving(index: dict[str, StoredTensor], heads_by_module: Mapping[str, int]) -> None:
    """llama.cpp's rope rotates neighbouring channels, and transformers' rotates a head's two halves.

    A matrix is only marked, and its outputs are reordered later, so that it streams as it lies in the file.
    """
    for name, tensor in index.items():
        module_path, _, parameter = name.rpartition(".")
        heads = heads_by_module.get(module_path.rpartition(".")[2])
        if not heads:
            continue
        if parameter == "weight":
            index[name] = replace(tensor, interleaved_heads=heads)
        elif parameter == "bias":
            index[name] = tensor.converted(partial(_deinterleave_bias, heads), tensor.dtype, tensor.shape)


def _deinterleave_bias(heads: int, bias: Tensor) -> Tensor:
    """[heads * size] -> [heads, 2, size / 2], with each head's even channels before its odd ones."""
    return bias.view(heads, -1, 2).mT
