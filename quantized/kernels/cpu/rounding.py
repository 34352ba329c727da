"""Activations laid out for packed kernels, in which one 32-bit lane holds one group of 16.

A value becomes one signed byte (a relative error of 5e-3) or, for a careful product, two base-128 digits (4e-5).
A part of `lanes` groups is then this run of vectors:

    int32     the group's sum times a factor, which takes a format's bias off again
    float32   its scale
    4 x int8  for each digit, lowest first, with the columns in the order of the format's codes

With no digits, nothing is rounded, and a part is 16 vectors of float32 in that order.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from quantized.formats.decoding import GROUP, IN_ORDER, PAIRED, PERIOD
from quantized.kernels.cpu.launching import compiled, launch
from quantized.kernels.cpu.sweep import Operand
from quantized.kernels.cpu.vectors import F32, I8, I32, I64, Portable, Value, instruction_set

FLOATS, INTS, BYTES = (ir.VectorType(element, GROUP) for element in (F32, I32, I8))


def _vectors(digits: int) -> int:
    return 2 + 4 * digits if digits else GROUP


class Rounding:
    def __init__(self, digits: int, order: tuple[int, ...], factor: int, groups: tuple[int, ...]) -> None:
        lanes, places = instruction_set().lanes, np.argsort(groups)
        self._digits, starts = digits, places // lanes * lanes * _vectors(digits) + places % lanes  # in words, by group
        self._settings = digits, order == PAIRED, factor, starts

    def __call__(self, x: Tensor) -> Tensor:
        launch(_kernel(), x, out := x.new_zeros(self._shape(x)), *self._settings)
        return out

    def bind(self, x: Tensor) -> Callable[[], np.ndarray]:
        shape, values, kernel = self._shape(x), x.numpy(), _kernel()

        def lay_out() -> np.ndarray:
            kernel(values, out := torch.zeros(shape).numpy(), *self._settings)  # NumPy's own are unaligned
            return out

        return lay_out

    def _shape(self, x: Tensor) -> tuple[int, int]:
        """Padded with zeros to whole periods, since kernels multiply the padding too."""
        return len(x), -(-x.shape[1] // PERIOD) * (PERIOD // GROUP) * _vectors(self._digits)


def load_part(v: Portable, row: Value, part: Value, digits: int) -> list[Value]:
    at = v.b.mul(part, I64(4 * v.lanes * _vectors(digits)))
    kinds = [v.ints, v.floats] + [v.bytes] * 4 * digits if digits else [v.floats] * GROUP
    return [v.load(row, v.b.add(at, I64(4 * v.lanes * i)), kind) for i, kind in enumerate(kinds)]


def _round_group(v: Portable, x: Value, factor: Value, digits: int) -> list[Value]:
    """One lane of each of a part's vectors."""
    if not digits:
        return [v.b.extract_element(x, I32(i)) for i in range(GROUP)]
    b, limit = v.b, F32(127.0 * 128 ** (digits - 1))
    # Magnitudes are compared as integers, among which NaN is largest, so that it reaches the scale and shows.
    magnitudes = b.and_(b.bitcast(x, INTS), INTS(0x7FFFFFFF))
    largest = v.reduce(v.larger, magnitudes)
    scale = b.fadd(b.fdiv(b.bitcast(largest, F32), limit), F32(1e-36))
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
    shifted = b.fadd(b.fmul(x, v.spread(b.fdiv(F32(1.0), scale), GROUP)), FLOATS(1.5 * 2**23))
    whole = b.sub(b.bitcast(shifted, INTS), b.bitcast(FLOATS(1.5 * 2**23), INTS))
    lane = [b.mul(v.reduce(b.add, whole), factor), scale]
    for digit in [whole] if digits == 1 else [b.and_(whole, INTS(127)), b.ashr(whole, INTS(7))]:
        words = b.bitcast(b.trunc(digit, BYTES), ir.VectorType(I32, 4))
        lane += [b.extract_element(words, I32(i)) for i in range(4)]
    return lane


@intrinsic(prefer_literal=True)
def _lay_out_token(_: Any, digits: Any, x: Any, out: Any, token: Any, paired: Any, factor: Any, starts: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        v, count, groups = instruction_set()(b), digits.literal_value, I64(PERIOD // GROUP)
        source, target = Operand(context, b, x, values[1]), Operand(context, b, out, values[2])
        table = b.bitcast(Operand(context, b, starts, values[6]).data, I64.as_pointer())
        with cgutils.for_range(b, b.udiv(source.shape[1], I64(GROUP))) as loop:
            group = v.load(source.row(values[3]), b.mul(loop.index, I64(4 * GROUP)), FLOATS)
            group = b.select(values[4], v.pick(group, group, PAIRED), v.pick(group, group, IN_ORDER))
            period = b.mul(b.udiv(loop.index, groups), b.mul(groups, I64(_vectors(count))))
            start = b.add(period, b.load(b.gep(table, [b.urem(loop.index, groups)])))
            for i, value in enumerate(_round_group(v, group, values[5], count)):
                v.store(target.row(values[3]), b.mul(b.add(start, I64(v.lanes * i)), I64(4)), value)

    return types.void(digits, x, out, types.int64, types.boolean, types.int32, starts), generate


@cache
def _kernel() -> Callable[..., None]:
    def lay_out(x: Any, out: Any, digits: int, paired: bool, factor: int, starts: Any) -> None:
        for token in prange(len(x)):
            if digits == 0:
                _lay_out_token(0, x, out, token, paired, factor, starts)
            elif digits == 1:
                _lay_out_token(1, x, out, token, paired, factor, starts)
            else:
                _lay_out_token(2, x, out, token, paired, factor, starts)

    return compiled(lay_out, "tokens", exact=True)
