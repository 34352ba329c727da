"""NVFP4 times int8 activations, read straight from the checkpoint's layout.

Twice an E2M1 value is an integer, so a byte shuffle decodes a nibble and the products are exact. Only the
activations are rounded, in the same groups of 16 as the weights: to one signed byte (a relative error of 5e-3), or
for a careful product to two base-128 digits (4e-5). One 32-bit lane holds one group, which lets a single
multiplication apply both of its scales.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange
from torch import Tensor

from quantized.kernels.cpu.sweep import PREFETCH_BYTES, Operand, Steps, launch, sweep
from quantized.kernels.cpu.vectors import F32, I8, I64, Avx2, Portable, Value, instruction_set
from quantized.nvfp4 import GROUP, NVFP4, VALUES

BIAS = 12  # the byte multiplier wants unsigned weights; BIAS times the group's activations is taken off again
TABLE = [int(2 * value) + BIAS for value in VALUES]
LANES = instruction_set().lanes
# A step's activations are a run of vectors: the bias term, the scale, and four for each digit, lowest first. Those
# match the nibbles of a group's two 32-bit words: even columns of the first, odd columns of the first, and so on.


class Nvfp4Steps:
    digits = 1

    def __init__(self, v: Portable, codes: Operand, scales: Operand, divisor: Operand, x: Operand) -> None:
        self.v, self.b, self.codes, self.scales, self.x = v, v.b, codes, scales, x
        self.divisor = v.b.load(v.b.bitcast(divisor.data, F32.as_pointer()))
        self.columns = v.b.mul(scales.shape[1], I64(GROUP))
        self.step_columns = GROUP * v.lanes

    def weights(self, row: Value, step: Value, left: Value | None) -> tuple[list[Value], Value]:
        v, b = self.v, self.b
        groups = None if left is None else b.udiv(left, I64(GROUP))
        codes, at = self.codes.row(row), b.mul(step, I64(8 * v.lanes))
        for line in range(0, 8 * v.lanes, 64):
            v.prefetch(codes, b.add(at, I64(PREFETCH_BYTES + line)))
        words = b.bitcast(
            v.load(codes, at, ir.VectorType(I64, v.lanes), groups), ir.VectorType(v.ints.element, 2 * v.lanes)
        )
        planes = []
        for word in (0, 1):
            half = v.pick(words, words, range(word, 2 * v.lanes, 2))
            for nibbles in (half, b.lshr(half, v.ints(4))):
                planes.append(self._e2m1(b.bitcast(b.and_(nibbles, v.ints(0x0F0F0F0F)), v.bytes)))
        scales, at = self.scales.row(row), b.mul(step, I64(v.lanes))
        v.prefetch(scales, b.add(at, I64(PREFETCH_BYTES // 8)))
        return planes, self._e4m3(v.load(scales, at, ir.VectorType(I8, v.lanes), groups))

    def _e2m1(self, nibbles: Value) -> Value:
        """TABLE[n] for each byte n."""
        v, b = self.v, self.b
        if isinstance(v, Avx2):
            return v.look_up(TABLE, nibbles)
        # With no byte shuffle: doubled magnitudes rise by 1 up to code 4, by 2 up to code 6, and then by 4.
        code = b.and_(nibbles, v.bytes(7))
        doubled = b.add(code, b.select(b.icmp_unsigned(">", code, v.bytes(4)), b.sub(code, v.bytes(4)), v.bytes(0)))
        doubled = b.add(doubled, b.select(b.icmp_signed("==", code, v.bytes(7)), v.bytes(2), v.bytes(0)))
        return b.add(v.bytes(BIAS), b.select(b.icmp_signed(">", nibbles, v.bytes(7)), b.neg(doubled), doubled))

    def _e4m3(self, scales: Value) -> Value:
        """Re-bias the exponent to get n. A subnormal's true value is 2n - 2^-6, which is below n for them alone."""
        v, b = self.v, self.b
        normal = b.bitcast(b.add(b.shl(b.zext(scales, v.ints), v.ints(20)), v.ints(120 << 23)), v.floats)
        subnormal = v.multiply_add(normal, v.floats(2.0), v.floats(-(2.0**-6)))
        return b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal)

    def activations(self, token: Value, step: Value, left: Value | None) -> list[Value]:
        v, b = self.v, self.b
        kinds = [v.ints, v.floats] + [v.bytes] * 4 * self.digits
        x, at = self.x.row(token), b.mul(step, I64(len(kinds) * 4 * v.lanes))
        return [v.load(x, b.add(at, I64(i * 4 * v.lanes)), kind) for i, kind in enumerate(kinds)]

    def accumulate(self, weights: tuple[list[Value], Value], activations: list[Value], sums: Value) -> Value:
        v, b = self.v, self.b
        (planes, weight_scales), (start, x_scales, *x) = weights, activations
        if high := x[4:]:
            start = b.add(start, b.shl(v.dot(planes, high, v.ints(None)), v.ints(7)))
        products = b.sitofp(v.dot(planes, x[:4], start), v.floats)
        return v.multiply_add(products, b.fmul(weight_scales, x_scales), sums)

    def finish(self, total: Value) -> Value:
        return self.b.fdiv(total, self.divisor)


