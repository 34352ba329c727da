"""Fuzzes the GGUF header, and the configs and tokenizer that are made from it, as a model, a tower and a drafter."""

import lzma
import struct
from pathlib import Path
from typing import Any

from fuzz import harness
from fuzz.memory_files import MemoryFiles
from glimmer_local.checkpoint.gguf.header import ARRAY_TYPE, STRING_TYPE, GgufFile, read_gguf
from glimmer_local.checkpoint.gguf.model import open_drafter, open_gguf
from glimmer_local.prompt.tokenizer import Tokenizer

MODEL = Path("model.gguf")
TOWER = Path("mmproj.gguf")
VALUE_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # GGUF's number for each, and struct's code
# The toy's own vocabulary and template would be most of each input, and would take most of the mutations.
SMALL_TOKENIZER = {
    "tokenizer.ggml.tokens": ["<s>", "</s>", "a", "b", "ab"],
    "tokenizer.ggml.token_type": [3, 3, 1, 1, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.chat_template": "{{ messages }}",
}
KEPT_TENSORS = (
    "token_embd",
    "blk.0.attn_q",
    "blk.0.attn_k_norm",
    "blk.0.attn_norm",
    "v.p",
    "v.blk.0.attn_q",
    "mm.",
    "fc",
)


def parse(data: bytes) -> None:
    architecture = _read(data).metadata.get("general.architecture")
    if architecture == "dflash":
        open_drafter(MODEL, MemoryFiles({MODEL: data}))
    elif architecture == "clip":
        open_gguf(MODEL, MemoryFiles({MODEL: SEEDS[0], TOWER: data}), mmproj=None, text_only=False).images()
    else:
        checkpoint = open_gguf(MODEL, MemoryFiles({MODEL: data}), mmproj=None, text_only=True)
        checkpoint.generation()
        checkpoint.tokens()
        checkpoint.template()
        Tokenizer(checkpoint.tokenizer, MODEL).encode("ab <s>", bos=True)


def _read(data: bytes) -> GgufFile:
    with MemoryFiles({MODEL: data}).open(MODEL) as (file, read):
        return read_gguf(MODEL, file, read)


def _small_header(name: str) -> bytes:
    """The header of one of the toy's files, with a few of its tensors."""
    toy = _read(lzma.decompress((harness.TOY / "gguf" / f"{name}.gguf.xz").read_bytes()))
    fields = []
    for key, value in toy.metadata.values.items():
        value = 1 if key.endswith("_token_id") else SMALL_TOKENIZER.get(key, value)
        value_type, encoded = _encode(value)
        fields.append(_encode(key)[1] + struct.pack("<I", value_type) + encoded)
    entries = []
    for tensor_name, tensor in toy.tensors.items():
        if tensor_name.startswith(KEPT_TENSORS):
            sizes = (256, tensor.shape[0]) if tensor.format else tensor.shape[::-1]
            ggml_type = getattr(tensor.format, "number", 0)
            entries.append(
                _encode(tensor_name)[1] + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, ggml_type, 0)
            )
    return b"".join([b"GGUF", struct.pack("<IQQ", 3, len(entries), len(fields)), *fields, *entries])


def _encode(value: Any) -> tuple[int, bytes]:
    """A value's GGUF type, and its bytes."""
    if isinstance(value, str):
        return STRING_TYPE, struct.pack("<Q", len(value.encode())) + value.encode()
    if type(value) in VALUE_TYPES:
        value_type, code = VALUE_TYPES[type(value)]
        return value_type, struct.pack(f"<{code}", value)
    items = [_encode(item) for item in value]
    item_type = items[0][0] if items else STRING_TYPE
    return ARRAY_TYPE, struct.pack("<IQ", item_type, len(items)) + b"".join(encoded for _, encoded in items)


SEEDS = [_small_header(name) for name in ("toy-Q4_K_M", "mmproj-toy-F16", "dflash-toy-Q8_0", "dflash2-toy-Q8_0")]

if __name__ == "__main__":
    harness.run(parse, SEEDS, ["glimmer_local.checkpoint", "glimmer_local.prompt.tokenizer"])
