"""The text model of a synthetic checkpoint as a GGUF file with random Q4_K weights, which llama.cpp runs too."""

import gguf
import numpy as np
import tokenizers
import torch

from benchmarks.synthetic import IDS, SPECIAL, TEMPLATE
from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.gguf.tensors import TEXT_BLOCK
from glimmer_local.model.config import read_config
from glimmer_local.model.decoder import Decoder
from quantized.formats.ggml import Q4_K
from quantized.formats.matrix import random_matrix


def write_gguf(path, settings):
    text = read_config(ConfigReader(settings, "config")).text
    writer = gguf.GGUFWriter(path, "muse-glimmer", use_temp_file=True)
    for key, value in _metadata(text).items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )

    def add_matrix(name, shape):
        blocks = random_matrix(Q4_K(), shape, seed=len(writer.tensors[0])).tensors["weight"]
        # A code is 7.5 on average, so offsets of that many steps centre the values, which then keep activations near 1.
        step = 1 / (250 * shape[1] ** 0.5)
        blocks.view(torch.float16).view(-1, 72)[:, :2] = torch.tensor([step, 7.5 * step])
        writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q4_K)

    def add_norm(name, size, value=1.0):
        writer.add_tensor(f"{name}.weight", np.full(size, value, np.float32))

    add_matrix("token_embd", (text.vocabulary, text.width))
    add_matrix("output", (text.vocabulary, text.width))
    add_norm("output_norm", text.width)
    for layer, unit in enumerate(Decoder(text).block_units()):
        for theirs, ours in TEXT_BLOCK.items():
            if ours in unit.matrices:
                add_matrix(f"blk.{layer}.{theirs}", unit.matrices[ours])
            else:
                add_norm(f"blk.{layer}.{theirs}", text.width)
        add_norm(f"blk.{layer}.attn_q_norm", text.head_size, text.glimmer.query_scale)
        add_norm(f"blk.{layer}.attn_k_norm", text.head_size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(text):
    model = {
        "block_count": len(text.layers), "context_length": text.max_context, "embedding_length": text.width,
        "feed_forward_length": text.mlp_width, "attention.head_count": text.heads,
        "attention.head_count_kv": text.kv_heads, "attention.key_length": text.head_size,
        "attention.value_length": text.head_size, "attention.layer_norm_rms_epsilon": text.eps,
        "attention.sliding_window": max(layer.window or 0 for layer in text.layers), "rope.freq_base": text.rope_theta,
        "attention.sliding_window_pattern": [bool(layer.window) for layer in text.layers],
        "logit_scale": text.glimmer.logit_scale, "final_logit_softcapping": text.glimmer.logit_cap,
    }  # fmt: skip
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *SPECIAL, "ab"]  # llama.cpp wants one merge
    tokens += [f"<|unused{number}|>" for number in range(len(tokens), text.vocabulary)]
    vocabulary = {
        "model": "gpt2", "pre": "llama4", "tokens": tokens, "merges": ["a b"],
        "token_type": [3 if token.startswith("<|") else 1 for token in tokens],
        "bos_token_id": IDS["<|begin_of_text|>"], "eos_token_id": IDS["<|eot|>"],
    }  # fmt: skip
    keys = {f"muse-glimmer.{key}": value for key, value in model.items()}
    return (
        keys
        | {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        | {"tokenizer.chat_template": TEMPLATE}
    )