class CarefulSteps(Nvfp4Steps):
    digits = 2


class Operands(NamedTuple):
    codes: Any
    scales: Any
    divisor: Any
    x: Any

    @staticmethod
    def steps() -> type[Steps]:
        return Nvfp4Steps


class CarefulOperands(Operands):
    @staticmethod
    def steps() -> type[Steps]:
        return CarefulSteps


@njit(nogil=True, error_model="numpy")
def _round_token(x: Any, out: Any, digits: int) -> None:
    ints, floats, limit = out.view(np.int32), out.view(np.float32), np.float32(127 * 128 ** (digits - 1))
    for group in range(len(x) // GROUP):
        lane = group // LANES * LANES * (2 + 4 * digits) + group % LANES
        largest, probe = np.float32(1e-30), np.float32(0)
        for i in range(GROUP):
            largest = max(largest, abs(x[group * GROUP + i]))
            probe += x[group * GROUP + i] * np.float32(0)  # NaN if any input is not finite, so that it shows
        inverse, total = limit / largest, np.int32(0)
        for i in range(GROUP):
            rounded = np.int32(np.rint(x[group * GROUP + i] * inverse))
            total += rounded
            at = 4 * (lane + LANES * (2 + i // 8 * 2 + i % 2)) + i % 8 // 2
            if digits == 1:
                out[at] = rounded
            else:
                out[at], out[at + 16 * LANES] = rounded & 127, rounded >> 7
        ints[lane], floats[lane + LANES] = -BIAS * total, largest / (np.float32(2) * limit) + probe


@njit(parallel=True, nogil=True)
def _round(x: Any, out: Any, digits: int) -> None:
    for token in prange(len(x)):
        _round_token(x[token], out[token], digits)


@njit(nogil=True, cache=True)
def _matmul(codes: Any, scales: Any, divisor: Any, x: Any, rounded: Any, careful: bool, out: Any) -> None:
    _round(x, rounded, 1 + careful)
    if careful:
        sweep(CarefulOperands(codes, scales, divisor, rounded), out)
    else:
        sweep(Operands(codes, scales, divisor, rounded), out)


def matmul(x: Tensor, matrix: NVFP4, careful: bool = False) -> Tensor:
    rows, columns = matrix.shape
    steps, vectors = -(-columns // (GROUP * LANES)), 2 + 4 * (1 + careful)
    rounded = torch.zeros(len(x), steps * vectors * 4 * LANES, dtype=torch.int8)  # the padding must be zero
    out = x.new_empty(len(x), rows)
    codes, scales = matrix.weight_packed, matrix.weight_scale.view(torch.uint8)
    launch(_matmul, codes, scales, matrix.weight_global_scale, x.contiguous(), rounded, careful, out)
    return out


def careful_matmul(x: Tensor, matrix: NVFP4) -> Tensor:
    return matmul(x, matrix, careful=True)
