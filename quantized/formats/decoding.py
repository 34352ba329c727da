"""The small language in which a format says how to read itself, and its PyTorch interpreter.

Every format here gives 16 neighbouring columns, a *group*, one scale, and repeats its layout every 256, a *period*:

    value = levels[code] * scale - offset

A format's `decode` is written for all the groups of a period at once. It works out their addresses in NumPy, and asks a
`Reader` for what lies there. One reader computes with tensors, one emits LLVM vector code and one writes Triton.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

GROUP, PERIOD = 16, 256
NIBBLES = 0x0F0F0F0F
# The columns of the four words' bytes: in order, or with two codes to a stored byte, where a word gives its even
# columns and then, shifted, its odd ones.
IN_ORDER = tuple(range(GROUP))
PAIRED = tuple(half + parity + 2 * pair for half in (0, 8) for parity in (0, 1) for pair in range(4))

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = _MAGNITUDES + tuple(-magnitude for magnitude in _MAGNITUDES)


class Lanes:
    """An int32 or a float32 for each group. The other operand may be a number, or a NumPy array of them."""

    __array_ufunc__ = None

    def __init__(self, reader: "Reader", value: Any) -> None:
        self.reader, self.value = reader, value

    def _apply(self, name: str, other: Any) -> "Lanes":
        if not isinstance(other, Lanes):
            other = self.reader.constant(np.broadcast_to(other, self.reader.group.shape))
        return Lanes(self.reader, self.reader.apply(name, self.value, other.value))

    def __add__(self, other: Any) -> "Lanes":
        return self._apply("add", other)

    def __sub__(self, other: Any) -> "Lanes":
        return self._apply("sub", other)

    def __mul__(self, other: Any) -> "Lanes":
        return self._apply("mul", other)

    def __and__(self, other: Any) -> "Lanes":
        return self._apply("and_", other)

    def __or__(self, other: Any) -> "Lanes":
        return self._apply("or_", other)

    def __xor__(self, other: Any) -> "Lanes":
        return self._apply("xor", other)

    def __lshift__(self, other: Any) -> "Lanes":
        return self._apply("lshift", other)

    def __rshift__(self, other: Any) -> "Lanes":
        return self._apply("rshift", other)


class Reader(Protocol):
    """`at` is each group's address in bytes, from the start of the period in a row of the tensor `name`."""

    @property
    def group(self) -> np.ndarray:
        """The number of each within its period."""

    def words(self, name: str, at: np.ndarray, count: int) -> list[Lanes]:
        """`count` successive 32-bit words. Mask them after a right shift, which may bring in any bits."""

    def fields(self, word: Lanes, shifts: np.ndarray, mask: int) -> Lanes:
        """Each byte of a word, shifted right and masked. A field lies within its byte."""
        return word >> shifts & mask * 0x01010101

    def by_pairs(self, work: Callable[["Reader"], Sequence[Lanes]]) -> Sequence[Lanes]:
        """For values that each even group shares with the next, which a reader may then work out only once."""
        return work(self)

    def byte(self, name: str, at: np.ndarray) -> Lanes: ...
    def real(self, name: str, at: np.ndarray, dtype: torch.dtype) -> Lanes: ...
    def to_float(self, integers: Lanes) -> Lanes: ...

    def position(self) -> Lanes:
        """Each group's number in the whole matrix."""

    def look_up(self, name: str, index: Lanes, run: int) -> Lanes:
        """Elements of a whole float32 tensor. The index is the same for each `run` of groups."""

    def constant(self, integers: np.ndarray) -> Lanes: ...
    def apply(self, name: str, a: Any, b: Any) -> Any: ...


@dataclass(frozen=True)
class Decoded:
    codes: list[Lanes]  # four words, with one code in each byte
    # By code. A range is indexed by the whole byte, and a table of 16 by its low four bits. A dtype is a float's bits;
    # if that has two bytes, there are eight words.
    levels: range | tuple[float, ...] | torch.dtype
    scale: Lanes | None = None
    offset: Lanes | None = None
    order: tuple[int, ...] = IN_ORDER


def paired_codes(read: Reader, name: str, first_is_high: bool = False) -> list[Lanes]:
    """For two codes to a byte. Each byte's high bits are left as they are, which suits a table."""
    shifts = (4, 0) if first_is_high else (0, 4)
    return [word >> shift if shift else word for word in read.words(name, 8 * read.group, 2) for shift in shifts]


def signed_bytes(read: Reader, name: str, at: np.ndarray) -> list[Lanes]:
    """As codes for range(-128, 128)."""
    return [word ^ (0x80808080 - 2**32) for word in read.words(name, at, 4)]


