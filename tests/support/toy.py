"""Unpacks tests/data/toy into checkpoints that can be loaded. The README there says what is stored and what is not."""

import json
import lzma
import shutil
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

STORED = Path(__file__).parents[1] / "data" / "toy"
TEMPLATE = STORED / "common" / "chat_template.jinja"
CHECKPOINTS = ("bf16", "nvfp4")

# llama.cpp's names for the matrices, and the checkpoint's.
OUTER_MATRICES = {"token_embd": "model.language_model.embed_tokens", "output": "lm_head"}
BLOCK_MATRICES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_gate": "self_attn.gate_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def unpack_toy(folder):
    for path in STORED.rglob("*"):
        name = path.relative_to(STORED)
        if path.is_dir() or path.name == "README.md":
            continue
        if name.parts[0] == "common":
            for checkpoint in CHECKPOINTS:
                _unpack_file(path, folder / checkpoint / path.name)
        else:
            _unpack_file(path, folder / name)
    _fill_bf16(folder / "bf16" / "model.safetensors", shards=(folder / "nvfp4").glob("*.safetensors"))
    for path in (folder / "gguf").iterdir():
        _insert_template(path)
    _fill_f16(folder / "gguf" / "toy-F16.gguf", bf16=folder / "bf16")
    return folder


def _unpack_file(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".xz":
        destination.with_suffix("").write_bytes(lzma.decompress(source.read_bytes()))
    else:
        shutil.copyfile(source, destination)


def _tensor_bytes(data):
    """A view of each tensor in the contents of a safetensors file."""
    (header_size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + header_size])
    del header["__metadata__"]
    tensors = memoryview(data)[8 + header_size :]
    return {name: tensors[slice(*entry["data_offsets"])] for name, entry in header.items()}


def _fill_bf16(path, shards):
    """Copies in the tensors that the NVFP4 checkpoint holds unquantized."""
    data = bytearray(path.read_bytes())
    tensors = _tensor_bytes(data)
    for shard in shards:
        for name, values in _tensor_bytes(shard.read_bytes()).items():
            if name in tensors:
                tensors[name][:] = values
    path.write_bytes(data)


def _fill_f16(path, bf16):
    """Converts the matrices of the bf16 checkpoint as llama.cpp's converter does."""
    head_size = json.loads((bf16 / "config.json").read_text())["text_config"]["head_dim"]
    sources = _tensor_bytes((bf16 / "model.safetensors").read_bytes())
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F16:
            continue
        rows, columns = tensor.data.shape
        high_bits = np.frombuffer(sources[_checkpoint_name(tensor.name)], np.uint16)
        values = (high_bits.astype(np.uint32) << 16).view(np.float32)
        if ".attn_q." in tensor.name or ".attn_k." in tensor.name:
            # llama.cpp rotates neighbouring rows together, where transformers pairs the two halves of a head.
            values = values.reshape(rows // head_size, 2, head_size // 2, columns).swapaxes(1, 2)
        tensor.data[:] = values.reshape(rows, columns)


def _checkpoint_name(gguf_name):
    module = gguf_name.removesuffix(".weight")
    if module in OUTER_MATRICES:
        return f"{OUTER_MATRICES[module]}.weight"
    _, layer, matrix = module.split(".")
    return f"model.language_model.layers.{layer}.{BLOCK_MATRICES[matrix]}.weight"


def _insert_template(path):
    """Replaces a GGUF file's empty chat template, if it has one. Spaces after the template keep the tensors aligned."""
    template = TEMPLATE.read_bytes()
    template += b" " * (-len(template) % gguf.GGUF_DEFAULT_ALIGNMENT)
    path.write_bytes(path.read_bytes().replace(_template_entry(b""), _template_entry(template), 1))


def _template_entry(template):
    return b"tokenizer.chat_template" + struct.pack("<IQ", gguf.GGUFValueType.STRING, len(template)) + template


if __name__ == "__main__":
    unpack_toy(Path(sys.argv[1]))
