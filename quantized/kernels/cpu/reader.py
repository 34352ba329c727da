"""Runs a format's `decode` to emit vector code, with a group in each lane. Addresses become loads and shuffles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from quantized.formats.decoding import GROUP, PERIOD, Lanes, Outline
from quantized.kernels.cpu.sweep import Operand
from quantized.kernels.cpu.vectors import E4M3_FACTOR, F32, I8, I32, I64, Portable, Value, instruction_set

INSTRUCTIONS = {"lshift": "shl", "rshift": "lshr"}


class Factored(Lanes):
    """A product with a constant, which a kernel can move to an operand that several rows share."""

    def __init__(self, reader: "VectorReader", rest: Value, factor: float) -> None:
        self.rest, self.factor = rest, reader.v.floats(factor)
        super().__init__(reader, reader.b.fmul(rest, self.factor))


def lane_groups(outline: Outline | None = None) -> tuple[int, ...]:
    """Which of a period's groups each lane takes, part after part. With no outline, a part's groups lie together."""
    v = instruction_set()
    places = sorted(set(outline.codes_at)) if outline else []
    if outline and len(places) == v.lanes == PERIOD // GROUP // 2:
        # Two groups share each run of bytes. With one in each part, both are served by the same loads and shuffles.
        sharers = [[group for group, at in enumerate(outline.codes_at) if at == place] for place in places]
        return tuple(pair[part] for part in (0, 1) for pair in sharers[::2] + sharers[1::2])
    return tuple(first + group for first in range(0, PERIOD // GROUP, v.lanes) for group in v.groups)


@dataclass(frozen=True)
class VectorReader:
    v: Portable
    groups: Sequence[int]  # of the whole period, as `lane_groups` gives them
    part: int
    tensors: Mapping[str, Operand]
    period: Callable[[str], Value]  # gives its address in a tensor
    first_group: Value  # its place in the matrix

    @property
    def b(self) -> ir.IRBuilder:
        return self.v.b

    @cached_property
    def group(self) -> np.ndarray:
        return np.array(self.groups[self.part * self.v.lanes :][: self.v.lanes])

    def by_pairs(self, work: Callable[[Any], Sequence[Lanes]]) -> Sequence[Lanes]:
        """Each part emits the same code for the whole period, and the compiler keeps one copy."""
        evens = list(dict.fromkeys(group & ~1 for group in self.groups))
        if len(evens) != self.v.lanes:
            return work(self)
        places = [evens.index(group & ~1) for group in self.group]
        found = work(replace(self, groups=evens, part=0))
        return [Lanes(self, self.v.pick(one.value, one.value, places)) for one in found]

    def words(self, name: str, at: np.ndarray, count: int) -> list[Lanes]:
        v, first = self.v, int(at.min())
        if first == at.max():  # one load serves every lane
            scalars = (self.b.extract_element(self._load(name, first + 4 * i, I32, 1), I32(0)) for i in range(count))
            return [Lanes(self, v.spread(scalar, v.lanes)) for scalar in scalars]
        span = (int(at.max()) - first) // 4 + count
        if span <= 2 * v.lanes and not ((at - first) % 4).any():
            near = self._load(name, first, I32, span)
            return [Lanes(self, v.pick(near, near, ((at - first) // 4 + i).tolist())) for i in range(count)]
        # Scattered: put each group's 128 bits where a transposition of 4 by 4 words brings them to its lane.
        assert count == 4
        rows = [v.joined([self._load(name, int(start), I32, 4) for start in at[i::4]]) for i in range(4)]

        def zipped(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
            return v.pick(a, b, [base + p % 4 + p // 4 * v.lanes for base in range(0, v.lanes, 4) for p in picks])

        pairs = [[zipped(rows[i], rows[i + 1], picks) for i in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [Lanes(self, zipped(a, b, picks)) for a, b in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def byte(self, name: str, at: np.ndarray) -> Lanes:
        return Lanes(self, self.b.zext(self._elements(name, at, I8), self.v.ints))

    def real(self, name: str, at: np.ndarray, dtype: torch.dtype) -> Lanes:
        bits = self._elements(name, at, ir.IntType(8 * dtype.itemsize))
        if dtype == torch.float8_e4m3fn:
            return Factored(self, self.v.small_e4m3(bits), E4M3_FACTOR)
        return Lanes(self, self.v.widen(bits, dtype))

    def fields(self, word: Lanes, shifts: np.ndarray, mask: int) -> Lanes:
        return Lanes(self, self.v.fields(word.value, shifts.tolist(), mask))

    def to_float(self, integers: Lanes) -> Lanes:
        return Lanes(self, self.b.sitofp(integers.value, self.v.floats))

    def position(self) -> Lanes:
        return self.constant(self.group) + Lanes(self, self.v.spread(self.b.trunc(self.first_group, I32), self.v.lanes))

    def look_up(self, name: str, index: Lanes, run: int) -> Lanes:
        b, table = self.b, self.tensors[name]
        last = b.sub(b.udiv(table.row_bytes, I64(4)), I64(1))  # a row's padding may look past the end

        def element(lane: int) -> Value:
            wanted = b.zext(b.extract_element(index.value, I32(lane)), I64)
            return b.load(
                b.gep(b.bitcast(table.data, F32.as_pointer()), [self.v.call("llvm.umin.i64", I64, wanted, last)])
            )

        return Lanes(self, self._shared(self.group // run, element))

    def constant(self, integers: np.ndarray) -> Lanes:
        return Lanes(self, self.v.ints(integers.tolist()))

    def apply(self, name: str, a: Value, b: Value) -> Value:
        return getattr(self.b, f"f{name}" if a.type == self.v.floats else INSTRUCTIONS.get(name, name))(a, b)

    def _load(self, name: str, at: int, element: ir.IntType, count: int) -> Value:
        return self.v.load(self.period(name), I64(at), ir.VectorType(element, count))

    def _elements(self, name: str, at: np.ndarray, element: ir.IntType) -> Value:
        first, size = int(at.min()), element.width // 8
        places = (at - first) // size
        if places.max() < self.v.lanes:
            near = self._load(name, first, element, int(places.max()) + 1)
            return self.v.pick(near, near, places.tolist())
        return self._shared(
            at, lambda lane: self.b.extract_element(self._load(name, int(at[lane]), element, 1), I32(0))
        )

    def _shared(self, keys: np.ndarray, scalar: Callable[[int], Value]) -> Value:
        """A vector of `scalar(lane)`, which is fetched only once for the lanes that have the same key."""
        _, lanes, places = np.unique(keys, return_index=True, return_inverse=True)
        scalars = [scalar(int(lane)) for lane in lanes]
        distinct = ir.VectorType(scalars[0].type, len(scalars))(None)
        for place, value in enumerate(scalars):
            distinct = self.b.insert_element(distinct, value, I32(place))
        return self.v.pick(distinct, distinct, places.tolist())
