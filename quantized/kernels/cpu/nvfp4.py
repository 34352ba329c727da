"""NVFP4 times rounded activations, read straight from the checkpoint's layout.

Twice an E2M1 value is an integer, so a byte shuffle decodes a nibble and the products are exact. One 32-bit lane
holds one group, which lets a single multiplication apply both its weights' scale and its activations'.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import njit
from torch import Tensor

from quantized.kernels.cpu.rounding import buffer_for, load_step, round_tokens
from quantized.kernels.cpu.sweep import PREFETCH_BYTES, Operand, Steps, launch, sweep
from quantized.kernels.cpu.vectors import F16, F32, I8, I16, I64, Avx2, Portable, Value
from quantized.nvfp4 import GROUP, NVFP4, VALUES

BIAS = 12  # the byte multiplier wants unsigned weights
TABLE = [int(2 * value) + BIAS for value in VALUES]


class Nvfp4Steps:
    digits = 1

    def __init__(self, v: Portable, codes: Operand, scales: Operand, divisor: Operand, x: Operand) -> None:
        self.v, self.b, self.codes, self.scales, self.x = v, v.b, codes, scales, x
        self.factor = v.b.fdiv(F32(2**8 / 2), v.b.load(v.b.bitcast(divisor.data, F32.as_pointer())))
        self.columns = v.b.mul(scales.shape[1], I64(GROUP))
        self.step_columns = GROUP * v.lanes

    def weights(self, row: Value, step: Value, left: Value | None) -> tuple[list[Value], Value]:
        v, b = self.v, self.b
        groups = None if left is None else b.udiv(left, I64(GROUP))
        codes, at = self.codes.row(row), b.mul(step, I64(8 * v.lanes))
        for line in range(0, 8 * v.lanes, 64):
            v.prefetch(codes, b.add(at, I64(PREFETCH_BYTES + line)))
        words = v.unzip(v.load(codes, at, ir.VectorType(I64, v.lanes), groups))
        planes = [self._e2m1(b.bitcast(w, v.bytes)) for word in words for w in (word, b.lshr(word, v.ints(4)))]
        scales, at = self.scales.row(row), b.mul(step, I64(v.lanes))
        v.prefetch(scales, b.add(at, I64(PREFETCH_BYTES // 8)))
        stored = v.load(scales, at, ir.VectorType(I8, v.lanes), groups)
        return planes, self._e4m3(v.pick(stored, stored, v.unzipped))

    def _e2m1(self, nibbles: Value) -> Value:
        """TABLE[n & 15] for each byte n."""
        v, b = self.v, self.b
        if isinstance(v, Avx2):
            return v.look_up(TABLE, nibbles)
        # With no byte shuffle: doubled magnitudes rise by 1 up to code 4, by 2 up to code 6, and then by 4.
        code = b.and_(nibbles, v.bytes(7))
        doubled = b.add(code, b.select(b.icmp_unsigned(">", code, v.bytes(4)), b.sub(code, v.bytes(4)), v.bytes(0)))
        doubled = b.add(doubled, b.select(b.icmp_signed("==", code, v.bytes(7)), v.bytes(2), v.bytes(0)))
        positive = b.icmp_signed("==", b.and_(nibbles, v.bytes(8)), v.bytes(0))
        return b.add(v.bytes(BIAS), b.select(positive, doubled, b.neg(doubled)))

    def _e4m3(self, scales: Value) -> Value:
        """The scales times 2^-8, which is what their bits mean in a float16's places."""
        v, b = self.v, self.b
        if isinstance(v, Avx2):
            halves = ir.VectorType(I16, v.lanes)
            return b.fpext(b.bitcast(b.shl(b.zext(scales, halves), halves(7)), ir.VectorType(F16, v.lanes)), v.floats)
        # With no float16: re-bias the exponent to get n. A subnormal's value is 2n - 2^-14, below n for them alone.
        normal = b.bitcast(b.add(b.shl(b.zext(scales, v.ints), v.ints(20)), v.ints(112 << 23)), v.floats)
        subnormal = v.multiply_add(normal, v.floats(2.0), v.floats(-(2.0**-14)))
        return b.select(b.fcmp_ordered("<", subnormal, normal), subnormal, normal)

    def activations(self, token: Value, step: Value, left: Value | None) -> list[Value]:
        return load_step(self.v, self.x.row(token), step, self.digits)

    def accumulate(self, weights: tuple[list[Value], Value], activations: list[Value], sums: Value) -> Value:
        v, b = self.v, self.b
        (planes, weight_scales), (start, x_scales, *x) = weights, activations
        if high := x[4:]:
            start = b.add(start, b.shl(v.dot(planes, high, v.ints(None)), v.ints(7)))
        products = b.sitofp(v.dot(planes, x[:4], start), v.floats)
        return v.multiply_add(products, b.fmul(weight_scales, x_scales), sums)

    def finish(self, total: Value) -> Value:
        return self.b.fmul(total, self.factor)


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


@njit(nogil=True, cache=True)
def _matmul(codes: Any, scales: Any, divisor: Any, x: Any, rounded: Any, careful: bool, out: Any) -> None:
    round_tokens(x, rounded, BIAS, 1 + careful)
    if careful:
        sweep(CarefulOperands(codes, scales, divisor, rounded), out)
    else:
        sweep(Operands(codes, scales, divisor, rounded), out)


def matmul(x: Tensor, matrix: NVFP4, careful: bool = False) -> Tensor:
    rounded, out = buffer_for(x, 1 + careful), x.new_empty(len(x), matrix.shape[0])
    codes, scales = matrix.weight_packed, matrix.weight_scale.view(torch.uint8)
    launch(_matmul, codes, scales, matrix.weight_global_scale, x.contiguous(), rounded, careful, out)
    return out


def careful_matmul(x: Tensor, matrix: NVFP4) -> Tensor:
    return matmul(x, matrix, careful=True)
