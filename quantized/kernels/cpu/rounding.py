"""Quantizes activations and lays them out for the sweep kernels, in which one 32-bit lane holds one group of 16.

A value becomes one signed byte (a relative error of 5e-3) or, for a careful product, two base-128 digits (4e-5).
A *part* is as many groups as a vector has lanes, and is stored as this run of vectors:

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
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from quantized.formats.decoding import GROUP, GROUP_WORDS, IN_ORDER, PAIRED, PERIOD, PERIOD_GROUPS
from quantized.kernels.cpu.floats import LEAST_SCALE, MAGNITUDE, ROUNDER
from quantized.kernels.cpu.jit.launching import Kernel, compile_kernel, launch
from quantized.kernels.cpu.jit.threads import fork, next_job
from quantized.kernels.cpu.vectors import F32, I8, I32, I64, WORD_BYTES, Operand, Portable, Value, instruction_set

DIGIT_BITS = 7
LARGEST_DIGIT = 2**DIGIT_BITS - 1
# The types of one group's values.
FLOATS = ir.VectorType(F32, GROUP)
INTS = ir.VectorType(I32, GROUP)
BYTES = ir.VectorType(I8, GROUP)


class ActivationQuantizer:
    def __init__(self, digits: int, order: tuple[int, ...], sum_factor: int, groups: tuple[int, ...]) -> None:
        """`order` is that of a group's columns, and `groups` says which group each lane takes."""
        self._digits = digits
        lanes = instruction_set().lanes
        part, lane = np.divmod(np.argsort(groups), lanes)
        first_words = part * lanes * _part_vectors(digits) + lane  # of each group, within its period
        self._settings = digits, order == PAIRED, sum_factor, first_words

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_zeros(self._shape(x))
        launch(_kernel(), x, out, *self._settings)
        return out

    def bind(self, x: Tensor) -> Callable[[], np.ndarray]:
        shape = self._shape(x)
        values = x.numpy()
        kernel = _kernel()

        def quantize() -> np.ndarray:
            out = torch.zeros(shape).numpy()  # NumPy's own arrays are not aligned for vectors
            kernel(values, out, *self._settings)
            return out

        return quantize

    def _shape(self, x: Tensor) -> tuple[int, int]:
        """Padded with zeros to whole periods, since kernels multiply the padding too."""
        periods = -(-x.shape[1] // PERIOD)
        return len(x), periods * PERIOD_GROUPS * _part_vectors(self._digits)


def load_part(v: Portable, row: Value, part: Value, digits: int) -> list[Value]:
    start = v.b.mul(part, I64(v.vector_bytes * _part_vectors(digits)))
    kinds = [v.floats] * GROUP
    if digits:
        kinds = [v.ints, v.floats, *[v.bytes] * (GROUP_WORDS * digits)]
    return [v.load(row, v.b.add(start, I64(v.vector_bytes * i)), kind) for i, kind in enumerate(kinds)]


def _part_vectors(digits: int) -> int:
    return 2 + GROUP_WORDS * digits if digits else GROUP


@cache
def _kernel() -> Kernel:
    reorder, to_one_digit, to_two_digits = map(_token_intrinsic, range(3))

    def quantize(queue: int, x: Any, out: Any, digits: int, paired: bool, sum_factor: int, first_words: Any) -> None:
        if fork(queue):
            return
        while True:
            token = next_job(queue)
            if token >= x.shape[0]:
                return
            if digits == 0:
                reorder(x, out, token, paired, sum_factor, first_words)
            elif digits == 1:
                to_one_digit(x, out, token, paired, sum_factor, first_words)
            else:
                to_two_digits(x, out, token, paired, sum_factor, first_words)

    return compile_kernel(quantize, threaded=True, exact=True)


def _token_intrinsic(digits: int) -> Any:
    @intrinsic
    def quantize_token(_: Any, x: Any, out: Any, token: Any, paired: Any, sum_factor: Any, first_words: Any) -> Any:
        def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
            v = instruction_set()(b)
            source = Operand(context, b, x, values[0])
            target = Operand(context, b, out, values[1])
            row, is_paired, factor = values[2:5]
            table = b.bitcast(Operand(context, b, first_words, values[5]).data, I64.as_pointer())
            period_words = I64(PERIOD_GROUPS * _part_vectors(digits))
            with cgutils.for_range(b, b.udiv(source.shape[1], I64(GROUP))) as loop:
                group = v.load(source.row(row), b.mul(loop.index, I64(WORD_BYTES * GROUP)), FLOATS)
                group = b.select(is_paired, v.pick(group, group, PAIRED), v.pick(group, group, IN_ORDER))
                period_start = b.mul(b.udiv(loop.index, I64(PERIOD_GROUPS)), period_words)
                start = b.add(period_start, b.load(b.gep(table, [b.urem(loop.index, I64(PERIOD_GROUPS))])))
                for i, word in enumerate(_quantize_group(v, group, factor, digits)):
                    v.store(target.row(row), b.mul(b.add(start, I64(v.lanes * i)), I64(WORD_BYTES)), word)

        return types.void(x, out, types.int64, types.boolean, types.int32, first_words), generate

    return quantize_token


def _quantize_group(v: Portable, x: Value, sum_factor: Value, digits: int) -> list[Value]:
    """The group's lane in each of a part's vectors."""
    b = v.b
    if not digits:
        return [b.extract_element(x, I32(i)) for i in range(GROUP)]
    # Magnitudes are compared as integers, among which NaN is largest, so that it reaches the scale and shows.
    magnitudes = b.and_(b.bitcast(x, INTS), INTS(MAGNITUDE))
    largest = b.bitcast(v.reduce(v.larger, magnitudes), F32)
    limit = float(LARGEST_DIGIT << (DIGIT_BITS * (digits - 1)))
    scale = b.fadd(b.fdiv(largest, F32(limit)), F32(LEAST_SCALE))
    scaled = b.fmul(x, v.spread(b.fdiv(F32(1.0), scale), GROUP))
    rounded = b.sub(b.bitcast(b.fadd(scaled, FLOATS(ROUNDER)), INTS), b.bitcast(FLOATS(ROUNDER), INTS))
    lane = [b.mul(v.reduce(b.add, rounded), sum_factor), scale]
    places = [rounded] if digits == 1 else [b.and_(rounded, INTS(LARGEST_DIGIT)), b.ashr(rounded, INTS(DIGIT_BITS))]
    for digit in places:
        words = b.bitcast(b.trunc(digit, BYTES), ir.VectorType(I32, GROUP_WORDS))
        lane += [b.extract_element(words, I32(i)) for i in range(GROUP_WORDS)]
    return lane
