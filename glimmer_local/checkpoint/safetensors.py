"""The tensors of a safetensors checkpoint, from its headers alone.

The safetensors library does not tell where a tensor lies, and maps whole files. Streaming needs the offsets.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glimmer_local.checkpoint.files import shard_names
from glimmer_local.errors import CheckpointError
from offload.disk import File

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


@dataclass(frozen=True)
class StoredTensor:
    file: File
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def rows(self, rows: slice | Sequence[int]) -> Tensor:
        """Some rows of a matrix, read into host memory."""
        row_bytes = self.shape[1] * self.dtype.itemsize
        if isinstance(rows, slice):
            out = torch.empty(rows.stop - rows.start, row_bytes, dtype=torch.uint8)
            self.file.read([(self.offset + rows.start * row_bytes, out.view(-1))])
        else:
            out = torch.empty(len(rows), row_bytes, dtype=torch.uint8)
            self.file.read((self.offset + row * row_bytes, into) for row, into in zip(rows, out, strict=True))
        return out.view(self.dtype)


def index_folder(folder: Path) -> dict[str, StoredTensor]:
    """One module's tensors may lie in different shards, so all shards are indexed together."""
    tensors: dict[str, StoredTensor] = {}
    for name in shard_names(folder):
        tensors |= _index_file(folder / name)
    return tensors


def _index_file(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as stream:
            return index_shard(path, File.at(path), stream.read)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Download the model's weights.") from error


def index_shard(path: Path, file: File, read: Callable[[int], bytes]) -> dict[str, StoredTensor]:
    """`read` gives the file's next bytes."""
    start = read(8)
    if start == b"version ":
        raise CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its folder.")
    length = int.from_bytes(start, "little")
    if not 0 < length <= min(MAX_HEADER_BYTES, file.size - 8):
        raise _damaged(path, "it has no safetensors header")
    header = read(length)
    try:
        entries = json.loads(header).items()
        tensors = {name: _entry(file, 8 + length, entry) for name, entry in entries if name != "__metadata__"}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(path, f"its header makes no sense ({error})") from error
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if end > file.size:
        raise _damaged(path, f"it has {file.size:,} of its {end:,} bytes")
    return tensors


def _entry(file: File, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    begin, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *entry["shape"])):
        raise ValueError("a size is not a whole number")
    tensor = StoredTensor(file, data_start + begin, DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if tensor.nbytes != end - begin:
        raise ValueError("a shape and its size disagree")
    return tensor


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Delete it and download it again.")
