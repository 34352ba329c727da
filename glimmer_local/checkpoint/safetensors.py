"""The safetensors format: an index from a file's header, and a writer.

A file is the length of its header, the header's JSON, and then the tensors' bytes.
The safetensors library does not tell where a tensor lies, maps whole files, and writes a file from memory all at once.
"""

import json
from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glimmer_local.checkpoint.files import INDEX, SINGLE
from glimmer_local.checkpoint.source import Read, check_complete, damaged_error
from glimmer_local.checkpoint.tensors import StoredTensor
from offload.disk import File
from quantized.formats.matrix import Stored

SHARD_BYTES = 5 * 10**9
LENGTH_BYTES = 8  # The header's length is a little-endian uint64.
ALIGNMENT_BYTES = 8  # The header is padded to a multiple of the widest dtype.
MAX_HEADER_BYTES = 16 << 20  # The largest release's header is under 0.5 MiB.
MAX_HEADER_VALUES = 1 << 20  # A parsed value takes up to 30 times its text, so values are counted as well.
MAX_DIMENSIONS = 8
MAX_ELEMENTS = 1 << 48
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def index_shard(path: Path, file: File, read: Read) -> dict[str, StoredTensor]:
    header_bytes = int.from_bytes(read(LENGTH_BYTES), "little")
    if not 0 < header_bytes <= min(MAX_HEADER_BYTES, file.size - LENGTH_BYTES):
        raise damaged_error(path, "it has no safetensors header")
    encoded = read(header_bytes)
    if sum(encoded.count(mark) for mark in b",[{") > MAX_HEADER_VALUES:
        raise damaged_error(path, "its header has too many values")
    data_start = LENGTH_BYTES + header_bytes
    try:
        entries = json.loads(encoded).items()
        tensors = {name: _parse_entry(entry, file, data_start) for name, entry in entries if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged_error(path, f"its header makes no sense ({error})") from error
    check_complete(path, file, tensors)
    return tensors


def _parse_entry(entry: dict[str, Any], file: File, data_start: int) -> StoredTensor:
    begin, end = entry["data_offsets"]
    shape = tuple(entry["shape"])
    if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
        raise ValueError("a size is not a whole number")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a shape has {len(shape):,} dimensions")
    # The file's length does not bound the other sizes of an empty tensor, from which torch still works out strides.
    if max(end, prod(size for size in shape if size)) > MAX_ELEMENTS:
        raise ValueError("a size is too large")
    tensor = StoredTensor(file, data_start + begin, DTYPES[entry["dtype"]], shape)
    if tensor.nbytes != end - begin:
        raise ValueError("a shape and its size disagree")
    return tensor


def header(tensors: Mapping[str, Stored]) -> tuple[bytes, dict[str, int]]:
    """A file's first bytes, and each tensor's offset in it. The widest dtypes come first, which keeps all aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    begins = {}
    begin = 0
    for name, stored in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        end = begin + stored.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[stored.dtype], "shape": stored.shape, "data_offsets": (begin, end)}
        begins[name] = begin
        begin = end
    encoded = json.dumps(entries).encode()
    encoded += b" " * (-len(encoded) % ALIGNMENT_BYTES)
    first_bytes = len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded
    return first_bytes, {name: len(first_bytes) + begin for name, begin in begins.items()}


class Shards:
    """Lays out all the files first, so that tensors can be written one at a time and in any order."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored]) -> None:
        self._locations: dict[str, tuple[Path, int]] = {}  # each tensor's file and offset
        shards = _split_into_shards(tensors)
        if len(shards) == 1:
            self._create_file(folder / SINGLE, shards[0])
            return
        for number, shard in enumerate(shards, start=1):
            self._create_file(folder / f"model-{number:05}-of-{len(shards):05}.safetensors", shard)
        index = {
            "metadata": {"total_size": _total_bytes(tensors)},
            "weight_map": {name: path.name for name, (path, _) in self._locations.items()},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2))

    def write(self, name: str, pieces: Iterable[Tensor]) -> None:
        """Writes a tensor from its consecutive pieces."""
        path, offset = self._locations[name]
        with path.open("r+b") as file:
            file.seek(offset)
            for piece in pieces:
                file.write(piece.view(-1).view(torch.uint8).numpy().data)

    def _create_file(self, path: Path, tensors: Mapping[str, Stored]) -> None:
        first_bytes, offsets = header(tensors)
        with path.open("wb") as file:
            file.write(first_bytes)
            file.truncate(len(first_bytes) + _total_bytes(tensors))
        self._locations |= {name: (path, offset) for name, offset in offsets.items()}


def _split_into_shards(tensors: Mapping[str, Stored]) -> list[dict[str, Stored]]:
    """Fills shards in order. A tensor that is larger than a shard gets one to itself."""
    shards: list[dict[str, Stored]] = [{}]
    for name, stored in tensors.items():
        if shards[-1] and _total_bytes(shards[-1]) + stored.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = stored
    return shards


def _total_bytes(tensors: Mapping[str, Stored]) -> int:
    return sum(stored.nbytes for stored in tensors.values())
