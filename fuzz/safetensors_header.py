"""Fuzzes the safetensors header. Each tensor that it admits must be one that torch can make."""

from pathlib import Path

import torch

from fuzz import harness
from fuzz.memory_files import MemoryFiles
from glimmer_local.checkpoint.safetensors import DTYPES, LENGTH_BYTES, index_shard

SHARD = Path("model.safetensors")
SEEDS = [
    b'{"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}',
    b'{"a":{"dtype":"F32","shape":[],"data_offsets":[0,4]},"b":{"dtype":"U8","shape":[0,4],"data_offsets":[4,4]}}',
    b"\x02\0\0\0\0\0\0\0{}",
]
WORDS = [b"null", b"true", b"1e999", b"-1", b"[]", b"{}", b"\\ud83d", b"9" * 20, *(name.encode() for name in DTYPES)]


def parse(data: bytes) -> None:
    """An input that starts as JSON is given its true length, which few mutations would keep right."""
    if data.startswith((b"{", b"[")):
        data = len(data).to_bytes(LENGTH_BYTES, "little") + data
    with MemoryFiles({SHARD: data}).open(SHARD) as (file, read):
        tensors = index_shard(SHARD, file, read)
    for tensor in tensors.values():
        assert tensor.offset + tensor.nbytes <= file.size
        torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


if __name__ == "__main__":
    harness.run(parse, SEEDS, ["glimmer_local.checkpoint"], WORDS)
