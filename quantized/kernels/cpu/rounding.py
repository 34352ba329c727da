"""Activations rounded to integers in groups of 16, laid out for 4-bit kernels.

A value becomes one signed byte (a relative error of 5e-3) or, for a careful product, two base-128 digits (4e-5).
One 32-bit lane holds one group. A step of `lanes` groups is this run of vectors:

    int32     the group's sum times -bias, which takes a weight format's bias off again
    float32   its scale
    4 x int8  for each digit, lowest first: the even columns of the group's first half, the odd ones, and the
              same of its second half. That is the order in which masks and shifts get at packed nibbles.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from quantized.kernels.cpu.sweep import Operand
from quantized.kernels.cpu.vectors import F32, I8, I32, I64, Portable, Value, instruction_set

GROUP = 16
NIBBLE_ORDER = [half + parity + 2 * pair for half in (0, 8) for parity in (0, 1) for pair in range(4)]
FLOATS, INTS, BYTES = (ir.VectorType(element, GROUP) for element in (F32, I32, I8))


def step_bytes(lanes: int, digits: int) -> int:
    return (2 + 4 * digits) * 4 * lanes


def buffer_for(x: Tensor, digits: int) -> Tensor:
    """Zeroed, since kernels multiply the padding of the last step too."""
    lanes = instruction_set().lanes
    return torch.zeros(len(x), -(-x.shape[1] // (GROUP * lanes)) * step_bytes(lanes, digits), dtype=torch.int8)


def load_step(v: Portable, row: Value, step: Value, digits: int) -> list[Value]:
    at = v.b.mul(step, I64(step_bytes(v.lanes, digits)))
    kinds = [v.ints, v.floats] + [v.bytes] * 4 * digits
    return [v.load(row, v.b.add(at, I64(4 * v.lanes * i)), kind) for i, kind in enumerate(kinds)]


def _round_group(v: Portable, x: Value, bias: Value, digits: int) -> list[Value]:
    """One lane of each of a step's vectors."""
    b, limit = v.b, F32(127.0 * 128 ** (digits - 1))
    # Magnitudes are compared as integers, among which NaN is largest, so that it reaches the scale and shows.
    magnitudes = b.and_(b.bitcast(x, INTS), INTS(0x7FFFFFFF))
    largest = v.reduce(lambda p, q: b.select(b.icmp_signed(">", p, q), p, q), magnitudes)
    scale = b.fadd(b.fdiv(b.bitcast(largest, F32), limit), F32(1e-36))
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
    shifted = b.fadd(b.fmul(x, v.spread(b.fdiv(F32(1.0), scale), GROUP)), FLOATS(1.5 * 2**23))
    whole = b.sub(b.bitcast(shifted, INTS), b.bitcast(FLOATS(1.5 * 2**23), INTS))
    lane = [b.mul(v.reduce(b.add, whole), b.neg(bias)), scale]
    for digit in [whole] if digits == 1 else [b.and_(whole, INTS(127)), b.ashr(whole, INTS(7))]:
        narrow = b.trunc(digit, BYTES)
        words = b.bitcast(v.pick(narrow, narrow, NIBBLE_ORDER), ir.VectorType(I32, 4))
        lane += [b.extract_element(words, I32(i)) for i in range(4)]
    return lane


@intrinsic(prefer_literal=True)
def _round_token(_: Any, x: Any, out: Any, token: Any, bias: Any, digits: Any) -> Any:
    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        v, count = instruction_set()(b), digits.literal_value
        source, target = Operand(context, b, x, values[0]), Operand(context, b, out, values[1])
        lane_of = v.ints([v.unzipped.index(group) for group in range(v.lanes)])
        with cgutils.for_range(b, b.udiv(source.shape[1], I64(GROUP))) as loop:
            group = v.load(source.row(values[2]), b.mul(loop.index, I64(4 * GROUP)), FLOATS)
            lane = b.zext(b.extract_element(lane_of, b.urem(loop.index, I64(v.lanes))), I64)
            at = b.add(b.mul(b.udiv(loop.index, I64(v.lanes)), I64(step_bytes(v.lanes, count))), b.mul(lane, I64(4)))
            for i, value in enumerate(_round_group(v, group, values[3], count)):
                v.store(target.row(values[2]), b.add(at, I64(4 * v.lanes * i)), value)

    return types.void(x, out, types.int64, types.int32, digits), generate


@njit(parallel=True, nogil=True)
def round_tokens(x: Any, out: Any, bias: int, digits: int) -> None:
    for token in prange(len(x)):
        if digits == 1:
            _round_token(x, out, token, bias, 1)
        else:
            _round_token(x, out, token, bias, 2)
