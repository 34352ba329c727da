"""The safetensors format: an index from a file's header, and a writer.

The safetensors library does not tell where a tensor lies, maps whole files, and writes a file from memory all at once.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glimmer_local.checkpoint.files import INDEX, SINGLE
from glimmer_local.checkpoint.source import Read, check_complete, damaged
from glimmer_local.checkpoint.tensors import StoredTensor
from offload.disk import File
from quantized.formats.matrix import Stored

SHARD_BYTES = 5 * 10**9
MAX_HEADER_BYTES = 16 << 20  # the largest release's is under 0.5 MiB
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


def index_shard(path: Path, file: File, read: Read) -> dict[str, StoredTensor]:
    length = int.from_bytes(read(8), "little")
    if not 0 < length <= min(MAX_HEADER_BYTES, file.size - 8):
        raise damaged(path, "it has no safetensors header")
    data = read(length)
    try:
        entries = json.loads(data).items()
        tensors = {name: _entry(file, 8 + length, entry) for name, entry in entries if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, f"its header makes no sense ({error})") from error
    check_complete(path, file, tensors)
    return tensors


def _entry(file: File, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    begin, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *entry["shape"])):
        raise ValueError("a size is not a whole number")
    tensor = StoredTensor(file, data_start + begin, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if tensor.nbytes != end - begin:
        raise ValueError("a shape and its size disagree")
    return tensor


def header(tensors: Mapping[str, Stored]) -> tuple[bytes, dict[str, int]]:
    """A file's first bytes, and each tensor's offset. The widest dtypes come first, which keeps all aligned."""
    names, entries, end = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    for name, stored in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        begin, end = end, end + stored.nbytes
        entries[name] = {"dtype": names[stored.dtype], "shape": stored.shape, "data_offsets": (begin, end)}
    encoded = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    encoded += b" " * (-len(encoded) % 8)
    offsets = {name: 8 + len(encoded) + entry["data_offsets"][0] for name, entry in entries.items()}  # type: ignore[operator]
    return len(encoded).to_bytes(8, "little") + encoded, offsets


class Shards:
    """Lays out all the files first, so that tensors can be written one at a time and in any order."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored]) -> None:
        groups: list[dict[str, Stored]] = [{}]
        for name, stored in tensors.items():
            if groups[-1] and sum(one.nbytes for one in groups[-1].values()) + stored.nbytes > SHARD_BYTES:
                groups.append({})
            groups[-1][name] = stored
        self._places: dict[str, tuple[Path, int]] = {}
        for number, group in enumerate(groups, start=1):
            path = folder / (f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else SINGLE)
            start, offsets = header(group)
            with path.open("wb") as file:
                file.write(start)
                file.truncate(len(start) + sum(one.nbytes for one in group.values()))
            self._places |= {name: (path, offset) for name, offset in offsets.items()}
        if len(groups) > 1:
            total = {"total_size": sum(one.nbytes for one in tensors.values())}
            weight_map = {name: path.name for name, (path, _) in self._places.items()}
            (folder / INDEX).write_text(json.dumps({"metadata": total, "weight_map": weight_map}, indent=2))

    def write(self, name: str, pieces: Iterable[Tensor]) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            for piece in pieces:
                file.write(piece.view(-1).view(torch.uint8).numpy().data)
