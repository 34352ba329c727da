"""A GGUF file's metadata and tensors, from its header alone.

The gguf package maps the file, makes an array of each of 640,000 strings, and believes every length that it reads.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.source import Read, check_complete, damaged
from glimmer_local.checkpoint.tensors import StoredTensor
from glimmer_local.errors import CheckpointError
from offload.disk import File
from quantized.formats import ggml

MAX_HEADER_BYTES = 32 << 20  # the release's is 13 MB
MAX_ENTRIES, MAX_ARRAY = 1 << 16, 1 << 21
NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
FLOATS = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
TYPES_READ = ", ".join(["F32", "F16", "BF16", *(type(format).__name__ for format in ggml.FORMATS.values())])


@dataclass(frozen=True)
class Strings:
    """An array of strings as it is stored, which is a tenth of its size as a list."""

    data: bytes
    count: int

    def __iter__(self) -> Iterator[str]:
        at = 0
        for _ in range(self.count):
            start = at + 8
            at = start + int.from_bytes(self.data[at:start], "little")
            yield self.data[start:at].decode(errors="replace")


@dataclass(frozen=True)
class GgufFile:
    metadata: ConfigReader
    tensors: dict[str, StoredTensor]


class _Cursor:
    def __init__(self, read: Read, size: int) -> None:
        self._read, self._limit = read, min(size, MAX_HEADER_BYTES)
        self.data, self.at = bytearray(), 0

    def skip(self, count: int) -> int:
        """Returns where those bytes start."""
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            if self.at <= self._limit:  # in growing pieces, since each read may be a request to the hub
                self.data += self._read(min(max(self.at, 4 * len(self.data), 1 << 16), self._limit) - len(self.data))
            if self.at > len(self.data):
                raise ValueError("its header is cut short, or is absurdly long")
        return start

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack_from(f"<{count}{code}", self.data, self.skip(count * struct.calcsize(code))))

    def count(self, code: str, most: int) -> int:
        if (count := int(self.numbers(code, 1)[0])) > most:
            raise ValueError(f"its header has a count of {count:,}")
        return count

    def string(self) -> str:
        start = self.skip(self.numbers("Q", 1)[0])
        return self.data[start : self.at].decode(errors="replace")

    def entry(self) -> tuple[str, list[int], int, int]:
        """A tensor's name, row-major shape, type and offset."""
        name, shape = self.string(), self.numbers("Q", self.count("I", 4))[::-1]
        return name, shape, self.numbers("I", 1)[0], self.numbers("Q", 1)[0]

    def value(self) -> Any:
        (kind,) = self.numbers("I", 1)
        if kind != ARRAY:
            return self.string() if kind == STRING else self.numbers(NUMBERS[kind], 1)[0]
        (kind,), count, first = self.numbers("I", 1), self.count("Q", MAX_ARRAY), self.at
        if kind != STRING:
            return self.numbers(NUMBERS[kind], count)
        for _ in range(count):
            start = self.skip(8)
            self.skip(int.from_bytes(self.data[start : self.at], "little"))
        return Strings(bytes(self.data[first : self.at]), count)


def read_gguf(path: Path, file: File, read: Read) -> GgufFile:
    cursor = _Cursor(read, file.size)
    try:
        if cursor.numbers("I", 1) != [int.from_bytes(b"GGUF", "little")]:
            raise ValueError("it has no GGUF header")
        if (version := cursor.numbers("I", 1)[0]) not in (2, 3):
            raise CheckpointError(f"{path} is GGUF version {version}. Get a little-endian file of version 3.")
        tensor_count, key_count = cursor.count("Q", MAX_ENTRIES), cursor.count("Q", MAX_ENTRIES)
        metadata = ConfigReader({cursor.string(): cursor.value() for _ in range(key_count)}, str(path))
        entries = [cursor.entry() for _ in range(tensor_count)]
        start = cursor.at + -cursor.at % metadata.integer("general.alignment", 32)
        tensors = {name: _tensor(path, file, name, shape, kind, start + at) for name, shape, kind, at in entries}
    except CheckpointError:
        raise
    except KeyError as error:
        raise damaged(path, f"its header has a value of the unknown type {error}") from error
    except ValueError as error:
        raise damaged(path, str(error)) from error
    check_complete(path, file, tensors)
    return GgufFile(metadata, tensors)


def _tensor(path: Path, file: File, name: str, shape: list[int], kind: int, offset: int) -> StoredTensor:
    if not shape or not prod(shape):
        raise ValueError(f"{name} is empty")
    if kind in FLOATS:
        return StoredTensor(file, offset, FLOATS[kind], tuple(shape))
    if format := ggml.FORMATS.get(kind):
        (stored,) = format.storage(prod(shape[:-1]), shape[-1]).values()
        return StoredTensor(file, offset, stored.dtype, stored.shape, format)
    from gguf import GGMLQuantizationType

    type_name = next((known.name for known in GGMLQuantizationType if known == kind), f"the unknown type {kind}")
    raise CheckpointError(f"{name} in {path} is {type_name}. glimmer reads {TYPES_READ}: get a file such as Q4_K_M.")