class _TensorReader(Reader):
    """Values are [rows, periods, 16]."""

    group = np.arange(PERIOD // GROUP)

    def __init__(
        self, tensors: Mapping[str, Tensor], period_bytes: Mapping[str, int], shape: tuple[int, int], rows: slice
    ) -> None:
        self._tensors, self._period_bytes, self._shape, self._rows = tensors, period_bytes, shape, rows
        self._periods, self._device = -(-shape[1] // PERIOD), next(iter(tensors.values())).device

    def _read(self, name: str, at: np.ndarray, nbytes: int) -> Tensor:
        rows = self._tensors[name].view(-1).view(torch.uint8).view(self._shape[0], -1)[self._rows]
        if short := self._periods * self._period_bytes[name] - rows.shape[1]:
            rows = F.pad(rows, (0, short))
        runs = rows.view(len(rows), self._periods, -1).unfold(2, nbytes, 1)
        return runs[:, :, self.constant(at).value].contiguous()

    def words(self, name: str, at: np.ndarray, count: int) -> list[Lanes]:
        return [Lanes(self, word) for word in self._read(name, at, 4 * count).view(torch.int32).unbind(-1)]

    def byte(self, name: str, at: np.ndarray) -> Lanes:
        return Lanes(self, self._read(name, at, 1)[..., 0].int())

    def real(self, name: str, at: np.ndarray, dtype: torch.dtype) -> Lanes:
        return Lanes(self, self._read(name, at, dtype.itemsize).view(dtype)[..., 0].float())

    def to_float(self, integers: Lanes) -> Lanes:
        return Lanes(self, integers.value.float())

    def position(self) -> Lanes:
        row = torch.arange(self._rows.start, self._rows.stop, device=self._device)[:, None, None]
        group = torch.arange(self._periods * len(self.group), device=self._device).view(self._periods, -1)
        return Lanes(self, (row * (self._shape[1] // GROUP) + group).int())

    def look_up(self, name: str, index: Lanes, run: int) -> Lanes:
        table = self._tensors[name].view(-1)
        return Lanes(self, table[index.value.clamp(max=len(table) - 1)])

    def constant(self, integers: np.ndarray) -> Lanes:
        return Lanes(self, torch.tensor(integers.tolist(), dtype=torch.int32, device=self._device))

    def apply(self, name: str, a: Tensor, b: Tensor) -> Any:
        return getattr(operator, name)(a, b)


def expand_rows(
    decode: Callable[[Reader], Decoded],
    tensors: Mapping[str, Tensor],
    period_bytes: Mapping[str, int],
    shape: tuple[int, int],
    rows: slice,
) -> Tensor:
    decoded = decode(_TensorReader(tensors, period_bytes, shape, rows))
    codes, levels = torch.stack([word.value for word in decoded.codes], -1).view(torch.uint8), decoded.levels
    if decoded.order == PAIRED:
        codes = codes.unflatten(-1, (2, 2, 4)).mT.flatten(-3)
    if isinstance(levels, torch.dtype):
        values = codes.view(levels).float()
    elif isinstance(levels, range):
        values = codes.float().add_(levels.start)
    else:
        values = (
            torch.tensor(levels * 16, dtype=torch.float32, device=codes.device)
            .index_select(0, codes.flatten().int())
            .view(codes.shape)
        )
    if decoded.scale:
        values.mul_(decoded.scale.value[..., None])
    if decoded.offset:
        values.sub_(decoded.offset.value[..., None])
    return values.flatten(1)[:, : shape[1]]


@dataclass(frozen=True)
class Outline:
    """What a kernel must know of a format before it generates any code."""

    levels: range | tuple[float, ...] | torch.dtype
    order: tuple[int, ...]
    offset: bool
    read: frozenset[str]  # the tensors that are read row by row
    codes_at: tuple[int, ...]  # by group, in the first words that are read


class _Outliner:
    group, by_pairs = _TensorReader.group, Reader.by_pairs

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.addresses: list[tuple[int, ...]] = []

    def words(self, name: str, at: np.ndarray, count: int) -> list[Lanes]:
        self.addresses.append(tuple(at.tolist()))
        return [self.byte(name)] * count

    def byte(self, name: str, *_: Any) -> Lanes:
        self.read.add(name)
        return self.position()

    def position(self, *_: Any) -> Lanes:
        return Lanes(self, None)

    real = byte
    to_float = look_up = constant = apply = fields = position


def describe(decode: Callable[[Any], Decoded]) -> Outline:
    decoded = decode(outliner := _Outliner())
    offset = decoded.offset is not None
    return Outline(decoded.levels, decoded.order, offset, frozenset(outliner.read), outliner.addresses[0])
