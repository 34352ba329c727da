"""The inner loops that read any packed format straight from the checkpoint's layout.

One 32-bit lane holds one group, which lets a single multiplication apply both its weights' scale and its activations'.
Where the levels are whole numbers, rounded activations are multiplied by them as bytes. Otherwise, and whenever nothing
may be rounded, weights are decoded to float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from numba.core import cgutils

from quantized.formats.decoding import GROUP, PERIOD, Decoded
from quantized.formats.matrix import Format
from quantized.kernels.cpu.reader import Factored, VectorReader
from quantized.kernels.cpu.rounding import load_part
from quantized.kernels.cpu.sweep import PREFETCH_BYTES, Operand
from quantized.kernels.cpu.vectors import I8, I64, Portable, Value


@dataclass(frozen=True)
class Bytes:
    """Levels as unsigned bytes, which the multiplier wants: level = (byte - bias) * unit."""

    table: list[int] | None  # by code; None if the code is the byte
    bias: int
    unit: float
    largest: int

    @classmethod
    def of(cls, levels: object, may_round: bool) -> "Bytes | None":
        if isinstance(levels, range):
            return cls(None, -levels.start, 1.0, len(levels) - 1)
        if not isinstance(levels, tuple):
            return None
        whole = (unit for unit in (1.0, 0.5) if all(level % unit == 0 for level in levels))
        if not (unit := next(whole, may_round * max(map(abs, levels)) / 127)):
            return None
        numbers = [round(level / unit) for level in levels]
        return cls([number - min(numbers) for number in numbers], -min(numbers), unit, max(numbers) - min(numbers))


class PackedSteps:
    """A step is a period, and each vector's worth of its groups is decoded in turn."""

    step_columns = PERIOD

    def __init__(
        self,
        format: Format,
        groups: Sequence[int],
        v: Portable,
        tensors: list[Operand],
        x: Operand,
        columns: Value,
        ahead: int = PREFETCH_BYTES,
    ) -> None:
        self.groups, self.ahead = groups, ahead
        self.format, self.v, self.b, self.x, self.columns = format, v, v.b, x, columns
        self.period_bytes = format.period_bytes()
        self.tensors = dict(zip(self.period_bytes, tensors, strict=True))
        self.parts = PERIOD // GROUP // v.lanes

    def decoded(self, row: Value, step: Value, left: Value | None) -> Iterator[Decoded]:
        v, b = self.v, self.b

        @cache
        def period(name: str) -> Value:
            nbytes, tensor = self.period_bytes[name], self.tensors[name]
            at = b.mul(step, I64(nbytes))
            start = b.gep(tensor.row(row), [at])
            if left is None:
                ahead = self.ahead * min(nbytes, 128) // 128  # in step with the codes
                for line in range(0, nbytes, 64):
                    v.prefetch(start, I64(ahead + line))
                return start
            # Copied among zeros, a row's ragged end decodes like a whole period, to values that are finite.
            padded = cgutils.alloca_once(b, I8, nbytes)
            cgutils.memset(b, padded, I64(nbytes), 0)
            cgutils.raw_memcpy(b, padded, start, b.sub(tensor.row_bytes, at), 1)
            return padded

        first_group = b.udiv(b.add(b.mul(row, self.columns), b.mul(step, I64(PERIOD))), I64(GROUP))
        for part in range(self.parts):
            yield self.format.decode(VectorReader(v, self.groups, part, self.tensors, period, first_group))

    def parts_of(self, token: Value, step: Value, digits: int) -> Iterator[list[Value]]:
        for part in range(self.parts):
            yield load_part(self.v, self.x.row(token), self.b.add(self.b.mul(step, I64(self.parts)), I64(part)), digits)


