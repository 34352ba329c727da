"""The text model of a synthetic checkpoint as a GGUF file with random Q4_K weights, which llama.cpp runs too."""

import gguf
import numpy as np
import torch

from benchmarks.synthetic import BOS, BYTE_TOKENS, EOT, IDS, SPECIAL, TEMPLATE
from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.gguf.tensors import TEXT_BLOCK
from glimmer_local.model.config import read_config
from glimmer_local.model.decoder import Decoder
from quantized.formats.ggml import Q4_K
from quantized.formats.matrix import random_matrix

ARCHITECTURE = "muse-glimmer"
_, Q4_K_BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]
MEAN_CODE = 7.5  # A code has four bits.
RANDOM_BLOCK_RMS = 250  # A random block's values have about this root mean square, in units of the block's scale.


def write_gguf(path, settings):
    text = read_config(ConfigReader(settings, "config")).text
    writer = gguf.GGUFWriter(path, ARCHITECTURE, use_temp_file=True)
    for key, value in _metadata(text).items():
        # llama.cpp wants unsigned integers, and the gguf package would write signed ones.
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)

    _add_matrix(writer, "token_embd", (text.vocabulary, text.width))
    _add_matrix(writer, "output", (text.vocabulary, text.width))
    _add_norm(writer, "output_norm", text.width)
    for layer, unit in enumerate(Decoder(text).block_units()):
        for gguf_name, module in TEXT_BLOCK.items():
            if module in unit.matrices:
                _add_matrix(writer, f"blk.{layer}.{gguf_name}", unit.matrices[module])
            else:
                _add_norm(writer, f"blk.{layer}.{gguf_name}", text.width)
        _add_norm(writer, f"blk.{layer}.attn_q_norm", text.head_size, text.glimmer.query_scale)
        _add_norm(writer, f"blk.{layer}.attn_k_norm", text.head_size)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_matrix(writer, name, shape):
    """Adds random blocks whose values are centred on 0 and keep activations near 1."""
    tensors_so_far = len(writer.tensors[0])
    blocks = random_matrix(Q4_K(), shape, seed=tensors_so_far).tensors["weight"]
    scale = 1 / (RANDOM_BLOCK_RMS * shape[1] ** 0.5)
    # A block starts with two float16 values: the scale of its codes, and the scale of what is subtracted from them.
    halves = blocks.view(-1, Q4_K_BLOCK_BYTES).view(torch.float16)
    halves[:, :2] = torch.tensor([scale, MEAN_CODE * scale])
    writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q4_K)


def _add_norm(writer, name, size, value=1.0):
    writer.add_tensor(f"{name}.weight", np.full(size, value, np.float32))


def _metadata(text):
    model = {
        "block_count": len(text.layers),
        "context_length": text.max_context,
        "embedding_length": text.width,
        "feed_forward_length": text.mlp_width,
        "attention.head_count": text.heads,
        "attention.head_count_kv": text.kv_heads,
        "attention.key_length": text.head_size,
        "attention.value_length": text.head_size,
        "attention.layer_norm_rms_epsilon": text.eps,
        "attention.sliding_window": max(layer.window or 0 for layer in text.layers),
        "rope.freq_base": text.rope_theta,
        "attention.sliding_window_pattern": [bool(layer.window) for layer in text.layers],
        "logit_scale": text.glimmer.logit_scale,
        "final_logit_softcapping": text.glimmer.logit_cap,
    }
    metadata = {f"{ARCHITECTURE}.{key}": value for key, value in model.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in _tokenizer_metadata(text.vocabulary).items()}
    metadata["tokenizer.chat_template"] = TEMPLATE
    return metadata


def _tokenizer_metadata(vocabulary_size):
    tokens = [*BYTE_TOKENS, *SPECIAL, "ab"]  # llama.cpp wants at least one merge.
    tokens += [f"<|unused{number}|>" for number in range(len(tokens), vocabulary_size)]
    token_types = [gguf.TokenType.CONTROL if token.startswith("<|") else gguf.TokenType.NORMAL for token in tokens]
    return {
        "model": "gpt2",
        "pre": "llama4",
        "tokens": tokens,
        "merges": ["a b"],
        "token_type": [int(token_type) for token_type in token_types],
        "bos_token_id": IDS[BOS],
        "eos_token_id": IDS[EOT],
    }
