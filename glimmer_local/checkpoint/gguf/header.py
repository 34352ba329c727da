"""A GGUF file's metadata and tensors, from its header alone.

The header is a magic number, a version, two counts, the metadata's keys and values, and an entry for each tensor.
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
from glimmer_local.checkpoint.source import Read, check_complete, damaged_error
from glimmer_local.checkpoint.tensors import StoredTensor
from glimmer_local.errors import CheckpointError
from offload.disk import File
from quantized.formats import ggml

MAGIC = int.from_bytes(b"GGUF", "little")
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT_BYTES = 32
MAX_DIMENSIONS = 4  # ggml's own limit
# These limits are far above the release's, whose header is 13 MB, so that a damaged count allocates little.
MAX_HEADER_BYTES = 32 << 20
MAX_ENTRIES = 1 << 16
MAX_ARRAY_LENGTH = 1 << 21
FIRST_READ_BYTES = 1 << 16
READ_GROWTH = 4

UINT32 = "I"
UINT64 = "Q"
LENGTH_BYTES = 8  # A string is a uint64 length and then its UTF-8.
# GGUF's types of metadata values: numbers, by their `struct` codes, and two others.
NUMBER_TYPES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING_TYPE = 8
ARRAY_TYPE = 9
# ggml's types of tensors that are not quantized.
FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}


@dataclass(frozen=True)
class Strings:
    """An array of strings as it is stored, which is a tenth of its size as a list."""

    data: bytes
    count: int

    def __iter__(self) -> Iterator[str]:
        position = 0
        for _ in range(self.count):
            start = position + LENGTH_BYTES
            length = int.from_bytes(self.data[position:start], "little")
            position = start + length
            yield self.data[start:position].decode(errors="replace")


class UnreadTypeError(CheckpointError):
    """A sound file, with a tensor of a type that no format here describes."""


@dataclass(frozen=True)
class GgufFile:
    metadata: ConfigReader
    tensors: dict[str, StoredTensor]


@dataclass(frozen=True)
class _TensorEntry:
    name: str
    shape: tuple[int, ...]  # row-major, as torch has it
    ggml_type: int
    offset: int  # from the start of the tensors' data


class _HeaderReader:
    """Reads a header's fields in order. It raises ValueError for a bad length, and KeyError for an unknown type."""

    def __init__(self, read: Read, file_bytes: int) -> None:
        self._read = read
        self._limit = min(file_bytes, MAX_HEADER_BYTES)
        self._buffer = bytearray()  # the file from its first byte
        self.position = 0

    def read_number(self, code: str) -> Any:
        return self._read_numbers(code, 1)[0]

    def read_count(self, code: str, most: int) -> int:
        count = int(self.read_number(code))
        if count > most:
            raise ValueError(f"its header has a count of {count:,}")
        return count

    def read_metadata(self, count: int) -> dict[str, Any]:
        metadata = {}
        for _ in range(count):
            key = self._read_string()
            metadata[key] = self._read_value()
        return metadata

    def read_tensor_entry(self) -> _TensorEntry:
        name = self._read_string()
        dimensions = self.read_count(UINT32, MAX_DIMENSIONS)
        sizes = self._read_numbers(UINT64, dimensions)  # ggml lists the contiguous dimension first.
        ggml_type = self.read_number(UINT32)
        offset = self.read_number(UINT64)
        return _TensorEntry(name, tuple(reversed(sizes)), ggml_type, offset)

    def _read_value(self) -> Any:
        value_type = self.read_number(UINT32)
        if value_type == ARRAY_TYPE:
            return self._read_array()
        if value_type == STRING_TYPE:
            return self._read_string()
        return self.read_number(NUMBER_TYPES[value_type])

    def _read_array(self) -> Strings | list[Any]:
        item_type = self.read_number(UINT32)
        count = self.read_count(UINT64, MAX_ARRAY_LENGTH)
        if item_type != STRING_TYPE:
            return self._read_numbers(NUMBER_TYPES[item_type], count)
        array_start = self.position
        for _ in range(count):  # This loop runs for every token and merge, so it decodes nothing.
            start = self._advance(LENGTH_BYTES)
            length = int.from_bytes(self._buffer[start : self.position], "little")
            self._advance(length)
        return Strings(bytes(self._buffer[array_start : self.position]), count)

    def _read_string(self) -> str:
        length = self.read_number(UINT64)
        start = self._advance(length)
        return self._buffer[start : self.position].decode(errors="replace")

    def _read_numbers(self, code: str, count: int) -> list[Any]:
        start = self._advance(count * struct.calcsize(code))
        return list(struct.unpack_from(f"<{count}{code}", self._buffer, start))

    def _advance(self, nbytes: int) -> int:
        """Moves past so many bytes, and returns where they start in the buffer."""
        start = self.position
        self.position += nbytes
        if self.position > len(self._buffer):
            self._fill_buffer()
        return start

    def _fill_buffer(self) -> None:
        """Reads in growing pieces, since each read may be a request to the hub."""
        if self.position <= self._limit:
            wanted_bytes = max(self.position, READ_GROWTH * len(self._buffer), FIRST_READ_BYTES)
            self._buffer += self._read(min(wanted_bytes, self._limit) - len(self._buffer))
        if self.position > len(self._buffer):
            raise ValueError("its header is cut short, or is absurdly long")


def read_gguf(path: Path, file: File, read: Read) -> GgufFile:
    try:
        contents = _parse_header(path, file, _HeaderReader(read, file.size))
    except CheckpointError:  # It is a ValueError too, and already says what is wrong.
        raise
    except KeyError as error:
        raise damaged_error(path, f"its header has a value of the unknown type {error}") from error
    except ValueError as error:
        raise damaged_error(path, str(error)) from error
    check_complete(path, file, contents.tensors)
    return contents


def _parse_header(path: Path, file: File, reader: _HeaderReader) -> GgufFile:
    if reader.read_number(UINT32) != MAGIC:
        raise ValueError("it has no GGUF header")
    version = reader.read_number(UINT32)
    if version not in VERSIONS:
        raise CheckpointError(f"{path} is GGUF version {version}. Get a little-endian file of version 3.")
    tensor_count = reader.read_count(UINT64, MAX_ENTRIES)
    key_count = reader.read_count(UINT64, MAX_ENTRIES)
    metadata = ConfigReader(reader.read_metadata(key_count), str(path))
    entries = [reader.read_tensor_entry() for _ in range(tensor_count)]

    alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT_BYTES)
    padding = -reader.position % alignment
    data_start = reader.position + padding
    return GgufFile(metadata, {entry.name: _locate_tensor(entry, path, file, data_start) for entry in entries})


def _locate_tensor(entry: _TensorEntry, path: Path, file: File, data_start: int) -> StoredTensor:
    if not entry.shape or 0 in entry.shape:
        raise ValueError(f"{entry.name} is empty")
    offset = data_start + entry.offset
    if entry.ggml_type in FLOAT_TYPES:
        return StoredTensor(file, offset, FLOAT_TYPES[entry.ggml_type], entry.shape)
    if format := ggml.FORMATS.get(entry.ggml_type):
        (stored,) = format.storage(prod(entry.shape[:-1]), entry.shape[-1]).values()
        return StoredTensor(file, offset, stored.dtype, stored.shape, format)
    raise UnreadTypeError(f"{entry.name} in {path} is {_type_name(entry.ggml_type)}, which glimmer does not read.")


def _type_name(ggml_type: int) -> str:
    from gguf import GGMLQuantizationType

    try:
        return str(GGMLQuantizationType(ggml_type).name)
    except ValueError:
        return f"the unknown type {ggml_type}"