class ByteSteps(PackedSteps):
    def __init__(self, levels: Bytes, digits: int, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.levels, self.digits = levels, digits

    def weights(self, row: Value, step: Value, left: Value | None) -> Iterator[tuple[list[Value], Decoded]]:
        v, table = self.v, self.levels.table
        for decoded in self.decoded(row, step, left):
            codes = [self.b.bitcast(word.value, v.bytes) for word in decoded.codes]
            yield [v.look_up(table, word) for word in codes] if table else codes, decoded

    def activations(self, token: Value, step: Value, left: Value | None) -> Iterator[list[Value]]:
        return self.parts_of(token, step, self.digits)

    def accumulate(self, weights: tuple[list[Value], Decoded], activations: list[Value], sums: Value) -> Value:
        v, b = self.v, self.b
        (planes, decoded), (start, x_scales, *x) = weights, activations
        if decoded.offset:  # then there is no bias, and `start` is minus the activations' sum
            sums = v.multiply_add(b.fmul(b.sitofp(start, v.floats), x_scales), decoded.offset.value, sums)
            start = v.ints(None)
        if high := x[4:]:
            start = b.add(start, b.shl(self._dot(planes, high, v.ints(None)), v.ints(7)))
        products = b.sitofp(self._dot(planes, x[:4], start), v.floats)
        if isinstance(scale := decoded.scale, Factored):
            return v.multiply_add(products, b.fmul(scale.rest, b.fmul(x_scales, scale.factor)), sums)
        return v.multiply_add(products, b.fmul(scale.value, x_scales) if scale else x_scales, sums)

    def _dot(self, planes: list[Value], x: list[Value], start: Value) -> Value:
        v, b = self.v, self.b
        if self.levels.largest <= v.widest_code:
            return v.dot(planes, x, start)
        if self.levels.largest <= 2 * v.widest_code:
            return v.dot(planes[2:], x[2:], v.dot(planes[:2], x[:2], start))
        high = v.dot([b.lshr(plane, v.bytes(4)) for plane in planes], x, v.ints(None))
        return v.dot([b.and_(plane, v.bytes(15)) for plane in planes], x, b.add(start, b.shl(high, v.ints(4))))


class FloatSteps(PackedSteps):
    def weights(self, row: Value, step: Value, left: Value | None) -> Iterator[list[Value]]:
        for decoded in self.decoded(row, step, left):
            for word in decoded.codes:
                yield [self._value(self.b.lshr(word.value, self.v.ints(8 * byte)), decoded) for byte in range(4)]

    def activations(self, token: Value, step: Value, left: Value | None) -> Iterator[list[Value]]:
        return (part[first : first + 4] for part in self.parts_of(token, step, 0) for first in range(0, GROUP, 4))

    def accumulate(self, weights: list[Value], activations: list[Value], sums: Value) -> Value:
        for weight, x in zip(weights, activations, strict=True):
            sums = self.v.multiply_add(weight, x, sums)
        return sums

    def _value(self, code: Value, decoded: Decoded) -> Value:
        v, b, levels = self.v, self.b, decoded.levels
        if isinstance(levels, range):
            value = b.sitofp(b.add(b.and_(code, v.ints(255)), v.ints(levels.start)), v.floats)
        elif isinstance(levels, tuple):
            value = v.look_up_floats([float(level) for level in levels], code)
        else:
            value = self._e4m3(code)
        if decoded.scale and decoded.offset:
            return v.multiply_add(value, decoded.scale.value, b.fneg(decoded.offset.value))
        return b.fmul(value, decoded.scale.value) if decoded.scale else value

    def _e4m3(self, code: Value) -> Value:
        """No float on the way is subnormal: Intel multiplies those in microcode, which made FP8 many times slower."""
        v, b = self.v, self.b
        moved = b.ashr(b.shl(code, v.ints(24)), v.ints(4))
        normal = b.bitcast(b.add(b.and_(moved, v.ints(0x07F00000)), v.ints(120 << 23)), v.floats)
        small = v.multiply_add(normal, v.floats(2.0), v.floats(-(2.0**-6)))  # without the leading 1 that it never had
        magnitude = b.bitcast(b.select(b.fcmp_ordered("<", small, normal), small, normal), v.ints)
        return b.bitcast(b.or_(magnitude, b.and_(moved, v.ints(-(2**31)))), v.floats)
